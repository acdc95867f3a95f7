"""A tensor compiler: ONNX models and tensor expressions to native code."""

from . import ops, script, te, vendor
from ._kernel import Kernel, auto_schedule, build, interpret, listing
from ._native import (
    Cancellation,
    DeviceArray,
    Func,
    Model,
    __version__,
    check_device,
    compile,
    load,
    measure_peak,
    merge_funcs,
    structural_equal,
    to_device,
)
from ._schedule import Block, Intrinsic, Loop, Schedule, Trace
from ._tensor import Buffer
from ._tune import Change, Tuned, tune
from .errors import (
    Error,
    FileError,
    InputError,
    InternalError,
    ModelError,
    RunError,
    ScheduleError,
    ScriptError,
    UnsupportedError,
)
from .onnxruntime import InferenceSession
from .script import parse
from .signature import Declaration, Metadata

__all__ = [
    "Block",
    "Buffer",
    "Cancellation",
    "Change",
    "Declaration",
    "DeviceArray",
    "Error",
    "FileError",
    "Func",
    "InferenceSession",
    "InputError",
    "InternalError",
    "Intrinsic",
    "Kernel",
    "Loop",
    "Metadata",
    "Model",
    "ModelError",
    "RunError",
    "Schedule",
    "ScheduleError",
    "ScriptError",
    "Trace",
    "Tuned",
    "UnsupportedError",
    "__version__",
    "auto_schedule",
    "build",
    "check_device",
    "compile",
    "interpret",
    "listing",
    "load",
    "measure_peak",
    "merge_funcs",
    "ops",
    "parse",
    "script",
    "structural_equal",
    "te",
    "to_device",
    "tune",
    "vendor",
]
