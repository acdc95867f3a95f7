//! Logarithms, from the series of `2 atanh(s) = ln((1 + s) / (1 - s))`.

use std::f64::consts::FRAC_1_SQRT_2;

use super::double_word::DoubleWord;
use super::format::{Format, compute_power_of_two, evaluate_polynomial};
use super::tables::{LOG_TAIL, TWO_THIRDS};
use crate::Expr;

/// A positive finite `x` as `(exponent, f)`, such that it is `2^exponent (1 + f)` with `1 + f` within `sqrt 2` of one.
fn decompose_float(x: &Expr) -> (Expr, Expr) {
    let format = Format::from_expr(x);
    let (normal, scaled_by) = format.normalize_subnormal(x);
    let (min_mantissa, shifter) = (format.encode_bits(FRAC_1_SQRT_2), compute_power_of_two(format.fraction_bits));
    let carried = normal.bitcast(format.word) + (format.encode_bits(1.0) - min_mantissa);
    let shifted_exponent = ((&carried >> format.fraction_bits) | format.encode_bits(shifter)).bitcast(format.float);
    let mantissa = ((carried & format.get_fraction_mask()) + min_mantissa).bitcast(format.float);
    (shifted_exponent - (shifter + format.bias as f64) - scaled_by, mantissa - 1.0)
}

/// `regular` where `x` is positive and finite, and elsewhere the logarithm of `x`.
fn handle_special_cases(x: &Expr, regular: Expr) -> Expr {
    let not_positive = Expr::select(x.equals(0.0), x.make_const(f64::NEG_INFINITY), x.make_const(f64::NAN));
    Expr::select(x.greater_than(0.0), Expr::select(x.less_than(f64::INFINITY), regular, x.clone()), not_positive)
}

/// `ln(x) + correction`, for a tiny correction.
fn compute_corrected_log(x: &Expr, correction: &Expr) -> Expr {
    let (tables, (exponent, f)) = (&Format::from_expr(x).tables, decompose_float(x));
    let s = &f / (&f + 2.0);
    let square = &s * &s;
    // `2 s` is `f - s f`, in which the rounding error of `s` is negligible.
    let small = s.mul_add(
        square.mul_add(evaluate_polynomial(&square, tables.log), -&f),
        exponent.mul_add(tables.ln_2[1], correction),
    );
    handle_special_cases(x, exponent.mul_add(tables.ln_2[0], f + small))
}

pub fn log(x: &Expr) -> Expr {
    compute_corrected_log(x, &x.make_const(0.0))
}

pub fn log1p(x: &Expr) -> Expr {
    let sum = x + 1.0;
    let rounding_error = x - (&sum - 1.0);
    Expr::select(sum.equals(1.0), x.clone(), compute_corrected_log(&sum, &(rounding_error / &sum)))
}

/// The logarithm of a float64, to about 64 bits.
pub fn compute_extended_log(x: &Expr) -> DoubleWord {
    let (exponent, f) = decompose_float(x);
    let divisor = DoubleWord::from_sum(&f, &f.make_const(2.0));
    let high = &f / &divisor.high;
    let low = (-&high).mul_add(&divisor.low, (-&high).mul_add(&divisor.high, &f)) / &divisor.high;
    let s = DoubleWord { high, low };
    let square = s.multiply(&s);
    let series =
        DoubleWord::from_parts(x, &TWO_THIRDS).add(&square.scale(&evaluate_polynomial(&square.high, &LOG_TAIL)));
    let mantissa_log = s.scale(&x.make_const(2.0)).add(&s.multiply(&square).multiply(&series));
    let DoubleWord { high, low } =
        DoubleWord::from_parts(x, Format::from_expr(x).tables.ln_2).scale(&exponent).add(&mantissa_log);
    DoubleWord { high: handle_special_cases(x, high), low }
}
