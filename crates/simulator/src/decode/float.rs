//! Decodes floating-point arithmetic.
//!
//! Operations are computed in float64, which is wide enough that double rounding gives the narrower type's result. The
//! approximate instructions are as accurate as the others here.

use super::{DecodeResult, Decoder, reject_unknown_instruction};
use crate::registers::{
    Register, RegisterOp, apply_to_halves, build_array, build_narrow_op, build_scalar_op, sequence_ops,
};
use crate::types::{Float, Rounding, Type, to_canonical_bits};

#[inline(always)]
fn f32_from_bits(bits: u32) -> f32 {
    f32::from_bits(bits)
}

/// Implements `.sat`.
pub fn saturate_to_unit_interval(x: f64) -> f64 {
    if x > 0.0 { x.min(1.0) } else { 0.0 }
}

/// Implements `.relu`, which preserves NaN.
pub fn relu(x: f64) -> f64 {
    if x <= 0.0 { 0.0 } else { x }
}

/// Negative zero is less than positive zero. A NaN operand is ignored unless `propagates_nan`.
#[inline(always)]
fn compute_min(a: f64, b: f64, propagates_nan: bool) -> f64 {
    let min = if (a < b) | (a == b) & a.is_sign_negative() | b.is_nan() { a } else { b };
    if propagates_nan & (a.is_nan() | b.is_nan()) { f64::NAN } else { min }
}

/// Rounds to odd, so that a later rounding to a narrower type is correct. The product is exact.
fn compute_fma_round_to_odd([a, b, c]: [f64; 3]) -> f64 {
    let (product, sum) = (a * b, a * b + c);
    let error = (product - (sum - (sum - product))) + (c - (sum - product));
    match error {
        _ if sum.to_bits() & 1 == 1 => sum,
        _ if error > 0.0 => sum.next_up(),
        _ if error < 0.0 => sum.next_down(),
        _ => sum,
    }
}

#[derive(Clone, Copy)]
struct FloatMode {
    ty: Type,
    float: Float,
    flushes_to_zero: bool,
    saturates: bool,
}

impl FloatMode {
    fn is_unmodified_f32(self) -> bool {
        self.float == Float::F32 && !self.flushes_to_zero && !self.saturates
    }

    fn flush_subnormal(self, x: f64) -> f64 {
        if self.flushes_to_zero { self.float.flush_subnormal(x) } else { x }
    }

    fn decode_operand(self, bits: u64) -> f64 {
        self.flush_subnormal(self.float.decode_bits(bits))
    }

    fn encode_result(self, x: f64) -> u64 {
        let x = self.flush_subnormal(self.float.round_float(x, Rounding::NearestEven));
        self.float.encode_bits(if self.saturates { saturate_to_unit_interval(x) } else { x })
    }

    fn build_generic_op<const N: usize>(
        self,
        (destination, sources): (Register, [Register; N]),
        operation: Box<dyn Fn([f64; N]) -> f64 + Send + Sync>,
    ) -> RegisterOp {
        let compute_element = move |operands: [u64; N]| {
            self.encode_result(operation(build_array(|index| self.decode_operand(operands[index]))))
        };
        build_scalar_op(destination, sources, move |operands| {
            if self.ty.packed { apply_to_halves(operands, &compute_element) } else { compute_element(operands) }
        })
    }
}

