"""QDQ fusion and the in-place KV cache, which every front end gets."""

import numpy as np
import pytest
from onnx_text import compile_model
from samples import assert_close, generate_normal
from tilery import te

REDUCTION_EXTENT, COLUMN_COUNT = 301, 5


def dequantize(quantized, zero_point, get_scale):
    return te.compute(
        quantized.shape, lambda i, j: (quantized[i, j].astype("int32") - zero_point).astype("float32") * get_scale(i, j)
    )


def compile_quantized_matmul(reduction_extent, zero_point, scale_axis):
    """The weights' scales run along `scale_axis` of their `[reduction_extent, columns]` matrix."""
    data = te.placeholder((te.var("rows"), reduction_extent), "uint8", name="data")
    weights = te.placeholder((reduction_extent, COLUMN_COUNT), "int8", name="weights")
    scales = te.placeholder((weights.shape[scale_axis],), name="scales")
    left = dequantize(data, zero_point, lambda i, j: 0.3)
    right, k = dequantize(weights, 0, lambda *indices: scales[indices[scale_axis]]), te.reduce_axis(reduction_extent)
    result = te.compute((data.shape[0], COLUMN_COUNT), lambda i, j: te.sum(left[i, k] * right[k, j], axis=k))
    return te.compile([data, weights, scales], {"result": result})


def test_a_matmul_of_dequantized_operands_is_exact():
    # Products this large cancel exactly in integers, and do not in float32.
    weights = np.resize(np.int8([127, -127]), (COLUMN_COUNT, REDUCTION_EXTENT))
    weights[:, -1] = np.arange(COLUMN_COUNT)
    weights[:, :-1] = np.sort(weights[:, :-1])
    scales = np.float32([0.7, 0.1, 3, 0.9, 1.1])
    feeds = {"data": np.full((2, REDUCTION_EXTENT), 255, np.uint8), "weights": weights.T, "scales": scales}
    expected = np.float32(252 * np.arange(COLUMN_COUNT)) * (np.float32(0.3) * scales)
    np.testing.assert_array_equal(compile_quantized_matmul(REDUCTION_EXTENT, 3, 1).run(feeds)["result"], [expected] * 2)


@pytest.mark.parametrize(
    ("depth", "zero_point", "scale_axis"),
    [(REDUCTION_EXTENT, 3, 0), (REDUCTION_EXTENT, -100_000, 1), (70_000, 0, 1)],
    ids=["scale varies within the sum", "zero point out of range", "sum overflows int32"],
)
def test_a_matmul_that_integers_cannot_compute_stays_float(depth, zero_point, scale_axis):
    data, weights = np.full((2, depth), 255, np.uint8), np.full((depth, COLUMN_COUNT), 127, np.int8)
    scales = 1 + abs(generate_normal(weights.shape[scale_axis]))
    actual = compile_quantized_matmul(depth, zero_point, scale_axis).run(
        {"data": data, "weights": weights, "scales": scales}
    )
    expected = (data - np.float64(zero_point)) * 0.3 @ (weights * np.expand_dims(scales, 1 - scale_axis).astype(float))
    np.testing.assert_allclose(actual["result"], expected, 1e-4)


@pytest.mark.parametrize(("group_count", "kernel_size"), [(1, 1), (1, 3), (2, 3), (8, 3)])
def test_a_convolution_with_per_channel_scales_is_exact(group_count, kernel_size):
    random = np.random.default_rng(group_count)
    weights = random.integers(-127, 128, (8, 8 // group_count, kernel_size, kernel_size), np.int8)
    data, scales = random.integers(0, 256, (1, 8, 6, 7), np.uint8), abs(generate_normal(8))
    options = f"<pads=[1, 1, 1, 1], group={group_count}>"
    model = compile_model(
        f"""(uint8[1, 8, 6, 7] data) => (float[] result, int32[] exact) <float scale = {{0.3}}, uint8 zero = {{9}}> {{
        x = DequantizeLinear(data, scale, zero)  w = DequantizeLinear<axis=0>(weights, scales)
        result = Conv{options}(x, w)  exact = ConvInteger{options}(data, weights, zero) }}""",
        weights=weights,
        scales=scales,
    )
    result, exact = model.run({"data": data}).values()
    np.testing.assert_array_equal(result, exact.astype(np.float32) * (np.float32(0.3) * scales)[:, None, None])


def compile_cache_update(present_length, factor):
    """`present` is `past` followed by `new` times `factor`, and `total` sums it over the sequence axis."""
    past_length, new_length = te.var("past_length"), te.var("new_length")
    past, new = te.placeholder((4, past_length, 32), name="past"), te.placeholder((4, new_length, 32), name="new")
    length = present_length(past_length, new_length)
    present = te.compute(
        (4, length, 32),
        lambda h, t, d: te.if_then_else(t < past_length, past[h, t, d], new[h, t - past_length, d] * factor),
    )
    k = te.reduce_axis(length)
    total = te.compute((4, 32), lambda h, d: te.sum(present[h, k, d], axis=k))
    return te.compile([past, new], {"total": total, "present": present})


@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_a_kv_cache_grows_in_place(factor):
    model = compile_cache_update(lambda past_length, new_length: past_length + new_length, factor)
    expected = past = np.zeros((4, 0, 32), np.float32)
    history = []
    for new in [generate_normal(4, 130, 32), *generate_normal(20, 4, 1, 32)]:
        total, past = model.run({"past": past, "new": new}).values()
        expected = np.concatenate([expected, new * np.float32(factor)], 1)
        assert_close(total, expected.sum(1))
        history.append((past, expected))
    assert len({present.ctypes.data for present, _ in history}) == 2, "the prompt's, and one with spare capacity"
    for present, expected in history:
        np.testing.assert_array_equal(present, expected)


def test_an_output_that_may_be_shorter_than_its_past_is_no_cache():
    model = compile_cache_update(lambda past_length, new_length: new_length, 1.0)
    past, new = generate_normal(4, 9, 32), generate_normal(4, 5, 32)
    np.testing.assert_array_equal(model.run({"past": past, "new": new})["present"], past[:, :5])


def test_a_kv_cache_grows_in_place_inside_a_branch():
    model = compile_model("""(bool has_past, float[4, p, 32] past, float[4, n, 32] new) => (float[4, ?, 32] present) {
        present = If(has_past) <
            then_branch = decode () => (float[4, ?, 32] joined) { joined = Concat<axis=1>(past, new) },
            else_branch = prefill () => (float[4, ?, 32] first) { first = Neg(new) }> }""")
    history, new = [generate_normal(4, 130, 32)], generate_normal(4, 1, 32)
    for _ in range(3):
        history.append(model.run({"has_past": np.array(True), "past": history[-1], "new": new})["present"])
    assert np.shares_memory(history[-2], history[-1])
    np.testing.assert_array_equal(history[-1], np.concatenate([history[0], new, new, new], 1))
