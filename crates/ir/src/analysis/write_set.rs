//! The must-write set of an access, found by eliminating its loops from its index equations.
//!
//! Quotients become unknowns, which undoes fusing; equations are solved; the remaining unknowns are projected
//! out of their bounds, which undoes splitting. Each step is exact over the integers. Where none applies, an unknown
//! is fixed at zero, which can only lose elements.

use std::ops::Range;

use tilery_arith::{Atom, Op};

use super::delinearization::has_remainder;
use super::{Access, IterVar};
use crate::{Cond, Constraints, Index, Var};

/// Above this condition count, the set is taken to be empty.
const MAX_CONDITIONS: usize = 128;

/// An under-approximation of the accessed elements. A [`BoundingInterval`](super::BoundingInterval) is an
/// over-approximation.
#[derive(Clone)]
pub struct MustWriteSet {
    element_vars: Vec<Var>,
    cond: Cond,
}

impl MustWriteSet {
    /// The elements that `access` refers to during one iteration of its `depth` outermost loops.
    pub fn from_access(access: &Access, depth: usize) -> MustWriteSet {
        MustWriteSet::from_indices(access, &access.indices, &access.context.get_vars_from_depth(depth))
    }

    /// The values that `indices` take in the context of `access`, as the iteration variables `varying` vary.
    pub fn from_indices(access: &Access, indices: &[Index], varying: &[Var]) -> MustWriteSet {
        let context = &access.context;
        let element_vars: Vec<Var> = indices.iter().map(|_| Var::new("element")).collect();
        let inner = || context.iter_vars.iter().skip_while(|iter_var| !varying.contains(&iter_var.var));
        if !context.is_guard_exact || inner().any(|iter_var| iter_var.kind.is_none()) {
            return MustWriteSet { element_vars, cond: Cond::FALSE };
        }
        let (iter_vars, guard) = (inner().cloned().collect(), context.guard.clone());
        let mut instances = InstanceSet { indices: indices.to_vec(), iter_vars, unknowns: varying.to_vec(), guard };
        while let Some(rejoined) = (1..instances.iter_vars.len()).find_map(|level| instances.try_undo_split(level)) {
            instances = rejoined;
        }
        while let Some(unfused) = (0..instances.iter_vars.len()).find_map(|level| instances.try_undo_fuse(level)) {
            instances = unfused;
        }
        let equations =
            instances.indices.iter().zip(&element_vars).map(|(index, element_var)| index.equals(element_var));
        let ranges =
            instances.iter_vars.iter().map(|iter_var| Index::from(&iter_var.var).is_in_range(&iter_var.extent));
        let cond = Cond::all(equations.chain(ranges).chain([instances.guard]));
        MustWriteSet {
            element_vars,
            cond: EliminationSystem { unknowns: instances.unknowns, cond }.eliminate_unknowns(),
        }
    }

    /// The condition that the element at `indices` is in the set.
    pub fn build_membership_cond(&self, indices: &[Index]) -> Cond {
        self.cond.substitute(&|var| {
            Some(indices[self.element_vars.iter().position(|element_var| element_var == var)?].clone())
        })
    }
}

/// The values of `indices` as the `unknowns` among `iter_vars` vary, where `guard` holds.
struct InstanceSet {
    indices: Vec<Index>,
    iter_vars: Vec<IterVar>,
    unknowns: Vec<Var>,
    guard: Cond,
}

impl InstanceSet {
    /// Splits the iteration variable at `level` in two, if the indices use its exact quotient and remainder. Each axis
    /// can then be solved independently, however many fused loops it depends on.
    fn try_undo_fuse(&self, level: usize) -> Option<InstanceSet> {
        let fused = Some(&self.iter_vars[level]).filter(|iter_var| self.unknowns.contains(&iter_var.var))?;
        let atoms = self.indices.iter().flat_map(Index::terms).flat_map(|term| &term.factors);
        let radix = |atom: &Atom| match atom {
            Atom::Op(Op::Div | Op::Mod, operands) if operands.0.as_var() == Some(&fused.var) => {
                let count = fused
                    .extent
                    .exact_div(&operands.1)
                    .filter(|_| !operands.1.has_var_where(&mut |var| !var.is_size()));
                count.map(|count| [count, operands.1.clone()])
            }
            _ => None,
        };
        let extents = atoms.filter_map(radix).min_by_key(|[_, radix]| (radix.count_atoms(), radix.constant_term()))?;
        let components = extents.map(|extent| IterVar { var: fused.var.duplicate(), extent, kind: fused.kind });
        let (mut constraints, value) =
            (Constraints::default(), &components[0].var * &components[1].extent + &components[1].var);
        components.iter().for_each(|component| constraints.bind_var(&component.var, &component.extent));
        self.try_replace_iter_vars(level..level + 1, &components, |index| {
            constraints.simplify_index(&index.replace_var(&fused.var, &value))
        })
    }

