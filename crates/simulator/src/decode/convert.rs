//! `cvt`.

use super::float::{relu, saturate_to_unit_interval};
use super::{DecodeResult, Decoder, reject_unknown_instruction};
use crate::registers::{RegisterOp, build_wide_op};
use crate::types::{Float, Rounding, Scalar};

const FLOAT_ROUNDING_MODIFIERS: [(&str, Rounding); 5] = [
    ("rn", Rounding::NearestEven),
    ("rna", Rounding::NearestAway),
    ("rz", Rounding::Zero),
    ("rm", Rounding::Down),
    ("rp", Rounding::Up),
];

const INTEGER_ROUNDING_MODIFIERS: [(&str, Rounding); 4] =
    [("rni", Rounding::NearestEven), ("rzi", Rounding::Zero), ("rmi", Rounding::Down), ("rpi", Rounding::Up)];

/// The modifiers that apply to a float result after rounding.
#[derive(Clone, Copy)]
struct ResultModifiers {
    float: Float,
    flushes_to_zero: bool,
    saturates: bool,
    saturates_to_finite: bool,
    applies_relu: bool,
}

impl ResultModifiers {
    #[inline]
    fn encode_result(self, mut x: f64) -> u64 {
        x = flush_f32_subnormal(self.float, self.flushes_to_zero, x);
        if self.saturates {
            x = saturate_to_unit_interval(x);
        }
        if self.saturates_to_finite && x.is_infinite() {
            x = self.float.compute_max_value().copysign(x);
        }
        self.float.encode_bits(if self.applies_relu { relu(x) } else { x })
    }
}

/// In `cvt`, `.ftz` applies only to float32.
#[inline]
fn flush_f32_subnormal(float: Float, flushes_to_zero: bool, x: f64) -> f64 {
    if flushes_to_zero && float == Float::F32 { float.flush_subnormal(x) } else { x }
}

impl Decoder<'_> {
    pub(super) fn decode_cvt(&mut self) -> DecodeResult<RegisterOp> {
        let (result, input) = (self.take_type()?, self.take_type()?);
        let (flushes_to_zero, saturates) = (self.take_modifier("ftz"), self.take_modifier("sat"));
        let decode = move |float: Float, bits| flush_f32_subnormal(float, flushes_to_zero, float.decode_bits(bits));
        match (result.scalar, input.scalar) {
            _ if input.packed => reject_unknown_instruction(),
            (Scalar::Float(float), source_type) => {
                let (saturates_to_finite, applies_relu) = (self.take_modifier("satfinite"), self.take_modifier("relu"));
                let modifiers =
                    ResultModifiers { float, flushes_to_zero, saturates, saturates_to_finite, applies_relu };
                let (integral, rounding) = (
                    self.take_modifier_from(&INTEGER_ROUNDING_MODIFIERS),
                    self.take_modifier_from(&FLOAT_ROUNDING_MODIFIERS),
                );
                let rounding = rounding.unwrap_or(Rounding::NearestEven);
                match (source_type, integral) {
                    (Scalar::Float(source_type), None) => {
                        let convert_element =
                            move |bits| modifiers.encode_result(float.round_float(decode(source_type, bits), rounding));
                        if result.packed {
                            self.decode_scalar_op(result, [input; 2], move |[high, low]| {
                                convert_element(high) << 16 | convert_element(low)
                            })
                        } else {
                            self.decode_scalar_op(result, [input], move |[a]| convert_element(a))
                        }
                    }
                    (Scalar::Float(source_type), Some(integral)) if result == input => {
                        self.decode_scalar_op(result, [input], move |[a]| {
                            modifiers.encode_result(integral.round_to_integer(decode(source_type, a)))
                        })
                    }
                    (Scalar::Integer(source_type), None) if !result.packed => {
                        self.decode_scalar_op(result, [input], move |[a]| {
                            modifiers.encode_result(float.round_integer(source_type.to_i128(a), rounding))
                        })
                    }
                    _ => reject_unknown_instruction(),
                }
            }
            _ if result.packed => reject_unknown_instruction(),
            (Scalar::Integer(result_type), Scalar::Float(source_type)) => {
                let rounding =
                    self.take_modifier_from(&INTEGER_ROUNDING_MODIFIERS).ok_or("needs a rounding modifier")?;
                let nan = if source_type == Float::F64 || result_type.bits == 64 {
                    result_type.extend_to_u64(1 << (result_type.bits - 1))
                } else {
                    0
                };
                self.decode_scalar_op(result, [input], move |[a]| match decode(source_type, a) {
                    x if x.is_nan() => nan,
                    x => result_type.saturate_value(rounding.round_to_integer(x) as i128),
                })
            }
            (Scalar::Integer(result_type), Scalar::Integer(source_type)) if saturates => {
                self.decode_scalar_op(result, [input], move |[a]| result_type.saturate_value(source_type.to_i128(a)))
            }
            (Scalar::Integer(result_type), Scalar::Integer(source_type)) => {
                let (result, input) = self.decode_operands(result, [input])?;
                Ok(build_wide_op(result, input, move |[a]| result_type.extend_to_u64(source_type.extend_to_u64(a))))
            }
            _ => reject_unknown_instruction(),
        }
    }
}
