"""ONNX Runtime's interface."""

import sys

import numpy as np
import onnx
import onnxruntime as reference
import pytest
import tilery
import tilery.onnxruntime as ort
from samples import ADD, COUNT_WHILE, generate_normal, parse_model, run_command, run_python
from tilery.onnxruntime.capi import onnxruntime_pybind11_state as state

MODEL = parse_model(
    """g (float[batch, ?, 3] x, int64[2] counts, float[3] bias)
       => (float[batch, ?, 3] shifted, double[2] halves, seq(int64[2]) listed) <double two = {2}> {
        shifted = Add(x, bias)
        wide = Cast<to=11>(counts)
        halves = Div(wide, two)
        listed = SequenceConstruct(counts)
    }""",
    bias=np.float32([1, 2, 3]),
)
MODEL.producer_name, MODEL.model_version = "tests", 3
onnx.helper.set_model_props(MODEL, {"character": "a\nb"})
FEEDS = {"x": generate_normal(2, 5, 3), "counts": np.array([1, 4])}


@pytest.fixture
def sessions():
    return [engine.InferenceSession(MODEL.SerializeToString()) for engine in (ort, reference)]


def test_a_session_describes_itself_as_onnx_runtimes_does(sessions):
    def describe_session(session):
        meta = session.get_modelmeta()
        arguments = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        described = [[(x.name, x.type, x.shape) for x in group] for group in arguments]
        metadata = meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map
        return described, metadata, session.get_providers(), session.get_provider_options()

    assert describe_session(sessions[0]) == describe_session(sessions[1])


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        (None, FEEDS),
        ([], FEEDS),
        (["halves", "shifted"], FEEDS),
        (None, FEEDS | {"bias": np.float32([7, 8, 9])}),
        (None, {name: array.tolist() for name, array in FEEDS.items()}),
    ],
)
def test_results_match_onnxruntime(sessions, names, feeds):
    np.testing.assert_equal(*(session.run(names, feeds) for session in sessions))


def test_io_binding_writes_into_the_callers_memory(sessions):
    session, x, shifted = sessions[0], FEEDS["x"].copy(), np.zeros((2, 5, 3), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("counts", ort.OrtValue.ortvalue_from_numpy(FEEDS["counts"]))
    binding.bind_output("halves")
    binding.bind_output("shifted", "cpu", 0, onnx.TensorProto.FLOAT, shifted.shape, shifted.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(shifted, x + np.float32([1, 2, 3]))
    assert binding.copy_outputs_to_cpu()[0].tolist() == [0.5, 2]
    assert binding.get_outputs()[1].data_ptr() == shifted.ctypes.data


def test_errors_have_onnx_runtimes_types(sessions, tmp_path):
    with pytest.raises(state.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(state.InvalidProtobuf):
        ort.InferenceSession(b"not a model")
    for names, feeds in ((["nothing"], FEEDS), (None, {}), (None, FEEDS | {"counts": [0.5, 1]})):
        with pytest.raises(state.InvalidArgument):
            sessions[0].run(names, feeds)


def test_options_are_accepted_unless_they_would_change_a_result():
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.execution_mode = 3, ort.ExecutionMode.ORT_PARALLEL
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("ROCMExecutionProvider", {"device_id": 0}), ("CPUExecutionProvider", {"arena_extend_strategy": "0"})]
    with pytest.warns(UserWarning, match="ROCMExecutionProvider is not available"):
        assert ort.InferenceSession(ADD, options, providers).model.threads == 3
    with pytest.raises(tilery.UnsupportedError):
        options.add_initializer("bias", ort.OrtValue.ortvalue_from_numpy(generate_normal(3)))
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_terminate_stops_a_run():
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(state.Fail, match="cancelled"):
        ort.InferenceSession(COUNT_WHILE).run(None, {"step": 0}, options)


def test_a_script_and_its_spawned_workers_run_unchanged(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, sys
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

def engine():
    return onnxruntime.InferenceSession.__module__.split(".")[0]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(sys.argv[1:], engine(), pool.apply(engine))
""")
    command = [sys.executable, "-m", "tilery.onnxruntime", tmp_path / "script.py", "--flag"]
    assert run_command(command) == "['--flag'] tilery tilery\n"


def test_installing_too_late_is_an_error():
    source = """
        import onnxruntime
        try:
            tilery.onnxruntime.install()
        except tilery.Error as error:
            print(error)
    """
    assert "before importing" in run_python(source)
