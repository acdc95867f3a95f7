//! The exact remainder of floats, with the dividend's sign.

use super::format::{Format, compute_power_of_two};
use crate::Expr;

pub fn fmod(x: &Expr, y: &Expr) -> Expr {
    let (format, a, b) = (Format::from_expr(x), x.abs(), y.abs());
    let is_long = (&a / &b).greater_equal(compute_power_of_two(format.fraction_bits)) & b.greater_than(0.0);
    let rest = Expr::if_then_else(is_long, compute_long_remainder(&a, &b), compute_short_remainder(&a, &b));
    Expr::select(a.less_than(&b), x.clone(), format.flip_sign(&rest, x))
}

/// Exact while the quotient fits the significand. Rounding can make the quotient one too large.
fn compute_short_remainder(a: &Expr, b: &Expr) -> Expr {
    let rest = (-(a / b).floor()).mul_add(b, a);
    Expr::select(rest.less_than(0.0), &rest + b, rest)
}

/// Divides by `b` times ever smaller powers of two, often enough to cross the whole range of exponents.
fn compute_long_remainder(a: &Expr, b: &Expr) -> Expr {
    let format = Format::from_expr(a);
    let bits_per_step = format.fraction_bits - 1;
    let fraction = format.normalize_subnormal(b).0.bitcast(format.word) & format.get_fraction_mask();
    (0..=(2 * format.bias + format.fraction_bits) / bits_per_step + 1).fold(a.clone(), |rest, _| {
        let level = ((rest.bitcast(format.word) & format.encode_bits(f64::INFINITY)) | &fraction).bitcast(format.float);
        compute_short_remainder(&rest, &(level * compute_power_of_two(-bits_per_step)).max(b))
    })
}
