//! The types of PTX, and rounding to them. A value is the low bits of a `u64`; the upper bits are unspecified.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    Predicate,
    /// Untyped bits count as unsigned.
    Integer(Integer),
    Float(Float),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub scalar: Scalar,
    /// Two 16-bit values in one register.
    pub packed: bool,
}

impl Type {
    pub const PREDICATE: Type = Type { scalar: Scalar::Predicate, packed: false };
    pub const U32: Type = Type::new_unsigned(32);
    pub const U64: Type = Type::new_unsigned(64);

    pub const fn new_unsigned(bits: u32) -> Type {
        Type { scalar: Scalar::Integer(Integer { bits, signed: false }), packed: false }
    }

    pub fn from_name(name: &str) -> Option<Type> {
        let (name, packed) = name.strip_suffix("x2").map_or((name, false), |name| (name, true));
        let scalar = match name {
            "pred" => Scalar::Predicate,
            "f16" => Scalar::Float(Float::F16),
            "bf16" => Scalar::Float(Float::Bf16),
            "tf32" => Scalar::Float(Float::Tf32),
            "f32" => Scalar::Float(Float::F32),
            "f64" => Scalar::Float(Float::F64),
            _ => match name.split_at_checked(1)? {
                (kind @ ("b" | "u" | "s"), bits @ ("8" | "16" | "32" | "64")) => {
                    Scalar::Integer(Integer { bits: bits.parse().ok()?, signed: kind == "s" })
                }
                _ => return None,
            },
        };
        Some(Type { scalar, packed }).filter(|ty| !packed || ty.get_bit_width() == 32)
    }

    pub fn get_bit_width(self) -> u32 {
        let bits = match self.scalar {
            Scalar::Predicate => 1,
            Scalar::Integer(integer) => integer.bits,
            Scalar::Float(Float::F16 | Float::Bf16) => 16,
            Scalar::Float(Float::Tf32 | Float::F32) => 32,
            Scalar::Float(Float::F64) => 64,
        };
        bits << u32::from(self.packed)
    }

    pub fn get_byte_width(self) -> usize {
        self.get_bit_width() as usize / 8
    }

