"""Symbolic sizes, the variants that calls need, and control flow."""

import numpy as np
import pytest
import tilery
from onnx_text import assert_matches_onnxruntime, compile_model, generate_normal, parse_model


def test_shape_arithmetic_in_any_type_needs_one_compilation():
    model = parse_model("""(float[b, n, 6] x, float[b, n] mask) => (float[?, ?, ?] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, float half = {0.5}, int32[1] rest = {-1}> {
        shape = Shape(x)  narrow = Cast<to=6>(shape)  real = Cast<to=1>(shape)
        batch = Slice(narrow, zero, one)  width = Gather(real, two)  halved = Mul(width, half)
        last = Cast<to=6>(halved)  joined = Concat<axis=0>(batch, rest, last)  new_shape = Cast<to=7>(joined)
        column = Unsqueeze(mask, two)  masked = Mul(x, column)  y = Reshape(masked, new_shape) }""")
    calls = [
        {"x": generate_normal(b, n, 6), "mask": generate_normal(b, n)} for b, n in [(2, 5), (1, 1), (3, 1), (1, 7)]
    ]
    assert assert_matches_onnxruntime(model, *calls).compilations == 1


def test_a_call_that_breaks_an_assumption_gets_another_variant():
    model = parse_model("(float[n, 3] a, float[n, 3] b) => (float[?, 3] y) { y = Sub(a, b) }")
    calls = [
        {"a": generate_normal(m, 3), "b": generate_normal(n, 3)}
        for m, n in [(4, 4), (1, 5), (1, 2), (6, 1), (0, 1), (2, 2)]
    ]
    ours = assert_matches_onnxruntime(model, *calls)
    assert ours.compilations == 3
    with pytest.raises(tilery.InputError, match=r'\(Sub\).*do not broadcast.*input "a"\) is 2.*input "b"\) is 3'):
        ours.run({"a": generate_normal(2, 3), "b": generate_normal(3, 3)})


def test_failed_size_speculation_recompiles():
    model = parse_model("(float[4] a, float[4] b) => (int64[1, ?] y) { i = NonZero(a)  j = NonZero(b)  y = Add(i, j) }")
    rows = [([1, 0, 1, 0], [0, 1, 0, 1]), ([1, 1, 1, 0], [0, 0, 0, 1]), ([0, 0, 1, 0], [0, 0, 0, 0])]
    ours = assert_matches_onnxruntime(model, *({"a": np.float32(a), "b": np.float32(b)} for a, b in rows))
    with pytest.raises(tilery.RunError, match="do not broadcast"):
        ours.run({"a": np.float32([1, 1, 1, 0]), "b": np.float32([1, 1, 0, 0])})


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ("y, i = TopK(x, v)", [[0], [2], [5]]),
        ("y = Reshape(x, v)", [[0, -1], [-1, 5], [2, 15]]),
        ("y = Tile(x, v)", [[1, 2], [0, 1], [3, 1]]),
        ("y = Pad(x, v)", [[1, 0, 0, 2], [-1, 2, 1, -3]]),
        ("s, e = Split<num_outputs=2>(v)  y = Slice(x, s, e)", [[1, 4], [-2, 99], [4, 2], [-99, -1]]),
    ],
)
def test_inputs_that_only_set_sizes_do_not_recompile(body, values):
    model = parse_model(f"(float[6, 5] x, int64[{len(values[0])}] v) => (float[?, ?] y) {{ {body} }}")
    assert (
        assert_matches_onnxruntime(
            model, *({"x": generate_normal(6, 5), "v": np.int64(v)} for v in values)
        ).compilations
        == 1
    )


def test_axes_and_ranks_are_taken_from_the_call():
    model = parse_model("(float[] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims=0>(x, axes) }")
    calls = [((2, 3), 0), ((4, 5), 0), ((4, 5), 1), ((2, 3, 4), 1), ((1, 1), 0)]
    assert (
        assert_matches_onnxruntime(
            model, *({"x": generate_normal(*shape), "axes": np.int64([a])} for shape, a in calls)
        ).compilations
        == 3
    )


def test_specialized_input_may_have_dynamic_shape():
    model = parse_model(
        """(float[2, 3] x, int64[n] listed) => (float[] y) <int64[1] last = {-1}> {
        axes = Gather(listed, last)  y = ReduceMax(x, axes) }"""
    )
    assert_matches_onnxruntime(
        model, *({"x": generate_normal(2, 3), "listed": np.int64(listed)} for listed in [[1, 0], [0, 0, 1]])
    )


def test_a_decoder_runs_from_an_empty_past_on_one_compilation():
    model = parse_model(
        """(float[b, s, 8] x, float[b, p, 8] past, float[b, t] mask) => (float[?, ?, 8] y, float[?, ?, 8] present)
        <int64 one = {1}, int64[1] middle = {1}> {
        before = Shape(past)  start = Gather(before, one)  now = Shape(x)  count = Gather(now, one)
        end = Add(start, count)  positions = Range(start, end, one)  placed = Gather(table, positions)
        queries = Add(x, placed)  present = Concat<axis=1>(past, queries)  keys = Transpose<perm=[0, 2, 1]>(present)
        scores = MatMul(queries, keys)  bias = Unsqueeze(mask, middle)  masked = Add(scores, bias)
        weights = Softmax(masked)  mixed = MatMul(weights, present)  y = Reshape(mixed, now) }""",
        table=generate_normal(32, 8),
    )
    calls = [
        {"x": generate_normal(1, s, 8), "past": generate_normal(1, p, 8), "mask": generate_normal(1, p + s)}
        for p, s in [(0, 5), (5, 1), (0, 1)]
    ]
    assert assert_matches_onnxruntime(model, *calls).compilations == 1


