use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::DType;

/// One element of any type. Two scalars are equal when their types and bits are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// Keeps as many low bits as `dtype` has.
    pub fn from_bits(dtype: DType, bits: u64) -> Scalar {
        let bits = bits & (u64::MAX >> (64 - dtype.bit_width()));
        Scalar { dtype, bits: if dtype == DType::Bool { u64::from(bits != 0) } else { bits } }
    }

    /// Rounds to the nearest float, or truncates and saturates to an integer, where NaN gives zero.
    pub fn from_f64(dtype: DType, value: f64) -> Scalar {
        let bits = match dtype {
            DType::Bool => u64::from(value != 0.0),
            DType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F64 => value.to_bits(),
            _ => {
                let (min, max) = dtype.get_integer_range();
                (value as i128).clamp(min, max) as u64
            }
        };
        Scalar::from_bits(dtype, bits)
    }

    /// Wraps to an integer, or rounds to the nearest float.
    pub fn from_int(dtype: DType, value: i128) -> Scalar {
        match dtype {
            DType::Bool => Scalar::from(value != 0),
            DType::F64 => Scalar::from_f64(dtype, value as f64),
            _ if dtype.is_float() => Scalar::from_f64(dtype, (value as f32).into()),
            _ => Scalar::from_bits(dtype, value as u64),
        }
    }

    /// Reads element `index` of a little-endian array.
    pub fn read_element(dtype: DType, array: &[u8], index: usize) -> Scalar {
        let mut word = [0; 8];
        word[..dtype.byte_width()].copy_from_slice(&array[index * dtype.byte_width()..][..dtype.byte_width()]);
        Scalar::from_bits(dtype, u64::from_le_bytes(word))
    }

    /// Writes element `index` of a little-endian array.
    pub fn write_element(self, array: &mut [u8], index: usize) {
        let width = self.dtype.byte_width();
        array[index * width..][..width].copy_from_slice(&self.bits.to_le_bytes()[..width]);
    }

    /// The minimum of `dtype`, which is negative infinity for floats: the identity of a max reduction.
    pub fn min_value(dtype: DType) -> Scalar {
        Scalar::from_f64(dtype, if dtype == DType::Bool { 0.0 } else { f64::NEG_INFINITY })
    }

    /// The maximum of `dtype`, which is infinity for floats: the identity of a min reduction.
    pub fn max_value(dtype: DType) -> Scalar {
        Scalar::from_f64(dtype, f64::INFINITY)
    }

    pub fn dtype(self) -> DType {
        self.dtype
    }

    pub fn bits(self) -> u64 {
        self.bits
    }

    pub fn to_f64(self) -> f64 {
        match self.dtype {
            DType::F16 => f16::from_bits(self.bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(self.bits as u16).to_f64(),
            DType::F32 => f32::from_bits(self.bits as u32).into(),
            DType::F64 => f64::from_bits(self.bits),
            _ => self.to_int() as f64,
        }
    }

    /// The exact value of an integer or boolean. A float is truncated.
    pub fn to_int(self) -> i128 {
        let unused_bits = 64 - self.dtype.bit_width();
        match self.dtype {
            dtype if dtype.is_float() => self.to_f64() as i128,
            dtype if dtype.is_signed() => (((self.bits << unused_bits) as i64) >> unused_bits).into(),
            _ => self.bits.into(),
        }
    }

    pub fn is_true(self) -> bool {
        self.to_f64() != 0.0
    }

    /// `self * factor + addend` for floats, rounded once.
    pub fn mul_add(self, factor: Scalar, addend: Scalar) -> Scalar {
        let [a, b, c] = [self, factor, addend].map(Scalar::to_f64);
        let sum =
            if self.dtype == DType::F64 { a.mul_add(b, c) } else { (a as f32).mul_add(b as f32, c as f32).into() };
        Scalar::from_f64(self.dtype, sum)
    }

    /// Converts as [`Scalar::from_f64`] and [`Scalar::from_int`] do. Conversion to a 16-bit float goes through float32.
    pub fn cast(self, dtype: DType) -> Scalar {
        match self.dtype {
            from if from == dtype => self,
            from if from.is_float() => Scalar::from_f64(dtype, self.to_f64()),
            _ => Scalar::from_int(dtype, self.to_int()),
        }
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Scalar {
        Scalar { dtype: DType::Bool, bits: value.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_int_wraps_and_from_f64_saturates() {
        assert_eq!(Scalar::from_int(DType::I8, 200).to_int(), -56);
        assert_eq!(Scalar::from_int(DType::U64, -1).to_int(), u64::MAX.into());
        assert_eq!(Scalar::from_f64(DType::I8, 200.7).to_int(), 127);
        assert_eq!(Scalar::from_f64(DType::U8, -3.0).to_int(), 0);
        assert_eq!(Scalar::from_f64(DType::I32, f64::NAN).to_int(), 0);
        assert_eq!(Scalar::min_value(DType::I64).to_int(), i64::MIN.into());
    }

    #[test]
    fn write_and_read_round_trip_every_dtype() {
        for dtype in DType::ALL {
            let mut array = [0; 24];
            Scalar::max_value(dtype).write_element(&mut array, 2);
            assert_eq!(Scalar::read_element(dtype, &array, 2), Scalar::max_value(dtype));
            assert!(!Scalar::read_element(dtype, &array, 1).is_true());
        }
    }
}
