//! Sine, cosine and arctangent.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use super::double_word::DoubleWord;
use super::format::{Format, compute_power_of_two, evaluate_polynomial, reduce_argument};
use super::tables::TWO_OVER_PI;
use crate::{DType, Expr};

pub fn sin(x: &Expr) -> Expr {
    Expr::select(x.equals(0.0), x.clone(), compute_shifted_sine(x, 0))
}

pub fn cos(x: &Expr) -> Expr {
    compute_shifted_sine(x, 1)
}

/// The sine of `x + quadrant_offset * pi / 2`.
fn compute_shifted_sine(x: &Expr, quadrant_offset: i64) -> Expr {
    let format = Format::from_expr(x);
    let n = format.round_product(x, FRAC_2_PI, quadrant_offset);
    let fast_path = compute_sine_in_quadrant(&reduce_argument(x, &n.value, format.tables.half_pi, 1.0), &n.word);
    let (rest, quadrant) = reduce_large_argument(x);
    let slow_path = compute_sine_in_quadrant(&rest, &format.round_product(&quadrant, 1.0, quadrant_offset).word);
    Expr::if_then_else(
        x.abs().greater_than(compute_power_of_two(format.select_by_precision(17, 40))),
        slow_path,
        fast_path,
    )
}

fn compute_sine_in_quadrant(rest: &Expr, quadrant: &Expr) -> Expr {
    let (format, square) = (Format::from_expr(rest), rest * rest);
    let cosine = evaluate_polynomial(&square, format.tables.cos).mul_add(&square, 1.0);
    let value = Expr::select((quadrant & 1).equals(0), evaluate_odd_polynomial(rest, format.tables.sin), cosine);
    format.flip_sign(&value, &(quadrant << i64::from(format.word.bit_width() - 2)))
}

/// Payne-Hanek reduction: a large `x` as an angle within `pi / 4` of zero, and a small multiple of `pi / 2`.
///
/// It multiplies by all the significant bits of `2 / pi`, and drops whole periods from each exact partial product.
fn reduce_large_argument(x: &Expr) -> (Expr, Expr) {
    // The table is scaled up by the same factor, or its last entries would underflow.
    let scaled = x.cast(DType::F64) * compute_power_of_two(-200);
    let (mut quadrant, mut fraction, mut rounding_error) =
        (scaled.make_const(-0.0), scaled.make_const(-0.0), scaled.make_const(-0.0));
    for chunk in &TWO_OVER_PI[..Format::from_expr(x).select_by_precision(4, TWO_OVER_PI.len())] {
        let DoubleWord { high, low } = DoubleWord::from_product(&scaled, &scaled.make_const(*chunk));
        for term in [high, low] {
            let sum = DoubleWord::from_sum(&fraction, &(&term * 0.25).round().mul_add(-4.0, &term));
            let integer_part = sum.high.round();
            (fraction, rounding_error, quadrant) =
                (sum.high - &integer_part, rounding_error + sum.low, quadrant + integer_part);
        }
    }
    (((fraction + rounding_error) * FRAC_PI_2).cast(x.dtype()), quadrant.cast(x.dtype()))
}

pub fn atan(x: &Expr) -> Expr {
    let (format, a) = (Format::from_expr(x), x.abs());
    let angle = evaluate_odd_polynomial(&(a.min(1.0) / a.max(1.0)), format.tables.atan);
    let complement = format.tables.half_pi[0] + (format.tables.half_pi[1] - &angle);
    format.flip_sign(&Expr::select(a.greater_than(1.0), complement, angle), x)
}

/// `x + x^3 P(x^2)`.
fn evaluate_odd_polynomial(x: &Expr, coefficients: &[f64]) -> Expr {
    let square = x * x;
    (x * &square).mul_add(evaluate_polynomial(&square, coefficients), x)
}
