//! The fast dependence test: which iteration variables must be equal when two accesses refer to one element.
//!
//! Splitting a loop makes an index a mixed-radix number, and two such numbers are equal only componentwise. Fusing
//! makes two indices a quotient and a remainder, which together determine the dividend.

use tilery_arith::{Atom, Op, Term};

use super::Access;
use crate::{Constraints, Index, Var};

/// The expressions that are equal in an instance of `a` and an instance of `b` that access one element.
pub(super) struct ImpliedEqualities<'a> {
    accesses: [&'a Access; 2],
    /// The iteration variables that may still differ.
    varying_vars: Vec<Var>,
    /// The indices known to be equal, without their constant terms.
    equal_indices: Vec<Index>,
}

/// An index of `a` that equals an index of `b`.
type Equation = [Index; 2];

/// Whether a term of `index` is a remainder, as for the inner one of fused loops.
pub fn has_remainder(index: &Index) -> bool {
    index.terms().iter().flat_map(|term| &term.factors).any(|atom| matches!(atom, Atom::Op(Op::Mod, _)))
}

/// The equations that hold when `a` and `b` access one element. For fused axes, the flat offset gives one without
/// division.
pub(super) fn build_element_equations(a: &Access, b: &Access) -> Vec<Equation> {
    let flatten_indices = |access: &Access| {
        access.context.ranges().simplify_index(&Index::flatten(&access.indices, access.buffer.shape()))
    };
    let offset_equation = a
        .indices
        .iter()
        .any(has_remainder)
        .then(|| [flatten_indices(a), flatten_indices(b)])
        .filter(|[offset, _]| !has_remainder(offset));
    a.indices.iter().zip(&b.indices).map(|(x, y)| [x.clone(), y.clone()]).chain(offset_equation).collect()
}

