//! The normal form: a polynomial over atoms, with its terms sorted.

use std::iter::{Product, Sum};
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::Var;

/// An integer expression. `/` and `%` round toward negative infinity, and assume a nonzero divisor.
///
/// A coefficient that would overflow 64 bits turns the index into a new, unbound variable, about which nothing can be
/// proved and for which no code can be generated.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    terms: Option<Arc<[Term]>>,
    constant: i64,
}

/// A coefficient, never zero, times a sorted product of atoms, never empty.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    pub factors: Factors,
    pub coefficient: i64,
}

pub(crate) type Factors = SmallVec<Atom, 1>;

/// An indivisible factor of a polynomial term.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    Var(Var),
    Op(Op, Arc<(Index, Index)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Op {
    Div,
    Mod,
    Min,
    Max,
}

impl Op {
    pub fn apply(self, a: &Index, b: &Index) -> Index {
        match self {
            Op::Div => a / b,
            Op::Mod => a % b,
            Op::Min => a.clamp_max(b),
            Op::Max => a.clamp_min(b),
        }
    }

    /// `None` on division by zero or overflow.
    pub fn evaluate(self, a: i64, b: i64) -> Option<i64> {
        let rounds_up = || Some(a.checked_rem(b)? != 0 && (a < 0) != (b < 0));
        match self {
            Op::Div => Some(a.checked_div(b)? - i64::from(rounds_up()?)),
            Op::Mod => Some(a.checked_rem(b)? + if rounds_up()? { b } else { 0 }),
            Op::Min => Some(a.min(b)),
            Op::Max => Some(a.max(b)),
        }
    }
}

impl Atom {
    pub(crate) fn new_op(op: Op, a: Index, b: Index) -> Atom {
        Atom::Op(op, Arc::new((a, b)))
    }

    pub fn has_var_where(&self, predicate: &mut impl FnMut(&Var) -> bool) -> bool {
        match self {
            Atom::Var(var) => predicate(var),
            Atom::Op(_, operands) => operands.0.has_var_where(predicate) || operands.1.has_var_where(predicate),
        }
    }

    pub fn uses_var(&self, var: &Var) -> bool {
        self.has_var_where(&mut |other| other == var)
    }
}

impl Term {
    pub fn uses_var(&self, var: &Var) -> bool {
        self.factors.iter().any(|atom| atom.uses_var(var))
    }

    /// The only factor, if there is just one.
    pub fn as_atom(&self) -> Option<&Atom> {
        (self.factors.len() == 1).then(|| &self.factors[0])
    }
}

impl Index {
    pub const ZERO: Index = Index { terms: None, constant: 0 };
    pub const ONE: Index = Index { terms: None, constant: 1 };

    pub(crate) fn new_overflowed() -> Index {
        Var::new("overflow").into()
    }

    /// The sum of `terms` and `constant`. Terms may repeat, and may lack factors.
    pub fn from_terms(terms: impl IntoIterator<Item = Term>, constant: i64) -> Index {
        Index::try_from_terms(terms.into_iter().collect(), constant).unwrap_or_else(Index::new_overflowed)
    }

    fn try_from_terms(mut terms: SmallVec<Term, 8>, mut constant: i64) -> Option<Index> {
        terms.sort_by(|a, b| a.factors.cmp(&b.factors));
        let mut merged = SmallVec::<Term, 8>::new();
        for term in terms {
            match merged.last_mut() {
                _ if term.factors.is_empty() => constant = constant.checked_add(term.coefficient)?,
                Some(last) if last.factors == term.factors => {
                    last.coefficient = last.coefficient.checked_add(term.coefficient)?;
                }
                _ => merged.push(term),
            }
        }
        merged.retain(|term| term.coefficient != 0);
        // Negating `i64::MIN` overflows.
        let negatable = merged.iter().all(|term| term.coefficient != i64::MIN);
        negatable.then(|| Index { terms: (!merged.is_empty()).then(|| merged.into_iter().collect()), constant })
    }

    /// The terms other than the constant one.
    pub fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    pub fn constant_term(&self) -> i64 {
        self.constant
    }

    pub fn with_constant_term(&self, constant: i64) -> Index {
        Index { terms: self.terms.clone(), constant }
    }

    pub fn as_const(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    pub fn is_const(&self, value: i64) -> bool {
        self.as_const() == Some(value)
    }

    pub fn as_atom(&self) -> Option<&Atom> {
        match self.terms() {
            [term] if term.coefficient == 1 && self.constant == 0 => term.as_atom(),
            _ => None,
        }
    }

    pub fn as_var(&self) -> Option<&Var> {
        match self.as_atom()? {
            Atom::Var(var) => Some(var),
            Atom::Op(..) => None,
        }
    }

    /// Whether `predicate` holds for any variable. Visits variables with repeats, and stops at the first match.
    pub fn has_var_where(&self, predicate: &mut impl FnMut(&Var) -> bool) -> bool {
        self.terms().iter().any(|term| term.factors.iter().any(|atom| atom.has_var_where(predicate)))
    }

    pub fn uses_var(&self, var: &Var) -> bool {
        self.has_var_where(&mut |other| other == var)
    }

    /// Appends the variables that `vars` does not have yet.
    pub fn collect_vars(&self, vars: &mut Vec<Var>) {
        self.has_var_where(&mut |var| {
            if !vars.contains(var) {
                vars.push(var.clone());
            }
            false
        });
    }

    pub fn get_vars(&self) -> Vec<Var> {
        let mut vars = Vec::new();
        self.collect_vars(&mut vars);
        vars
    }

    /// The terms that satisfy `predicate`, and the remaining terms with the constant.
    pub fn partition_terms(&self, mut predicate: impl FnMut(&Term) -> bool) -> (Index, Index) {
        let (passed, failed): (Vec<Term>, Vec<Term>) = self.terms().iter().cloned().partition(|term| predicate(term));
        (Index::from_terms(passed, 0), Index::from_terms(failed, self.constant))
    }

    /// `(stride, rest)` such that this is `stride * var + rest`, where neither uses `var`.
    pub fn decompose_linear(&self, var: &Var) -> Option<(Index, Index)> {
        let (varying, rest) = self.partition_terms(|term| term.uses_var(var));
        let mut strides = varying.terms().to_vec();
        for term in &mut strides {
            let factor_index = term.factors.iter().position(|atom| matches!(atom, Atom::Var(v) if v == var))?;
            term.factors.remove(factor_index);
        }
        (!strides.iter().any(|term| term.uses_var(var))).then(|| (Index::from_terms(strides, 0), rest))
    }

    /// Rebuilds the polynomial with each outermost atom replaced, where `replacement` gives one.
    pub fn map_atoms(&self, replacement: &mut impl FnMut(&Atom) -> Option<Index>) -> Index {
        let mut terms = SmallVec::<Term, 8>::new();
        let mut changed = false;
        for term in self.terms() {
            let mut kept = Term { factors: Factors::new(), coefficient: term.coefficient };
            let mut replaced: Option<Index> = None;
            for atom in &term.factors {
                match replacement(atom) {
                    Some(new) => replaced = Some(replaced.map_or(new.clone(), |product| product * new)),
                    None => kept.factors.push(atom.clone()),
                }
            }
            changed |= replaced.is_some();
            match replaced {
                Some(product) if product.append_scaled_terms(&kept, &mut terms).is_none() => {
                    return Index::new_overflowed();
                }
                Some(_) => {}
                None => terms.push(kept),
            }
        }
        if changed {
            Index::try_from_terms(terms, self.constant).unwrap_or_else(Index::new_overflowed)
        } else {
            self.clone()
        }
    }

    /// Replaces variables simultaneously.
    pub fn substitute(&self, value: &impl Fn(&Var) -> Option<Index>) -> Index {
        self.map_atoms(&mut |atom| match atom {
            Atom::Var(var) => value(var),
            Atom::Op(op, operands) => {
                let (a, b) = (operands.0.substitute(value), operands.1.substitute(value));
                (a != operands.0 || b != operands.1).then(|| op.apply(&a, &b))
            }
        })
    }

    pub fn replace_var(&self, var: &Var, value: &Index) -> Index {
        self.substitute(&|other| (other == var).then(|| value.clone()))
    }

    /// `None` if a variable has no value, or on division by zero or overflow.
    pub fn evaluate(&self, value: &impl Fn(&Var) -> Option<i64>) -> Option<i64> {
        self.terms().iter().try_fold(self.constant, |sum, term| {
            let product = term.factors.iter().try_fold(term.coefficient, |product, atom| {
                product.checked_mul(match atom {
                    Atom::Var(var) => value(var)?,
                    Atom::Op(op, operands) => op.evaluate(operands.0.evaluate(value)?, operands.1.evaluate(value)?)?,
                })
            })?;
            sum.checked_add(product)
        })
    }

    /// The minimum of `self` and `other`. (`Ord::min` compares normal forms, for sorting only.)
    pub fn clamp_max(&self, other: impl Into<Index>) -> Index {
        self.build_extremum(Op::Min, &other.into())
    }

    /// The maximum of `self` and `other`. (`Ord::max` compares normal forms, for sorting only.)
    pub fn clamp_min(&self, other: impl Into<Index>) -> Index {
        self.build_extremum(Op::Max, &other.into())
    }

    /// Factors out the terms common to both operands, so that shifted copies of one extremum share their atom.
    fn build_extremum(&self, op: Op, other: &Index) -> Index {
        if self.terms == other.terms {
            return if (self.constant <= other.constant) == (op == Op::Min) { self.clone() } else { other.clone() };
        }
        let (shared, a) = self.partition_terms(|term| other.terms().contains(term));
        let b = other - &shared;
        let (first, second) = if a <= b { (a, b) } else { (b, a) };
        let shift = first.constant;
        // Repeated clamps merge: `max(0, max(0, n - 2) - 2)` is `max(0, n - 4)`.
        if first.terms.is_none()
            && let Some(Atom::Op(inner_op, operands)) = second.with_constant_term(0).as_atom()
            && *inner_op == op
            && operands.0.terms.is_none()
        {
            let limit = op.apply(&first, &(&operands.0 + second.constant));
            return shared + op.apply(&limit, &(&operands.1 + second.constant));
        }
        shared + shift + Index::from(Atom::new_op(op, first - shift, second - shift))
    }

    /// The greatest common divisor of the coefficients, excluding the constant. Zero if there are none.
    pub fn compute_coefficient_gcd(&self) -> i64 {
        self.terms().iter().fold(0, |divisor, term| gcd(divisor, term.coefficient))
    }

    /// The number of atoms at all depths.
    pub fn count_atoms(&self) -> usize {
        let count_in_atom = |atom: &Atom| match atom {
            Atom::Var(_) => 1,
            Atom::Op(_, operands) => 1 + operands.0.count_atoms() + operands.1.count_atoms(),
        };
        self.terms().iter().flat_map(|term| &term.factors).map(count_in_atom).sum()
    }

    fn append_scaled_terms(&self, multiplier: &Term, terms: &mut SmallVec<Term, 8>) -> Option<()> {
        for term in self.terms() {
            let mut factors = term.factors.clone();
            factors.extend(multiplier.factors.iter().cloned());
            factors.sort();
            terms.push(Term { factors, coefficient: term.coefficient.checked_mul(multiplier.coefficient)? });
        }
        if self.constant != 0 {
            let coefficient = self.constant.checked_mul(multiplier.coefficient)?;
            terms.push(Term { factors: multiplier.factors.clone(), coefficient });
        }
        Some(())
    }

    fn checked_add(&self, other: &Index) -> Option<Index> {
        let constant = self.constant.checked_add(other.constant)?;
        match (&self.terms, &other.terms) {
            (terms, None) | (None, terms) => Some(Index { terms: terms.clone(), constant }),
            (Some(a), Some(b)) => Index::try_from_terms(a.iter().chain(b.iter()).cloned().collect(), constant),
        }
    }

    fn checked_mul(&self, other: &Index) -> Option<Index> {
        if other.is_const(1) {
            return Some(self.clone());
        }
        let mut terms = SmallVec::new();
        for term in other.terms() {
            self.append_scaled_terms(term, &mut terms)?;
        }
        if other.constant != 0 {
            self.append_scaled_terms(&Term { factors: Factors::new(), coefficient: other.constant }, &mut terms)?;
        }
        Index::try_from_terms(terms, 0)
    }

    fn checked_sub(&self, other: &Index) -> Option<Index> {
        self.checked_add(&other.checked_mul(&Index::from(-1))?)
    }
}

pub(crate) fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}

impl From<i64> for Index {
    fn from(constant: i64) -> Index {
        Index { terms: None, constant }
    }
}

impl From<i32> for Index {
    fn from(constant: i32) -> Index {
        i64::from(constant).into()
    }
}

impl From<usize> for Index {
    fn from(constant: usize) -> Index {
        i64::try_from(constant).map_or_else(|_| Index::new_overflowed(), Index::from)
    }
}

impl From<Term> for Index {
    fn from(term: Term) -> Index {
        Index::from_terms([term], 0)
    }
}

impl From<Atom> for Index {
    fn from(atom: Atom) -> Index {
        Index { terms: Some(Arc::new([Term { factors: [atom].into(), coefficient: 1 }])), constant: 0 }
    }
}

impl From<Var> for Index {
    fn from(var: Var) -> Index {
        Atom::Var(var).into()
    }
}

impl From<&Var> for Index {
    fn from(var: &Var) -> Index {
        var.clone().into()
    }
}

impl From<&Index> for Index {
    fn from(index: &Index) -> Index {
        index.clone()
    }
}

/// Implements an operator for owned and borrowed indices and variables from a method that may overflow.
macro_rules! impl_operator {
    ($trait:ident, $function:ident, $method:ident) => {
        impl_operator!($trait, $function, $method, Index, &Index, &Var);
    };
    ($trait:ident, $function:ident, $method:ident, $($left:ty),*) => {$(
        impl<T: Into<Index>> $trait<T> for $left {
            type Output = Index;
            fn $function(self, other: T) -> Index {
                Index::from(self).$method(&other.into()).unwrap_or_else(Index::new_overflowed)
            }
        }
    )*};
}
pub(crate) use impl_operator;

impl_operator!(Add, add, checked_add);
impl_operator!(Sub, sub, checked_sub);
impl_operator!(Mul, mul, checked_mul);

impl Neg for &Index {
    type Output = Index;
    fn neg(self) -> Index {
        self * -1
    }
}

impl Neg for Index {
    type Output = Index;
    fn neg(self) -> Index {
        -&self
    }
}

impl<T: Into<Index>> Sum<T> for Index {
    fn sum<I: Iterator<Item = T>>(items: I) -> Index {
        items.fold(Index::ZERO, |sum, item| sum + item)
    }
}

impl<T: Into<Index>> Product<T> for Index {
    fn product<I: Iterator<Item = T>>(items: I) -> Index {
        items.fold(Index::ONE, |product, item| product * item)
    }
}
