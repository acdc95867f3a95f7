"""The names of ONNX Runtime's extension module. The exceptions are Tilery's."""

# ruff: noqa: F401 (the imports are re-exported)

from ... import errors
from .._binding import OrtValue
from .._environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from .._installed_tools import bind_weight_quantizer
from .._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from .._session import ModelMetadata, NodeArg

Fail = errors.Error
InvalidArgument = errors.InputError
NoSuchFile = errors.FileError
NoModel = errors.ModelError
InvalidProtobuf = errors.ModelError
InvalidGraph = errors.ModelError
ModelLoaded = errors.ModelError
NotImplemented = errors.UnsupportedError
RuntimeException = errors.RunError
EngineError = errors.InternalError
EPFail = errors.InternalError

quantize_matmul_2bits = bind_weight_quantizer("quantize_matmul_2bits")
quantize_matmul_4bits = bind_weight_quantizer("quantize_matmul_4bits")
quantize_matmul_8bits = bind_weight_quantizer("quantize_matmul_8bits")
quantize_matmul_bnb4 = bind_weight_quantizer("quantize_matmul_bnb4")
quantize_qdq_matmul_2bits = bind_weight_quantizer("quantize_qdq_matmul_2bits")
quantize_qdq_matmul_4bits = bind_weight_quantizer("quantize_qdq_matmul_4bits")
