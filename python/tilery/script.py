"""TensorIR script as a decorator.

    from tilery.script import tir as T

    @T.prim_func
    def double(A: T.Buffer(("n",), "float32"), B: T.Buffer(("n",), "float32")):
        for i in range(n):
            B[i] = A[i] * 2.0

The function's source is parsed and its body never runs. It may use the numbers, strings and tuples around it.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import _native
from ._native import Func
from .errors import InputError


def parse(text: str, constants: Mapping[str, Any] | None = None) -> Func:
    """The function that a script defines. The script may use the numbers, strings and lists in `constants`."""
    return _native.parse(text, list((constants or {}).items()))


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, int | np.integer) for item in value)
    return isinstance(value, int | float | str | np.integer | np.floating)


class _Marker:
    """A placeholder for any name of script that Python evaluates: those in a signature, and sizes declared outside."""

    def __call__(self, *_: object, **__: object) -> "_Marker":
        return self

    __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __call__


class _ScriptNamespace:
    """The `T` of a script."""

    def prim_func(self, function: Callable[..., Any] | None = None, **_: object) -> Any:
        """Replaces a function by the `Func` that its source describes. TVM's keywords change nothing."""
        frame = inspect.currentframe()
        # A constant that only the signature uses is in no closure, but it is among the caller's variables.
        caller_locals = dict(frame.f_back.f_locals) if frame and frame.f_back else {}
        return (
            (lambda function: _parse_function_source(function, caller_locals))
            if function is None
            else _parse_function_source(function, caller_locals)
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Marker()


def _parse_function_source(function: Callable[..., Any], caller_locals: Mapping[str, Any]) -> Func:
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError as cause:
        raise InputError(
            f"cannot read the source of {function.__name__}\nhelp: give its text to tilery.parse"
        ) from cause
    # Blank lines, and a class around an indented function, keep the file's lines and columns in errors.
    text = ("class _:" if lines[0][0].isspace() else "") + "\n" * (first_line - 1) + "".join(lines)
    visible = {**function.__globals__, **inspect.getclosurevars(function).nonlocals, **caller_locals}
    # As in Python, a name that the function assigns is its own throughout.
    used = (set(re.findall(r"\w+", text)) & visible.keys()) - set(function.__code__.co_varnames)
    return parse(text, {name: visible[name] for name in used if _is_constant(visible[name])})


T = tir = tirx = _ScriptNamespace()
