//! The error function.

use super::format::{Format, clamp_magnitude, evaluate_polynomial};
use super::tables::{ERF_DENOMINATOR, ERF_FAR, ERF_NEAR, ERF_NUMERATOR};
use crate::{DType, Expr};

pub fn erf(x: &Expr) -> Expr {
    if x.dtype() == DType::F32 { compute_erf_f32(x) } else { compute_erf_f64(x) }
}

/// `2 p q / (p^2 + q^2)` for an odd `p` and an even `q`. Its derivative vanishes at `p = q`, so their errors have
/// little effect there; and with the divisor written as `|2 p q| + (q - |p|)^2`, it saturates at exactly one and never
/// exceeds it.
fn compute_erf_f32(x: &Expr) -> Expr {
    let x = clamp_magnitude(x, 4.0);
    let square = &x * &x;
    let (p, q) = (
        evaluate_polynomial(&square, &ERF_NUMERATOR) * &x,
        evaluate_polynomial(&square, &ERF_DENOMINATOR).mul_add(&square, 1.0),
    );
    let (dividend, gap) = ((&p + &p) * &q, &q - p.abs());
    &dividend / gap.mul_add(&gap, dividend.abs())
}

fn compute_erf_f64(x: &Expr) -> Expr {
    let a = x.abs().min(6.0);
    let square = &a * &a;
    let near = a.mul_add(evaluate_polynomial(&square, &ERF_NEAR), &a);
    let far = (-(-square).exp()).mul_add(evaluate_polynomial(&((&a - 2.0) / (&a + 2.0)), &ERF_FAR), 1.0);
    Format::from_expr(x).flip_sign(&Expr::select(a.less_than(1.0), near, far), x)
}
