"""Expressions and tensors, and the operators that both have."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._handles import Wrapper, make_caller

call_te = make_caller(_native.tensor_expression)
call_operator = make_caller(_native.operator)


def get_dtype_name(dtype: DTypeLike) -> str:
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def _make_operator(symbol: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: apply_function(symbol, self, other)


def _make_reflected_operator(symbol: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: apply_function(symbol, other, self)


class Arithmetic(Wrapper):
    """Python's operators, with NumPy's meanings for `//`, `%`, `&`, `|` and `~`."""

    __array_ufunc__ = None  # a NumPy scalar on the left then defers to these operators

    __add__, __radd__ = _make_operator("+"), _make_reflected_operator("+")
    __sub__, __rsub__ = _make_operator("-"), _make_reflected_operator("-")
    __mul__, __rmul__ = _make_operator("*"), _make_reflected_operator("*")
    __truediv__, __rtruediv__ = _make_operator("/"), _make_reflected_operator("/")
    __floordiv__, __rfloordiv__ = _make_operator("//"), _make_reflected_operator("//")
    __mod__, __rmod__ = _make_operator("%"), _make_reflected_operator("%")
    __pow__, __rpow__ = _make_operator("**"), _make_reflected_operator("**")
    __and__, __rand__ = _make_operator("&"), _make_reflected_operator("&")
    __or__, __ror__ = _make_operator("|"), _make_reflected_operator("|")
    __xor__, __rxor__ = _make_operator("^"), _make_reflected_operator("^")
    __lshift__, __rlshift__ = _make_operator("<<"), _make_reflected_operator("<<")
    __rshift__, __rrshift__ = _make_operator(">>"), _make_reflected_operator(">>")
    __lt__, __le__, __gt__, __ge__ = (
        _make_operator("<"),
        _make_operator("<="),
        _make_operator(">"),
        _make_operator(">="),
    )

    def __neg__(self) -> Self:
        return apply_function("-", self)

    def __invert__(self) -> Self:
        return apply_function("~", self)

    def __abs__(self) -> Self:
        return apply_function("abs", self)

    def __bool__(self) -> bool:
        return call_te("truth", self)


class Expr(Arithmetic):
    """One element's value, an index, or a size."""

    @property
    def dtype(self) -> str:
        return call_te("value_dtype", self)

    def __eq__(self, other: object) -> Any:
        return (
            apply_function("==", self, other)
            if isinstance(other, Arithmetic | int | float | np.number)
            else NotImplemented
        )

    def __ne__(self, other: object) -> Any:
        return (
            apply_function("!=", self, other)
            if isinstance(other, Arithmetic | int | float | np.number)
            else NotImplemented
        )

    __hash__ = Wrapper.__hash__

    def astype(self, dtype: DTypeLike) -> "Expr":
        return call_te("cast", self, get_dtype_name(dtype))

    def at_most(self, other: "Scalar") -> "Expr":
        return apply_function("min", self, other)

    def at_least(self, other: "Scalar") -> "Expr":
        return apply_function("max", self, other)


Scalar: TypeAlias = Expr | float
Extent: TypeAlias = Expr | int
Shape: TypeAlias = Sequence[Extent] | Extent


def as_shape(shape: Shape) -> Sequence[Extent]:
    return shape if isinstance(shape, Sequence) else [shape]


def accepts_argument_count(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with that many indices."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


class Buffer(Wrapper):
    """An array that a function reads or writes."""

    @property
    def name(self) -> str:
        return call_te("name", self)

    @property
    def dtype(self) -> str:
        return call_te("dtype", self)

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each constant extent, and an `Expr` for each symbolic one."""
        return tuple(call_te("shape", self))

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Tensor(Arithmetic, Buffer):
    """An array defined by a tensor expression. Indexing gives an element; operators work elementwise and broadcast.

    `==` tells whether two are the same tensor. `ops.equal` compares elements.
    """

    def __getitem__(self, indices: Any) -> Expr:
        return self(*indices) if isinstance(indices, tuple) else self(indices)

    def __call__(self, *indices: Extent) -> Expr:
        return call_te("load", self, indices)

    def __iter__(self) -> NoReturn:
        raise TypeError("a tensor is not iterable; index it inside te.compute")

    def __matmul__(self, other: "Tensor") -> "Tensor":
        return call_operator("matmul", self, other, None, False, False, 1.0)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        return call_operator("cast", self, get_dtype_name(dtype))


def apply_function(function: str, *operands: Any) -> Any:
    """Applies an operator or a function of script to values, or elementwise if any operand is a tensor."""
    if any(isinstance(operand, Tensor) for operand in operands):
        return call_operator("elementwise", function, operands)
    return call_te("apply", function, operands)