impl Decoder<'_> {
    pub(super) fn decode_float_op(&mut self, name: &str, ty: Type, float: Float) -> DecodeResult<RegisterOp> {
        let format =
            FloatMode { ty, float, flushes_to_zero: self.take_modifier("ftz"), saturates: self.take_modifier("sat") };
        let _ = self.take_modifier("rn") || self.take_modifier("approx") || self.take_modifier("full");
        match name {
            "add" => self.build_fast_float_op(format, |[a, b]| a + b),
            "sub" => self.build_fast_float_op(format, |[a, b]| a - b),
            "mul" => self.build_fast_float_op(format, |[a, b]| a * b),
            "div" => self.build_fast_float_op(format, |[a, b]| a / b),
            "rcp" => self.build_fast_float_op(format, |[a]| 1.0 / a),
            "sqrt" => self.build_fast_float_op(format, |[a]| a.sqrt()),
            "neg" => self.build_fast_float_op(format, |[a]| -a),
            "abs" => self.build_fast_float_op(format, |[a]| a.abs()),
            "min" | "max" => {
                let (sign, propagates_nan) = (if name == "min" { 1.0 } else { -1.0 }, self.take_modifier("NaN"));
                self.build_fast_float_op(format, move |[a, b]| sign * compute_min(sign * a, sign * b, propagates_nan))
            }
            "fma" if self.take_modifier("relu") => {
                self.build_generic_float_op(format, |operands| relu(compute_fma_round_to_odd(operands)))
            }
            "fma" | "mad" if format.is_unmodified_f32() => {
                let (destination, sources) = self.decode_operands(ty, [ty; 3])?;
                Ok(build_narrow_op(destination, sources, |[a, b, c]| {
                    to_canonical_bits(f32_from_bits(a).mul_add(f32_from_bits(b), f32_from_bits(c)))
                }))
            }
            "fma" | "mad" if float == Float::F64 => self.build_generic_float_op(format, |[a, b, c]| a.mul_add(b, c)),
            "fma" | "mad" => self.build_generic_float_op(format, compute_fma_round_to_odd),
            "rsqrt" => self.build_generic_float_op(format, |[a]| 1.0 / a.sqrt()),
            "ex2" => self.build_generic_float_op(format, |[a]| a.exp2()),
            "lg2" => self.build_generic_float_op(format, |[a]| a.log2()),
            "sin" => self.build_generic_float_op(format, |[a]| a.sin()),
            "cos" => self.build_generic_float_op(format, |[a]| a.cos()),
            "tanh" => self.build_generic_float_op(format, |[a]| a.tanh()),
            "copysign" => {
                let sign = 1 << (ty.get_bit_width() - 1);
                self.decode_scalar_op(ty, [ty; 2], move |[a, b]| a & sign | b & !sign)
            }
            "setp" => self.decode_float_setp(format),
            "testp" => self.decode_testp(format),
            _ => reject_unknown_instruction(),
        }
    }

    fn build_fast_float_op<const N: usize>(
        &mut self,
        format: FloatMode,
        operation: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
    ) -> DecodeResult<RegisterOp> {
        let (destination, sources) = self.decode_operands(format.ty, [format.ty; N])?;
        Ok(if format.is_unmodified_f32() {
            build_narrow_op(destination, sources, move |operands| {
                to_canonical_bits(operation(build_array(|index| f32_from_bits(operands[index]).into())) as f32)
            })
        } else {
            format.build_generic_op((destination, sources), Box::new(operation))
        })
    }

    fn build_generic_float_op<const N: usize>(
        &mut self,
        format: FloatMode,
        operation: fn([f64; N]) -> f64,
    ) -> DecodeResult<RegisterOp> {
        Ok(format.build_generic_op(self.decode_operands(format.ty, [format.ty; N])?, Box::new(operation)))
    }

    fn decode_float_setp(&mut self, format: FloatMode) -> DecodeResult<RegisterOp> {
        let (comparison, [destination, a, b]) = (self.decode_comparison()?, self.expect_operands()?);
        let destination = self.decode_outputs(destination, Type::PREDICATE, 1 + usize::from(format.ty.packed))?;
        let sources = [self.decode_input(a, format.ty)?, self.decode_input(b, format.ty)?];
        if format.is_unmodified_f32() {
            return Ok(build_narrow_op(destination[0], sources, move |[a, b]| {
                comparison.compare_operands(f32_from_bits(a), f32_from_bits(b)).into()
            }));
        }
        let compare_half = |(destination, shift): (Register, u32)| {
            build_scalar_op(destination, sources, move |[a, b]| {
                comparison.compare_operands(format.decode_operand(a >> shift), format.decode_operand(b >> shift)).into()
            })
        };
        Ok(sequence_ops(destination.into_iter().zip([0, 16]).map(compare_half).collect()))
    }

    fn decode_testp(&mut self, FloatMode { ty, float, .. }: FloatMode) -> DecodeResult<RegisterOp> {
        type Property = fn(Float, f64) -> bool;
        let properties: [(&str, Property); 6] = [
            ("finite", |_, x| x.is_finite()),
            ("infinite", |_, x| x.is_infinite()),
            ("number", |_, x| !x.is_nan()),
            ("notanumber", |_, x| x.is_nan()),
            // Zero is normal in PTX.
            ("normal", |float, x| x.is_finite() && !float.is_subnormal(x)),
            ("subnormal", Float::is_subnormal),
        ];
        let property = self.take_modifier_from(&properties).map_or_else(reject_unknown_instruction, Ok)?;
        self.decode_scalar_op(Type::PREDICATE, [ty], move |[a]| property(float, float.decode_bits(a)).into())
    }
}
