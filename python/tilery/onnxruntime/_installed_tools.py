"""The offline tools of an installed ONNX Runtime. The sessions that they create are Tilery's."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import UnsupportedError

SHIM_DIRECTORY = str(Path(__file__).with_name("_path"))
TOOL_PACKAGES = ("backend", "datasets", "quantization", "tools", "transformers")


def find_installed_directories() -> list[str]:
    """Returns the `__path__` of the installed `onnxruntime` without importing it, or an empty list."""
    spec = PathFinder.find_spec("onnxruntime", [entry for entry in sys.path if entry != SHIM_DIRECTORY])
    return list(spec.submodule_search_locations or ()) if spec else []


@functools.cache
def load_installed_extension() -> ModuleType:
    directories = [str(Path(directory, "capi")) for directory in find_installed_directories()]
    spec = PathFinder.find_spec("onnxruntime_pybind11_state", directories)
    if spec is None or spec.loader is None:
        raise UnsupportedError("the quantize_* functions require ONNX Runtime\nhelp: pip install onnxruntime")
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def bind_weight_quantizer(name: str) -> Callable[..., Any]:
    """Binds a native function that takes only arrays and sizes. The extension is loaded by the first call."""

    def quantize_weights(*arguments: object) -> Any:
        return getattr(load_installed_extension(), name)(*arguments)

    return quantize_weights
