"""DFT and STFT, and the phase of their results."""

import numpy as np
import pytest
from onnx_text import compile_model, generate_normal

# What PyTorch exports for `angle`.
ANGLE = """
    slope = Div(imaginary, real)  arctangent = Atan(slope)  upper = Add(arctangent, pi)  lower = Sub(arctangent, pi)
    is_upper = Greater(imaginary, zero)  is_left = Less(real, zero)
    left = Where(is_upper, upper, lower)  phase = Where(is_left, left, arctangent)"""
ANGLE_CONSTANTS = {"pi": np.float32(np.pi), "zero": np.float32(0)}


def to_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def assert_close_in_norm(actual, expected):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("part_count", [1, 2])
@pytest.mark.parametrize("inverse", [0, 1])
def test_dynamic_lengths_equal_numpy(part_count, inverse):
    """A quadratic transform of the longest signal would take hours."""
    model = compile_model(f"(float[b, n, {part_count}] x) => (float[] y) {{ y = DFT<inverse={inverse}>(x) }}")
    for shape in (3, 1), (3, 20), (500, 37), (2, 1024), (0, 8), (1, 200_003):
        x = generate_normal(*shape, part_count)
        expected = (np.fft.ifft if inverse else np.fft.fft)(to_complex(np.float64(x)))
        assert_close_in_norm(to_complex(model.run({"x": x})["y"]), expected)


@pytest.mark.parametrize("length", [20, 64, 74, 400, 100_003, "n"])
def test_a_real_signal_has_real_first_and_middle_bins_and_round_trips(length):
    model = compile_model(f"""(float[2, {length}, 1] x, int64 length) => (float[] spectrum, float[] y) {{
        spectrum = DFT<onesided=1>(x)  y = DFT<onesided=1, inverse=1>(spectrum, length) }}""")
    x = generate_normal(2, 30 if length == "n" else length, 1)
    spectrum, y = model.run({"x": x, "length": np.array(x.shape[1])}).values()
    assert_close_in_norm(to_complex(spectrum), np.fft.rfft(np.float64(x[..., 0])))
    assert not spectrum[:, [0] if x.shape[1] % 2 else [0, -1], 1].any()
    assert_close_in_norm(y, x)


@pytest.mark.parametrize("length", [16, 20, 74, 400])
def test_an_exported_angle_of_a_spectrum_equals_atan2(length):
    text = f"""(float[4, 1000, 1] x) => (float[] phase, float[] real, float[] imaginary)
        <int64 step = {{50}}, int64 length = {{{length}}}, int64 first = {{0}}, int64 second = {{1}}> {{
        spectrum = STFT(x, step, , length)  transposed = Transpose<perm=[0, 2, 1, 3]>(spectrum)
        real = Gather<axis=3>(transposed, first)  imaginary = Gather<axis=3>(transposed, second)  {ANGLE} }}"""
    x = np.stack(
        [
            generate_normal(1000, 1),
            generate_normal(1000, 1) / 100 - 1,
            np.full((1000, 1), -1, "f"),
            np.zeros((1000, 1), "f"),
        ]
    )
    phase, real, imaginary = compile_model(text, **ANGLE_CONSTANTS).run({"x": x}).values()
    # Adding zero turns a negative zero into a positive one.
    np.testing.assert_allclose(phase, np.arctan2(imaginary + 0, real + 0), atol=1e-5)
    assert (phase[1:3, 0] == np.float32(np.pi)).all()


def test_the_same_subgraph_on_other_data_keeps_its_onnx_meaning():
    model = compile_model(f"(float[1] real, float[1] imaginary) => (float[] phase) {{ {ANGLE} }}", **ANGLE_CONSTANTS)
    assert model.run({"real": np.float32([-1]), "imaginary": np.float32([0])})["phase"] == np.float32(-np.pi)
