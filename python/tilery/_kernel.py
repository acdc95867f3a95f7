"""Building and running functions."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from . import _native
from ._native import Func
from .errors import InputError

# DLPack's numbers for device and managed memory.
_GPU_DEVICE_TYPES = (2, 13)


def _as_views(arrays: Sequence[Any]) -> list[Any]:
    """NumPy's views of the host's arguments. Nothing is converted, since an output that was copied would be lost."""
    return [array if isinstance(array, np.ndarray) else _as_view(index, array) for index, array in enumerate(arrays)]


def _as_view(index: int, array: Any) -> Any:
    if isinstance(array, np.generic):
        return np.broadcast_to(array, ())  # read-only, as the scalar is
    try:
        return array if array.__dlpack_device__()[0] in _GPU_DEVICE_TYPES else np.from_dlpack(array)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as cause:
        kind = type(array).__name__
        raise InputError(
            f"argument {index + 1}, a {kind}, is no NumPy array and gives none by DLPack: {cause}"
        ) from cause


class Kernel:
    """A function as native code. Any number of threads may call it at once."""

    def __init__(self, native: _native.Kernel) -> None:
        self._native = native

    def __call__(self, /, *arrays: Any, **sizes: int) -> None:
        """Runs on one array for each parameter, and writes into the outputs among them.

        Symbolic sizes follow from the shapes; keywords give any that do not.
        """
        self._native.call(_as_views(arrays), sizes)


def build(func: Func, *, threads: int | None = None, device: str = "cpu", precision: str = "fp32") -> Kernel:
    """Compiles `func` exactly as it is scheduled, once it is proved to stay in bounds and not to race."""
    return Kernel(_native.Kernel(func, threads, (device, precision, None)))


def interpret(func: Func, /, *arrays: Any, **sizes: int) -> None:
    """Interprets `func`, trapping out-of-bounds accesses, uninitialized reads and races."""
    _native.interpret(func, _as_views(arrays), sizes)


def auto_schedule(
    func: Func,
    *,
    threads: int | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    target: str | None = None,
    records: str | os.PathLike[str] | None = None,
) -> Func:
    """The same function, scheduled by the target's default rules and by any `records` that `tune` wrote."""
    return _native.auto_schedule(func, threads, (device, precision, target), records)


def listing(
    func: Func,
    form: Literal["asm", "llvm"] = "asm",
    *,
    device: str = "cpu",
    precision: str = "fp32",
    target: str | None = None,
) -> str:
    """The code that `build` makes of `func`, as text."""
    return _native.listing(func, form, (device, precision, target))
