"""Tensor expressions: each tensor is defined by an expression for its elements. The names follow TVM's `te`.

n = te.var("n")
A = te.placeholder((n, 128), name="A")
k = te.reduce_axis(128, name="k")
B = te.compute((n,), lambda i: te.sum(A[i, k] * A[i, k], axis=k), name="B")
func = te.create_prim_func([A, B])
"""

import builtins
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native
from ._native import Func, Model
from ._tensor import (
    Expr,
    Extent,
    Scalar,
    Shape,
    Tensor,
    accepts_argument_count,
    apply_function,
    as_shape,
    call_te,
    get_dtype_name,
)
from .errors import InputError


def var(name: str = "n", dtype: DTypeLike = "int64") -> Expr:
    """A symbolic size. A kernel finds it from its arguments' shapes. Sizes have 64 bits, whatever `dtype` says."""
    return call_te("size", name)


size_var = var


def const(value: float, dtype: DTypeLike | None = None) -> Expr:
    return call_te("cast", value, get_dtype_name(dtype or ("float32" if isinstance(value, float) else "int64")))


def min_value(dtype: DTypeLike) -> Expr:
    """The minimum finite value of a type."""
    return call_te("extreme", "min_value", get_dtype_name(dtype))


def max_value(dtype: DTypeLike) -> Expr:
    """The maximum finite value of a type."""
    return call_te("extreme", "max_value", get_dtype_name(dtype))


def placeholder(shape: Shape, dtype: DTypeLike = "float32", name: str = "placeholder") -> Tensor:
    """An input."""
    return call_te("placeholder", name, get_dtype_name(dtype), as_shape(shape))


def constant(array: ArrayLike, name: str = "constant") -> Tensor:
    """A copy of `array`, which `compile` may fold and pack."""
    return call_te("constant", name, np.asarray(array))


class ReduceAxis(Expr):
    """An index that a reduction runs over."""

    counter: Expr
    extent: Extent


def reduce_axis(dom: Extent | Sequence[Extent], name: str = "k") -> ReduceAxis:
    """An axis over `range(dom)`, or over `range(*dom)` for a pair."""
    start, stop = dom if isinstance(dom, Sequence) else (0, dom)
    counter = call_te("counter", name)
    axis = ReduceAxis._from_handle((counter + start)._handle)
    axis.counter, axis.extent = counter, stop - start
    return axis


@dataclass(frozen=True)
class Reduction:
    """What a reducer gives. It must be the whole body of a `compute`."""

    reducer: Any
    term: Expr
    axes: Sequence[ReduceAxis]

    def _raise_misuse(self, *_: object) -> NoReturn:
        raise InputError("a reduction must be the whole body of te.compute\nhelp: give it a te.compute of its own")

    __add__ = __sub__ = __mul__ = __truediv__ = __rtruediv__ = __radd__ = __rsub__ = __rmul__ = __neg__ = _raise_misuse
    __pow__ = __floordiv__ = astype = _raise_misuse


Axes = ReduceAxis | Sequence[ReduceAxis]


def _build_reduction(reducer: Any, term: Scalar, axis: Axes, where: Expr | None) -> Reduction:
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    if not builtins.all(isinstance(axis, ReduceAxis) for axis in axes):
        raise InputError("a reduction runs over axes made by te.reduce_axis")
    value = apply_function("+", term)
    if where is not None:
        value = if_then_else(where, value, call_te("identity", reducer, value.dtype))
    return Reduction(reducer, value, axes)


def sum(term: Scalar, axis: Axes, where: Expr | None = None) -> Reduction:
    """The sum of `term` over `axis`, at the points where `where` holds."""
    return _build_reduction("sum", term, axis, where)


def prod(term: Scalar, axis: Axes, where: Expr | None = None) -> Reduction:
    return _build_reduction("prod", term, axis, where)


def min(term: Any, *others: Any, axis: Axes | None = None, where: Expr | None = None) -> Any:
    """The minimum of several values, or with `axis` a reduction. Propagates NaN."""
    return _build_min_or_max("min", term, others, axis, where)


def max(term: Any, *others: Any, axis: Axes | None = None, where: Expr | None = None) -> Any:
    """The maximum of several values, or with `axis` a reduction. Propagates NaN."""
    return _build_min_or_max("max", term, others, axis, where)


def _build_min_or_max(name: str, term: Any, others: Sequence[Any], axis: Axes | None, where: Expr | None) -> Any:
    if axis is None and len(others) == 1 and isinstance(others[0], ReduceAxis | Sequence):
        axis, others = others[0], []  # as in TVM, the axis may come second with no keyword
    value = functools.reduce(functools.partial(apply_function, name), others, term)
    if axis is None and (where is not None or not others):
        raise InputError(f"te.{name} takes several values, or one value and axis=")
    return value if axis is None else _build_reduction(name, value, axis, where)


