"""Operators that run as host steps, on seeded inputs that reach each of their algorithms."""

import ml_dtypes
import numpy as np
import pytest
import tilery
from onnx_text import assert_matches_onnxruntime, compile_model, generate_normal, parse_model

TYPE_NAMES = {
    np.int8: "int8",
    np.uint16: "uint16",
    np.int32: "int32",
    np.uint32: "uint32",
    np.int64: "int64",
    np.float16: "float16",
    ml_dtypes.bfloat16: "bfloat16",
    np.float32: "float",
    np.float64: "double",
}


def draw_with_ties(shape, dtype):
    """Includes the extreme values of `dtype`, and for floats NaN and both zeros."""
    rng = np.random.default_rng(shape)
    if np.issubdtype(dtype, np.integer):
        special_values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0], dtype)
    else:
        special_values = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], dtype)
    return np.where(
        rng.random(shape) < 0.1, rng.choice(special_values, shape), rng.integers(-99, 99, shape).astype(dtype)
    )


def compute_ranks(x):
    """Integers that order as `x` does, with NaN last."""
    return np.unique(x if np.issubdtype(x.dtype, np.integer) else x.astype(float), return_inverse=True)[1].reshape(
        x.shape
    )


@pytest.mark.parametrize("dtype", TYPE_NAMES)
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_equals_a_stable_sort(dtype, largest):
    name = TYPE_NAMES[dtype]
    model = compile_model(f"""({name}[a, b, c] x, int64[1] k) => ({name}[] y, int64[] indices) {{
        y, indices = TopK<axis=1, largest={largest}>(x, k) }}""")
    cases = [((900, 64, 1), 2), ((40, 9, 1), 9), ((3, 5000, 1), 7), ((2, 700, 3), 300), ((5, 20, 4), 3), ((2, 4, 1), 0)]
    for shape, k in cases:
        x = draw_with_ties(shape, dtype)
        expected = np.argsort(compute_ranks(x) * (1 - 2 * largest), axis=1, kind="stable")[:, :k]
        results = model.run({"x": x, "k": np.int64([k])})
        np.testing.assert_array_equal(results["indices"], expected, strict=True)
        assert results["y"].tobytes() == np.take_along_axis(x, expected, 1).tobytes()


