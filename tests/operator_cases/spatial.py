"""Convolution, pooling, resizing and sampling."""

import math

import numpy as np

from .case import MICROSOFT, register, to_int64
from .numeric import draw_activation


def draw_window(case, rank):
    """Returns the kernel shape and the window attributes."""
    kernel = case.draw_list(rank, 1, 3)
    auto_pad = case.draw_option(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    is_same = auto_pad in ("SAME_UPPER", "SAME_LOWER")
    return kernel, {
        "auto_pad": auto_pad,
        # For SAME padding ONNX Runtime ignores dilations and lets pads go negative, unlike TensorFlow and ONNX.
        "strides": case.draw_optional([case.randint(1, extent if is_same else 3) for extent in kernel]),
        "dilations": None if is_same else case.draw_optional(case.draw_list(rank, 1, 2)),
        "pads": None if auto_pad else case.draw_optional([case.randrange(extent) for extent in kernel * 2]),
    }


def draw_convolution_shapes(case):
    """Returns the shapes of the input and the weights, and the attributes."""
    rank, (batch, group_count, input_count, output_count) = case.randint(1, 3), case.draw_list(4, 1, 3)
    kernel, attributes = draw_window(case, rank)
    attributes |= {"group": group_count if group_count > 1 else None, "kernel_shape": case.draw_optional(kernel)}
    input_shape = [batch, group_count * input_count, *case.draw_list(rank, 3, 8)]
    return input_shape, [group_count * output_count, input_count, *kernel], attributes


@register("Conv")
@register("FusedConv", MICROSOFT)
def draw_convolution(case):
    input_shape, weight_shape, attributes = draw_convolution_shapes(case)
    activation, parameters = draw_activation(case)
    bias = case.draw_optional(case.draw_floats(weight_shape[0]))
    inputs = case.draw_floats(*input_shape), case.draw_floats(*weight_shape), bias
    case.add_node(*inputs, activation=activation, activation_params=parameters or None, **attributes)


@register("ConvTranspose")
def draw_transposed_convolution(case):
    (batch, channels, *extents), (_, output_count, *kernel), attributes = draw_convolution_shapes(case)
    strides = attributes["strides"] or [1] * len(kernel)
    output_shape = [extent * stride + case.randint(-1, 1) for extent, stride in zip(extents, strides, strict=True)]
    case.add_node(
        case.draw_floats(batch, channels, *extents),
        case.draw_floats(channels, output_count, *kernel),
        case.draw_optional(case.draw_floats(output_count * (attributes["group"] or 1))),
        output_padding=case.draw_optional([case.randrange(stride) for stride in strides]),
        output_shape=case.draw_option(None, output_shape),
        **attributes,
    )


def draw_pool_attributes(case, rank):
    """Returns the spatial extents and the attributes."""
    kernel, attributes = draw_window(case, rank)
    attributes |= {"kernel_shape": kernel, "ceil_mode": case.draw_option(1), "count_include_pad": case.draw_option(1)}
    if attributes["auto_pad"]:
        attributes["pads"] = case.draw_optional([case.randrange(extent) for extent in kernel * 2])
    if attributes["ceil_mode"] and attributes["count_include_pad"] and "Average" in case.op_type:
        # ONNX's reference and ONNX Runtime disagree on this, and no framework exports it, so it is refused.
        attributes["dilations"] = None
    # A dilated window over one element may contain only padding, whose maximum and mean are undefined.
    return case.draw_list(rank, 2 if attributes["dilations"] else 1, 8), attributes


@register("AveragePool LpPool MaxPool")
def draw_pool(case):
    extents, attributes = draw_pool_attributes(case, case.randint(1, 3))
    x = case.draw_floats(*case.draw_list(2, 1, 3), *extents)
    case.add_node(x, p=case.draw_option(1, 3), storage_order=case.draw_option(1), **attributes)


@register("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def draw_global_pool(case):
    case.add_node(case.draw_floats(*case.draw_shape(3, 5)), p=case.draw_option(1, 3))


@register("MaxUnpool")
def draw_max_unpool(case):
    shape = case.draw_list(case.randint(3, 4), 2, 4)
    kernel = case.draw_list(len(shape) - 2, 2, 3)
    indices = case.numbers.permutation(math.prod(shape)).reshape(shape)
    case.add_node(
        case.draw_floats(*shape),
        indices,
        case.draw_optional(to_int64(shape[:2] + [extent * 3 + 1 for extent in shape[2:]])),
        kernel_shape=kernel,
        strides=case.draw_optional(kernel),
        pads=case.draw_optional(case.draw_list(len(kernel), 0, 1) + [0] * len(kernel)),
    )


@register("Resize Upsample")
def draw_resize(case):
    x = case.draw_floats(*case.draw_list(2, 1, 2), *case.draw_list(2, 4, 24))
    factors = [1, 1.1, 1.5, 2, 7 / 3, 3] + [1 / 3, 0.5, 0.6, 0.8] * (case.op_type == "Resize")
    scales = np.float32([1, 1, *case.choices(factors, k=2)])
    if case.opset < 11:
        case.add_node(x, scales, scales=scales.tolist(), mode=case.draw_option("linear"))
        return
    mode, axes = (
        case.draw_option(None, "linear", "cubic"),
        case.draw_option([2, 3], [-1, -2]) if case.opset >= 18 else None,
    )
    transformations = ["asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize"]
    transformations += ["tf_half_pixel_for_nn"] * (case.opset == 11) + ["half_pixel_symmetric"] * (case.opset >= 19)
    transformation = case.draw_option(*transformations)
    selected, omitted = axes or slice(None), np.float32([]) if case.opset == 11 else None
    region = np.float32([[0, 0, *case.draw_uniform(-0.2, 0.4, 2)], [1, 1, *case.draw_uniform(0.6, 1.2, 2)]])
    is_crop = transformation == "tf_crop_and_resize"
    sizes = case.draw_optional(to_int64([*x.shape[:2], *case.draw_list(2, 1, 20)])[selected])
    if mode is None and sizes is not None:
        # ONNX Runtime rounds the ratio of the extents to float32, and then differs from PyTorch and ONNX's reference.
        x = case.draw_floats(*x.shape[:2], *case.choices([4, 8, 16], k=2))
    if is_crop:
        # ONNX Runtime ignores the region of an axis whose scale is 1, unlike TensorFlow.
        x, scales = case.draw_floats(*x.shape[:2], 32, 32), np.float32([1, 1, 0.3, 1.1])
    case.add_node(
        x,
        region[:, selected].ravel() if is_crop else omitted,
        scales[selected] if sizes is None else omitted,
        sizes,
        mode=mode,
        axes=axes,
        coordinate_transformation_mode=transformation,
        nearest_mode=case.draw_option("round_prefer_ceil", "floor", "ceil"),
        antialias=case.draw_option(1) if mode else None,
        cubic_coeff_a=case.draw_option(-0.5),
        exclude_outside=case.draw_option(1) if mode == "cubic" else None,
        extrapolation_value=case.draw_option(7.0),
        # ONNX Runtime does not apply the policy to negative axes.
        keep_aspect_ratio_policy=case.draw_option("not_larger", "not_smaller") if axes == [2, 3] else None,
    )


@register("GridSample")
def draw_grid_sample(case):
    batch, channels, *extents = case.draw_shape(4, 5 if case.opset >= 20 else 4)
    case.add_node(
        case.draw_floats(batch, channels, *extents),
        case.draw_uniform(-2, 2, batch, *case.draw_list(len(extents), 1, 4), len(extents)),
        mode=case.draw_option("nearest", "cubic" if case.opset >= 20 else "bicubic"),
        padding_mode=case.draw_option("border", "reflection"),
        align_corners=case.draw_option(1),
    )


@register("AffineGrid")
def draw_affine_grid(case):
    # With align_corners, ONNX Runtime differs from PyTorch on an axis of extent 1.
    size = case.draw_list(case.randint(4, 5), 2, 5)
    theta = case.draw_floats(size[0], len(size) - 2, len(size) - 1)
    case.add_node(theta, to_int64(size), align_corners=case.draw_option(1))


def compute_window_counts(extents, kernel, attributes):
    rank = len(kernel)
    pads = np.reshape(attributes["pads"] or [0] * 2 * rank, (2, rank)).sum(0)
    spans = (np.array(kernel) - 1) * (attributes["dilations"] or 1) + 1
    return (extents + pads - spans) // (attributes["strides"] or 1) + 1


@register("DeformConv")
def draw_deformable_convolution(case):
    (kernel, attributes), extents = draw_window(case, 2), case.draw_list(2, 5, 7)
    batch, group_count, offset_group_count = case.draw_list(3, 1, 2)
    tap_shape = [offset_group_count * math.prod(kernel), *compute_window_counts(extents, kernel, attributes)]
    case.add_node(
        case.draw_floats(batch, 4, *extents),
        case.draw_floats(6, 4 // group_count, *kernel),
        case.draw_floats(batch, 2 * tap_shape[0], *tap_shape[1:]),
        case.draw_optional(case.draw_floats(6)),
        case.draw_optional(case.draw_floats(batch, *tap_shape)),
        group=group_count,
        offset_group=offset_group_count,
        kernel_shape=case.draw_optional(kernel),
        **attributes,
    )


@register("Col2Im")
def draw_columns_to_image(case):
    extents = case.draw_list(case.randint(1, 3), 5, 7)
    kernel, attributes = draw_window(case, len(extents))
    window_count = math.prod(compute_window_counts(extents, kernel, attributes))
    x = case.draw_floats(case.randint(1, 2), case.randint(1, 2) * math.prod(kernel), window_count)
    case.add_node(x, to_int64(extents), to_int64(kernel), **attributes)


def draw_regions(case):
    """Returns images, boxes and the batch index of each box."""
    count = case.randint(1, 4)
    boxes = np.sort(case.draw_uniform(-2, 12, count, 2, 2), 1).reshape(count, 4)
    return case.draw_floats(2, 3, *case.draw_list(2, 4, 9)), boxes, case.draw_integers(0, 1, count)


@register("RoiAlign")
def draw_roi_align(case):
    case.add_node(
        *draw_regions(case),
        mode=case.draw_option("max"),
        coordinate_transformation_mode=case.draw_option("output_half_pixel"),
        spatial_scale=case.draw_option(0.5),
        **{name: case.draw_option(2, 3) for name in ("output_height", "output_width", "sampling_ratio")},
    )


@register("MaxRoiPool")
def draw_roi_pool(case):
    x, boxes, batch_indices = draw_regions(case)
    regions = np.column_stack([batch_indices, boxes]).astype(np.float32)
    case.add_node(x, regions, pooled_shape=case.draw_list(2, 1, 3), spatial_scale=case.draw_option(0.5))
