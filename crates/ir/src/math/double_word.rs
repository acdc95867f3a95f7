//! Double-word arithmetic: numbers of twice the precision, as unevaluated sums of two floats.

use crate::Expr;

pub struct DoubleWord {
    pub high: Expr,
    pub low: Expr,
}

impl DoubleWord {
    /// `a + b`, exactly. Neither may be a bare multiplication, which generated code might fuse into the sum.
    pub fn from_sum(a: &Expr, b: &Expr) -> DoubleWord {
        let high = a + b;
        let from_b = &high - a;
        DoubleWord { low: (a - (&high - &from_b)) + (b - from_b), high }
    }

    /// `a * b`, exactly.
    pub fn from_product(a: &Expr, b: &Expr) -> DoubleWord {
        let high = a.mul_add(b, -0.0);
        DoubleWord { low: a.mul_add(b, -&high), high }
    }

    /// The constant with these two `parts`, in the dtype of `prototype`.
    pub fn from_parts(prototype: &Expr, parts: &[f64]) -> DoubleWord {
        DoubleWord { high: prototype.make_const(parts[0]), low: prototype.make_const(parts[1]) }
    }

    pub fn add(&self, other: &DoubleWord) -> DoubleWord {
        let DoubleWord { high, low } = DoubleWord::from_sum(&self.high, &other.high);
        DoubleWord { high, low: low + &self.low + &other.low }
    }

    pub fn multiply(&self, other: &DoubleWord) -> DoubleWord {
        let DoubleWord { high, low } = DoubleWord::from_product(&self.high, &other.high);
        DoubleWord { high, low: self.high.mul_add(&other.low, self.low.mul_add(&other.high, low)) }
    }

    pub fn scale(&self, factor: &Expr) -> DoubleWord {
        let DoubleWord { high, low } = DoubleWord::from_product(&self.high, factor);
        DoubleWord { high, low: self.low.mul_add(factor, low) }
    }
}
