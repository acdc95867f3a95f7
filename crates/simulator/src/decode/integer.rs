//! Decodes integer arithmetic, logic and bit-field instructions.

use super::{DecodeResult, Decoder, reject_unknown_instruction};
use crate::registers::{
    Register, RegisterOp, apply_to_halves, build_array, build_narrow_op, build_scalar_op, build_wide_op,
};
use crate::types::{Integer, Type};

/// Builds `operation` for any width, with specializations for the 32-bit types.
fn build_integer_op<const N: usize>(
    ty: Type,
    integer: Integer,
    (destination, sources): (Register, [Register; N]),
    operation: impl Fn(Integer, [u64; N]) -> u64 + Send + Sync + 'static,
) -> RegisterOp {
    match integer {
        _ if ty.packed => build_scalar_op(destination, sources, move |operands| {
            apply_to_halves(operands, |halves| operation(integer, halves))
        }),
        Integer::U32 => build_narrow_op(destination, sources, move |operands| {
            operation(Integer::U32, widen_operands(operands)) as u32
        }),
        Integer::S32 => build_narrow_op(destination, sources, move |operands| {
            operation(Integer::S32, widen_operands(operands)) as u32
        }),
        _ => build_wide_op(destination, sources, move |operands| operation(integer, operands)),
    }
}

#[inline(always)]
fn widen_operands<const N: usize>(operands: [u32; N]) -> [u64; N] {
    build_array(|index| operands[index].into())
}

#[inline(always)]
fn multiply_high(t: Integer, a: u64, b: u64) -> u64 {
    match t.bits {
        64 => (t.to_i128(a).wrapping_mul(t.to_i128(b)) >> 64) as u64,
        bits => t.extend_to_u64(a).wrapping_mul(t.extend_to_u64(b)).wrapping_shr(bits),
    }
}

#[inline(always)]
fn shift_right(t: Integer, a: u64, amount: u32) -> u64 {
    if t.signed {
        (t.extend_to_u64(a) as i64 >> amount.min(63)) as u64
    } else {
        t.extend_to_u64(a).unbounded_shr(amount)
    }
}

fn build_low_mask(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

fn extract_field(t: Integer, a: u64, position: u32, length: u32) -> u64 {
    let field_mask = build_low_mask(length.min(t.bits.saturating_sub(position)));
    let negative = t.signed && length > 0 && a >> (position + length - 1).min(t.bits - 1) & 1 != 0;
    a.unbounded_shr(position) & field_mask | if negative { !field_mask } else { 0 }
}

fn permute_bytes([a, b, selectors]: [u32; 3]) -> u32 {
    let byte = |index: u32| {
        let selector = selectors >> (4 * index);
        let byte = (if selector & 4 == 0 { a } else { b } >> (8 * (selector & 3))) as u8;
        u32::from(if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }) << (8 * index)
    };
    byte(0) | byte(1) | byte(2) | byte(3)
}

