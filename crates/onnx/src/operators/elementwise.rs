//! Arithmetic, logic, activations and casts.

use tilery_graph::{Error, Result};
use tilery_ir::te::Tensor;
use tilery_ir::{BinaryOp, CompareOp, DType, Expr, UnaryOp};
use tilery_ops::shape::{ensure_float, ensure_numeric, ensure_same_type, require_shape};
use tilery_ops::{self as ops, ensure, math};

use super::{Operator, define_op};
use crate::node::Node;
use crate::types;

pub const OPERATORS: &[Operator] = &[
    define_op("Abs", 1, "", |n| import_unary(n, UnaryOp::Abs)),
    define_op("Neg", 1, "", |n| import_unary(n, UnaryOp::Neg)),
    define_op("Not", 1, "", |n| ensure_bool_input(n).and_then(|()| import_unary(n, UnaryOp::Not))),
    define_op("BitwiseNot", 18, "", |n| import_unary(n, UnaryOp::Not)),
    define_op("Sqrt", 1, "", |n| import_unary(n, UnaryOp::Sqrt)),
    define_op("Floor", 1, "", |n| import_unary(n, UnaryOp::Floor)),
    define_op("Ceil", 1, "", |n| import_unary(n, UnaryOp::Ceil)),
    define_op("Round", 11, "", |n| import_unary(n, UnaryOp::Round)),
    define_op("Exp", 1, "", |n| import_unary(n, UnaryOp::Exp)),
    define_op("Expm1", 29, "", |n| import_unary(n, UnaryOp::Expm1)),
    define_op("Log", 1, "", |n| import_unary(n, UnaryOp::Log)),
    define_op("Log1p", 29, "", |n| import_unary(n, UnaryOp::Log1p)),
    define_op("Tanh", 1, "", |n| import_unary(n, UnaryOp::Tanh)),
    define_op("Sigmoid", 1, "", |n| import_unary(n, UnaryOp::Sigmoid)),
    define_op("Erf", 9, "", |n| import_unary(n, UnaryOp::Erf)),
    define_op("Sin", 7, "", |n| import_unary(n, UnaryOp::Sin)),
    define_op("Cos", 7, "", |n| import_unary(n, UnaryOp::Cos)),
    define_op("Atan", 7, "", |n| import_unary(n, UnaryOp::Atan)),
    define_op("Tan", 7, "", |n| import_float_unary(n, "tan", math::tan)),
    define_op("Asin", 7, "", |n| import_float_unary(n, "asin", math::asin)),
    define_op("Acos", 7, "", |n| import_float_unary(n, "acos", math::acos)),
    define_op("Sinh", 9, "", |n| import_float_unary(n, "sinh", math::sinh)),
    define_op("Cosh", 9, "", |n| import_float_unary(n, "cosh", math::cosh)),
    define_op("Asinh", 9, "", |n| import_float_unary(n, "asinh", math::asinh)),
    define_op("Acosh", 9, "", |n| import_float_unary(n, "acosh", math::acosh)),
    define_op("Atanh", 9, "", |n| import_float_unary(n, "atanh", math::atanh)),
    define_op("Reciprocal", 1, "", |n| import_float_unary(n, "reciprocal", |x| 1.0 / x)),
    define_op("Sign", 9, "", |n| get_numeric_input(n).map(|x| ops::map("sign", x, math::sign))),
    define_op("IsNaN", 9, "", |n| get_numeric_input(n).map(|x| ops::map("is_nan", x, |x| x.is_nan()))),
    define_op("IsInf", 10, "detect_negative detect_positive", import_is_inf),
    define_op("Add", 1, "broadcast", |n| import_binary(n, BinaryOp::Add)),
    define_op("Sub", 1, "broadcast", |n| import_binary(n, BinaryOp::Sub)),
    define_op("Mul", 1, "broadcast", |n| import_binary(n, BinaryOp::Mul)),
    define_op("Div", 1, "broadcast", |n| import_binary(n, BinaryOp::Div)),
    define_op("Mod", 10, "fmod", import_mod),
    define_op("Pow", 1, "broadcast", |n| {
        accept_legacy_broadcast(n)?;
        Ok(ops::power(n, n.get_input(0)?, n.get_input(1)?)?)
    }),
    define_op("And", 1, "broadcast", |n| ensure_bool_input(n).and_then(|()| import_binary(n, BinaryOp::And))),
    define_op("Or", 1, "broadcast", |n| ensure_bool_input(n).and_then(|()| import_binary(n, BinaryOp::Or))),
    define_op("Xor", 1, "broadcast", |n| ensure_bool_input(n).and_then(|()| import_binary(n, BinaryOp::Xor))),
    define_op("BitwiseAnd", 18, "", |n| import_binary(n, BinaryOp::And)),
    define_op("BitwiseOr", 18, "", |n| import_binary(n, BinaryOp::Or)),
    define_op("BitwiseXor", 18, "", |n| import_binary(n, BinaryOp::Xor)),
    define_op("BitShift", 11, "direction", import_bit_shift),
    define_op("Equal", 1, "broadcast", |n| import_compare(n, CompareOp::Eq, [0, 1])),
    define_op("Less", 1, "broadcast", |n| import_compare(n, CompareOp::Lt, [0, 1])),
    define_op("LessOrEqual", 12, "", |n| import_compare(n, CompareOp::Le, [0, 1])),
    define_op("Greater", 1, "broadcast", |n| import_compare(n, CompareOp::Lt, [1, 0])),
    define_op("GreaterOrEqual", 12, "", |n| import_compare(n, CompareOp::Le, [1, 0])),
    define_op("Min", 1, "", |n| import_variadic(n, BinaryOp::Min)),
    define_op("Max", 1, "", |n| import_variadic(n, BinaryOp::Max)),
    define_op("Sum", 1, "", |n| import_variadic(n, BinaryOp::Add)),
    define_op("Mean", 1, "", |n| {
        Ok(ops::float_map("mean", &import_variadic(n, BinaryOp::Add)?, |sum| sum / n.count_inputs() as f64)?)
    }),
    define_op("Where", 9, "", super::angle::build_where),
    define_op("Clip", 1, "min max", import_clip),
    define_op("Relu", 1, "", |n| Ok(ops::relu(n.get_input(0)?, 0.0)?)),
    define_op("LeakyRelu", 1, "alpha", |n| Ok(ops::leaky_relu(n.get_input(0)?, n.get_attribute_or("alpha", 0.01)?)?)),
    define_op("PRelu", 7, "", import_prelu),
    define_op("ThresholdedRelu", 1, "alpha", |n| {
        import_alpha_activation(n, "thresholded_relu", math::thresholded_relu)
    }),
    define_op("Elu", 1, "alpha", |n| import_alpha_activation(n, "elu", math::elu)),
    define_op("Celu", 12, "alpha", |n| {
        import_alpha_activation(n, "celu", |x, alpha| alpha * math::elu(x / alpha, 1.0))
    }),
    define_op("Selu", 6, "alpha gamma", import_selu),
    define_op("HardSigmoid", 1, "alpha beta", import_hard_sigmoid),
    define_op("HardSwish", 14, "", |n| import_float_unary(n, "hard_swish", math::hard_swish)),
    define_op("Swish", 24, "alpha", |n| import_alpha_activation(n, "swish", math::swish)),
    define_op("Softplus", 1, "", |n| import_float_unary(n, "softplus", math::softplus)),
    define_op("Softsign", 1, "", |n| import_float_unary(n, "softsign", math::softsign)),
    define_op("Mish", 18, "", |n| import_float_unary(n, "mish", |x| &x * math::softplus(x.clone()).tanh())),
    define_op("Gelu", 20, "approximate", |n| import_float_unary(n, "gelu", select_gelu(n)?)),
    define_op("GeGLU", 29, "approximate", |n| import_gated_activation(n, select_gelu(n)?)),
    define_op("SwiGLU", 28, "alpha", |n| {
        n.get_attribute_or("alpha", 1.0).and_then(|alpha| import_gated_activation(n, |x| math::swish(x, alpha)))
    }),
    define_op("Shrink", 9, "bias lambd", import_shrink),
    define_op("Cast", 6, "to saturate round_mode", |n| {
        import_cast(n, types::import_dtype(n.require_attribute("to")?)?)
    }),
    define_op("CastLike", 15, "saturate round_mode", |n| import_cast(n, n.get_input(1)?.dtype())),
    define_op("BitCast", 26, "to", import_bit_cast),
];

