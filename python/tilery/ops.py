"""The operator library. Each operator takes and gives tensor expressions, so they compose with `tilery.te`.

A negative axis counts from the end. Layouts are strings such as `"NHWC"` and `"NCHW8c"`; by default the batch and
channel axes come first.
"""

import builtins
from collections.abc import Sequence
from typing import Any, Literal

from ._tensor import Extent, Scalar, Shape, Tensor, apply_function, as_shape
from ._tensor import call_operator as _call

Ints = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]] | Literal["same", "same_lower"]
"""For all spatial axes or for each: one margin, or a pair for before and after."""
Slices = builtins.slice | Extent | Sequence[builtins.slice | Extent]
"""What NumPy takes between brackets, such as `np.s_[1:, ::-1, 0]`."""


def _broadcast_option(value: Any, count: int) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value] * count


def _resolve_axes(x: Tensor, axis: Ints | None) -> list[int]:
    return list(range(x.ndim)) if axis is None else _broadcast_option(axis, 1)


def _get_spatial_rank(x: Tensor, layout: str | None) -> int:
    return (x.ndim if layout is None else builtins.sum(map(str.isupper, layout))) - 2


def _build_stencil_options(
    rank: int, strides: Ints, padding: Padding, dilations: Ints, ceil_mode: bool = False
) -> tuple[Any, ...]:
    margins = (
        padding
        if isinstance(padding, str)
        else [_broadcast_option(margin, 2) for margin in _broadcast_option(padding, rank)]
    )
    return _broadcast_option(strides, rank), margins, _broadcast_option(dilations, rank), ceil_mode


def _encode_slices(slices: Slices) -> list[tuple[Any, ...]]:
    """For each axis: start, stop, step, and whether the axis is dropped."""
    return [
        (s.start, s.stop, s.step, False) if isinstance(s, builtins.slice) else (s, None, None, True)
        for s in _broadcast_option(slices, 1)
    ]


def relu(x: Tensor, threshold: float = 0.0) -> Tensor:
    """`max(x, threshold)`."""
    return _call("relu", x, threshold)


def relu6(x: Tensor, threshold: float = 0.0) -> Tensor:
    """`min(max(x, threshold), 6)`."""
    return _call("relu6", x, threshold)


def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return _call("leaky_relu", x, alpha)


def prelu(x: Tensor, slopes: Tensor, axis: int = 1) -> Tensor:
    """A leaky ReLU with one slope per index of `axis`."""
    return _call("prelu", x, slopes, axis)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """With `approximate`, the tanh approximation."""
    return _call("gelu", x, approximate)


def select(condition: Tensor, then: Tensor | Scalar, otherwise: Tensor | Scalar) -> Tensor:
    return apply_function("Select", condition, then, otherwise)


def equal(a: Tensor, b: Tensor | Scalar) -> Tensor:
    return apply_function("==", a, b)


def dropout(
    x: Tensor, probability: float, mode: Literal["upscale_in_train", "downgrade_in_infer"] = "upscale_in_train"
) -> Tensor:
    """Dropout as it acts in inference."""
    return _call("dropout", x, probability, mode)


def softmax(x: Tensor, axis: Ints = -1) -> Tensor:
    return _call("softmax", x, _resolve_axes(x, axis))


def log_softmax(x: Tensor, axis: Ints = -1) -> Tensor:
    return _call("log_softmax", x, _resolve_axes(x, axis))


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    layout: str | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, each a vector over the channels."""
    return _call("batch_norm", x, scale, bias, mean, variance, epsilon, layout)


def standardize(x: Tensor, axis: Ints = -1, epsilon: float = 1e-5) -> Tensor:
    """`x` with mean zero and variance one along `axis`: layer normalization before its scale and bias."""
    return _call("standardize", x, _resolve_axes(x, axis), epsilon)


def rms_norm(x: Tensor, axis: Ints = -1, epsilon: float = 1e-5) -> Tensor:
    return _call("rms_norm", x, _resolve_axes(x, axis), epsilon)


def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = 0,
    dilations: Ints = 1,
    groups: int = 1,
    layout: str | None = None,
) -> Tensor:
    """Any number of spatial axes. `weights` is `[filters, channels / groups, *kernel]` whatever the layout."""
    return _call(
        "conv", x, weights, bias, _build_stencil_options(weights.ndim - 2, strides, padding, dilations), groups, layout
    )


def depthwise_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = 0,
    dilations: Ints = 1,
    layout: str | None = None,
) -> Tensor:
    """Convolves each channel alone. `weights` is `[channels, multiplier, *kernel]`."""
    return _call(
        "depthwise_conv",
        x,
        weights,
        bias,
        _build_stencil_options(weights.ndim - 2, strides, padding, dilations),
        layout,
    )


def winograd_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    padding: Padding = 0,
    dilations: Ints = 1,
    tile: Ints = 2,
    layout: str | None = None,
) -> Tensor:
    """An ungrouped `conv` of stride one, by Winograd's method on tiles of `tile` outputs along each axis."""
    rank = weights.ndim - 2
    return _call(
        "winograd_conv",
        x,
        weights,
        bias,
        _build_stencil_options(rank, 1, padding, dilations),
        _broadcast_option(tile, rank),
        layout,
    )


def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilations: Ints = 1,
    groups: int = 1,
    layout: str | None = None,
) -> Tensor:
    """`weights` is `[channels, filters / groups, *kernel]`."""
    rank = weights.ndim - 2
    stencil = _build_stencil_options(rank, strides, padding, dilations)
    return _call("conv_transpose", x, weights, bias, stencil, groups, _broadcast_option(output_padding, rank), layout)


