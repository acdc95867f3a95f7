//! Sort keys: unsigned integers that order as the elements of a tensor do.
//!
//! The two floating-point zeros have one key, and every NaN has the same key above all numbers.

use std::ops::{Add, BitAnd, BitXor, Not, Sub};

use tilery_base::DType;

pub trait Key:
    Copy
    + Ord
    + Send
    + Sync
    + Add<Output = Self>
    + Sub<Output = Self>
    + BitAnd<Output = Self>
    + BitXor<Output = Self>
    + Not<Output = Self>
{
    const ZERO: Self;
    const MAX: Self;
    /// A key and an index, ordered by key first.
    type Entry: Copy + Ord;

    fn from_bits(bits: u64) -> Self;
    fn with_index(self, index: usize) -> Self::Entry;
    fn split_entry(entry: Self::Entry) -> (Self, usize);
}

macro_rules! implement_key {
    ($key:ty, $entry:ty) => {
        impl Key for $key {
            const ZERO: $key = 0;
            const MAX: $key = <$key>::MAX;
            type Entry = $entry;

            fn from_bits(bits: u64) -> $key {
                bits as $key
            }

            fn with_index(self, index: usize) -> $entry {
                <$entry>::from(self) << <$key>::BITS | index as $entry
            }

            fn split_entry(entry: $entry) -> ($key, usize) {
                ((entry >> <$key>::BITS) as $key, entry as $key as usize)
            }
        }
    };
}

implement_key!(u32, u64);
implement_key!(u64, u128);

/// Maps the elements of one data type to keys, which must be at least as wide.
#[derive(Clone, Copy)]
pub struct Encoder<K> {
    width: usize,
    /// Zero for an unsigned type.
    sign_bit: K,
    /// The bits of positive infinity. `None` for an integer type.
    infinity: Option<K>,
    /// All ones for descending order.
    inversion: K,
}

impl<K: Key> Encoder<K> {
    pub fn new(dtype: DType, is_descending: bool) -> Encoder<K> {
        let has_sign = dtype.is_float() || dtype.is_signed();
        let get_infinity_bits = || {
            let mut bytes = [0; 8];
            tilery_base::Scalar::from_f64(dtype, f64::INFINITY).write_element(&mut bytes, 0);
            K::from_bits(u64::from_le_bytes(bytes))
        };
        Encoder {
            width: dtype.byte_width(),
            sign_bit: K::from_bits(u64::from(has_sign) << (8 * dtype.byte_width() - 1)),
            infinity: dtype.is_float().then(get_infinity_bits),
            inversion: if is_descending { K::MAX } else { K::ZERO },
        }
    }

    /// Fills `keys` from elements `start`, `start + stride` and so on of `bytes`.
    #[inline(always)]
    pub fn encode_keys(&self, bytes: &[u8], start: usize, stride: usize, keys: &mut [K]) {
        match self.width {
            1 => load_bits::<K, 1>(bytes, start, stride, keys),
            2 => load_bits::<K, 2>(bytes, start, stride, keys),
            4 => load_bits::<K, 4>(bytes, start, stride, keys),
            _ => load_bits::<K, 8>(bytes, start, stride, keys),
        }
        let Encoder { sign_bit, inversion, .. } = *self;
        let Some(infinity) = self.infinity else {
            return keys.iter_mut().for_each(|key| *key = *key ^ sign_bit ^ inversion);
        };
        for key in keys {
            let magnitude = *key & !sign_bit;
            let number = if *key == magnitude { sign_bit + magnitude } else { sign_bit - magnitude };
            *key = (if magnitude > infinity { K::MAX } else { number }) ^ inversion;
        }
    }
}

#[inline(always)]
fn load_bits<K: Key, const WIDTH: usize>(bytes: &[u8], start: usize, stride: usize, keys: &mut [K]) {
    let elements = &bytes.as_chunks::<WIDTH>().0[start..];
    if stride == 1 {
        keys.iter_mut().zip(elements).for_each(|(key, element)| *key = K::from_bits(zero_extend(element)));
    } else {
        let strided = elements.iter().step_by(stride);
        keys.iter_mut().zip(strided).for_each(|(key, element)| *key = K::from_bits(zero_extend(element)));
    }
}

#[inline(always)]
pub fn zero_extend<const WIDTH: usize>(element: &[u8; WIDTH]) -> u64 {
    match *element.as_slice() {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => u64::from_le_bytes(std::array::from_fn(|index| element[index])),
    }
}
