"""Elementwise arithmetic, logic, activations and casts."""

import numpy as np

from .case import FLOAT_TYPES, INTEGER_TYPES, MICROSOFT, NUMERIC_TYPES, get_element_type, register


@register("""Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf
    IsNaN LeakyRelu Log Mish Reciprocal Round Selu Sigmoid Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu""")
@register("Gelu QuickGelu", MICROSOFT)
def draw_float_function(case):
    x = np.array(case.draw_tensor(case.draw_shape(allow_empty=True), case.choice(FLOAT_TYPES)) * 2)
    special_values = [0, 0.5, 1, -1, 2.5] + [np.nan, np.inf, -np.inf] * case.op_type.startswith("Is")
    x.flat[::3] = case.choices(special_values, k=len(x.flat[::3]))
    case.add_node(
        x,
        **{name: case.draw_option(0.5, 1.5) for name in ("alpha", "beta", "gamma")},
        approximate=case.draw_option("tanh"),
        detect_negative=case.draw_option(0),
        detect_positive=case.draw_option(0),
    )


@register("Abs Identity Neg Relu Shrink Sign Size")
def draw_numeric_function(case):
    x = case.draw_tensor(case.draw_shape(allow_empty=True))
    case.add_node(x, bias=case.draw_option(0.5), lambd=case.draw_option(1.5))


def draw_operands(case, dtypes, count=2):
    shape, dtype = case.draw_shape(allow_empty=True), case.choice(dtypes)
    return [case.draw_tensor(case.draw_broadcastable(shape), dtype) for _ in range(count)]


@register("Add Equal Greater GreaterOrEqual Less LessOrEqual Mul Sub")
def draw_arithmetic(case):
    case.add_node(*draw_operands(case, NUMERIC_TYPES))


@register("Max Mean Min Sum")
def draw_variadic(case):
    case.add_node(*draw_operands(case, NUMERIC_TYPES, case.randint(1, 3)))


@register("And Not Or Xor")
def draw_logic(case):
    case.add_node(*draw_operands(case, [bool]))


@register("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor")
def draw_bitwise(case):
    case.add_node(*draw_operands(case, INTEGER_TYPES))


@register("BitShift")
def draw_bit_shift(case):
    case.add_node(*draw_operands(case, [np.uint8, np.uint32, np.uint64]), direction=case.choice(["LEFT", "RIGHT"]))


@register("Div Mod")
def draw_division(case):
    dividend, divisor = draw_operands(case, NUMERIC_TYPES)
    case.add_node(dividend, np.where(divisor == 0, 1, divisor), fmod=case.draw_option(1))


@register("Pow")
def draw_power(case):
    shape, dtypes = case.draw_shape(), [np.float32, np.float64, np.int32, np.int64]
    base = case.draw_integers(-40, 40, *shape, dtype=case.choice(dtypes))
    exponent = case.draw_integers(0, 5, *case.draw_broadcastable(shape), dtype=case.choice(dtypes))
    if exponent.dtype.kind == "f" and case.draw_flag():
        base, exponent = abs(base), exponent / 4
    case.add_node(base, exponent)


@register("Where")
def draw_where(case):
    shape, dtype = case.draw_shape(allow_empty=True), case.choice(NUMERIC_TYPES)
    case.add_node(*(case.draw_tensor(case.draw_broadcastable(shape), dtype) for dtype in (bool, dtype, dtype)))


@register("PRelu")
def draw_prelu(case):
    shape = case.draw_shape()
    case.add_node(case.draw_floats(*shape), case.draw_floats(*case.draw_broadcastable(shape)))


@register("Clip")
def draw_clip(case):
    x = case.draw_tensor(case.draw_shape(allow_empty=True))
    low, high = (case.draw_optional(case.draw_tensor([], x.dtype)) for _ in range(2))
    case.add_node(x, low, high, min=case.draw_option(-0.5, 1.0), max=case.draw_option(0.5))


@register("Cast CastLike")
def draw_cast(case):
    source, target = case.choices([*NUMERIC_TYPES, bool, np.float16], k=2)
    x = case.draw_tensor(case.draw_shape(allow_empty=True), source)
    # The conversion of a negative float to an unsigned integer is undefined.
    x = abs(x) if target == np.uint8 else x
    case.add_node(x, np.zeros(1, target), to=get_element_type(target), saturate=case.draw_option(0))


@register("BitCast")
def draw_bit_cast(case):
    source, target = case.choice([(np.float32, np.int32), (np.int8, np.uint8), (np.float64, np.uint64)])
    case.add_node(case.draw_tensor(case.draw_shape(), source), to=get_element_type(target))


@register("Dropout")
def draw_inference_dropout(case):
    ratio, training_mode = case.draw_optional(np.float32(0.25)), case.draw_optional(np.False_)
    # Before opset 12 the mask is unspecified in inference.
    outputs = None if case.opset >= 12 else [True]
    case.add_node(case.draw_floats(*case.draw_shape()), ratio, training_mode, outputs=outputs, seed=case.draw_option(1))


@register("BiasGelu FastGelu", MICROSOFT)
def draw_biased_gelu(case):
    shape = case.draw_shape(1)
    case.add_node(case.draw_floats(*shape), case.draw_optional(case.draw_floats(shape[-1])))
