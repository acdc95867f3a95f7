//! Scalar functions, composed from the IR's operations. They take floats unless stated otherwise.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, PI};

use tilery_ir::{Cond, DType, Expr};

/// Above this, 1 is negligible compared with `x * x`, even in float64.
const ASYMPTOTIC_THRESHOLD: f64 = 1e9;

/// The accumulator dtype for sums of `dtype`.
pub fn get_accumulator_dtype(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

pub fn cast_to_accumulator(x: &Expr) -> Expr {
    x.cast(get_accumulator_dtype(x.dtype()))
}

/// `magnitude`, negated where `x` is negative.
fn copy_sign(x: &Expr, magnitude: Expr) -> Expr {
    Expr::select(x.less_than(0.0), -&magnitude, magnitude)
}

/// Takes any numeric dtype. Propagates NaN.
pub fn sign(x: Expr) -> Expr {
    Expr::select(x.greater_than(0.0), x.make_const(1.0), Expr::select(x.less_than(0.0), x.make_const(-1.0), x.clone()))
}

pub fn tan(x: Expr) -> Expr {
    x.sin() / x.cos()
}

pub fn asin(x: Expr) -> Expr {
    (&x / ((1.0 - &x) * (1.0 + &x)).sqrt()).atan()
}

pub fn acos(x: Expr) -> Expr {
    2.0 * ((1.0 - &x) / (1.0 + &x)).sqrt().atan()
}

/// Half of `exp(|x|)`, which is finite a little beyond where `exp` is.
fn compute_half_exp_abs(x: &Expr) -> Expr {
    let root = (x.abs() * 0.5).exp();
    &root * 0.5 * &root
}

pub fn sinh(x: Expr) -> Expr {
    let near_zero = (x.expm1() - (-&x).expm1()) * 0.5;
    Expr::select(x.abs().greater_than(40.0), copy_sign(&x, compute_half_exp_abs(&x)), near_zero)
}

pub fn cosh(x: Expr) -> Expr {
    let half = compute_half_exp_abs(&x);
    &half + 0.25 / &half
}

pub fn asinh(x: Expr) -> Expr {
    let (magnitude, square) = (x.abs(), &x * &x);
    let moderate = (&magnitude + &square / (1.0 + (1.0 + &square).sqrt())).log1p();
    copy_sign(&x, Expr::select(magnitude.greater_than(ASYMPTOTIC_THRESHOLD), magnitude.log() + LN_2, moderate))
}

pub fn acosh(x: Expr) -> Expr {
    let x_minus_one = &x - 1.0;
    let moderate = (&x_minus_one + x_minus_one.sqrt() * (&x + 1.0).sqrt()).log1p();
    Expr::select(x.greater_than(ASYMPTOTIC_THRESHOLD), x.log() + LN_2, moderate)
}

pub fn atanh(x: Expr) -> Expr {
    (x.log1p() - (-&x).log1p()) * 0.5
}

pub fn softplus(x: Expr) -> Expr {
    x.max(0.0) + (-x.abs()).exp().log1p()
}

pub fn softsign(x: Expr) -> Expr {
    &x / (1.0 + x.abs())
}

/// Takes any number.
pub fn leaky_relu(x: Expr, slope: Expr) -> Expr {
    Expr::select(x.less_than(0.0), &x * slope, x)
}

pub fn thresholded_relu(x: Expr, threshold: f64) -> Expr {
    Expr::select(x.less_equal(threshold), x.make_const(0.0), x)
}

pub fn elu(x: Expr, alpha: f64) -> Expr {
    Expr::select(x.less_than(0.0), alpha * x.expm1(), x)
}

pub fn hard_sigmoid(x: Expr, slope: f64, offset: f64) -> Expr {
    (x * slope + offset).max(0.0).min(1.0)
}

pub fn hard_swish(x: Expr) -> Expr {
    &x * hard_sigmoid(x.clone(), 1.0 / 6.0, 0.5)
}

pub fn swish(x: Expr, alpha: f64) -> Expr {
    &x * (&x * alpha).sigmoid()
}

pub fn gelu(x: Expr) -> Expr {
    &x * 0.5 * (1.0 + (&x * FRAC_1_SQRT_2).erf())
}

pub fn gelu_tanh(x: Expr) -> Expr {
    // Half of one plus `tanh(z)` is `sigmoid(2z)`, which keeps its precision far below zero.
    let inner = &x * (1.0 + &x * &x * 0.044715);
    &x * (inner * (8.0 / PI).sqrt()).sigmoid()
}

/// `log(exp(a) + exp(b))` without overflow.
pub fn log_add_exp(a: &Expr, b: &Expr) -> Expr {
    // The difference of equal infinities is NaN.
    let difference = Expr::select(a.equals(b), a.make_const(0.0), (a - b).abs());
    a.max(b) + (-difference).exp().log1p()
}

/// The remainder with the divisor's sign, even when it is zero. Takes any numbers.
pub fn floor_mod(a: &Expr, b: &Expr) -> Expr {
    if a.dtype().is_integer() {
        return a.floor_mod(b);
    }
    let remainder = a % b;
    let signs_differ = remainder.less_than(0.0) ^ b.less_than(0.0);
    let shifted = Expr::select(signs_differ, &remainder + b, remainder.clone());
    Expr::select(remainder.equals(0.0), copy_sign(b, a.make_const(0.0)), shifted)
}

/// Takes any numbers, and gives the type of `base`.
pub fn power(base: &Expr, exponent: &Expr) -> Expr {
    let dtype = base.dtype();
    if dtype.is_integer() && exponent.dtype().is_integer() {
        return compute_integer_power(base, &exponent.cast(DType::I64));
    }
    let wide = if dtype.is_float() { cast_to_accumulator(base) } else { base.cast(DType::F64) };
    let result = match exponent.as_const().map(|constant| constant.to_f64()) {
        Some(-1.0) => 1.0 / wide,
        Some(0.5) => wide.sqrt(),
        Some(3.0) => &wide * &wide * &wide,
        _ => wide.pow(exponent.cast(wide.dtype())),
    };
    let is_whole = |x: &Expr| if x.dtype().is_float() { x.round().equals(x) } else { Cond::TRUE.into() };
    if dtype == DType::F64 && exponent.as_const().is_none_or(|constant| constant.to_f64() > 3.0) {
        // Narrower types get exact powers of integers from the extra precision of their `pow`.
        let is_integer = is_whole(base) & is_whole(exponent) & exponent.greater_equal(0.0);
        return Expr::select(is_integer, result.round(), result);
    }
    if dtype.is_float() {
        return result.cast(dtype);
    }
    // The conversion truncates, so a power that is an integer must not come out a few ulp below it.
    let nearest = result.round();
    let is_integer = (&result - &nearest).abs().less_equal(result.abs() * (8.0 * f64::EPSILON));
    let inexact = Expr::select(is_integer, nearest, result).cast(dtype);
    Expr::select(is_whole(exponent), compute_integer_power(base, &exponent.cast(DType::I64)), inexact)
}

/// Exponentiation by squaring. A negative power truncates toward zero.
fn compute_integer_power(base: &Expr, exponent: &Expr) -> Expr {
    // Only 0 and ±1 have powers that fit past this many bits of exponent, and for those its parity decides.
    const EXPONENT_BITS: i64 = 6;
    let magnitude = exponent.abs();
    let bounded = Expr::select(
        magnitude.less_than(1_i64 << EXPONENT_BITS),
        magnitude.clone(),
        magnitude | ((1_i64 << EXPONENT_BITS) - 2),
    );
    let (mut result, mut square) = (base.make_const(1.0), base.clone());
    for bit in 0..EXPONENT_BITS {
        result = Expr::select((&bounded & (1_i64 << bit)).equals(0.0), result.clone(), &result * &square);
        square = &square * &square;
    }
    Expr::select(exponent.less_than(0.0) & base.abs().not_equal(1.0), base.make_const(0.0), result)
}
