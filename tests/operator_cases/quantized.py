"""Quantization and the operators on quantized tensors."""

import ml_dtypes
import numpy as np

from .case import MICROSOFT, Initializer, get_element_type, register
from .spatial import draw_convolution_shapes, draw_pool_attributes

BYTE_TYPES = (np.uint8, np.int8)
INT4_TYPES = (ml_dtypes.uint4, ml_dtypes.int4)


def draw_quantized(case, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return case.draw_integers(limits.min, limits.max, *shape).astype(dtype)


def draw_scale(case, *shape):
    return case.draw_uniform(0.01, 0.05, *shape)


def draw_quantization(case, dtype, *shape, requires_zero_point=False):
    """Returns a scale and a zero point, which may be None."""
    zero_point = draw_quantized(case, dtype, *shape)
    return draw_scale(case, *shape), zero_point if requires_zero_point or case.random() < 0.8 else None


def draw_weights(case, dtype, *shape):
    """Seven bits, because ONNX Runtime's AVX2 kernels saturate sums of two products at 16 bits."""
    return case.draw_integers(*(0, 127) if dtype == np.uint8 else (-64, 63), *shape, dtype=dtype)


@register("DequantizeLinear QuantizeLinear")
@register("DequantizeLinear QuantizeLinear", MICROSOFT)
def draw_linear_quantization(case):
    has_blocks, is_dequantize = "block_size" in case.schema.attributes, case.op_type == "DequantizeLinear"
    shape, dtype = case.draw_shape(2), case.choice([*BYTE_TYPES, np.int16, *INT4_TYPES * is_dequantize])
    axis, block_size = case.draw_optional(case.draw_axis(len(shape))), case.draw_option(2) if has_blocks else None
    quantized_axis = 1 if axis is None else axis
    parameter_shape = case.choice([[], [1], [shape[quantized_axis]]])
    if block_size:
        parameter_shape = list(shape)
        parameter_shape[quantized_axis] = -(-shape[quantized_axis] // block_size)
    scale, zero_point = draw_quantization(case, dtype, *parameter_shape)
    x = draw_quantized(case, dtype, *shape) if is_dequantize else case.draw_floats(*shape)
    if dtype in INT4_TYPES:
        x, zero_point = Initializer(x), None if zero_point is None else Initializer(zero_point)
    output_dtype = case.draw_option(get_element_type(np.float32 if is_dequantize else dtype))
    case.add_node(x, scale, zero_point, axis=axis, block_size=block_size, output_dtype=output_dtype)


@register("DynamicQuantizeLinear")
def draw_dynamic_quantization(case):
    x = case.draw_floats(*case.draw_shape(1))
    case.add_node(case.choice([x, x, abs(x), -abs(x), x * 0]))


@register("MatMulInteger QLinearMatMul")
@register("DynamicQuantizeMatMul MatMulIntegerToFloat QGemm", MICROSOFT)
def draw_quantized_matmul(case):
    (m, n, k), (a_type, b_type) = case.draw_list(3, 1, 9), case.choices(BYTE_TYPES, k=2)
    batch = [] if case.op_type == "QGemm" else case.draw_shape(0, 1)
    a, b = draw_quantized(case, a_type, *batch, m, k), draw_weights(case, b_type, k, n)
    a_scale, a_zero = draw_quantization(case, a_type)
    b_scale, b_zero = draw_quantization(case, b_type, *case.choice([[], [1], [n]]))
    bias, output = case.draw_optional(case.draw_floats(n)), draw_quantization(case, a_type, requires_zero_point=True)
    case.integer_tolerance = int(case.op_type != "MatMulInteger")
    match case.op_type:
        case "MatMulInteger":
            case.add_node(a, b, a_zero, b_zero)
        case "QLinearMatMul":
            case.add_node(a, a_scale, a_zero, b, b_scale, b_zero, *output)
        case "DynamicQuantizeMatMul":
            case.add_node(case.draw_floats(*a.shape), b, b_scale, b_zero, bias)
        case "MatMulIntegerToFloat":
            case.add_node(a, b, a_scale, b_scale, a_zero, b_zero, bias)
        case "QGemm":
            transpose_a, transpose_b = case.draw_option(1), case.draw_option(1)
            a, b = a.T.copy() if transpose_a else a, b.T.copy() if transpose_b else b
            bias = case.draw_optional(case.draw_integers(-999, 999, *case.draw_broadcastable([m, n]), dtype=np.int32))
            inputs = a, a_scale, a_zero, b, b_scale, b_zero, bias, *case.choice([(), output])
            case.add_node(*inputs, transA=transpose_a, transB=transpose_b, alpha=case.draw_option(0.5))


@register("ConvInteger QLinearConv")
def draw_quantized_convolution(case):
    input_shape, weight_shape, attributes = draw_convolution_shapes(case)
    x_type, weight_type = case.choices(BYTE_TYPES, k=2)
    x, weights = draw_quantized(case, x_type, *input_shape), draw_weights(case, weight_type, *weight_shape)
    (x_scale, x_zero), (_, weight_zero) = draw_quantization(case, x_type), draw_quantization(case, weight_type)
    if case.op_type == "ConvInteger":
        case.add_node(x, weights, x_zero, weight_zero, **attributes)
        return
    case.integer_tolerance = 1
    weight_scale = draw_scale(case, *case.choice([[], weight_shape[:1]])) / 20
    bias = case.draw_optional(case.draw_integers(-999, 999, weight_shape[0], dtype=np.int32))
    output = draw_quantization(case, x_type)
    case.add_node(x, x_scale, x_zero, weights, weight_scale, weight_zero, *output, bias, **attributes)


@register(
    """QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid
    QLinearSoftmax QLinearWhere""",
    MICROSOFT,
)
def draw_requantizing_operator(case):
    case.integer_tolerance = 1
    dtype, shape = case.choice(BYTE_TYPES), case.draw_shape(3)
    channels_last = case.draw_option(1)

    def draw_parameters():
        # ONNX Runtime's other kernels crash unless the parameters are all present and constant.
        if case.op_type in ("QLinearAdd", "QLinearMul"):
            return draw_quantization(case, dtype)
        return tuple(map(Initializer, draw_quantization(case, dtype, requires_zero_point=True)))

    def draw_operand(shape):
        return draw_quantized(case, dtype, *shape), *draw_parameters()

    output = draw_parameters()

    match case.op_type:
        case "QLinearAdd" | "QLinearMul":
            case.add_node(*draw_operand(shape), *draw_operand(case.draw_broadcastable(shape)), *output)
        case "QLinearConcat":
            case.add_node(*output, *draw_operand(shape), *draw_operand(shape), axis=case.draw_axis(len(shape)))
        case "QLinearWhere":
            case.add_node(case.draw_tensor(shape, bool), *draw_operand(shape), *draw_operand(shape), *output)
        case "QLinearSoftmax":
            output = np.float32(1 / 256), dtype(np.iinfo(dtype).min)
            axis = case.draw_optional(case.draw_axis(len(shape)))
            case.add_node(*draw_operand(shape), *output, axis=axis, opset=case.choice([11, 13]))
        case "QLinearAveragePool":
            # ONNX Runtime's kernel crashes on an empty output.
            extents = case.draw_list(case.randint(1, 3), 3, 8)
            _, attributes = draw_pool_attributes(case, len(extents))
            if attributes["ceil_mode"]:
                # ONNX Runtime's quantized kernel counts what overhangs the padding, unlike its float kernel.
                attributes["count_include_pad"] = None
            shape = [2, *extents, 3] if channels_last else [2, 3, *extents]
            case.add_node(*draw_operand(shape), *output, channels_last=channels_last, **attributes)
        case _:
            case.add_node(*draw_operand(shape), *output, channels_last=channels_last, alpha=case.draw_option(0.3))


@register("MatMulNBits", MICROSOFT)
def draw_low_bit_matmul(case):
    bits, block_size, n, k = case.choice([2, 4, 4, 8]), case.choice([16, 32]), case.randint(1, 9), case.randint(1, 80)
    block_count = -(-k // block_size)
    packed_zero_points = draw_quantized(case, np.uint8, n, -(-block_count * bits // 8))
    group_indices = case.numbers.permutation(k).astype(np.int32) // block_size
    case.add_node(
        case.draw_floats(*case.draw_shape(1, 2), k),
        Initializer(draw_quantized(case, np.uint8, n, block_count, block_size * bits // 8)),
        Initializer(draw_scale(case, *case.choice([[n, block_count], [n * block_count]]))),
        case.draw_option(Initializer(packed_zero_points), Initializer(case.draw_uniform(0, 3, n, block_count))),
        case.draw_optional(Initializer(group_indices)) if bits == 4 else None,
        case.draw_optional(case.draw_floats(n)),
        K=k,
        N=n,
        bits=bits,
        block_size=block_size,
        accuracy_level=case.draw_option(1),
    )


@register("GatherBlockQuantized", MICROSOFT)
def draw_quantized_gather(case):
    dtype, block_size = case.choice([np.uint8, np.uint8, *INT4_TYPES]), case.choice([16, 32])
    shape, is_packed = case.draw_shape(2, 3), dtype == np.uint8
    bits = case.choice([2, 4, 8]) if is_packed else 4
    gather_axis, quantize_axis = (0, len(shape) - 1) if is_packed else case.choices(range(-2, 2), k=2)

    def get_shape(extent, is_packed):
        resized = list(shape)
        resized[quantize_axis] = -(-extent * bits // 8) if is_packed else extent
        return resized

    shape[quantize_axis] = length = case.choice([16, 40, 48, 64])
    block_count = -(-length // block_size)
    case.add_node(
        Initializer(draw_quantized(case, dtype, *get_shape(length, is_packed))),
        case.draw_integers(-shape[gather_axis], shape[gather_axis] - 1, *case.draw_shape(0, 2)),
        draw_scale(case, *get_shape(block_count, False)),
        case.draw_optional(Initializer(draw_quantized(case, dtype, *get_shape(block_count, is_packed)))),
        bits=bits,
        block_size=block_size,
        gather_axis=gather_axis,
        quantize_axis=quantize_axis,
    )