fn get_numeric_input<'n>(node: &'n Node) -> Result<&'n Tensor> {
    ensure_numeric(node.get_input(0)?)?;
    node.get_input(0)
}

fn ensure_bool_input(node: &Node) -> Result<()> {
    let dtype = node.get_input(0)?.dtype();
    ensure!(dtype == DType::Bool, "expected bool elements, but got {dtype}");
    Ok(())
}

fn import_unary(node: &Node, op: UnaryOp) -> Result<Tensor> {
    Ok(ops::unary(op, node.get_input(0)?)?)
}

fn import_float_unary(node: &Node, name: &str, function: impl FnOnce(Expr) -> Expr) -> Result<Tensor> {
    Ok(ops::float_map(name, node.get_input(0)?, function)?)
}

fn import_alpha_activation(node: &Node, name: &str, function: impl FnOnce(Expr, f64) -> Expr) -> Result<Tensor> {
    let alpha = node.get_attribute_or("alpha", 1.0)?;
    import_float_unary(node, name, |x| function(x, alpha))
}

/// Before opset 7 an attribute enabled broadcasting. Without `axis` that is a special case of NumPy's.
pub(super) fn accept_legacy_broadcast(node: &Node) -> Result<()> {
    if node.opset < 7 {
        node.get_attribute::<bool>("broadcast")?;
    }
    Ok(())
}

