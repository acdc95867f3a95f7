//! The subgraph that PyTorch exports for `angle` of a spectrum.
//!
//! It is `Where(x < 0, Where(y > 0, a + π, a - π), a)` with `a = Atan(y / x)`. At `y == 0` that gives -π for a negative
//! `x` and NaN for a zero one, where PyTorch gives π and 0. A real signal has `y == 0` in its first and last bin, and
//! vocoders feed these phases to convolutions.

use std::f64::consts::PI;

use tilery_graph::Result;
use tilery_ir::te::Tensor;
use tilery_ir::{BinaryOp, CompareOp, Expr, ExprKind, UnaryOp};
use tilery_ops as ops;

use crate::node::Node;

/// The Where operator, which gives PyTorch's result if it ends that subgraph.
pub fn build_where(n: &Node) -> Result<Tensor> {
    let [condition, then, otherwise] = n.get_inputs()?;
    let selected = ops::select(n, condition, then, otherwise)?;
    let Some([x, y]) = match_angle(condition, then, otherwise).filter(|[_, y]| is_view_of_spectrum(n, y)) else {
        return Ok(selected);
    };
    Ok(ops::zip(n, "angle", [&x, &y, &selected], |[x, y, angle]| {
        let on_real_axis = Expr::select(x.less_than(0.0), angle.make_const(PI), angle.make_const(0.0));
        Expr::select(y.equals(0.0) & x.less_equal(0.0), on_real_axis, angle)
    })?)
}

/// The real and the imaginary part.
fn match_angle(condition: &Tensor, corrected: &Tensor, arctangent: &Tensor) -> Option<[Tensor; 2]> {
    let ExprKind::Unary(UnaryOp::Atan, slope) = get_operation(arctangent)? else { return None };
    let slope = get_loaded_tensor(slope)?;
    let ExprKind::Binary(BinaryOp::Div, [y, x]) = get_operation(&slope)? else { return None };
    let (x, y) = (get_loaded_tensor(x)?, get_loaded_tensor(y)?);
    let ExprKind::Select([is_upper, upper, lower]) = get_operation(corrected)? else { return None };

    let is_comparison_with_zero = |comparison: &Tensor, part: &Tensor, side: usize| {
        matches!(get_operation(comparison), Some(ExprKind::Compare(CompareOp::Lt, operands))
            if get_loaded_tensor(&operands[side]).as_ref() == Some(part) && operands[1 - side].is_const_value(0.0))
    };
    let is_half_turn = |branch: &Expr, expected_op: BinaryOp| {
        let branch = get_loaded_tensor(branch);
        matches!(branch.as_ref().and_then(get_operation), Some(ExprKind::Binary(op, [angle, offset]))
            if *op == expected_op && get_loaded_tensor(angle).as_ref() == Some(arctangent) && is_pi(offset))
    };
    let is_match = is_comparison_with_zero(condition, &x, 0)
        && is_comparison_with_zero(&get_loaded_tensor(is_upper)?, &y, 1)
        && is_half_turn(upper, BinaryOp::Add)
        && is_half_turn(lower, BinaryOp::Sub);
    is_match.then_some([x, y])
}

/// Whether `value` is π at the precision of any floating-point type.
fn is_pi(value: &Expr) -> bool {
    value.as_const().is_some_and(|value| (value.to_f64() - PI).abs() < 1e-3)
}

fn strip_casts(expr: &Expr) -> &Expr {
    match expr.kind() {
        ExprKind::Cast(operand) if expr.dtype().is_float() => strip_casts(operand),
        _ => expr,
    }
}

/// The outermost operation of an elementwise stage.
fn get_operation(tensor: &Tensor) -> Option<&ExprKind> {
    tensor.as_compute().filter(|compute| compute.reduction.is_none()).map(|compute| strip_casts(&compute.body).kind())
}

fn get_loaded_tensor(expr: &Expr) -> Option<Tensor> {
    strip_casts(expr).as_load().map(|(buffer, _)| Tensor::from_buffer(buffer))
}

fn is_view_of_spectrum(n: &Node, tensor: &Tensor) -> bool {
    let get_source = |view: &Tensor| match get_operation(view)? {
        ExprKind::Load(buffer, _) => Some(Tensor::from_buffer(buffer)),
        _ => None,
    };
    std::iter::successors(Some(tensor.clone()), get_source).any(|source| n.importer.spectra.borrow().contains(&source))
}
