//! The rules for division and modulo that hold wherever the divisor is not zero.

use std::ops::{Div, Rem};

use crate::index::{gcd, impl_operator};
use crate::{Atom, Index, Op, Term, Var};

impl Index {
    /// The quotient rounded up, for a positive divisor.
    pub fn div_ceil(&self, divisor: impl Into<Index>) -> Index {
        let divisor = divisor.into();
        (self + &divisor - 1) / divisor
    }

    /// The quotient, if the polynomial is a multiple of `divisor`.
    pub fn exact_div(&self, divisor: &Index) -> Option<Index> {
        let (quotient, remainder) = self.extract_multiples(divisor);
        remainder.is_const(0).then_some(quotient)
    }

    /// The offset of an element in a dense row-major array.
    pub fn flatten(indices: &[Index], shape: &[Index]) -> Index {
        indices.iter().zip(shape).fold(Index::ZERO, |offset, (index, extent)| offset * extent + index)
    }

    /// The indices of the element at this offset, which must lie in a dense row-major array.
    pub fn unflatten(&self, shape: &[Index]) -> Vec<Index> {
        let leading_axis = shape.iter().position(|extent| !extent.is_const(1));
        let mut rest = self.clone();
        let mut indices = vec![Index::ZERO; shape.len()];
        for (axis, extent) in shape.iter().enumerate().rev() {
            if Some(axis) == leading_axis || extent.is_const(0) {
                indices[axis] = rest;
                break;
            }
            indices[axis] = &rest % extent;
            rest = rest / extent;
        }
        indices
    }

    /// `(quotient, remainder)` such that this is `quotient * divisor + remainder`.
    fn extract_multiples(&self, divisor: &Index) -> (Index, Index) {
        let Some(leading) = divisor.terms().iter().max_by_key(|term| term.factors.len()) else {
            let divisor = divisor.constant_term();
            let constant = self.constant_term();
            let (Some(constant_quotient), Some(constant_remainder)) =
                (Op::Div.evaluate(constant, divisor), Op::Mod.evaluate(constant, divisor))
            else {
                return (Index::ZERO, self.clone());
            };
            let (multiples, rest) = self.partition_terms(|term| term.coefficient % divisor == 0);
            return (
                multiples.divide_coefficients(divisor) + constant_quotient,
                rest.with_constant_term(constant_remainder),
            );
        };
        let (mut quotient, mut remainder) = (Index::ZERO, self.clone());
        let size = |index: &Index| 2 * index.count_atoms() + usize::from(index.constant_term() != 0);
        while let Some((multiple, rest)) = remainder.terms().iter().find_map(|term| {
            let multiple = Index::from(divide_term(term, leading)?);
            let rest = &remainder - &multiple * divisor;
            (size(&rest) < size(&remainder)).then_some((multiple, rest))
        }) {
            (quotient, remainder) = (quotient + multiple, rest);
        }
        (quotient, remainder)
    }

    /// The quotient by a positive or exact divisor of every coefficient.
    pub(crate) fn divide_coefficients(&self, divisor: i64) -> Index {
        let divided = |term: &Term| Term { factors: term.factors.clone(), coefficient: term.coefficient / divisor };
        Index::from_terms(self.terms().iter().map(divided), self.constant_term().div_euclid(divisor))
    }

    /// The greatest common divisor of `divisor` and this index's coefficients.
    fn compute_common_factor(&self, divisor: &Index) -> i64 {
        let factor = gcd(self.compute_coefficient_gcd(), divisor.compute_coefficient_gcd());
        if factor == 0 { 1 } else { gcd(factor, divisor.constant_term() % factor) }
    }

    fn floor_div(&self, divisor: &Index) -> Option<Index> {
        if let Some(negative @ ..0) = divisor.as_const() {
            return (-self).floor_div(&negative.checked_neg()?.into());
        }
        let (quotient, rest) = self.extract_multiples(divisor);
        if rest.is_const(0) || rest.terms().is_empty() && divisor.as_const() > Some(0) {
            return Some(quotient);
        }
        let factor = rest.compute_common_factor(divisor);
        if factor > 1 {
            return Some(quotient + rest.divide_coefficients(factor) / divisor.divide_coefficients(factor));
        }
        for term in rest.terms().iter().filter(|term| term.coefficient == 1 && is_trivially_positive(divisor)) {
            let Some(Atom::Op(op, operands)) = term.as_atom() else { continue };
            let ((inner, inner_divisor), others) = (&**operands, &rest - term.clone());
            if *op == Op::Div
                && is_trivially_positive(inner_divisor)
                && (others.terms().is_empty() || inner_divisor.as_const().is_some())
            {
                return Some(quotient + (inner + inner_divisor * others) / (inner_divisor * divisor));
            }
            if *op == Op::Mod
                && others.is_const(0)
                && let Some(modulus) = inner_divisor.exact_div(divisor)
            {
                return Some(quotient + inner / divisor % modulus);
            }
        }
        Some(quotient + Atom::new_op(Op::Div, rest, divisor.clone()))
    }

    fn floor_mod(&self, divisor: &Index) -> Option<Index> {
        if let Some(negative @ ..0) = divisor.as_const() {
            return Some(-(-self).floor_mod(&negative.checked_neg()?.into())?);
        }
        let without_coarser_mods = self.map_atoms(&mut |atom| match atom {
            Atom::Op(Op::Mod, operands) if operands.1.exact_div(divisor).is_some() => Some(operands.0.clone()),
            _ => None,
        });
        let (_, rest) = without_coarser_mods.extract_multiples(divisor);
        if rest.is_const(0) || rest.terms().is_empty() && divisor.as_const() > Some(0) {
            return Some(rest);
        }
        let factor = rest.compute_common_factor(divisor);
        if factor > 1 {
            let reduced = rest.divide_coefficients(factor) % divisor.divide_coefficients(factor);
            return Some(reduced * factor + rest.constant_term().rem_euclid(factor));
        }
        Some(Atom::new_op(Op::Mod, rest, divisor.clone()).into())
    }
}

/// Whether a nonzero `divisor` is positive without any constraints on its variables.
fn is_trivially_positive(divisor: &Index) -> bool {
    !divisor.is_const(0) && crate::Constraints::default().compute_interval(divisor).min >= 0
}

fn divide_term(term: &Term, divisor: &Term) -> Option<Term> {
    let mut factors = term.factors.clone();
    for atom in &divisor.factors {
        factors.remove(factors.iter().position(|factor| factor == atom)?);
    }
    (term.coefficient % divisor.coefficient == 0)
        .then(|| Term { factors, coefficient: term.coefficient / divisor.coefficient })
}

impl_operator!(Div, div, floor_div);
impl_operator!(Rem, rem, floor_mod);