impl<'a> ImpliedEqualities<'a> {
    /// `None` if the accesses are trivially disjoint. The `depth` outermost iteration variables are equal by
    /// assumption.
    pub fn from_accesses(a: &'a Access, b: &'a Access, depth: usize) -> Option<ImpliedEqualities<'a>> {
        let iter_vars = a.context.iter_vars[depth..].iter().chain(&b.context.iter_vars[depth..]);
        let varying_vars =
            iter_vars.filter(|iter_var| !iter_var.extent.is_const(1)).map(|iter_var| iter_var.var.clone()).collect();
        let mut equalities = ImpliedEqualities { accesses: [a, b], varying_vars, equal_indices: Vec::new() };
        let mut pending = build_element_equations(a, b);
        let shared = &a.context.iter_vars[depth..a.context.compute_common_depth(&b.context)];
        loop {
            let (mut unsolved, known_count) = (Vec::new(), equalities.equal_indices.len());
            while let Some(equation) = pending.pop() {
                let [x, y] = equalities.cancel_common_terms(equation);
                match (x.as_const(), y.as_const()) {
                    (Some(x), Some(y)) if x != y => return None,
                    (Some(_), Some(_)) => continue,
                    _ if x == y => equalities.record_equal_index(&x),
                    _ => {}
                }
                if shared.iter().any(|iter_var| x.uses_var(&iter_var.var) && !equalities.is_equal_var(&iter_var.var)) {
                    match equalities.split_equation(&x, &y) {
                        Some(components) => pending.extend(components),
                        None => unsolved.push([x, y]),
                    }
                }
            }
            pending = equalities.find_equal_dividends();
            if pending.is_empty() && equalities.equal_indices.len() == known_count {
                return Some(equalities);
            }
            pending.iter().for_each(|[dividend, _]| equalities.record_equal_index(dividend));
            pending.extend(unsolved);
        }
    }

    pub fn is_equal_var(&self, var: &Var) -> bool {
        !self.varying_vars.contains(var)
    }

    fn record_equal_index(&mut self, index: &Index) {
        let mut index = index.with_constant_term(0);
        if index.terms().first().is_some_and(|term| term.coefficient < 0) {
            index = -index;
        }
        if let Some(var) = index.as_var() {
            self.varying_vars.retain(|other| other != var);
        }
        if !self.equal_indices.contains(&index) {
            self.equal_indices.push(index);
        }
    }

    fn is_equal_atom(&self, atom: &Atom) -> bool {
        match atom {
            Atom::Var(var) => self.is_equal_var(var),
            Atom::Op(_, operands) => {
                self.equal_indices.iter().any(|known| known.as_atom() == Some(atom))
                    || self.is_equal_index(&operands.0) && self.is_equal_index(&operands.1)
            }
        }
    }

    fn is_equal_term(&self, term: &Term) -> bool {
        term.factors.iter().all(|atom| self.is_equal_atom(atom))
    }

    fn is_equal_index(&self, index: &Index) -> bool {
        let is_known = |known: &Index| known.terms() == index.terms() || (-known).terms() == index.terms();
        index.terms().iter().all(|term| self.is_equal_term(term)) || self.equal_indices.iter().any(is_known)
    }

    fn cancel_common_terms(&self, [x, y]: Equation) -> Equation {
        let (shared, rest) = x.partition_terms(|term| y.terms().contains(term) && self.is_equal_term(term));
        [rest, y - shared]
    }

    /// The equations of the high-order components and of the low-order components.
    fn split_equation(&self, x: &Index, y: &Index) -> Option<[Equation; 2]> {
        let weight = |term: &Term| {
            let factors = term.factors.iter().filter(|atom| self.is_equal_atom(atom)).cloned().collect();
            Index::from(Term { factors, coefficient: term.coefficient.abs() })
        };
        let varying = x.terms().iter().filter(|term| !self.is_equal_term(term));
        let mut radices: Vec<Index> = varying.map(weight).filter(|radix| !radix.is_const(1)).collect();
        // A symbolic stride such as `n + 2` spreads over several terms.
        for var in x.get_vars().iter().filter(|var| !self.is_equal_var(var)) {
            let stride = x.decompose_linear(var).map(|(stride, _)| stride);
            radices.extend(stride.filter(|stride| stride.as_const().is_none() && self.is_equal_index(stride)));
        }
        radices.sort();
        radices.dedup();
        [false, true].into_iter().find_map(|use_solver| {
            radices.iter().find_map(|radix| {
                let ([high_x, low_x], [high_y, low_y]) = (self.split_by_radix(x, radix), self.split_by_radix(y, radix));
                let lows = [low_x, low_y];
                (!high_x.is_const(0) && self.is_difference_below_radix(&lows, radix, use_solver))
                    .then_some([[high_x, high_y], lows])
            })
        })
    }

    /// `[high, low]` such that `index` is `high * radix + low`.
    fn split_by_radix(&self, index: &Index, radix: &Index) -> [Index; 2] {
        let (multiples, _) = index.partition_terms(|term| !self.is_equal_term(term));
        let mut high = Index::ZERO;
        for term in multiples.terms() {
            let part = term.factors.iter().filter(|atom| !self.is_equal_atom(atom));
            let has_part =
                |other: &Term| other.factors.iter().filter(|atom| !self.is_equal_atom(atom)).eq(part.clone());
            if multiples.terms().iter().find(|other| has_part(other)) == Some(term) {
                high = high + multiples.partition_terms(has_part).0.exact_div(radix).unwrap_or_default();
            }
        }
        let low = index - &high * radix;
        [high, low]
    }

    fn is_difference_below_radix(&self, lows: &Equation, radix: &Index, use_solver: bool) -> bool {
        let constraints: [&Constraints; 2] = self.accesses.map(|side| side.context.constraints());
        let [a, b] = [0, 1].map(|side| constraints[side].compute_interval(&lows[side]));
        let min = a.min.min(b.min);
        if !use_solver {
            return a
                .max
                .max(b.max)
                .checked_sub(min)
                .is_some_and(|spread| spread < constraints[0].compute_interval(radix).min);
        }
        let fits = |side: usize| constraints[side].can_prove(&(&lows[side] - min).less_than(radix));
        min > i64::MIN && fits(0) && fits(1)
    }

    /// The dividends, not yet known to be equal, whose quotients and remainders are.
    fn find_equal_dividends(&self) -> Vec<Equation> {
        let dividend = |known: &Index| {
            let Some(Atom::Op(Op::Mod, operands)) = known.as_atom() else { return None };
            let (x, divisor) = &**operands;
            if self.is_equal_index(x) || !self.is_equal_index(divisor) {
                return None;
            }
            let quotient = x / divisor;
            let is_known = self.is_equal_index(&quotient) || {
                let [a, b] = self.accesses.map(|side| side.context.ranges().simplify_index(&quotient));
                a == b && self.is_equal_index(&a)
            };
            is_known.then(|| [x.clone(), x.clone()])
        };
        self.equal_indices.iter().filter_map(dividend).collect()
    }
}
