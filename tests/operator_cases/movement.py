"""Operators that reshape, slice, join or generate tensors."""

import math

import numpy as np
from onnx import numpy_helper

from .case import get_element_type, register, to_int64


@register("Reshape")
def draw_reshape(case):
    shape = case.draw_shape(allow_empty=True)
    target = case.sample([*shape, 1], len(shape) + 1)
    target[:2] = case.choice([target[:2], [math.prod(target[:2])]])
    target = [
        0 if shape[axis : axis + 1] == [extent] and case.draw_flag() else extent for axis, extent in enumerate(target)
    ]
    if case.draw_flag():
        target[case.randrange(len(target))] = -1
    case.add_node(case.draw_tensor(shape), to_int64(target), allowzero=case.draw_option(1))


@register("Flatten Shape Transpose")
def draw_axis_rearrangement(case):
    x = case.draw_tensor(case.draw_shape(1, allow_empty=True))
    case.add_node(
        x,
        axis=case.draw_option(case.draw_axis(x.ndim), x.ndim),
        perm=case.draw_optional(case.sample(range(x.ndim), x.ndim)),
        start=case.draw_optional(case.randint(-6, 6)),
        end=case.draw_optional(case.randint(-6, 6)),
    )


@register("Squeeze")
def draw_squeeze(case):
    shape = case.draw_shape(1)
    axes = case.draw_axes(len(shape), 0)
    for axis in axes:
        shape[axis] = 1
    axes = case.draw_optional(axes)
    case.add_node(case.draw_tensor(shape), to_int64(axes), axes=axes)


@register("Unsqueeze")
def draw_unsqueeze(case):
    rank = case.randint(1, 5)
    axes = case.draw_axes(rank)
    case.add_node(case.draw_tensor(case.draw_list(rank - len(axes), 0, 4)), to_int64(axes), axes=axes)


@register("Concat")
def draw_concat(case):
    shape = case.draw_shape(1)
    axis, parts = case.draw_axis(len(shape)), [case.draw_floats(*shape)]
    for _ in range(case.randint(0, 3)):
        length = case.randint(0, 3)
        # The other extents of an empty input need not match.
        part_shape = list(shape) if length or case.draw_flag() else case.draw_list(len(shape), 1, 3)
        part_shape[axis] = length
        parts.insert(case.randint(0, len(parts)), case.draw_floats(*part_shape))
    case.add_node(*parts, axis=axis)


@register("Split")
def draw_split(case):
    shape, lengths = case.draw_shape(1), case.draw_list(case.randint(1, 4), 0, 3)
    axis = case.draw_optional(case.draw_axis(len(shape)))
    shape[axis or 0], count = sum(lengths), len(lengths)
    lengths = case.draw_optional(lengths)
    case.add_node(
        case.draw_tensor(shape),
        to_int64(lengths),
        outputs=[True] * count,
        axis=axis,
        split=lengths,
        num_outputs=None if lengths else count,
    )


@register("Slice")
def draw_slice(case):
    x = case.draw_tensor(case.draw_shape(1, allow_empty=True))
    axes = case.draw_optional(case.draw_axes(x.ndim))
    count = len(axes or x.shape)
    starts, ends = (case.choices([*range(-7, 8), 2**63 - 1, -(2**63), 2**31 - 1], k=count) for _ in range(2))
    steps = case.draw_optional(case.choices([1, 1, 2, 3, -1, -2], k=count))
    case.add_node(x, *map(to_int64, (starts, ends, axes, steps)), starts=starts, ends=ends, axes=axes)


@register("Pad")
def draw_pad(case):
    x = case.draw_tensor(case.draw_list(case.randint(1, 4), 3, 5))
    axes = case.draw_optional(case.draw_axes(x.ndim)) if case.opset >= 18 else None
    pads = case.draw_list(2 * len(axes or x.shape), case.choice([0, -1]), 3)
    mode = case.draw_option("reflect", "edge", *["wrap"] * (case.opset >= 19))
    value = case.draw_optional(case.draw_tensor(case.choice([[], [1]]), x.dtype))
    case.add_node(x, to_int64(pads), value, to_int64(axes), pads=pads, mode=mode, value=case.draw_option(1.5))


@register("CenterCropPad")
def draw_center_crop_pad(case):
    x = case.draw_floats(*case.draw_shape(1))
    axes = case.draw_optional(case.draw_axes(x.ndim))
    case.add_node(x, case.draw_integers(1, 7, len(axes or x.shape)), axes=axes)


@register("Expand")
def draw_expand(case):
    shape = case.draw_shape(allow_empty=True)
    case.add_node(case.draw_tensor(case.draw_broadcastable(shape)), to_int64(case.draw_broadcastable(shape)))


@register("Tile")
def draw_tile(case):
    x = case.draw_tensor(case.draw_shape(1, allow_empty=True))
    case.add_node(x, case.draw_integers(case.draw_flag(), 3, x.ndim))


@register("DepthToSpace SpaceToDepth")
def draw_block_rearrangement(case):
    block = case.randint(1, 3)
    x = case.draw_floats(*case.draw_integers(1, 2, 4) * [1, block * block, block, block])
    case.add_node(x, blocksize=block, mode=case.draw_option("CRD"))


@register("Constant")
def draw_constant(case):
    forms = {
        "value": numpy_helper.from_array(case.draw_tensor(case.draw_shape(allow_empty=True))),
        "value_float": case.random(),
        "value_floats": case.draw_floats(case.randint(0, 3)).tolist(),
        "value_int": case.randint(-9, 9),
        "value_ints": case.draw_list(case.randint(0, 3), -9, 9),
    }
    name = case.choice(list(forms) if case.opset >= 12 else ["value"])
    case.add_node(**{name: forms[name]})


@register("ConstantOfShape")
def draw_constant_of_shape(case):
    value = case.draw_optional(numpy_helper.from_array(case.draw_tensor([1])))
    case.add_node(to_int64(case.draw_shape(allow_empty=True)), value=value)


@register("Range")
def draw_range(case):
    dtype = case.choice([np.float32, np.float64, np.int32, np.int64])
    bounds = np.array([case.randint(-9, 9), case.randint(-9, 9), case.choice([-3, -1, 1, 2, 4])], dtype)
    case.add_node(*(bounds / 10 if bounds.dtype.kind == "f" else bounds))


@register("EyeLike")
def draw_eye_like(case):
    dtype = case.draw_option(get_element_type(np.float32), get_element_type(np.int64))
    case.add_node(case.draw_tensor(case.draw_shape(2, 2)), dtype=dtype, k=case.draw_optional(case.randint(-6, 6)))
