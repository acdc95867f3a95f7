//! Math functions expanded into basic operations, so that kernels call no library.
//!
//! The expansions run as vector code: they do not branch, except for rare slow paths under `if_then_else`.

mod double_word;
mod erf;
mod exponential;
mod format;
mod logarithm;
mod power;
mod remainder;
mod tables;
mod trigonometry;

use crate::{BinaryOp, DType, Expr, ExprKind, UnaryOp};

/// The expansion of `node`, if it is a math function. The expansion may use other math functions.
pub fn expand_function(node: &Expr) -> Option<Expr> {
    if !node.dtype().is_float() {
        return None;
    }
    let widen = |x: &Expr| x.cast(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
    let expansion = match node.kind() {
        ExprKind::Unary(op, x) => find_unary_expansion(*op)?(&widen(x)),
        ExprKind::Binary(BinaryOp::Pow, [x, y]) => power::pow(&widen(x), &widen(y)),
        ExprKind::Binary(BinaryOp::Rem, [x, y]) => remainder::fmod(&widen(x), &widen(y)),
        _ => return None,
    };
    Some(expansion.cast(node.dtype()))
}

fn find_unary_expansion(op: UnaryOp) -> Option<fn(&Expr) -> Expr> {
    Some(match op {
        UnaryOp::Exp => exponential::exp,
        UnaryOp::Expm1 => exponential::expm1,
        UnaryOp::Sigmoid => exponential::sigmoid,
        UnaryOp::Tanh => exponential::tanh,
        UnaryOp::Log => logarithm::log,
        UnaryOp::Log1p => logarithm::log1p,
        UnaryOp::Erf => erf::erf,
        UnaryOp::Sin => trigonometry::sin,
        UnaryOp::Cos => trigonometry::cos,
        UnaryOp::Atan => trigonometry::atan,
        _ => return None,
    })
}
