"""Cost at ten times the usual size. Bounds on ratios of CPU time tolerate noise, but not quadratic growth."""

import time

import numpy as np
import pytest
import tilery
from onnx_text import assert_matches_onnxruntime, compile_model, generate_normal, parse_model

SIZE_FACTOR = 10
# Quadratic growth would give 100.
MAX_COST_RATIO = 40


def measure_cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_compile_seconds(model):
    return measure_cpu_seconds(lambda: tilery.compile(model.SerializeToString()))


def build_residual_chain(layer_count):
    body = "".join(
        f"m{i} = MatMul(x{i}, w)  r{i} = Relu(m{i})  x{i + 1} = Add(r{i}, x{i}) " for i in range(layer_count)
    )
    return parse_model(f"(float[n, 16] x0) => (float[] x{layer_count}) {{ {body} }}", w=generate_normal(16, 16))


def build_variadic(operator, input_count):
    names = [f"x{i}" for i in range(input_count)]
    inputs = ", ".join(f"float[n_{name}, 4] {name}" for name in names)
    return parse_model(f"({inputs}) => (float[] y) {{ y = {operator}({', '.join(names)}) }}")


def build_detector_postprocessing(class_count):
    """Each class keeps at most 30 of a data-dependent number of scores."""
    body = "".join(
        f"""t{i} = Constant<value_float={i / 50}>()  m{i} = Greater(x, t{i})  s{i} = Compress(x, m{i})
        n{i} = Shape(s{i})  k{i} = Min(n{i}, limit)  v{i}, i{i} = TopK(s{i}, k{i}) """
        for i in range(class_count)
    )
    parts = ", ".join(f"v{i}" for i in range(class_count))
    text = f"(float[200] x) => (float[] y) {{ {body} all = Concat<axis=0>({parts})  y = Neg(all) }}"
    return parse_model(text, limit=np.int64([30]))


def build_high_rank(rank):
    shape, order = ", ".join(f"n{axis}" for axis in range(rank)), list(reversed(range(rank)))
    return parse_model(
        f"""(float[{shape}] x) => (float[] y) {{
        t = Transpose<perm={order}>(x)  s = Softmax<axis=1>(t)  y = ReduceMax(s, axes) }}""",
        axes=np.int64([0]),
    )


def build_slice_chain(slice_count):
    body = "".join(f"x{i + 1} = Slice(x{i}, start, end) " for i in range(slice_count))
    return parse_model(
        f"(float[n] x0) => (float[] x{slice_count}) {{ {body} }}", start=np.int64([1]), end=np.int64([-1])
    )


MODEL_FAMILIES = {
    "nodes": (build_residual_chain, 100),
    "slices": (build_slice_chain, 40),
    "concat_inputs": (lambda count: build_variadic("Concat<axis=0>", count), 10),
    "sum_inputs": (lambda count: build_variadic("Sum", count), 10),
    "data_dependent_parts": (build_detector_postprocessing, 9),
    "rank": (build_high_rank, 3),
}


@pytest.mark.parametrize(("build_model", "usual_size"), MODEL_FAMILIES.values(), ids=MODEL_FAMILIES)
def test_compile_cost_at_ten_times_the_usual_size(build_model, usual_size):
    usual, large = (measure_compile_seconds(build_model(usual_size * factor)) for factor in (1, SIZE_FACTOR))
    assert large < MAX_COST_RATIO * usual


@pytest.mark.parametrize("class_count", [12, 13])
def test_concat_of_data_dependent_parts_on_both_sides_of_the_kernel_limit(class_count):
    assert_matches_onnxruntime(
        build_detector_postprocessing(class_count), {"x": generate_normal(200) / 9}, {"x": -abs(generate_normal(200))}
    )


def test_dynamic_dimensions_do_not_multiply_the_compile_cost_of_a_dilated_convolution():
    def build_convolution(shape):
        attributes = "group=2, strides=[2, 2, 2], dilations=[3, 3, 3], pads=[1, 2, 2, 2, 0, 2]"
        return parse_model(
            f"(float[{shape}] x) => (float[] y) {{ y = Conv<{attributes}>(x, w) }}", w=generate_normal(10, 32, 3, 3, 3)
        )

    static, dynamic = build_convolution("2, 64, 19, 20, 21"), build_convolution("n, 64, a, b, c")
    assert measure_compile_seconds(dynamic) < MAX_COST_RATIO * measure_compile_seconds(static)


def test_a_loop_that_reads_and_extends_sequences_takes_linear_time():
    model = compile_model("""(int64 count, seq(float[4]) items) => (float[] y) { empty = SequenceEmpty()
        all = Loop<body = step (int64 i, bool c, seq(float[]) before) => (bool d, seq(float[]) after) {
            d = Identity(c)  length = SequenceLength(before)  item = SequenceAt(items, length)
            after = SequenceInsert(before, item) }>(count, "", empty)
        y = ConcatFromSequence<axis=0, new_axis=1>(all) }""")

    def measure_loop(count):
        feeds = {"count": np.array(count), "items": list(generate_normal(count, 4))}
        np.testing.assert_array_equal(model.run(feeds)["y"], generate_normal(count, 4))
        return min(measure_cpu_seconds(lambda: model.run(feeds)) for _ in range(3))

    assert measure_loop(2000 * SIZE_FACTOR) < MAX_COST_RATIO * measure_loop(2000)
