//! Constant bounds.

use crate::Op;

/// The integers in `min..=max`. `i64::MIN` and `i64::MAX` represent the infinities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Interval {
    pub min: i64,
    pub max: i64,
}

/// Greater than any product of two finite bounds.
const INFINITY: i128 = i128::MAX;

impl Interval {
    pub const ALL: Interval = Interval { min: i64::MIN, max: i64::MAX };
    pub const NON_NEGATIVE: Interval = Interval { min: 0, max: i64::MAX };

    pub fn from_point(value: i64) -> Interval {
        Interval::from_wide(value.into(), value.into())
    }

    pub fn get_finite_min(self) -> Option<i64> {
        (self.min != i64::MIN).then_some(self.min)
    }

    pub fn get_finite_max(self) -> Option<i64> {
        (self.max != i64::MAX).then_some(self.max)
    }

    pub fn as_point(self) -> Option<i64> {
        (self.min == self.max).then_some(self.min)
    }

    pub fn intersect(self, other: Interval) -> Interval {
        Interval { min: self.min.max(other.min), max: self.max.min(other.max) }
    }

    fn to_wide(self) -> [i128; 2] {
        [self.get_finite_min().map_or(-INFINITY, i128::from), self.get_finite_max().map_or(INFINITY, i128::from)]
    }

    /// A bound that does not fit in `i64` is widened.
    fn from_wide(min: i128, max: i128) -> Interval {
        let (i64_min, i64_max) = (i128::from(i64::MIN), i128::from(i64::MAX));
        Interval { min: min.clamp(i64_min, i64_max - 1) as i64, max: max.clamp(i64_min + 1, i64_max) as i64 }
    }

    pub(crate) fn saturating_add(self, other: Interval) -> Interval {
        let ([a, b], [c, d]) = (self.to_wide(), other.to_wide());
        Interval::from_wide(a.saturating_add(c), b.saturating_add(d))
    }

    pub(crate) fn saturating_mul(self, other: Interval) -> Interval {
        self.combine_endpoints(other, i128::saturating_mul)
    }

    fn combine_endpoints(self, other: Interval, op: impl Fn(i128, i128) -> i128) -> Interval {
        let ([a, b], [c, d]) = (self.to_wide(), other.to_wide());
        let [p, q, r, s] = [op(a, c), op(a, d), op(b, c), op(b, d)];
        Interval::from_wide(p.min(q).min(r).min(s), p.max(q).max(r).max(s))
    }

    pub(crate) fn apply_op(self, op: Op, other: Interval) -> Interval {
        let divisor = Interval { min: other.min.max(1), max: other.max.max(1) };
        match op {
            Op::Min => Interval { min: self.min.min(other.min), max: self.max.min(other.max) },
            Op::Max => Interval { min: self.min.max(other.min), max: self.max.max(other.max) },
            _ if other.min < 0 || other.max < 1 => Interval::ALL,
            Op::Div => self.combine_endpoints(divisor, |a, b| if a.abs() == INFINITY { a } else { a.div_euclid(b) }),
            Op::Mod => {
                let max_remainder = divisor.get_finite_max().map_or(i64::MAX, |divisor| divisor - 1);
                Interval { min: 0, max: if self.min >= 0 { max_remainder.min(self.max) } else { max_remainder } }
            }
        }
    }
}
