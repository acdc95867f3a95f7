//! Symbolic bounds of an index as some of its variables vary over their ranges.

use crate::index::Factors;
use crate::{Atom, Constraints, Index, Op, Term, Var};

impl Constraints {
    /// A lower bound that is independent of `varying`, which lists bound variables, outermost first.
    pub fn compute_lower_bound(&self, index: &Index, varying: &[Var]) -> Option<Index> {
        self.compute_bound(index, varying, false)
    }

    /// An inclusive upper bound that is independent of `varying`, which lists bound variables, outermost first.
    pub fn compute_upper_bound(&self, index: &Index, varying: &[Var]) -> Option<Index> {
        self.compute_bound(index, varying, true)
    }

    fn compute_bound(&self, index: &Index, varying: &[Var], is_upper: bool) -> Option<Index> {
        varying.iter().rev().try_fold(self.simplify_index(index), |index, var| {
            if index.uses_var(var) {
                Some(self.simplify_index(&self.eliminate_var(&index, var, is_upper)?))
            } else {
                Some(index)
            }
        })
    }

    fn eliminate_var(&self, index: &Index, var: &Var, is_upper: bool) -> Option<Index> {
        let (varying, mut bound) = index.partition_terms(|term| term.uses_var(var));
        // Terms with the same varying part share one weight, so that `i * n - 2 * i` is `i * (n - 2)`.
        let mut groups: Vec<(Factors, Index)> = Vec::new();
        for term in varying.terms() {
            let (part, factors): (Factors, Factors) = term.factors.iter().cloned().partition(|atom| atom.uses_var(var));
            let weight = Index::from(Term { factors, coefficient: term.coefficient });
            match groups.iter_mut().find(|(known, _)| *known == part) {
                Some((_, sum)) => *sum = &*sum + weight,
                None => groups.push((part, weight)),
            }
        }
        for (part, weight) in groups {
            let scaled = |is_upper| Some(self.eliminate_from_product(&part, var, is_upper)? * &weight);
            bound = bound
                + if self.can_prove_non_negative(&weight) {
                    scaled(is_upper)?
                } else if self.can_prove_non_negative(&-&weight) {
                    scaled(!is_upper)?
                } else {
                    (if is_upper { Op::Max } else { Op::Min }).apply(&scaled(false)?, &scaled(true)?)
                };
        }
        Some(bound)
    }

    fn eliminate_from_product(&self, factors: &[Atom], var: &Var, is_upper: bool) -> Option<Index> {
        if let [atom] = factors {
            return self.eliminate_from_atom(atom, var, is_upper);
        }
        let interval = self.compute_interval(&Term { factors: factors.into(), coefficient: 1 }.into());
        if is_upper && factors.iter().all(|atom| self.compute_atom_interval(atom).min >= 0) {
            return factors.iter().map(|atom| self.eliminate_from_atom(atom, var, true)).product();
        }
        (if is_upper { interval.get_finite_max() } else { interval.get_finite_min() }).map(Index::from)
    }

    fn eliminate_from_atom(&self, atom: &Atom, var: &Var, is_upper: bool) -> Option<Index> {
        let interval = self.compute_atom_interval(atom);
        let constant = (if is_upper { interval.get_finite_max() } else { interval.get_finite_min() }).map(Index::from);
        let Atom::Op(op, operands) = atom else {
            let range = self.ranges.iter().rev().find(|range| range.var == *var)?;
            let end = if is_upper { &range.max } else { &range.min };
            return if end.as_const().is_some() { constant } else { Some(end.clone()) };
        };
        let (a, b) = &**operands;
        match op {
            Op::Min | Op::Max => {
                Some(op.apply(&self.eliminate_var(a, var, is_upper)?, &self.eliminate_var(b, var, is_upper)?))
            }
            _ if b.uses_var(var) || b.is_const(0) || !self.can_prove_non_negative(b) => constant,
            Op::Div => Some(self.eliminate_var(a, var, is_upper)? / b),
            Op::Mod => {
                let ends = self.eliminate_var(a, var, false).zip(self.eliminate_var(a, var, true));
                match ends.filter(|(low, high)| self.can_prove_equal(&(low / b), &(high / b))) {
                    Some((low, high)) => Some(if is_upper { high % b } else { low % b }),
                    None => Some(if is_upper { b - 1 } else { Index::ZERO }),
                }
            }
        }
    }
}