def test_an_initializer_can_be_overridden():
    model = parse_model("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=np.float32([2, 3]))
    assert_matches_onnxruntime(
        model, {"x": generate_normal(2)}, {"x": generate_normal(2), "w": np.float32([5, 7])}, {"x": generate_normal(2)}
    )


def test_branches_may_give_different_ranks():
    model = parse_model("""(float[a, b] x, bool flat) => (float[] y) <int64[1] all = {-1}> {
        y = If(flat) <then_branch = t () => (float[] r) { r = Reshape(x, all) },
                      else_branch = e () => (float[] r) { r = Transpose(x) }> }""")
    assert_matches_onnxruntime(
        model, *({"x": generate_normal(2, 3), "flat": np.array(flat)} for flat in [True, False, True])
    )


def test_small_model_branching_on_sizes_specializes_first_call():
    model = parse_model("""(float[a, b] x) => (float[] y) <int64 one = {1}, int64[1] all = {-1}> {
        count = Size(x)  single = Equal(count, one)
        y = If(single) <then_branch = t () => (float[] r) { r = Reshape(x, all) },
                        else_branch = e () => (float[] r) { r = Transpose(x) }> }""")
    calls = [{"x": generate_normal(*shape)} for shape in [(2, 3), (2, 3), (4, 3), (5, 7), (2, 3)]]
    assert assert_matches_onnxruntime(model, *calls).compilations == 2


def test_branch_with_shape_mismatch_fails_only_when_taken():
    model = compile_model("""(float[n] x, bool pair) => (float[?] y) <float[2] two = {1, 2}> {
        y = If(pair) <then_branch = t () => (float[?] r) { r = Add(x, two) },
                      else_branch = e () => (float[?] r) { r = Neg(x) }> }""")
    assert model.run({"x": np.float32([1, 2, 3]), "pair": np.array(False)})["y"].tolist() == [-1, -2, -3]
    with pytest.raises(tilery.Error, match="do not broadcast"):
        model.run({"x": np.float32([1, 2, 3]), "pair": np.array(True)})
    assert model.run({"x": np.float32([5, 5]), "pair": np.array(True)})["y"].tolist() == [6, 7]
    assert model.run({"x": np.float32([5]), "pair": np.array(True)})["y"].tolist() == [6, 7]


def test_loop_supports_growing_state_and_early_exit():
    model = parse_model("""(float[n, 2] x, int64 most) => (float[?, 2] grown, float[?] totals)
        <float limit = {40}, bool start = {1}> {
        step = Abs(x)
        grown, totals = Loop(most, start, step) <body = b (int64 i, bool c, float[?, 2] so_far)
            => (bool on, float[?, 2] more, float total) {
            more = Concat<axis=0>(so_far, step)  total = ReduceSum<keepdims=0>(more)  on = Less(total, limit) }> }""")
    calls = [{"x": generate_normal(n, 2), "most": np.array(trip_count)} for n, trip_count in [(3, 2), (1, 0), (5, 100)]]
    assert assert_matches_onnxruntime(model, *calls).compilations == 1


def test_nested_subgraphs_see_outer_values():
    model = parse_model("""(float[t, 3] x, float[3] w) => (float[3] last, float[3, ?] all) <float zero = {0}> {
        scaled = Tanh(w)
        last, all = Scan<num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
            body = b (float[3] state, float[3] row) => (float[3] next, float[3] seen) {
                total = ReduceSum<keepdims=0>(row)  rises = Greater(total, zero)
                next = If(rises) <then_branch = t () => (float[3] r) { r = Add(state, scaled) },
                                  else_branch = e () => (float[3] r) { r = Mul(row, w) }>
                seen = Identity(next) }>(w, x) }""")
    assert_matches_onnxruntime(model, *({"x": generate_normal(steps, 3), "w": generate_normal(3)} for steps in [1, 6]))


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("RNN", 1, 'activations=["Relu", "LeakyRelu"], activation_alpha=[0.2]'),
        ("GRU", 3, "linear_before_reset=1"),
        ("GRU", 3, "clip=0.7"),
        ("LSTM", 4, "clip=0.7"),
        ("LSTM", 4, "input_forget=1"),
    ],
)
def test_bidirectional_rnns_support_sequence_lengths(operator, gates, attributes):
    model = parse_model(
        f"""(float[t, b, 3] x, int32[b] lengths, float[2, b, 5] h) => (float[?, 2, ?, 5] y, float[2, ?, 5] last) {{
        y, last = {operator}<direction="bidirectional", hidden_size=5, {attributes}>(x, w, r, bias, lengths, h) }}""",
        w=generate_normal(2, 5 * gates, 3),
        r=generate_normal(2, 5 * gates, 5) / 2,
        bias=generate_normal(2, 10 * gates),
    )
    calls = [
        {"x": generate_normal(max(n), len(n), 3), "lengths": np.int32(n), "h": generate_normal(2, len(n), 5)}
        for n in [[4, 1, 6], [1]]
    ]
    assert assert_matches_onnxruntime(model, *calls, tolerance=1e-4).compilations == 1


@pytest.mark.parametrize("length", ["n", "5"])
def test_sequences_support_static_and_dynamic_length(length):
    model = parse_model(f"""(float[{length}, 3] x) => (float[?, ?] y, int64 count)
        <int64 two = {{2}}, int64 back = {{-2}}> {{ parts = SplitToSequence(x, two)
        moved = SequenceAt(parts, back)  fewer = SequenceErase(parts, back)  again = SequenceInsert(fewer, moved)
        y = ConcatFromSequence<axis=0>(again)  count = SequenceLength(fewer) }}""")
    assert_matches_onnxruntime(model, {"x": generate_normal(5, 3)})