    /// The integer type that determines how a value of this type is extended to a wider register.
    pub fn as_integer(self) -> Integer {
        match self.scalar {
            Scalar::Integer(integer) if !self.packed => integer,
            _ => Integer { bits: self.get_bit_width(), signed: false },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Integer {
    pub bits: u32,
    pub signed: bool,
}

impl Integer {
    pub const U32: Integer = Integer { bits: 32, signed: false };
    pub const S32: Integer = Integer { bits: 32, signed: true };

    #[inline(always)]
    pub fn get_value_mask(self) -> u64 {
        u64::MAX.wrapping_shr(64u32.wrapping_sub(self.bits))
    }

    #[inline(always)]
    fn get_sign_bit(self) -> u64 {
        u64::from(self.signed).wrapping_shl(self.bits.wrapping_sub(1))
    }

    /// Returns a number whose unsigned order is the order of `value`.
    #[inline(always)]
    pub fn to_sort_key(self, value: u64) -> u64 {
        (value & self.get_value_mask()) ^ self.get_sign_bit()
    }

    #[inline(always)]
    pub fn extend_to_u64(self, value: u64) -> u64 {
        self.to_sort_key(value).wrapping_sub(self.get_sign_bit())
    }

    #[inline(always)]
    pub fn to_i128(self, value: u64) -> i128 {
        if self.signed { i128::from(self.extend_to_u64(value) as i64) } else { i128::from(self.extend_to_u64(value)) }
    }

    pub fn saturate_value(self, value: i128) -> u64 {
        value.clamp(self.to_i128(self.get_sign_bit()), self.to_i128(!self.get_sign_bit())) as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn round_to_integer(self, x: f64) -> f64 {
        match self {
            Rounding::NearestEven => x.round_ties_even(),
            Rounding::NearestAway => x.round(),
            Rounding::Zero => x.trunc(),
            Rounding::Down => x.floor(),
            Rounding::Up => x.ceil(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F16,
    Bf16,
    /// The upper 19 bits of a float32.
    Tf32,
    F32,
    F64,
}

/// The bits of a float32 result. A GPU returns the canonical NaN for every NaN input.
#[inline(always)]
pub fn to_canonical_bits(x: f32) -> u32 {
    if x.is_nan() { 0x7fff_ffff } else { x.to_bits() }
}

/// Branch-free, so that it vectorizes.
#[inline(always)]
pub fn decode_f16(bits: u32) -> f32 {
    let (sign, magnitude) = ((bits & 0x8000) << 16, bits & 0x7fff);
    let normal = (magnitude << 13).wrapping_add(if magnitude < 0x7c00 { (127 - 15) << 23 } else { (255 - 31) << 23 });
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal })
}

#[inline(always)]
fn compute_power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Float {
    /// Returns the number of fraction bits and the maximum exponent.
    fn get_format(self) -> (i32, i32) {
        match self {
            Float::F16 => (10, 15),
            Float::Bf16 => (7, 127),
            Float::Tf32 => (10, 127),
            Float::F32 => (23, 127),
            Float::F64 => (52, 1023),
        }
    }

    pub fn compute_max_value(self) -> f64 {
        let (fraction, exponent) = self.get_format();
        (2.0 - compute_power_of_two(-fraction)) * compute_power_of_two(exponent)
    }

    pub fn is_subnormal(self, x: f64) -> bool {
        x != 0.0 && x.abs() < compute_power_of_two(1 - self.get_format().1)
    }

    pub fn flush_subnormal(self, x: f64) -> f64 {
        if self.is_subnormal(x) { 0f64.copysign(x) } else { x }
    }

    #[inline]
    pub fn decode_bits(self, bits: u64) -> f64 {
        match self {
            Float::F16 => decode_f16(bits as u32).into(),
            Float::Bf16 => f32::from_bits((bits as u32) << 16).into(),
            Float::Tf32 => f32::from_bits(bits as u32 & !0x1fff).into(),
            Float::F32 => f32::from_bits(bits as u32).into(),
            Float::F64 => f64::from_bits(bits),
        }
    }

    /// The bits of a number that has been rounded to this type.
    #[inline]
    pub fn encode_bits(self, x: f64) -> u64 {
        match self {
            Float::F16 | Float::Bf16 if x.is_nan() => 0x7fff,
            Float::F16 => f16::from_f32(x as f32).to_bits().into(),
            Float::Bf16 => bf16::from_f32(x as f32).to_bits().into(),
            Float::Tf32 | Float::F32 => to_canonical_bits(x as f32).into(),
            Float::F64 => x.to_bits(),
        }
    }

    #[inline]
    pub fn round_float(self, x: f64, rounding: Rounding) -> f64 {
        if self == Float::F64 || !x.is_finite() {
            return x;
        }
        let (fraction, max_exponent) = self.get_format();
        let ulp_exponent = ((x.abs().to_bits() >> 52) as i32 - 1023).max(1 - max_exponent) - fraction;
        let rounded =
            rounding.round_to_integer(x * compute_power_of_two(-ulp_exponent)) * compute_power_of_two(ulp_exponent);
        match rounding {
            _ if rounded.abs() <= self.compute_max_value() => rounded,
            Rounding::Zero => self.compute_max_value().copysign(x),
            Rounding::Down if x > 0.0 => self.compute_max_value(),
            Rounding::Up if x < 0.0 => -self.compute_max_value(),
            _ => f64::INFINITY.copysign(x),
        }
    }

    /// Rounds once, though the integer may not fit a float64.
    pub fn round_integer(self, x: i128, rounding: Rounding) -> f64 {
        let magnitude = x.unsigned_abs() as u64;
        let dropped_bits = (64 - magnitude.leading_zeros()).saturating_sub(self.get_format().0 as u32 + 1);
        // Only the last retained bit and the dropped bits determine the rounding direction.
        let tail = magnitude & ((2 << dropped_bits) - 1);
        let (sign, ulp) = (if x < 0 { -1.0 } else { 1.0 }, compute_power_of_two(dropped_bits as i32));
        let sticky = dropped_bits.saturating_sub(32);
        let short_tail = (tail >> sticky | u64::from(tail & ((1 << sticky) - 1) != 0)) << sticky;
        let rounded_tail = rounding.round_to_integer(sign * short_tail as f64 / ulp) * ulp;
        self.round_float(sign * (magnitude - tail) as f64 + rounded_tail, rounding)
    }
}
