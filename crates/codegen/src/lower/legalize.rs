//! Rewrites the operations that have no instruction in terms of those that do.

use tilery_ir::{BinaryOp, DType, Expr, ExprKind, Scalar, UnaryOp};

/// Returns an equivalent expression of simpler operations, or `None` if `node` is already legal.
pub fn legalize_op(node: &Expr) -> Option<Expr> {
    let is_half = |expr: &Expr| matches!(expr.dtype(), DType::F16 | DType::BF16);
    let dtype = node.dtype();
    match node.kind() {
        ExprKind::Unary(..) | ExprKind::Binary(..) | ExprKind::Compare(..) | ExprKind::MulAdd(_)
            if node.iter_operands().any(is_half) =>
        {
            Some(node.map_operands(&mut |operand| operand.cast(DType::F32)).cast(dtype))
        }
        ExprKind::Cast(x) => legalize_cast(x, dtype),
        ExprKind::Unary(UnaryOp::Neg, x) if dtype.is_integer() => Some(x.make_const(0.0) - x),
        ExprKind::Unary(UnaryOp::Abs, x) if dtype.is_integer() => Some(Expr::select(x.less_than(0), -x, x.clone())),
        ExprKind::Binary(op @ (BinaryOp::FloorDiv | BinaryOp::FloorMod), [a, b]) => {
            let rounded_up = (a % b).not_equal(0) & (a.less_than(0) ^ b.less_than(0));
            let (truncated, correction) =
                if *op == BinaryOp::FloorDiv { (a / b, !a.make_const(0.0)) } else { (a % b, b.clone()) };
            Some(truncated + Expr::select(rounded_up, correction, a.make_const(0.0)))
        }
        ExprKind::Binary(op @ (BinaryOp::Min | BinaryOp::Max), [a, b]) if dtype == DType::Bool => {
            Some(if *op == BinaryOp::Min { a & b } else { a | b })
        }
        _ => tilery_ir::math::expand_function(node),
    }
}

fn legalize_cast(x: &Expr, to: DType) -> Option<Expr> {
    use DType::{BF16, Bool, F16, F32, I32, U16, U32};
    match (x.dtype(), to) {
        (_, Bool) => Some(x.not_equal(0)),
        (BF16, F32) => Some((x.bitcast(U16).cast(U32) << 16).bitcast(F32)),
        (F32, BF16) => {
            let bits = x.bitcast(U32);
            let nearest_even = &bits + 0x7fff + ((&bits >> 16) & 1);
            Some((Expr::select(x.is_nan(), &bits | 0x40_0000, nearest_even) >> 16).cast(U16).bitcast(BF16))
        }
        (F16, F32) | (F32, F16) => None,
        (F16 | BF16, _) | (_, F16 | BF16) => Some(x.cast(F32).cast(to)),
        (from, _) if from.is_float() && to.is_integer() && to.bit_width() < 32 => {
            let [min_value, max_value] = [Scalar::min_value(to), Scalar::max_value(to)].map(Scalar::to_f64);
            Some(x.max(min_value).min(max_value).cast(I32).cast(to))
        }
        _ => None,
    }
}
