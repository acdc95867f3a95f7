//! The two float formats, and the bit manipulation that every expansion needs.

use super::tables;
use crate::{DType, Expr, Scalar};

/// Constants split into floats that add up to them, and polynomials without their leading terms.
pub struct Tables {
    pub ln_2: &'static [f64],
    pub half_pi: &'static [f64],
    pub exp: &'static [f64],
    pub expm1: &'static [f64],
    pub tanh: &'static [f64],
    pub log: &'static [f64],
    pub sin: &'static [f64],
    pub cos: &'static [f64],
    pub atan: &'static [f64],
}

pub struct Format {
    pub float: DType,
    /// The unsigned integer type of the same width.
    pub word: DType,
    pub fraction_bits: i64,
    pub bias: i64,
    pub tables: Tables,
}

const SINGLE: Format =
    Format { float: DType::F32, word: DType::U32, fraction_bits: 23, bias: 127, tables: tables::SINGLE };
const DOUBLE: Format =
    Format { float: DType::F64, word: DType::U64, fraction_bits: 52, bias: 1023, tables: tables::DOUBLE };

/// An integer as a float, and in the low bits of a word.
pub struct Rounded {
    pub value: Expr,
    pub word: Expr,
}

impl Format {
    pub fn from_expr(x: &Expr) -> &'static Format {
        if x.dtype() == DType::F64 { &DOUBLE } else { &SINGLE }
    }

    pub fn select_by_precision<T>(&self, single: T, double: T) -> T {
        if self.float == DType::F64 { double } else { single }
    }

    pub fn encode_bits(&self, value: f64) -> i64 {
        Scalar::from_f64(self.float, value).bits().cast_signed()
    }

    pub fn get_fraction_mask(&self) -> i64 {
        (1 << self.fraction_bits) - 1
    }

    /// The integer nearest to `x * factor`, with `offset` added in the word. Adding a number whose ulp is one rounds,
    /// and costs less than a conversion.
    pub fn round_product(&self, x: &Expr, factor: f64, offset: i64) -> Rounded {
        let shifter = 1.5 * compute_power_of_two(self.fraction_bits) + offset as f64;
        let shifted = x.mul_add(factor, shifter);
        Rounded { value: &shifted - shifter, word: shifted.bitcast(self.word) }
    }

    /// The power of two whose biased exponent is in the low bits of `word`.
    pub fn build_power_of_two(&self, word: &Expr) -> Expr {
        (word << self.fraction_bits).bitcast(self.float)
    }

    /// A positive `x` scaled out of the subnormal range if it lies there, and the exponent of that scale.
    pub fn normalize_subnormal(&self, x: &Expr) -> (Expr, Expr) {
        let is_subnormal = x.less_than(compute_power_of_two(1 - self.bias));
        let choose = |then, otherwise| Expr::select(&is_subnormal, x.make_const(then), x.make_const(otherwise));
        (x * choose(compute_power_of_two(self.fraction_bits), 1.0), choose(self.fraction_bits as f64, 0.0))
    }

    /// `x`, negated where `source` has its top bit set.
    pub fn flip_sign(&self, x: &Expr, source: &Expr) -> Expr {
        (x.bitcast(self.word) ^ (source.bitcast(self.word) & self.encode_bits(-0.0))).bitcast(self.float)
    }
}

pub fn compute_power_of_two(exponent: i64) -> f64 {
    libm::ldexp(1.0, exponent as i32)
}

/// `x` clamped to `-limit..=limit`. NaN propagates.
pub fn clamp_magnitude(x: &Expr, limit: f64) -> Expr {
    x.max(-limit).min(limit)
}

/// `coefficients` start with the constant term.
pub fn evaluate_polynomial(x: &Expr, coefficients: &[f64]) -> Expr {
    let terms = coefficients.iter().rev().map(|coefficient| x.make_const(*coefficient));
    terms.reduce(|sum, term| sum.mul_add(x, term)).unwrap_or_else(|| x.make_const(0.0))
}

/// `x - n * period * scale`, where the parts of `period` add up to it.
pub fn reduce_argument(x: &Expr, n: &Expr, period: &[f64], scale: f64) -> Expr {
    period.iter().fold(x.clone(), |rest, part| n.mul_add(-part * scale, rest))
}
