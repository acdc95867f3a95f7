"""Arrays on a GPU: DLPack in and out, and ONNX Runtime's interface to them."""

import ml_dtypes
import numpy as np
import pytest
import tilery
from gpus import Consumer, ForeignArray, Unversioned, Versioned, expect_calls, needs_gpu, needs_mock_driver
from gpus import check_driver_usage as check_driver_usage
from samples import ADD, generate_normal, serialize_model
from tilery import onnxruntime

pytestmark = needs_gpu

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
A, B = generate_normal(4, 3, seed=1), generate_normal(4, 3, seed=2)


@pytest.fixture(scope="module")
def add():
    return tilery.compile(ADD, device="cuda")


@pytest.mark.parametrize("is_versioned", [True, False])
def test_inputs_are_read_in_place_after_their_producers_work(add, is_versioned):
    a, b = ForeignArray(A, is_versioned=is_versioned), ForeignArray(B, is_read_only=True)
    with expect_calls(cuMemcpyHtoDAsync_v2=0, cuMemcpyDtoDAsync_v2=0, cuMemcpyDtoHAsync_v2=0):
        y = add.run({"a": a, "b": b})["y"]
    assert (type(y), y.shape, y.dtype, y.device) == (tilery.DeviceArray, (4, 3), np.float32, "cuda:0")
    np.testing.assert_array_equal(y, A + B)


@needs_mock_driver
def test_mock_driver_detects_missing_synchronization():
    class UnsynchronizedArray(ForeignArray):
        def __dlpack__(self, *, stream, **newer):
            return super().__dlpack__(stream=self.stream, **newer)

    assert np.isnan(tilery.to_device(UnsynchronizedArray(A), "cpu")).all()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.reshape(-1)[1:13].reshape(4, 3),
        lambda x: x[:3, :4].T,
        lambda x: x[::-2, 1::3],
        lambda x: np.broadcast_to(x[1, :3], (4, 3)),
    ],
    ids=["misaligned", "transposed", "reversed", "broadcast"],
)
def test_inputs_may_have_any_layout(add, view):
    base = generate_normal(8, 10)
    np.testing.assert_array_equal(add.run({"a": ForeignArray(base, view), "b": B})["y"].numpy(), view(base) + B)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int64, np.float16, ml_dtypes.bfloat16, np.float64])
def test_dlpack_supports_every_dtype(dtype):
    x = np.arange(6).astype(dtype)
    np.testing.assert_array_equal(tilery.to_device(ForeignArray(x), "cpu"), x, strict=True)


def test_unreadable_input_is_rejected(add):
    with pytest.raises(tilery.InputError, match=r'"a" cannot be read by DLPack: its type.*unsupported'):
        add.run({"a": ForeignArray(A.astype(np.complex64)), "b": B})

    class NonExportableArray(ForeignArray):
        def __dlpack__(self, **keywords):
            raise BufferError("it needs a gradient")

    with pytest.raises(tilery.InputError, match='"a" cannot be read by DLPack: it needs a gradient'):
        add.run({"a": NonExportableArray(A), "b": B})


@pytest.mark.parametrize("kind", [Versioned, Unversioned])
def test_an_outputs_memory_is_not_reused_under_a_consumers_queued_work(add, kind):
    b = tilery.to_device(B, "cuda")
    consumers = [Consumer(add.run({"a": A + iteration, "b": b})["y"], kind) for iteration in range(40)]
    for iteration, consumer in enumerate(consumers):
        np.testing.assert_array_equal(consumer.numpy(), A + iteration + B)
    assert len({consumer.address for consumer in consumers}) < 25


def test_exports_share_memory_unless_a_copy_is_asked_for():
    x = tilery.to_device(A, "cuda")
    shared, copied = Consumer(x), Consumer(x, copy=True)
    assert shared.address == x.data_ptr() == x.__cuda_array_interface__["data"][0] != copied.address
    np.testing.assert_array_equal(copied.numpy(), A)
    np.testing.assert_array_equal(shared.numpy(), A)
    x.__dlpack__()  # a capsule that nobody takes
    with pytest.raises(BufferError, match="it is on cuda:0"):
        x.__dlpack__(dl_device=(1, 0), copy=False)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), A)


