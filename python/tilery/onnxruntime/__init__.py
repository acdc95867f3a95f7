"""ONNX Runtime's Python interface, on Tilery. After `install()`, `import onnxruntime` gives this module."""

import importlib
import sys
from types import ModuleType

from ..errors import Error
from . import capi
from ._binding import IOBinding, OrtValue, copy_tensors
from ._environment import (
    INTERFACE_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from ._installed_tools import SHIM_DIRECTORY, TOOL_PACKAGES, find_installed_directories
from ._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from ._session import InferenceSession, ModelMetadata, NodeArg

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "copy_tensors",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = INTERFACE_VERSION


def install() -> None:
    """Makes `import onnxruntime` give this module, here and in the processes that `multiprocessing` starts."""
    if sys.modules.get("onnxruntime", sys.modules[__name__]) is not sys.modules[__name__]:
        raise Error(
            "ONNX Runtime is imported already, and the packages that imported it would keep using it\n"
            "help: call tilery.onnxruntime.install() before importing them"
        )
    sys.modules["onnxruntime"], sys.modules["onnxruntime.capi"] = sys.modules[__name__], capi
    for name in capi.__all__:
        sys.modules[f"onnxruntime.capi.{name}"] = getattr(capi, name)
    # The installed tools become subpackages. The installed `capi`, which executes models, stays shadowed.
    __path__[1:] = find_installed_directories()
    # A spawned process inherits the search path, but not the table of modules.
    if SHIM_DIRECTORY not in sys.path:
        sys.path.insert(0, SHIM_DIRECTORY)


def __getattr__(name: str) -> ModuleType:
    # `from onnxruntime import quantization` would otherwise import a duplicate, named after this module's `__name__`.
    if name in TOOL_PACKAGES and sys.modules.get("onnxruntime") is sys.modules[__name__] and len(__path__) > 1:
        return importlib.import_module(f"onnxruntime.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