def comm_reducer(
    fcombine: Callable[[Expr, Expr], Expr], fidentity: Callable[[str], Scalar], name: str = "reduce"
) -> Callable[..., Reduction]:
    """A reducer like `sum`. `fcombine` must be associative and commutative; `fidentity` takes the dtype's name."""

    def reduce(term: Scalar, axis: Axes, where: Expr | None = None) -> Reduction:
        dtype = apply_function("+", term).dtype
        a, b = (call_te("operand", operand, dtype) for operand in "ab")
        return _build_reduction((fidentity(dtype), a, b, fcombine(a, b)), term, axis, where)

    reduce.__name__ = name
    return reduce


def compute(shape: Shape, fcompute: Callable[..., Scalar | Reduction], name: str = "compute") -> Tensor:
    """The tensor whose element at `indices` is `fcompute(*indices)`."""
    extents = as_shape(shape)
    if not accepts_argument_count(fcompute, len(extents)):
        raise InputError(f"the compute function of {name} must take {len(extents)} indices, one for each axis")
    named = [p.name for p in inspect.signature(fcompute).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    axes = [call_te("counter", named[axis] if axis < len(named) else f"i{axis}") for axis in range(len(extents))]
    body = fcompute(*axes)
    if isinstance(body, Reduction):
        ranges = [(axis.counter, axis.extent) for axis in body.axes]
        return call_te("compute", name, extents, axes, body.term, (body.reducer, ranges))
    return call_te("compute", name, extents, axes, body, None)


def scan(init: Tensor, update: Tensor, state_placeholder: Tensor, name: str = "scan") -> Tensor:
    """A recurrence along the first axis: the rows of `init`, then the later rows of `update`.

    `update` reads earlier rows of the result through `state_placeholder`, directly or by way of maps.
    """
    return call_te("scan", name, init, update, state_placeholder)


def extern(
    shape: Shape,
    library: str,
    symbol: str,
    arguments: Callable[[Tensor], Sequence[Tensor | Scalar]],
    dtype: DTypeLike = "float32",
    name: str = "extern",
) -> Tensor:
    """The tensor that a C function in a shared library writes, when it is called with `arguments(output)`.

    A tensor is passed as the address of its row-major elements, an integer as `int64_t`, and a float as `float`.
    Nothing can check that the function takes these arguments, or stays inside them.
    """
    output = placeholder(shape, dtype, name)
    return call_te("external", output, library, symbol, arguments(output))


def create_prim_func(tensors: Sequence[Tensor], name: str = "main") -> Func:
    """The function with these parameters. It reads the placeholders and constants, and writes the others."""
    return call_te("create_func", name, tensors)


def compile(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor] | Mapping[str, Tensor],
    *,
    threads: int | None = None,
    device: str = "cpu",
    precision: str = "fp32",
) -> Model:
    """A whole network as a model: fused, laid out and with its constants packed, as an ONNX file would be."""
    named = list(outputs.items()) if isinstance(outputs, Mapping) else [(output.name, output) for output in outputs]
    return _native.compile_tensors(inputs, named, threads, (device, precision, None))


def if_then_else(condition: Any, then: Any, otherwise: Any) -> Any:
    """Evaluates only the chosen value, so the condition may guard a read."""
    return apply_function("if_then_else", condition, then, otherwise)


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    """Evaluates both values, and so never branches."""
    return apply_function("Select", condition, then, otherwise)


def all(*conditions: Any) -> Any:
    return functools.reduce(functools.partial(apply_function, "and"), conditions, True)


def any(*conditions: Any) -> Any:
    return functools.reduce(functools.partial(apply_function, "or"), conditions, False)


def reinterpret(dtype: DTypeLike, value: Expr) -> Expr:
    """The same bits as another type of the same width."""
    return call_te("reinterpret", value, get_dtype_name(dtype))


def _make_function(name: str) -> Callable[..., Any]:
    """The function that script calls `T.name`, for values and for whole tensors."""
    return functools.partial(apply_function, name)


abs, floor, ceil, trunc, round = map(_make_function, ["abs", "floor", "ceil", "trunc", "round"])
sqrt, rsqrt, power, fma, fmod = map(_make_function, ["sqrt", "rsqrt", "power", "fma", "fmod"])
exp, exp2, exp10, expm1 = map(_make_function, ["exp", "exp2", "exp10", "expm1"])
log, log2, log10, log1p = map(_make_function, ["log", "log2", "log10", "log1p"])
sin, cos, tan, atan = map(_make_function, ["sin", "cos", "tan", "atan"])
sinh, cosh, tanh, sigmoid, erf = map(_make_function, ["sinh", "cosh", "tanh", "sigmoid", "erf"])
isnan, isinf, isfinite = map(_make_function, ["isnan", "isinf", "isfinite"])
floordiv, floormod, ceildiv, truncdiv, truncmod = map(_make_function, ["//", "%", "ceildiv", "truncdiv", "truncmod"])