impl Decoder<'_> {
    pub(super) fn decode_logic_op(&mut self, name: &str, ty: Type) -> DecodeResult<RegisterOp> {
        fn build_bitwise_op<const N: usize>(
            (destination, sources): (Register, [Register; N]),
            operation: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
        ) -> RegisterOp {
            if destination.is_wide() {
                build_wide_op(destination, sources, operation)
            } else {
                build_narrow_op(destination, sources, move |x| operation(widen_operands(x)) as u32)
            }
        }
        Ok(match name {
            "and" => build_bitwise_op(self.decode_operands(ty, [ty; 2])?, |[a, b]| a & b),
            "or" => build_bitwise_op(self.decode_operands(ty, [ty; 2])?, |[a, b]| a | b),
            "xor" => build_bitwise_op(self.decode_operands(ty, [ty; 2])?, |[a, b]| a ^ b),
            "not" => build_bitwise_op(self.decode_operands(ty, [ty])?, |[a]| !a),
            _ => return reject_unknown_instruction(),
        })
    }

    pub(super) fn decode_integer_op(&mut self, name: &str, ty: Type, t: Integer) -> DecodeResult<RegisterOp> {
        Ok(match name {
            "add" => build_integer_op(ty, t, self.decode_operands(ty, [ty; 2])?, |_, [a, b]| a.wrapping_add(b)),
            "min" | "max" if t.signed && self.take_modifier("relu") => {
                let select = if name == "min" { i128::min } else { i128::max };
                let compute_element = move |[a, b]: [u64; 2]| select(t.to_i128(a), t.to_i128(b)).max(0) as u64;
                self.decode_scalar_op(ty, [ty; 2], move |packed_operands| {
                    if ty.packed {
                        apply_to_halves(packed_operands, compute_element)
                    } else {
                        compute_element(packed_operands)
                    }
                })?
            }
            "min" => build_integer_op(ty, t, self.decode_operands(ty, [ty; 2])?, |t, [a, b]| {
                if t.to_sort_key(a) < t.to_sort_key(b) { a } else { b }
            }),
            "max" => build_integer_op(ty, t, self.decode_operands(ty, [ty; 2])?, |t, [a, b]| {
                if t.to_sort_key(a) > t.to_sort_key(b) { a } else { b }
            }),
            _ if ty.packed => return reject_unknown_instruction(),
            "sub" => build_integer_op(ty, t, self.decode_operands(ty, [ty; 2])?, |_, [a, b]| a.wrapping_sub(b)),
            "neg" => build_integer_op(ty, t, self.decode_operands(ty, [ty])?, |_, [a]| a.wrapping_neg()),
            "shl" => build_integer_op(ty, t, self.decode_operands(ty, [ty, Type::U32])?, |_, [a, b]| {
                a.unbounded_shl(b as u32)
            }),
            "shr" => build_integer_op(ty, t, self.decode_operands(ty, [ty, Type::U32])?, |t, [a, b]| {
                shift_right(t, a, b as u32)
            }),
            "setp" => {
                let (comparison, operands) =
                    (self.decode_comparison()?, self.decode_operands(Type::PREDICATE, [ty; 2])?);
                build_integer_op(ty, t, operands, move |t, [a, b]| {
                    comparison.compare_operands(t.to_sort_key(a), t.to_sort_key(b)).into()
                })
            }
            "mul" | "mad" => self.decode_multiply(name == "mad", ty, t)?,
            "abs" => self.decode_scalar_op(ty, [ty], move |[a]| t.to_i128(a).unsigned_abs() as u64)?,
            // Division by zero produces an unspecified value, and no error.
            "div" => self.decode_scalar_op(ty, [ty; 2], move |[a, b]| {
                t.to_i128(a).checked_div(t.to_i128(b)).unwrap_or(-1) as u64
            })?,
            "rem" => self.decode_scalar_op(ty, [ty; 2], move |[a, b]| {
                t.to_i128(a).checked_rem(t.to_i128(b)).unwrap_or(-1) as u64
            })?,
            "dp4a" => self.decode_dot_product(t, 4, 0)?,
            "dp2a" => {
                let first_byte =
                    self.take_modifier_from(&[("lo", 0), ("hi", 2)]).map_or_else(reject_unknown_instruction, Ok)?;
                self.decode_dot_product(t, 2, first_byte)?
            }
            _ => self.decode_bit_field_op(name, ty, t)?,
        })
    }

    pub(super) fn decode_scalar_op<const N: usize>(
        &mut self,
        result: Type,
        inputs: [Type; N],
        operation: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> DecodeResult<RegisterOp> {
        let (destination, sources) = self.decode_operands(result, inputs)?;
        Ok(build_scalar_op(destination, sources, operation))
    }

    fn decode_multiply(&mut self, has_addend: bool, ty: Type, t: Integer) -> DecodeResult<RegisterOp> {
        let widens = t.bits < 64 && self.take_modifier("wide");
        let result = if widens { Type::new_unsigned(2 * t.bits) } else { ty };
        let (destination, sources) = if has_addend {
            self.decode_operands(result, [ty, ty, result])?
        } else {
            let (destination, [a, b]) = self.decode_operands(result, [ty; 2])?;
            (destination, [a, b, Register::ZERO])
        };
        Ok(if widens {
            build_wide_op(destination, sources, move |[a, b, c]| {
                t.extend_to_u64(a).wrapping_mul(t.extend_to_u64(b)).wrapping_add(c)
            })
        } else if self.take_modifier("hi") {
            build_integer_op(ty, t, (destination, sources), |t, [a, b, c]| multiply_high(t, a, b).wrapping_add(c))
        } else {
            self.require_modifiers(&["lo"])?;
            build_integer_op(ty, t, (destination, sources), |_, [a, b, c]| a.wrapping_mul(b).wrapping_add(c))
        })
    }

    fn decode_dot_product(&mut self, a_type: Integer, element_count: u32, first_byte: u32) -> DecodeResult<RegisterOp> {
        let (a_type, b_type) =
            (Integer { bits: 32 / element_count, ..a_type }, Integer { bits: 8, ..self.take_type()?.as_integer() });
        self.decode_scalar_op(Type::U32, [Type::U32; 3], move |[a, b, c]| {
            let term = |index| {
                a_type
                    .extend_to_u64(a >> (index * a_type.bits))
                    .wrapping_mul(b_type.extend_to_u64(b >> (8 * (first_byte + index))))
            };
            (0..element_count).map(term).fold(c, u64::wrapping_add)
        })
    }

    /// Decodes `.clamp` or `.wrap`, which handle a bit count of 32 or more.
    fn decode_bit_count_mode(&mut self) -> DecodeResult<impl Fn(u64) -> u32 + use<>> {
        let clamps =
            self.take_modifier_from(&[("clamp", true), ("wrap", false)]).map_or_else(reject_unknown_instruction, Ok)?;
        Ok(move |count: u64| if clamps { count.min(32) as u32 } else { count as u32 & 31 })
    }

    fn decode_bit_field_op(&mut self, name: &str, ty: Type, t: Integer) -> DecodeResult<RegisterOp> {
        const U32: Type = Type::U32;
        match name {
            "clz" => self.decode_scalar_op(U32, [ty], move |[a]| {
                u64::from((a & t.get_value_mask()).leading_zeros() + t.bits - 64)
            }),
            "popc" => self.decode_scalar_op(U32, [ty], move |[a]| (a & t.get_value_mask()).count_ones().into()),
            "brev" => self.decode_scalar_op(ty, [ty], move |[a]| a.reverse_bits() >> (64 - t.bits)),
            "bfe" => self.decode_scalar_op(ty, [ty, U32, U32], move |[a, b, c]| {
                extract_field(t, a, b as u32 & 0xff, c as u32 & 0xff)
            }),
            "bfi" => self.decode_scalar_op(ty, [ty, ty, U32, U32], |[a, b, position, length]| {
                let position = position as u32 & 0xff;
                let field = build_low_mask(length as u32 & 0xff).unbounded_shl(position);
                a.unbounded_shl(position) & field | b & !field
            }),
            "prmt" => self
                .decode_operands(U32, [U32; 3])
                .map(|(destination, sources)| build_narrow_op(destination, sources, permute_bytes)),
            "szext" => {
                let limit = self.decode_bit_count_mode()?;
                self.decode_scalar_op(U32, [U32; 2], move |[a, length]| extract_field(t, a, 0, limit(length)))
            }
            "bmsk" => {
                let limit = self.decode_bit_count_mode()?;
                self.decode_scalar_op(U32, [U32; 2], move |[position, length]| {
                    build_low_mask(limit(length)) << limit(position)
                })
            }
            "shf" => {
                let left = self
                    .take_modifier_from(&[("l", true), ("r", false)])
                    .map_or_else(reject_unknown_instruction, Ok)?;
                let limit = self.decode_bit_count_mode()?;
                self.decode_scalar_op(U32, [U32; 3], move |[low, high, amount]| {
                    let (concatenated, amount) = (high << 32 | low, limit(amount));
                    if left { concatenated << amount >> 32 } else { concatenated >> amount }
                })
            }
            _ => self.decode_logic_op(name, ty),
        }
    }
}
