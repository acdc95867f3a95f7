//! Conditions on indices, with negations pushed to the leaves.

use std::ops::{BitAnd, BitOr, Not};
use std::sync::Arc;

use crate::{Atom, Index, Op, Term, Var};

/// The maximum number of inequalities that one is expanded into. A sum of `n` minima would give `2^n`.
const MAX_CASE_COUNT: usize = 16;

/// Built with comparisons such as [`Index::less_than`], and with `&`, `|` and `!`, which keep it in normal form.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Cond {
    Const(bool),
    NonNegative(Index),
    Zero(Index),
    NonZero(Index),
    All(Arc<[Cond]>),
    Any(Arc<[Cond]>),
}

impl Cond {
    pub const TRUE: Cond = Cond::Const(true);
    pub const FALSE: Cond = Cond::Const(false);

    pub fn new_non_negative(index: Index) -> Cond {
        if let Some(value) = index.as_const() {
            return Cond::Const(value >= 0);
        }
        // `min(a, b) >= 0` is equivalent to `a >= 0 && b >= 0`.
        if let Some((term, (a, b))) = index.terms().iter().find_map(|term| Some((term, get_min_operands(term, 1)?)))
            && count_cases(&index, 1) <= MAX_CASE_COUNT
        {
            let rest = &index - term.clone();
            return Cond::all([a, b].map(|operand| Cond::new_non_negative(operand * term.coefficient + &rest)));
        }
        match index.compute_coefficient_gcd() {
            1 => Cond::NonNegative(index),
            divisor => Cond::NonNegative(index.divide_coefficients(divisor)),
        }
    }

    pub fn new_zero(index: Index) -> Cond {
        let Some(first) = index.terms().first() else { return Cond::Const(index.is_const(0)) };
        let divisor = index.compute_coefficient_gcd();
        if index.constant_term() % divisor != 0 {
            return Cond::FALSE;
        }
        Cond::Zero(index.divide_coefficients(divisor) * first.coefficient.signum())
    }

    pub fn all(parts: impl IntoIterator<Item = Cond>) -> Cond {
        Cond::join_parts(parts, true)
    }

    pub fn any(parts: impl IntoIterator<Item = Cond>) -> Cond {
        Cond::join_parts(parts, false)
    }

    fn join_parts(parts: impl IntoIterator<Item = Cond>, is_conjunction: bool) -> Cond {
        let mut flattened = Vec::new();
        for part in parts {
            let members = match &part {
                Cond::Const(value) if *value == is_conjunction => continue,
                Cond::Const(_) => return part,
                Cond::All(members) if is_conjunction => members,
                Cond::Any(members) if !is_conjunction => members,
                _ => std::slice::from_ref(&part),
            };
            for member in members {
                if !flattened.contains(member) {
                    flattened.push(member.clone());
                }
            }
        }
        match flattened.len() {
            0 => Cond::Const(is_conjunction),
            1 => flattened.remove(0),
            _ if is_conjunction => Cond::All(flattened.into()),
            _ => Cond::Any(flattened.into()),
        }
    }

    pub fn is_true(&self) -> bool {
        *self == Cond::TRUE
    }

    pub fn is_false(&self) -> bool {
        *self == Cond::FALSE
    }