fn import_binary(node: &Node, op: BinaryOp) -> Result<Tensor> {
    accept_legacy_broadcast(node)?;
    Ok(ops::binary(node, op, node.get_input(0)?, node.get_input(1)?)?)
}

fn import_compare(node: &Node, op: CompareOp, [left, right]: [usize; 2]) -> Result<Tensor> {
    accept_legacy_broadcast(node)?;
    Ok(ops::compare(node, op, node.get_input(left)?, node.get_input(right)?)?)
}

fn import_variadic(node: &Node, op: BinaryOp) -> Result<Tensor> {
    Ok(node
        .get_inputs_from(1)?
        .iter()
        .try_fold(node.get_input(0)?.clone(), |total, x| ops::binary(node, op, &total, x))?)
}

fn import_is_inf(node: &Node) -> Result<Tensor> {
    let (x, negative, positive) = (
        node.get_input(0)?,
        node.get_attribute_or("detect_negative", true)?,
        node.get_attribute_or("detect_positive", true)?,
    );
    ensure_float(x)?;
    let is = |x: &Expr, infinity: f64, is_detected: bool| {
        x.equals(infinity) & Expr::number(DType::Bool, f64::from(is_detected))
    };
    Ok(ops::map("is_infinite", x, |x| is(&x, f64::NEG_INFINITY, negative) | is(&x, f64::INFINITY, positive)))
}

fn import_mod(node: &Node) -> Result<Tensor> {
    if node.get_attribute_or("fmod", false)? {
        return import_binary(node, BinaryOp::Rem);
    }
    let operands = [get_numeric_input(node)?, node.get_input(1)?];
    ensure_same_type(operands)?;
    Ok(ops::zip(node, "modulo", operands, |[a, b]| math::floor_mod(&a, &b))?)
}

fn import_bit_shift(node: &Node) -> Result<Tensor> {
    node.require_attribute::<&str>("direction")?;
    import_binary(node, node.get_enum_attribute("direction", &[("LEFT", BinaryOp::Shl), ("RIGHT", BinaryOp::Shr)])?)
}