@pytest.mark.parametrize("dtype", TYPE_NAMES)
def test_unique_and_non_zero_equal_numpy(dtype):
    name = TYPE_NAMES[dtype]
    model = compile_model(f"""({name}[a, b, c] x)
        => ({name}[] y, int64[] firsts, int64[] inverse, int64[] counts, int64[] z) {{
        y, firsts, inverse, counts = Unique(x)  z = NonZero(x) }}""")
    for shape in (3, 1, 11), (1, 1, 64), (7, 301, 131), (0, 2, 2):
        x = draw_with_ties(shape, dtype)
        y, *actual, non_zero = model.run({"x": x}).values()
        _, *expected = np.unique(compute_ranks(x).ravel(), return_index=True, return_inverse=True, return_counts=True)
        for actual_list, expected_list in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(actual_list, expected_list)
        assert y.tobytes() == x.ravel()[expected[0]].tobytes()
        np.testing.assert_array_equal(non_zero, np.nonzero(x != 0))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_slices_equal_onnxruntime(axis, is_sorted):
    model = parse_model(f"""(float[a, b, c] x) => (float[] y, int64[] firsts, int64[] inverse, int64[] counts) {{
        y, firsts, inverse, counts = Unique<axis={axis}, sorted={is_sorted}>(x) }}""")
    assert_matches_onnxruntime(model, {"x": np.moveaxis(np.sign(generate_normal(50, 2, 2)), 0, axis).copy()})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_compress_equals_numpy(axis):
    model = compile_model(f"(float[a, b, c] x, bool[n] mask) => (float[] y) {{ y = Compress<axis={axis}>(x, mask) }}")
    for shape in (5, 4, 3), (70, 900, 2), (3, 0, 2):
        x, mask = generate_normal(*shape), generate_normal(shape[axis])[1:] > 0
        np.testing.assert_array_equal(model.run({"x": x, "mask": mask})["y"], x.compress(mask, axis), strict=True)
    # As in ONNX Runtime, entries past the end of the axis select nothing.
    x = generate_normal(2, 2, 2)
    np.testing.assert_array_equal(model.run({"x": x, "mask": np.ones(3, bool)})["y"], x, strict=True)


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression_equals_onnxruntime(centered):
    model = parse_model(f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] limit, float[1] overlap,
        float[1] threshold) => (int64[] y) {{
        y = NonMaxSuppression<center_point_box={centered}>(boxes, scores, limit, overlap, threshold) }}""")
    rng, calls = np.random.default_rng(centered), []
    for box_count, extent, limit, overlap in (
        (7, 9, 3, 0.5),
        (2000, 500, 2000, 0.3),
        (2000, 5, 40, 0.1),
        (900, 300, 900, 0),
    ):
        corners, sizes = rng.random((2, box_count, 2)) * extent, rng.exponential(20, (2, box_count, 2))
        sizes[:, ::50] = 0
        boxes = np.concatenate([corners, sizes if centered else corners - sizes], -1).astype(np.float32)
        limits = {"limit": np.int64([limit]), "overlap": np.float32([overlap]), "threshold": np.float32([-1])}
        calls.append({"boxes": boxes, "scores": generate_normal(2, 3, box_count), **limits})
    assert_matches_onnxruntime(model, *calls)


def define_roi_align(attributes, type_name="float"):
    return f"""({type_name}[b, c, h, w] x, {type_name}[n, 4] regions, int64[n] batch) => ({type_name}[] y) {{
        y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5, {attributes}>(x, regions, batch) }}"""


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
def test_roi_align_host_step_equals_the_float64_kernel(mode, sampling_ratio, transformation):
    attributes = f'mode="{mode}", sampling_ratio={sampling_ratio}, coordinate_transformation_mode="{transformation}"'
    host, kernel = (compile_model(define_roi_align(attributes, name)) for name in ("float", "double"))
    rng = np.random.default_rng(0)
    for shape, region_count in ((2, 37, 9, 11), 60), ((2, 3, 40, 50), 3), ((2, 16, 1, 1), 5), ((2, 2, 4, 4), 0):
        corners = rng.uniform(-6, 2 * shape[2], (region_count, 2))
        regions = np.float32(np.hstack([corners, corners + rng.uniform(-2, 20, (region_count, 2))]))
        x, batch = generate_normal(*shape), rng.integers(0, 2, region_count)
        expected = kernel.run({"x": np.float64(x), "regions": np.float64(regions), "batch": batch})["y"]
        np.testing.assert_allclose(host.run({"x": x, "regions": regions, "batch": batch})["y"], expected, atol=1e-4)


@pytest.mark.parametrize(("end", "batch_index", "message"), [(4, 1, "batch index"), (np.inf, 0, "samples per bin")])
def test_roi_align_refuses_an_invalid_region(end, batch_index, message):
    feeds = {
        "x": generate_normal(1, 2, 4, 4),
        "regions": np.float32([[0, 0, end, end]]),
        "batch": np.int64([batch_index]),
    }
    with pytest.raises(tilery.Error, match=message):
        compile_model(define_roi_align("sampling_ratio=0")).run(feeds)


def test_an_edit_does_not_change_a_sequence_that_is_read_later():
    model = parse_model("""(seq(float[2]) original, float[2] x) => (float[] a, float[] b, float[] c) {
        longer = SequenceInsert(original, x)  shorter = SequenceErase(original)
        a = ConcatFromSequence<axis=0>(longer)  b = ConcatFromSequence<axis=0>(shorter)
        c = ConcatFromSequence<axis=0>(original) }""")
    assert_matches_onnxruntime(model, {"original": list(generate_normal(3, 2)), "x": generate_normal(2)})
