//! Powers, with the special cases of C's `pow`.

use super::exponential::compute_exp_of_sum;
use super::format::Format;
use super::logarithm::compute_extended_log;
use crate::{DType, Expr};

pub fn pow(x: &Expr, y: &Expr) -> Expr {
    if let Some(specialized) = y.as_const().and_then(|exponent| expand_constant_power(x, exponent.to_f64())) {
        return specialized;
    }
    let magnitude = compute_positive_power(&x.abs(), y);
    let (is_integer, half) = (y.round().equals(y), y * 0.5);
    let is_odd = &is_integer & half.round().not_equal(&half);
    let signed = Expr::select(is_odd, Format::from_expr(x).flip_sign(&magnitude, x), magnitude);
    let is_complex = x.less_than(0.0) & x.greater_than(f64::NEG_INFINITY) & !is_integer;
    let is_one = y.equals(0.0) | x.equals(1.0) | (x.equals(-1.0) & y.abs().equals(f64::INFINITY));
    Expr::select(is_one, x.make_const(1.0), Expr::select(is_complex, x.make_const(f64::NAN), signed))
}

/// The exponential magnifies the logarithm's error, so that one needs more precision than the result.
fn compute_positive_power(x: &Expr, y: &Expr) -> Expr {
    if x.dtype() == DType::F32 {
        return (x.cast(DType::F64).log() * y.cast(DType::F64)).exp().cast(DType::F32);
    }
    let product = compute_extended_log(x).scale(y);
    compute_exp_of_sum(
        &product.high,
        &Expr::select(product.high.abs().less_than(1000.0), product.low, x.make_const(0.0)),
    )
}

fn expand_constant_power(x: &Expr, exponent: f64) -> Option<Expr> {
    let root = || Expr::select(x.equals(f64::NEG_INFINITY), x.make_const(f64::INFINITY), x.sqrt().abs());
    Some(match exponent {
        0.0 => x.make_const(1.0),
        0.25 => root().sqrt(),
        0.5 => root(),
        0.75 => root() * root().sqrt(),
        1.5 => root() * x.abs(),
        -0.25 | -0.5 | -0.75 => 1.0 / expand_constant_power(x, -exponent)?,
        -1.0 => 1.0 / x,
        -2.0 => 1.0 / x / x,
        2.0 | 3.0 | 4.0 => exponentiate_by_squaring(x, exponent as u32),
        _ if x.dtype() == DType::F32 && exponent.fract() == 0.0 && exponent.abs() <= 1024.0 => {
            let power = exponentiate_by_squaring(&x.cast(DType::F64), exponent.abs() as u32);
            (if exponent < 0.0 { 1.0 / power } else { power }).cast(DType::F32)
        }
        _ => return None,
    })
}

fn exponentiate_by_squaring(x: &Expr, exponent: u32) -> Expr {
    if exponent == 0 {
        return x.make_const(1.0);
    }
    let root = exponentiate_by_squaring(x, exponent / 2);
    if exponent.is_multiple_of(2) { &root * &root } else { &root * &root * x }
}