fn import_clip(node: &Node) -> Result<Tensor> {
    let x = get_numeric_input(node)?;
    let bound = |index: usize, name: &str| -> Result<Option<Expr>> {
        if node.opset < 11 {
            return Ok(node.get_attribute(name)?.map(|bound| Expr::number(x.dtype(), bound)));
        }
        ensure_same_type([x].into_iter().chain(node.get_optional_input(index)?))?;
        node.read_optional_scalar(index, name)
    };
    let (min, max) = (bound(1, "min")?, bound(2, "max")?);
    Ok(ops::map("clip", x, |x| {
        let raised = min.iter().fold(x, |x, min| x.max(min));
        max.iter().fold(raised, |x, max| x.min(max))
    }))
}

fn import_prelu(node: &Node) -> Result<Tensor> {
    let (x, slopes) = (get_numeric_input(node)?, node.get_input(1)?);
    ensure_same_type([x, slopes])?;
    let slopes = ops::broadcast_to(node, slopes, x.shape())?;
    Ok(ops::zip(node, "prelu", [x, &slopes], |[x, slope]| math::leaky_relu(x, slope))?)
}

fn import_selu(node: &Node) -> Result<Tensor> {
    let (alpha, gamma) = (
        node.get_attribute_or("alpha", 1.673_263_192_176_818_8)?,
        node.get_attribute_or("gamma", 1.050_701_022_148_132_3)?,
    );
    import_float_unary(node, "selu", |x| gamma * math::elu(x, alpha))
}

fn import_hard_sigmoid(node: &Node) -> Result<Tensor> {
    let (slope, offset) = (node.get_attribute_or("alpha", 0.2)?, node.get_attribute_or("beta", 0.5)?);
    import_float_unary(node, "hard_sigmoid", |x| math::hard_sigmoid(x, slope, offset))
}

fn select_gelu(node: &Node) -> Result<fn(Expr) -> Expr> {
    node.get_enum_attribute("approximate", &[("none", math::gelu as fn(Expr) -> Expr), ("tanh", math::gelu_tanh)])
}

fn import_gated_activation(node: &Node, activation: impl FnOnce(Expr) -> Expr) -> Result<Tensor> {
    let [gates, values] = node.get_inputs()?;
    ensure_float(gates)?;
    ensure_same_type([gates, values])?;
    require_shape(node, "the second input", values, gates.shape())?;
    let product = |[gate, value]: [Expr; 2]| {
        (activation(math::cast_to_accumulator(&gate)) * math::cast_to_accumulator(&value)).cast(gate.dtype())
    };
    Ok(ops::zip(node, "gated", [gates, values], product)?)
}

fn import_shrink(node: &Node) -> Result<Tensor> {
    let (input, bias, threshold) =
        (get_numeric_input(node)?, node.get_attribute_or("bias", 0.0)?, node.get_attribute_or("lambd", 0.5)?);
    Ok(ops::map("shrink", input, |x| {
        let x = if x.dtype().is_float() { math::cast_to_accumulator(&x) } else { x.cast(DType::F64) };
        let unless_low = Expr::select(x.greater_than(threshold), &x - bias, x.make_const(0.0));
        Expr::select(x.less_than(-threshold), &x + bias, unless_low).cast(input.dtype())
    }))
}

fn import_cast(node: &Node, dtype: DType) -> Result<Tensor> {
    // These apply only to 8-bit floats, which are refused by name.
    node.get_attribute_since(19, "saturate", true)?;
    node.get_attribute_since(24, "round_mode", "up")?;
    let x = node.get_input(0)?;
    Ok(if x.dtype() == dtype {
        x.clone()
    } else {
        ops::map("cast", x, |x| tilery_graph::passes::round_to_dtype(&x, dtype))
    })
}

fn import_bit_cast(node: &Node) -> Result<Tensor> {
    let (x, dtype) = (node.get_input(0)?, types::import_dtype(node.require_attribute("to")?)?);
    if x.dtype().byte_width() != dtype.byte_width() {
        return Err(Error::new_invalid_model(format!("{} and {dtype} differ in width", x.dtype())));
    }
    let stored = |dtype: DType| if dtype == DType::Bool { DType::U8 } else { dtype };
    Ok(ops::map("bit_cast", x, |x| x.cast(stored(x.dtype())).bitcast(stored(dtype)).cast(dtype)))
}