    /// Merges the iteration variable at `level` with the previous one, if they come from a fused loop that was split.
    /// Otherwise the quotients of its parts would not be recognized as related.
    fn try_undo_split(&self, level: usize) -> Option<InstanceSet> {
        let (high, low) = (&self.iter_vars[level - 1], &self.iter_vars[level]);
        let radix = low.extent.as_const().filter(|radix| *radix > 1)?;
        let parts = [&high.var, &low.var];
        let uses_both = |index: &Index| has_remainder(index) && parts.iter().all(|var| index.uses_var(var));
        if !parts.iter().all(|var| self.unknowns.contains(var)) || !self.indices.iter().any(uses_both) {
            return None;
        }
        let merged = Var::new("rejoined");
        let rejoin = |index: &Index| {
            let component_op = |var: &Var| Some([Op::Div, Op::Mod][parts.iter().position(|part| *part == var)?]);
            Constraints::new_shallow().simplify_index(
                &index.substitute(&|var| Some(component_op(var)?.apply(&(&merged).into(), &radix.into()))),
            )
        };
        let iter_var = IterVar { var: merged.clone(), extent: &high.extent * radix, kind: high.kind };
        self.try_replace_iter_vars(level - 1..level + 1, &[iter_var], rejoin)
    }

    /// Replaces the iteration variables at `levels` with `new`, if that simplifies the indices.
    fn try_replace_iter_vars(
        &self,
        levels: Range<usize>,
        new: &[IterVar],
        mut rewrite: impl FnMut(&Index) -> Index,
    ) -> Option<InstanceSet> {
        let indices: Vec<Index> = self.indices.iter().map(&mut rewrite).collect();
        let size = |indices: &[Index]| indices.iter().map(Index::count_atoms).sum::<usize>();
        if size(&indices) >= size(&self.indices) {
            return None;
        }
        let mut iter_vars: Vec<IterVar> = self
            .iter_vars
            .iter()
            .map(|original| IterVar { extent: rewrite(&original.extent), ..original.clone() })
            .collect();
        let old: Vec<Var> = iter_vars.splice(levels, new.iter().cloned()).map(|iter_var| iter_var.var).collect();
        let (mut unknowns, first) = (self.unknowns.clone(), self.unknowns.iter().position(|var| old.contains(var))?);
        unknowns.retain(|var| !old.contains(var));
        unknowns.splice(first..first, new.iter().map(|iter_var| iter_var.var.clone()));
        Some(InstanceSet { indices, iter_vars, unknowns, guard: self.guard.map_indices(&mut rewrite) })
    }
}

/// The query whether some values of `unknowns` satisfy `cond`.
struct EliminationSystem {
    unknowns: Vec<Var>,
    cond: Cond,
}

/// `weight * unknown` is at least, or at most, `limit`. The weight is positive.
struct Bound {
    weight: Index,
    limit: Index,
}

impl EliminationSystem {
    fn eliminate_unknowns(mut self) -> Cond {
        self.introduce_quotient_vars();
        while self.solve_next_equation() {}
        while let Some(unknown_index) = (0..self.unknowns.len())
            .rev()
            .min_by_key(|candidate_index| self.compute_elimination_cost(&self.unknowns[*candidate_index]))
        {
            let var = self.unknowns.remove(unknown_index);
            self.cond = self.project_out_var(&var).unwrap_or_else(|| self.cond.replace_var(&var, &Index::ZERO));
            self.remove_implied_conds();
            if self.cond.get_conjuncts().len() > MAX_CONDITIONS {
                return Cond::FALSE;
            }
        }
        self.cond
    }

    fn uses_unknown(&self, index: &Index) -> bool {
        index.has_var_where(&mut |var| self.unknowns.contains(var))
    }

    fn introduce_quotient_vars(&mut self) {
        let mut quotients = Vec::new();
        let mut definitions = Vec::new();
        // Only a comparison that must hold can be projected; the unknowns of any other have to be solved for.
        let linear = Cond::all(self.cond.get_conjuncts().iter().map(|cond| match cond {
            Cond::NonNegative(_) | Cond::Zero(_) => {
                cond.map_indices(&mut |index| self.linearize_index(index, &mut quotients, &mut definitions))
            }
            _ => cond.clone(),
        }));
        self.unknowns.extend(quotients.into_iter().map(|(_, var)| var));
        self.cond = linear & Cond::all(definitions);
    }

