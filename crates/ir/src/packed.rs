//! Several small integers packed in one int32, so that one dot product takes several steps of a reduction.

use crate::{BinaryOp, Expr, ExprKind};

/// A dot product of the fields of two int32 values. The [`Instruction`](crate::Instruction) table implements them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PackedDot {
    /// Of signed 16-bit elements.
    Halves,
    /// Of unsigned bytes on the left and signed bytes on the right.
    Bytes,
    /// As `Bytes`, but each half of the sum saturates at 16 bits.
    SaturatingBytes,
    SignedBytes,
}

impl PackedDot {
    pub fn get_element_count(self) -> i64 {
        if self == PackedDot::Halves { 2 } else { 4 }
    }

    fn get_element_bits(self) -> i64 {
        32 / self.get_element_count()
    }

    pub(crate) fn is_left_unsigned(self) -> bool {
        matches!(self, PackedDot::Bytes | PackedDot::SaturatingBytes)
    }

    /// Packs the low bits of each `element(index)`, with index 0 least significant.
    pub fn pack_elements(self, element: impl Fn(i64) -> Expr) -> Expr {
        let shift_element =
            |index: i64| (element(index) & ((1 << self.get_element_bits()) - 1)) << (index * self.get_element_bits());
        (1..self.get_element_count()).fold(shift_element(0), |word, index| word | shift_element(index))
    }

    pub fn build_expr(self, a: &Expr, b: &Expr) -> Expr {
        a.apply_binary(BinaryOp::DotProduct(self), b)
    }

    /// The same value from shifts and multiplications, for targets that have no instruction.
    pub fn expand_to_shifts(self, left: &Expr, right: &Expr) -> Expr {
        let extract_field = |word: &Expr, index: i64| {
            (word << (32 - self.get_element_bits() * (index + 1))) >> (32 - self.get_element_bits())
        };
        let multiply_fields = |index| match self.is_left_unsigned() {
            true => (extract_field(left, index) & 0xff) * extract_field(right, index),
            false => extract_field(left, index) * extract_field(right, index),
        };
        let add_pair = |first| self.saturate_pair(multiply_fields(first) + multiply_fields(first + 1));
        if self == PackedDot::Halves { add_pair(0) } else { add_pair(0) + add_pair(2) }
    }

    /// What the sum of two neighbouring products contributes to the result.
    pub(crate) fn saturate_pair(self, sum: Expr) -> Expr {
        if self == PackedDot::SaturatingBytes { sum.max(-0x8000).min(0x7fff) } else { sum }
    }

    /// The result before it wraps to 32 bits.
    pub(crate) fn evaluate_words(self, left: i32, right: i32) -> i64 {
        let extract_field = |word: i32, index: i64| {
            i64::from((word << (32 - self.get_element_bits() * (index + 1))) >> (32 - self.get_element_bits()))
        };
        let left_mask = if self.is_left_unsigned() { 0xff } else { -1 };
        let multiply_fields = |index| (extract_field(left, index) & left_mask) * extract_field(right, index);
        let pair_sums =
            (0..self.get_element_count() / 2).map(|pair| multiply_fields(2 * pair) + multiply_fields(2 * pair + 1));
        pair_sums.map(|sum| if self == PackedDot::SaturatingBytes { sum.clamp(-0x8000, 0x7fff) } else { sum }).sum()
    }
}

impl Expr {
    /// The kind and the operands, if this is a [`PackedDot`].
    pub fn as_packed_dot(&self) -> Option<(PackedDot, [&Expr; 2])> {
        match self.kind() {
            ExprKind::Binary(BinaryOp::DotProduct(dot), operands) => Some((*dot, operands.each_ref())),
            _ => None,
        }
    }

    /// The operands of a multiplication or of a packed dot product.
    pub fn as_multiplication(&self) -> Option<[&Expr; 2]> {
        self.as_binary(BinaryOp::Mul).map(<[Expr; 2]>::each_ref).or_else(|| Some(self.as_packed_dot()?.1))
    }

    /// This expression with [`PackedDot::expand_to_shifts`] applied throughout.
    pub fn expand_dots(&self) -> Expr {
        let mut has_dot = false;
        self.walk(&mut |node| has_dot |= node.as_packed_dot().is_some());
        if !has_dot {
            return self.clone();
        }
        let expanded = self.rewrite(&mut |node| match node.as_packed_dot() {
            Some((dot, [left, right])) => dot.expand_to_shifts(left, right),
            None => node,
        });
        // The second rewrite makes the expansions share their equal nodes.
        expanded.rewrite(&mut |node| node)
    }
}