    /// The conditions that must all hold.
    pub fn get_conjuncts(&self) -> &[Cond] {
        match self {
            Cond::Const(true) => &[],
            Cond::All(parts) => parts,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn map_indices(&self, map: &mut impl FnMut(&Index) -> Index) -> Cond {
        match self {
            Cond::Const(_) => self.clone(),
            Cond::NonNegative(index) => Cond::new_non_negative(map(index)),
            Cond::Zero(index) => Cond::new_zero(map(index)),
            Cond::NonZero(index) => !Cond::new_zero(map(index)),
            Cond::All(parts) => Cond::all(parts.iter().map(|part| part.map_indices(map)).collect::<Vec<_>>()),
            Cond::Any(parts) => Cond::any(parts.iter().map(|part| part.map_indices(map)).collect::<Vec<_>>()),
        }
    }

    pub fn substitute(&self, value: &impl Fn(&Var) -> Option<Index>) -> Cond {
        self.map_indices(&mut |index| index.substitute(value))
    }

    pub fn replace_var(&self, var: &Var, value: &Index) -> Cond {
        self.map_indices(&mut |index| index.replace_var(var, value))
    }

    /// Whether `predicate` holds for any of the compared indices. Stops at the first match.
    pub fn has_index_where(&self, predicate: &mut impl FnMut(&Index) -> bool) -> bool {
        match self {
            Cond::Const(_) => false,
            Cond::NonNegative(index) | Cond::Zero(index) | Cond::NonZero(index) => predicate(index),
            Cond::All(parts) | Cond::Any(parts) => parts.iter().any(|part| part.has_index_where(predicate)),
        }
    }

    pub fn has_var_where(&self, predicate: &mut impl FnMut(&Var) -> bool) -> bool {
        self.has_index_where(&mut |index| index.has_var_where(predicate))
    }

    pub fn uses_var(&self, var: &Var) -> bool {
        self.has_index_where(&mut |index| index.uses_var(var))
    }

    /// Appends the variables that `vars` does not have yet.
    pub fn collect_vars(&self, vars: &mut Vec<Var>) {
        self.has_index_where(&mut |index| {
            index.collect_vars(vars);
            false
        });
    }

    /// `None` where [`Index::evaluate`] returns `None`.
    pub fn evaluate(&self, value: &impl Fn(&Var) -> Option<i64>) -> Option<bool> {
        match self {
            Cond::Const(holds) => Some(*holds),
            Cond::NonNegative(index) => Some(index.evaluate(value)? >= 0),
            Cond::Zero(index) => Some(index.evaluate(value)? == 0),
            Cond::NonZero(index) => Some(index.evaluate(value)? != 0),
            Cond::All(parts) => parts.iter().try_fold(true, |all, part| Some(all && part.evaluate(value)?)),
            Cond::Any(parts) => parts.iter().try_fold(false, |any, part| Some(any || part.evaluate(value)?)),
        }
    }
}

/// The operands of the extremum in `term`, if `sign * term` is the minimum of their multiples.
fn get_min_operands(term: &Term, sign: i64) -> Option<&(Index, Index)> {
    let Atom::Op(op @ (Op::Min | Op::Max), operands) = term.as_atom()? else { return None };
    ((*op == Op::Min) == (term.coefficient.signum() == sign)).then_some(operands)
}

/// The number of inequalities in the full expansion of `sign * index >= 0`.
fn count_cases(index: &Index, sign: i64) -> usize {
    let count_term_cases = |term: &Term| {
        let inner_sign = sign * term.coefficient.signum();
        get_min_operands(term, sign)
            .map_or(1, |(a, b)| count_cases(a, inner_sign).saturating_add(count_cases(b, inner_sign)))
    };
    index.terms().iter().map(count_term_cases).fold(1, usize::saturating_mul)
}

/// Comparisons are named methods because `==` and `<` compare normal forms, not values.
impl Index {
    pub fn less_than(&self, other: impl Into<Index>) -> Cond {
        Cond::new_non_negative(other.into() - self - 1)
    }

    pub fn less_equal(&self, other: impl Into<Index>) -> Cond {
        Cond::new_non_negative(other.into() - self)
    }

    pub fn greater_than(&self, other: impl Into<Index>) -> Cond {
        other.into().less_than(self)
    }

    pub fn greater_equal(&self, other: impl Into<Index>) -> Cond {
        other.into().less_equal(self)
    }

    pub fn equals(&self, other: impl Into<Index>) -> Cond {
        Cond::new_zero(self - other)
    }

    /// The condition that this index lies in `0..extent`.
    pub fn is_in_range(&self, extent: impl Into<Index>) -> Cond {
        self.greater_equal(0) & self.less_than(extent)
    }
}

impl Not for &Cond {
    type Output = Cond;
    fn not(self) -> Cond {
        match self {
            Cond::Const(value) => Cond::Const(!value),
            Cond::NonNegative(index) => index.less_than(0),
            Cond::Zero(index) => Cond::NonZero(index.clone()),
            Cond::NonZero(index) => Cond::Zero(index.clone()),
            Cond::All(parts) => Cond::any(parts.iter().map(Not::not).collect::<Vec<_>>()),
            Cond::Any(parts) => Cond::all(parts.iter().map(Not::not).collect::<Vec<_>>()),
        }
    }
}

impl Not for Cond {
    type Output = Cond;
    fn not(self) -> Cond {
        !&self
    }
}

impl BitAnd for Cond {
    type Output = Cond;
    fn bitand(self, other: Cond) -> Cond {
        Cond::all([self, other])
    }
}

impl BitOr for Cond {
    type Output = Cond;
    fn bitor(self, other: Cond) -> Cond {
        Cond::any([self, other])
    }
}