    fn linearize_index(&self, index: &Index, quotients: &mut Vec<(Index, Var)>, definitions: &mut Vec<Cond>) -> Index {
        index.map_atoms(&mut |atom| {
            let Atom::Op(op @ (Op::Div | Op::Mod), operands) = atom else { return None };
            let (dividend, divisor) = &**operands;
            if !self.uses_unknown(dividend) || self.uses_unknown(divisor) {
                return None;
            }
            let key = dividend / divisor;
            let dividend = self.linearize_index(dividend, quotients, definitions);
            let known = quotients.iter().find(|(other, _)| *other == key).map(|(_, var)| var.clone());
            let quotient = known.unwrap_or_else(|| {
                quotients.push((key, Var::new("quotient")));
                quotients[quotients.len() - 1].1.clone()
            });
            let remainder = dividend - &quotient * divisor;
            definitions.push(remainder.is_in_range(divisor));
            Some(if *op == Op::Div { quotient.into() } else { remainder })
        })
    }

    fn solve_next_equation(&mut self) -> bool {
        let solution = self.cond.get_conjuncts().iter().find_map(|cond| {
            let Cond::Zero(index) = cond else { return None };
            self.unknowns.iter().enumerate().rev().filter(|(_, var)| index.uses_var(var)).find_map(
                |(unknown_index, var)| {
                    let (stride, rest) = index.decompose_linear(var)?;
                    let sign = stride.as_const().filter(|stride| stride.abs() == 1)?;
                    Some((unknown_index, rest * -sign))
                },
            )
        });
        let Some((unknown_index, value)) = solution else { return false };
        let var = self.unknowns.remove(unknown_index);
        self.cond = Cond::all(self.cond.get_conjuncts().iter().map(|cond| match cond.uses_var(&var) {
            true => cond.replace_var(&var, &value),
            false => cond.clone(),
        }));
        true
    }

    /// Low-order components are eliminated first: they have the simplest and smallest weights.
    fn compute_elimination_cost(&self, var: &Var) -> (usize, i64) {
        let mut cost = (0, 0);
        self.cond.has_index_where(&mut |index| {
            for term in index.terms().iter().filter(|term| term.uses_var(var)) {
                cost = cost.max((term.factors.len(), term.coefficient.abs()));
            }
            false
        });
        cost
    }

    /// An integer lies between all the bounds exactly when one lies between each pair.
    fn project_out_var(&self, var: &Var) -> Option<Cond> {
        let (mut lower, mut upper, mut kept) = (Vec::new(), Vec::new(), Vec::new());
        for cond in self.cond.get_conjuncts() {
            let rows = match cond {
                _ if !cond.uses_var(var) => {
                    kept.push(cond.clone());
                    continue;
                }
                Cond::NonNegative(index) => vec![index.clone()],
                Cond::Zero(index) => vec![index.clone(), -index],
                _ => return None,
            };
            for row in rows {
                let (stride, rest) = row.decompose_linear(var).filter(|(stride, _)| !self.uses_unknown(stride))?;
                let is_increasing = stride.terms().first().map_or(stride.constant_term(), |term| term.coefficient) > 0;
                let (side, bound) = match is_increasing {
                    true => (&mut lower, Bound { weight: stride, limit: -rest }),
                    false => (&mut upper, Bound { weight: -stride, limit: rest }),
                };
                kept.push(bound.weight.greater_than(0));
                side.push(bound);
            }
        }
        kept.extend(lower.iter().flat_map(|low| upper.iter().map(|high| has_integer_between(low, high))));
        Some(Cond::all(kept))
    }

    fn remove_implied_conds(&mut self) {
        let conds = self.cond.get_conjuncts();
        let is_implied = |cond: &Cond| {
            let Cond::NonNegative(index) = cond else { return false };
            let is_tighter = |other: &Cond| {
                matches!(other, Cond::NonNegative(other)
                    if other.constant_term() < index.constant_term() && other.terms() == index.terms())
            };
            conds.iter().any(is_tighter) || Constraints::default().compute_interval(index).min >= 0
        };
        self.cond = Cond::all(conds.iter().filter(|cond| !is_implied(cond)).cloned());
    }
}

fn has_integer_between(low: &Bound, high: &Bound) -> Cond {
    if low.weight.is_const(1) || high.weight.is_const(1) {
        return (&low.limit * &high.weight).less_equal(&high.limit * &low.weight);
    }
    if low.weight != high.weight {
        return low.limit.div_ceil(&low.weight).less_equal(&high.limit / &high.weight);
    }
    let width = &high.limit - &low.limit;
    match (&width + 1 - &low.weight).as_const() {
        Some(0..) => Cond::TRUE,
        _ => (&high.limit % &high.weight).less_equal(width),
    }
}