def test_outputs_share_memory_with_nothing():
    text = """g (float[4, 3] x) => (float[4, 3] x, float[4, 3] y, float[12] z, float[1] c, int64[2] s)
        <int64[1] flat = {12}, float[1] c = {7}> { y = Neg(x) z = Reshape(y, flat) s = Shape(x) }"""
    x = tilery.to_device(A, "cuda")
    outputs = tilery.compile(serialize_model(text), device="cuda").run({"x": x}).values()
    assert len({array.data_ptr() for array in [x, *outputs]}) == 6
    for actual, expected in zip(outputs, [A, -A, -A.ravel(), [7], [4, 3]], strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected)


def test_outputs_are_placed_on_requested_device(add):
    assert isinstance(add.run({"a": A, "b": B}, output_device="cuda")["y"], tilery.DeviceArray)
    assert isinstance(add.run({"a": ForeignArray(A), "b": B}, output_device="cpu")["y"], np.ndarray)
    add.run({"a": ForeignArray(A), "b": B}, out={"y": (on_host := np.zeros_like(A))})
    np.testing.assert_array_equal(on_host, A + B)
    for skip in 0, 1:
        out = ForeignArray(np.zeros(13, np.float32), lambda base, skip=skip: base[skip:][:12].reshape(4, 3))
        with expect_calls(cuMemcpyDtoDAsync_v2=skip):
            assert add.run({"a": A, "b": B}, out={"y": out})["y"] is out
        np.testing.assert_array_equal(out.numpy(), A + B)
    state = ForeignArray(A)
    add.run({"a": state, "b": state}, out={"y": state})
    np.testing.assert_array_equal(state.numpy(), 2 * A)
    with pytest.raises(tilery.InputError, match="needs a writeable"):
        add.run({"a": A, "b": B}, out={"y": ForeignArray(A, is_read_only=True)})
    with pytest.raises(tilery.RunError, match="too large for its 24 bytes"):
        add.run({"a": A, "b": B}, out={"y": ForeignArray(generate_normal(2, 3))})


def test_the_cuda_provider_selects_the_gpu():
    assert (onnxruntime.get_available_providers(), onnxruntime.get_device()) == ([CUDA, CPU], "GPU")
    session = tilery.InferenceSession(ADD, providers=[(CUDA, {"device_id": "0"}), CPU])
    assert (session.get_providers(), session.model.device) == ([CUDA, CPU], "cuda:0")
    np.testing.assert_array_equal(session.run(None, {"a": A, "b": B})[0], A + B, strict=True)
    session.set_providers([CPU, CUDA])
    assert (session.get_providers(), session.model.device) == ([CPU], "cpu")
    with pytest.raises(tilery.UnsupportedError, match="there is no device cuda:99"):
        tilery.InferenceSession(ADD, providers=[CUDA, CPU], provider_options=[{"device_id": 99}, {}])


def test_io_binding_supports_device_memory():
    session, value = tilery.InferenceSession(ADD, providers=[CUDA]), onnxruntime.OrtValue
    a, b = value.ortvalue_from_numpy(A, "cuda"), value.ortvalue_from_shape_and_type([4, 3], np.float32, "cuda")
    b.update_inplace(B)
    assert isinstance(session.run(None, {"a": a, "b": b})[0], np.ndarray)
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", a)
    binding.bind_input("b", "cuda", 0, np.float32, [4, 3], b.data_ptr())
    for device in "cuda", "cpu":
        binding.bind_output("y", device)
        session.run_with_iobinding(binding)
        assert binding.get_outputs()[0].device_name() == device
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], A + B)
    binding.bind_output("y", "cuda", 0, np.float32, [4, 3], a.data_ptr())
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(a.numpy(), A + B)
    with pytest.raises(tilery.InputError, match="is not a valid address on cuda:0"):
        binding.bind_input("b", "cuda", 0, np.float32, [4, 3], B.ctypes.data)


def test_ortvalue_from_dlpack_shares_device_memory():
    producer = ForeignArray(A, is_versioned=False)
    value = onnxruntime.OrtValue.from_dlpack(producer)
    assert (value.device_name(), value.data_ptr(), value.shape()) == ("cuda", producer.address, [4, 3])
    session = tilery.InferenceSession(ADD, providers=[CUDA])
    np.testing.assert_array_equal(session.run(None, {"a": value, "b": B})[0], A + B, strict=True)
    value.update_inplace(onnxruntime.OrtValue.ortvalue_from_numpy(B, "cuda"))
    np.testing.assert_equal([value.numpy(), producer.numpy()], [B, B])