def max_pool(
    x: Tensor,
    kernel: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = 0,
    dilations: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Tensor:
    """By default the strides equal the kernel shape."""
    rank = _get_spatial_rank(x, layout)
    stencil = _build_stencil_options(rank, kernel if strides is None else strides, padding, dilations, ceil_mode)
    return _call("pool", x, "max", _broadcast_option(kernel, rank), stencil, layout)


def avg_pool(
    x: Tensor,
    kernel: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    layout: str | None = None,
) -> Tensor:
    """Padding counts as zeros unless `exclusive`."""
    rank = _get_spatial_rank(x, layout)
    stencil = _build_stencil_options(rank, kernel if strides is None else strides, padding, 1, ceil_mode)
    return _call("pool", x, "avg" if exclusive else "padded_avg", _broadcast_option(kernel, rank), stencil, layout)


def adaptive_pool(x: Tensor, extents: Shape, kind: Literal["avg", "max"] = "avg", layout: str | None = None) -> Tensor:
    """Pools to these spatial extents, which need not divide the input's."""
    return _call("adaptive_pool", x, kind, _broadcast_option(extents, _get_spatial_rank(x, layout)), layout)


def global_pool(x: Tensor, kind: Literal["avg", "max"] = "avg", layout: str | None = None) -> Tensor:
    return _call("global_pool", x, kind, layout)


def pad(
    x: Tensor,
    margins: Sequence[Sequence[Extent]],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    value: Scalar = 0,
) -> Tensor:
    """`margins` has a pair for each axis. A negative margin crops."""
    return _call("pad", x, margins, mode, value)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
) -> Tensor:
    """`alpha * a @ b + bias`. As in NumPy, leading axes broadcast and either operand may be a vector."""
    return _call("matmul", a, b, bias, transpose_a, transpose_b, alpha)


def pack_matmul_operand(b: Tensor, width: int) -> Tensor:
    """A matrix as panels of `width` columns."""
    return _call("pack_matmul_operand", b, width)


def matmul_packed(a: Tensor, panels: Tensor, columns: Extent) -> Tensor:
    """`a` times the matrix that `pack_matmul_operand` made `panels` from."""
    return _call("matmul_packed", a, panels, columns)


def mul(a: Tensor, b: Tensor, a_row_axes: int = 1, b_row_axes: int = 1, transpose_b: bool = False) -> Tensor:
    """Multiplies `a` and `b`, flattened to matrices whose rows are that many of their leading axes."""
    return _call("mul", a, b, a_row_axes, b_row_axes, transpose_b)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    return _call("einsum", equation, operands)


def sum(x: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    return _call("reduce", x, "sum", _resolve_axes(x, axis), keepdims)


def prod(x: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    return _call("reduce", x, "prod", _resolve_axes(x, axis), keepdims)


def min(x: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    return _call("reduce", x, "min", _resolve_axes(x, axis), keepdims)


def max(x: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    return _call("reduce", x, "max", _resolve_axes(x, axis), keepdims)


def mean(x: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    return _call("mean", x, _resolve_axes(x, axis), keepdims)


def argmin(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return _call("argmin", x, axis, keepdims)


def argmax(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return _call("argmax", x, axis, keepdims)


def cumsum(x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _call("cumsum", x, axis, exclusive, reverse)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """One extent may be -1, for whatever is left."""
    return _call("reshape", x, as_shape(shape))


def flatten(x: Tensor, row_axes: int = 1) -> Tensor:
    """A matrix whose rows are the first `row_axes` axes."""
    return _call("flatten", x, row_axes)


def squeeze(x: Tensor, axis: Ints) -> Tensor:
    return _call("squeeze", x, _broadcast_option(axis, 1))


def unsqueeze(x: Tensor, axis: Ints) -> Tensor:
    return _call("unsqueeze", x, _broadcast_option(axis, 1))


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    return _call("broadcast_to", x, as_shape(shape))


def tile(x: Tensor, repeats: Shape) -> Tensor:
    return _call("tile", x, as_shape(repeats))


def transpose(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Axis `i` of the result is axis `order[i]` of `x`. By default the axes are reversed."""
    return _call("transpose", x, _resolve_axes(x, None)[::-1] if order is None else order)


def reverse(x: Tensor, axis: Ints | None = None) -> Tensor:
    return _call("reverse", x, _resolve_axes(x, axis))


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _call("concat", parts, axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _call("stack", parts, axis)


def split(x: Tensor, lengths: int | Sequence[Extent], axis: int = 0) -> list[Tensor]:
    """Parts of these lengths, or that many equal parts."""
    return _call("split" if isinstance(lengths, Sequence) else "split_evenly", x, lengths, axis)


def slice(x: Tensor, slices: Slices) -> Tensor:
    """`x[slices]`. Bounds count from the end when negative, and are clamped."""
    return _call("slice", x, _encode_slices(slices))


def slice_assign(x: Tensor, slices: Slices, values: Tensor) -> Tensor:
    """`x` after `x[slices] = values`."""
    return _call("slice_assign", x, _encode_slices(slices), values)


def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices of `x` at `indices` along `axis`. An index out of range is an error when it runs."""
    return _call("gather", x, indices, axis)


def scatter_assign(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0) -> Tensor:
    """`x` with slice `indices[i]` replaced by slice `i` of `updates`. Of duplicates, the last wins."""
    return _call("scatter_assign", x, indices, updates, axis)


def scatter_add(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0) -> Tensor:
    """`x` with slice `i` of `updates` added to slice `indices[i]`."""
    return _call("scatter_add", x, indices, updates, axis)


def layout_transform(x: Tensor, source: str, destination: str) -> Tensor:
    """From one layout to another, such as `"OIHW"` to `"OIHW8i8o"`. Zeros fill a block that its axis does not."""
    return _call("layout_transform", x, source, destination)
