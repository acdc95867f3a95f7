"""Calls that ONNX Runtime accepts, compared with ONNX Runtime."""

import queue
import threading
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as reference
import pytest
import tilery
import tilery.onnxruntime as ort
from samples import generate_normal, parse_model, run_python

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
SCALE = parse_model("g (float[2] x, float scale) => (float[2] y, float z) { y = Mul(x, scale) z = Neg(scale) }")
SCALE_BYTES = SCALE.SerializeToString()
FEEDS = {"x": np.float32([1, 2]), "scale": np.array(3, np.float32)}
MATMUL = parse_model("g (float[n, 64] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=generate_normal(64, 8))

for_both_engines = pytest.mark.parametrize("engine", [ort, reference], ids=["tilery", "onnxruntime"])


def assert_outputs_equal(actual_outputs, expected_outputs):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_scalar_input_accepts_any_shape(tmp_path):
    onnx.save(SCALE, tmp_path / "model.onnx")
    reference_session = reference.InferenceSession(SCALE_BYTES)
    for source in (SCALE_BYTES, tmp_path / "model.onnx"):
        session = ort.InferenceSession(source)
        for scale in (np.float32([3]), np.float32([[3]]), np.float32([3, 4]), [3.0], FEEDS["scale"]):
            feeds = FEEDS | {"scale": scale}
            assert_outputs_equal(session.run(None, feeds), reference_session.run(None, feeds))
        assert [x.shape for x in session.get_inputs()] == [[2], []]
        with pytest.raises(tilery.InputError, match='"x"'):
            session.run(None, {"x": np.float32([[1, 2]]), "scale": np.float32([3])})


@for_both_engines
def test_scalar_condition_bound_as_vector(engine):
    model = parse_model("""g (int64 rate, float[2] x) => (float[2] y) <int64 high_rate = {16000}> {
        is_high = Equal(rate, high_rate)
        y = If(is_high) <then_branch = a () => (float[2] p) { p = Neg(x) },
                         else_branch = b () => (float[2] q) { q = Abs(x) }>
    }""")
    session = engine.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    binding.bind_ortvalue_input("rate", engine.OrtValue.ortvalue_from_numpy(np.int64([16000])))
    binding.bind_cpu_input("x", FEEDS["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_outputs_equal(binding.copy_outputs_to_cpu(), [-FEEDS["x"]])


def test_scalar_fed_as_vector_with_external_data(tmp_path):
    weights = generate_normal(512)
    model = parse_model("g (float scale) => (float[512] y) { y = Mul(w, scale) }", w=weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    outputs = ort.InferenceSession(tmp_path / "model.onnx").run(None, {"scale": np.float32([2])})
    assert_outputs_equal(outputs, [2 * weights])


@for_both_engines
def test_microsoft_opset_import_may_be_missing(engine):
    model = parse_model("g (float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }")
    del model.opset_import[1:]
    outputs = engine.InferenceSession(model.SerializeToString()).run(None, {"x": np.float32([0, 10])})
    assert_outputs_equal(outputs, [np.float32([0, 10])])


@pytest.mark.parametrize(
    ("keywords", "warning"),
    [
        ({"provider": [CPU]}, "ignored: provider"),
        ({"providers": {CPU}}, "providers must be a list"),
        ({"providers": [None]}, "one is None"),
        ({"providers": [CPU], "provider_options": {"device_id": 0}}, "provider_options must be a list"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "of length 1"),
    ],
)
def test_malformed_session_arguments_warn(keywords, warning):
    with pytest.warns(UserWarning, match=warning):
        session = ort.InferenceSession(SCALE_BYTES, **keywords)
    assert session.get_providers() == reference.InferenceSession(SCALE_BYTES, **keywords).get_providers() == [CPU]


@pytest.mark.filterwarnings("error")
def test_providers_accepts_a_string():
    assert ort.InferenceSession(SCALE_BYTES, providers=CPU).get_providers() == [CPU]


@for_both_engines
@pytest.mark.parametrize("enable_fallback", ["0", 0, False])
def test_enable_fallback_is_parsed_as_an_integer(engine, enable_fallback):
    with pytest.raises(ValueError, match="providers"):
        engine.InferenceSession(SCALE_BYTES, providers=[None], enable_fallback=enable_fallback)


def test_user_compute_stream_is_rejected_unless_default(monkeypatch):
    monkeypatch.setattr(tilery._native, "check_device", lambda device: None)
    options = ort.SessionOptions()
    options.add_provider(CUDA, {"user_compute_stream": "4096"})
    for keywords in ({"providers": [(CUDA, {"user_compute_stream": 4096})]}, {"sess_options": options}):
        with pytest.raises(tilery.UnsupportedError, match="user_compute_stream=4096"):
            ort.InferenceSession(SCALE_BYTES, **keywords)
    assert ort._providers.select_provider([CUDA], [{"user_compute_stream": "0"}], False) == ("cuda:0", "fp32")


@for_both_engines
def test_missing_config_entry_raises_runtime_error(engine):
    with pytest.raises(RuntimeError, match="absent"):
        engine.RunOptions().get_run_config_entry("absent")


@for_both_engines
def test_run_async_passes_outputs_or_an_error_to_the_callback(engine):
    options, calls = engine.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = engine.InferenceSession(SCALE_BYTES, options)

    def record_call(*arguments):
        calls.put((*arguments, threading.get_ident()))

    session.run_async(["y"], FEEDS, record_call, "first")
    outputs, user_data, message, thread_id = calls.get(timeout=60)
    assert_outputs_equal(outputs, [np.float32([3, 6])])
    assert (user_data, message) == ("first", "") and thread_id != threading.get_ident()

    invalid_feeds = FEEDS | {"x": np.float32([1, 2, 3])}
    session.run_async(None, invalid_feeds, record_call, "second")
    outputs, user_data, message, _ = calls.get(timeout=60)
    assert (outputs, user_data) == ([], "second") and "input" in message

    with pytest.raises(ValueError, match="scale"):
        session.run_async(None, {"x": FEEDS["x"]}, record_call, None)


@for_both_engines
def test_session_without_profile_or_tuning_results(engine):
    session = engine.InferenceSession(SCALE_BYTES)
    session.set_tuning_results([])
    session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"})
    assert (session.get_tuning_results(), session.get_profiling_start_time_ns()) == ([], 0)
    assert session.create_ortvalue_from_shape_and_type([2, 3], np.int16, "cpu").tensor_size_in_bytes() == 12
    assert engine.get_version_string() == engine.__version__


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_from_dlpack_metadata_matches_onnxruntime(dtype, shape):
    array = np.ones(shape, dtype)
    actual, expected = ort.OrtValue.from_dlpack(array), reference.OrtValue.ortvalue_from_numpy(array)
    for method in ("shape", "data_type", "element_type", "tensor_size_in_bytes", "is_tensor", "is_sparse_tensor"):
        assert getattr(actual, method)() == getattr(expected, method)(), method
    np.testing.assert_array_equal(actual.numpy(), array, strict=True)


@pytest.mark.parametrize("use_capsule", [False, True])
def test_from_dlpack_shares_memory_until_the_last_view_is_deleted(use_capsule):
    array = np.float32([1, 2])
    array_reference = weakref.ref(array)
    value = ort.OrtValue.from_dlpack(array.__dlpack__() if use_capsule else array)
    value.update_inplace(np.float32([3, 4]))
    assert array.tolist() == [3, 4]
    view = value.numpy()
    del array, value
    assert array_reference() is not None
    del view
    assert array_reference() is None


def test_from_dlpack_rejects_invalid_data():
    consumed_capsule = np.ones(2).__dlpack__()
    ort.OrtValue.from_dlpack(consumed_capsule)
    for data, message in (
        (consumed_capsule, "unconsumed"),
        ([1.0], "__dlpack__"),
        (np.ones((2, 3)).T, "C-contiguous"),
        (np.ones(2, np.complex64), "code 5"),
    ):
        with pytest.raises(tilery.Error, match=message):
            ort.OrtValue.from_dlpack(data)


def test_update_inplace_checks_dtype_and_element_count():
    array = np.float32([1, 2])
    value = ort.OrtValue.ortvalue_from_numpy(array)
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(np.float32([[3, 4]]))], [value])
    for data in (np.int32([5, 6]), np.float32([5])):
        with pytest.raises(tilery.InputError, match=r"the OrtValue is float32\[2\]"):
            value.update_inplace(data)
    assert array.tolist() == [3, 4]


def test_onnx_type_reinterprets_the_elements():
    bits = np.uint16([0x3F80, 0xC000])
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    np.testing.assert_array_equal(value.numpy(), np.array([1, -2], ml_dtypes.bfloat16), strict=True)
    with pytest.raises(tilery.InputError, match="2-byte elements"):
        ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.FLOAT)


@for_both_engines
def test_sequence_output_is_not_a_tensor(engine):
    model = parse_model("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }")
    session = engine.InferenceSession(model.SerializeToString())
    (value,) = session.run_with_ort_values(None, {"x": engine.OrtValue.ortvalue_from_numpy(FEEDS["x"])})
    assert (value.is_tensor(), value.is_tensor_sequence(), value.data_type()) == (False, True, "seq(tensor(float))")


def test_installed_quantizer_calibrates_on_tilery(tmp_path):
    onnx.save(MATMUL, tmp_path / "model.onnx")
    source = """
        import pathlib
        tilery.onnxruntime.install()
        from onnxruntime import quantization
        import onnxruntime.quantization, onnxruntime.tools.symbolic_shape_infer
        import onnxruntime.transformers.onnx_model
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        assert quantization is sys.modules["onnxruntime.quantization"]
        assert InferenceSession is tilery.InferenceSession

        class Reader(quantization.CalibrationDataReader):
            batches = iter([{"x": np.ones((1, 64), np.float32)}])
            def get_next(self):
                return next(self.batches, None)

        quantization.quantize_static(sys.argv[1], sys.argv[2], Reader())
        assert "onnxruntime_pybind11_state" not in pathlib.Path("/proc/self/maps").read_text()
    """
    run_python(source, tmp_path / "model.onnx", tmp_path / "quantized.onnx")
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "quantized.onnx").graph.node}


def test_installed_weight_quantizer_matches_onnxruntime(tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    onnx.save(MATMUL, tmp_path / "model.onnx")
    source = """
        tilery.onnxruntime.install()
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
        quantizer = MatMulNBitsQuantizer(sys.argv[1], block_size=32)
        quantizer.process()
        quantizer.model.save_model_to_file(sys.argv[2])
        from onnxruntime.capi import _pybind_state
        assert _pybind_state.SessionOptions is tilery.onnxruntime.SessionOptions
    """
    run_python(source, tmp_path / "model.onnx", tmp_path / "quantized.onnx")
    quantizer = MatMulNBitsQuantizer(str(tmp_path / "model.onnx"), block_size=32)
    quantizer.process()
    actual = onnx.load(tmp_path / "quantized.onnx").graph
    assert [node.op_type for node in actual.node] == ["MatMulNBits"]
    assert list(actual.initializer) == list(quantizer.model.model.graph.initializer)
