//! Bounds on the values that an index may take.

use tilery_arith::{Atom, Op};

use super::StatementContext;
use crate::{Cond, Constraints, Index, Var};

/// The maximum constant bound that the solver searches for.
const MAX_SEARCHED_BOUND: i64 = 4096;
/// The maximum number of indices that [`decompose_min`] returns. A sum of `n` minima would give `2^n`.
const MAX_LIMIT_COUNT: usize = 64;

/// An inclusive symbolic interval that contains every value of an index.
#[derive(Clone, Debug)]
pub struct BoundingInterval {
    pub min: Index,
    pub max: Index,
}

impl BoundingInterval {
    /// The range of `index` in `context` as the iteration variables `varying` vary.
    pub fn from_index(index: &Index, context: &StatementContext, varying: &[Var]) -> Option<BoundingInterval> {
        let min = context.ranges().compute_lower_bound(index, varying)?;
        let mut max = context.ranges().compute_upper_bound(index, varying)?;
        // An uneven split inside a tile extends into the next tile, unless its guard is applied. The guard at the end
        // of the whole range is not applied, so that all tiles have the same extent.
        let uses_outer_var = |index: &Index| {
            context.iter_vars.iter().any(|iter_var| index.uses_var(&iter_var.var) && !varying.contains(&iter_var.var))
        };
        for cond in context.guard.get_conjuncts().iter().filter(|_| uses_outer_var(&min)) {
            if let Cond::NonNegative(slack) = cond
                && !uses_outer_var(slack)
                && let Some(limit) = context.ranges().compute_upper_bound(&(index + slack), varying)
                && (&limit - &max).as_const().is_some_and(|difference| difference < 0)
            {
                max = limit;
            }
        }
        Some(BoundingInterval { min, max })
    }

    pub(super) fn union(&self, other: &BoundingInterval, constraints: &Constraints) -> BoundingInterval {
        let combine = |op: Op, a: &Index, b: &Index| match a.terms() == b.terms() {
            true => op.apply(a, b),
            false => constraints.simplify_index(&op.apply(a, b)),
        };
        BoundingInterval { min: combine(Op::Min, &self.min, &other.min), max: combine(Op::Max, &self.max, &other.max) }
    }

    /// The union of `intervals`. `None` if their distance is unbounded, when the union would save little and be hard to
    /// analyze.
    pub fn from_union(intervals: &[BoundingInterval], constraints: &Constraints) -> Option<BoundingInterval> {
        let (first, rest) = intervals.split_first()?;
        let bounds = rest.iter().fold(first.clone(), |bounds, other| bounds.union(other, constraints));
        let has_simple_min = intervals.iter().any(|part| part.min.count_atoms() >= bounds.min.count_atoms());
        let has_constant_bound = || find_constant_bound(&bounds.compute_extent_limits(), constraints).is_some();
        (has_simple_min || has_constant_bound()).then_some(bounds)
    }

    /// Indices whose minimum is the extent of the interval.
    pub fn compute_extent_limits(&self) -> Vec<Index> {
        decompose_min(&self.max).iter().flat_map(|max| decompose_min(&(max + 1 - &self.min))).collect()
    }
}

/// Indices whose minimum is `index`.
pub fn decompose_min(index: &Index) -> Vec<Index> {
    expand_minima(index, MAX_LIMIT_COUNT)
}

/// At most `max_count` indices whose minimum is `index`.
fn expand_minima(index: &Index, max_count: usize) -> Vec<Index> {
    for term in index.terms() {
        let Some(Atom::Op(op, operands)) = term.as_atom() else { continue };
        let (a, b) = &**operands;
        let choices = match (op, term.coefficient > 0) {
            (Op::Min, true) | (Op::Max, false) => vec![a.clone(), b.clone()],
            (Op::Div, true) if b.as_const() > Some(0) => {
                expand_minima(a, max_count).iter().map(|limit| limit / b).collect()
            }
            _ => continue,
        };
        if (2..=max_count).contains(&choices.len()) {
            let rest = index - term.clone();
            let expand = |choice| expand_minima(&(choice * term.coefficient + &rest), max_count / choices.len());
            return choices.iter().flat_map(expand).collect();
        }
    }
    vec![index.clone()]
}

/// The minimum of one or more `candidates`, omitting those that are provably redundant.
pub fn build_min(mut candidates: Vec<Index>, constraints: &Constraints) -> Index {
    // Constants sort first, so they are kept over an equal index: loops and allocations need an explicit constant
    // bound.
    candidates.sort();
    candidates.dedup();
    let mut kept: Vec<Index> = Vec::new();
    for candidate in candidates {
        if !kept.iter().any(|other| constraints.can_prove_non_negative(&(&candidate - other))) {
            kept.retain(|other| {
                other.as_const().is_some() || !constraints.can_prove_non_negative(&(other - &candidate))
            });
            kept.push(candidate);
        }
    }
    kept.into_iter().reduce(|min, other| min.clamp_max(other)).expect("at least one candidate")
}

/// A small constant upper bound of the minimum of `limits`.
pub fn find_constant_bound(limits: &[Index], constraints: &Constraints) -> Option<i64> {
    let interval_bound = limits.iter().filter_map(|limit| constraints.compute_interval(limit).get_finite_max()).min();
    // Interval arithmetic misses that rounded bounds are correlated, as in `(i + 5) / 4 - i / 4`.
    let has_opposite_signs = |limit: &&Index| {
        let is_rounded = |term: &tilery_arith::Term| matches!(term.as_atom(), Some(Atom::Op(..)));
        let terms = limit.terms();
        terms.iter().any(is_rounded) && [1, -1].iter().all(|sign| terms.iter().any(|term| term.coefficient * sign > 0))
    };
    limits.iter().filter(has_opposite_signs).fold(interval_bound, |best, limit| {
        let holds = |bound: i64| constraints.can_prove(&limit.less_equal(bound));
        let (mut failing, mut holding) = (0, best.map_or(MAX_SEARCHED_BOUND, |best| best - 1));
        holding = holding.min(MAX_SEARCHED_BOUND);
        if holding < 1 || !holds(holding) {
            return best;
        }
        while holding - failing > 1 {
            let probe = (failing + holding) / 2;
            let probe = probe.min(2 * failing + 2);
            *(if holds(probe) { &mut holding } else { &mut failing }) = probe;
        }
        Some(holding)
    })
}

/// Whether every divisor in `index` is provably positive.
pub fn has_positive_divisors(index: &Index, constraints: &Constraints) -> bool {
    index.terms().iter().flat_map(|term| &term.factors).all(|atom| {
        let Atom::Op(op, operands) = atom else { return true };
        let (a, b) = &**operands;
        has_positive_divisors(a, constraints)
            && has_positive_divisors(b, constraints)
            && (matches!(op, Op::Min | Op::Max) || constraints.can_prove(&b.greater_than(0)))
    })
}
