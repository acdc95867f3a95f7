//! Region inference: which points of a block one iteration of a loop requires.
//!
//! This is a search for a tight region, not a proof: `legality` checks the result.

use tilery_arith::{Atom, Op};
use tilery_ir::analysis::{
    Access, BoundingInterval, MustWriteSet, StatementContext, build_min, find_constant_bound, has_positive_divisors,
};
use tilery_ir::{Cond, Constraints, Index, LoopKind, Scope, Thread, Var};

use super::loops::remove_proved_conjuncts;

/// The maximum number of separate reads whose gaps are skipped. Each costs a comparison at every point.
const MAX_SUBRANGES: usize = 4;

/// An access by another block under the loop, and the moved block's access to the same elements.
pub struct AccessPair<'a> {
    pub target_access: &'a Access,
    pub block_access: &'a Access,
}

/// The values of one axis: `first`, `first + stride`, and so on, modulo `period` if there is one.
pub struct AxisRange {
    pub count: Index,
    first: Index,
    stride: i64,
    period: Option<i64>,
    /// If the range has wide gaps, the required subranges within it.
    subranges: Vec<AxisRange>,
}

/// The minimum and maximum value of an axis that one instance of another block's access requires.
struct AxisRequirement<'a> {
    ends: [Index; 2],
    access: &'a Access,
    varying: Vec<Var>,
}

impl AxisRange {
    pub fn get_value(&self, step: &Index) -> Index {
        let value = &self.first + step * self.stride;
        self.period.map_or(value.clone(), |period| value % period)
    }

    /// The range of the axis whose loop in the canonical nest is `loop_var`, clipped at the end of `0..extent`.
    pub fn from_access_pairs(
        loop_var: &Var,
        extent: &Index,
        pairs: &[AccessPair],
        target: &StatementContext,
    ) -> AxisRange {
        let mut requirements: Vec<AxisRequirement> = Vec::new();
        for pair in pairs {
            let Some(requirement) = AxisRequirement::from_access_pair(loop_var, pair, target) else {
                return AxisRange::new_contiguous(Index::ZERO, extent.clone());
            };
            if !requirements
                .iter()
                .any(|other| other.ends == requirement.ends && other.access.path == requirement.access.path)
            {
                requirements.push(requirement);
            }
        }
        let constraints = target.constraints();
        let get_max_extent = |range: &AxisRange| constraints.compute_interval(&range.count).max;
        let mut range = AxisRange::from_requirements(&requirements, extent, constraints);
        if (2..=MAX_SUBRANGES).contains(&requirements.len()) && get_max_extent(&range) > 2 * requirements.len() as i64 {
            let subranges: Vec<AxisRange> = requirements
                .chunks(1)
                .map(|requirement| AxisRange::from_requirements(requirement, extent, constraints))
                .collect();
            if subranges.iter().map(get_max_extent).fold(0, i64::saturating_add) < get_max_extent(&range) {
                range.subranges = subranges;
            }
        }
        range
    }

    /// The condition that `value`, which is in the range, is not in one of its gaps.
    pub fn build_required_cond(&self, value: &Index) -> Cond {
        let holds = |subrange: &AxisRange| match subrange.period {
            Some(period) => ((value - &subrange.first) % period).less_than(&subrange.count),
            None => (value - &subrange.first).is_in_range(&subrange.count * subrange.stride),
        };
        if self.subranges.is_empty() { Cond::TRUE } else { Cond::any(self.subranges.iter().map(holds)) }
    }

    fn new_contiguous(first: Index, count: Index) -> AxisRange {
        AxisRange { count, first, stride: 1, period: None, subranges: Vec::new() }
    }

    fn from_requirements(requirements: &[AxisRequirement], extent: &Index, constraints: &Constraints) -> AxisRange {
        let range = find_wrapping_range(requirements, extent, constraints)
            .or_else(|| find_strided_range(requirements, extent, constraints));
        let range = range.filter(|range| {
            has_positive_divisors(&range.first, constraints) && has_positive_divisors(&range.count, constraints)
        });
        range.unwrap_or_else(|| AxisRange::new_contiguous(Index::ZERO, extent.clone()))
    }
}

impl<'a> AxisRequirement<'a> {
    fn from_access_pair(
        iter_var: &Var,
        pair: &AccessPair<'a>,
        target: &StatementContext,
    ) -> Option<AxisRequirement<'a>> {
        let AccessPair { target_access, block_access } = *pair;
        let ends = match block_access.indices.iter().position(|index| index.as_var() == Some(iter_var)) {
            Some(dimension) => [0, 1].map(|_| target_access.indices[dimension].clone()),
            None => solve_for_loop_var(iter_var, block_access, &target_access.indices)?
                .map(|end| target_access.context.ranges().simplify_index(&end)),
        };
        // The threads of a GPU block fill a shared buffer for all of them.
        let shares = |kind| {
            target_access.buffer.scope() == Scope::Shared
                && matches!(kind, Some(LoopKind::Bound(Thread::Thread(_) | Thread::Virtual(_))))
        };
        let threads = target.iter_vars.iter().filter(|iter_var| shares(iter_var.kind) && !target_access.is_write());
        let varying = threads
            .map(|iter_var| iter_var.var.clone())
            .chain(target_access.context.get_vars_from_depth(target.iter_vars.len()));
        Some(AxisRequirement { ends, access: target_access, varying: varying.collect() })
    }

    fn is_varying(&self, index: &Index) -> bool {
        index.has_var_where(&mut |var| self.varying.contains(var))
    }

    fn compute_bounds(&self, map: impl Fn(&Index) -> Index) -> Option<BoundingInterval> {
        let bound_end = |end: &Index| BoundingInterval::from_index(&map(end), &self.access.context, &self.varying);
        let low = bound_end(&self.ends[0])?;
        Some(if self.ends[0] == self.ends[1] {
            low
        } else {
            BoundingInterval { min: low.min, max: bound_end(&self.ends[1])?.max }
        })
    }
}

/// The minimum and maximum value of `loop_var` at which `block_access` refers to the element at `indices`.
pub fn solve_for_loop_var(loop_var: &Var, block_access: &Access, indices: &[Index]) -> Option<[Index; 2]> {
    block_access.indices.iter().find(|index| index.uses_var(loop_var))?;
    let coordinates: Vec<Var> = (0..=indices.len()).map(|_| Var::new("element")).collect();
    let (axis, element) = coordinates.split_last()?;
    let graph = MustWriteSet::from_indices(
        block_access,
        &[&block_access.indices[..], &[loop_var.into()]].concat(),
        &block_access.context.get_vars_from_depth(0),
    );
    let relation = graph.build_membership_cond(&coordinates.iter().map(Index::from).collect::<Vec<_>>());
    let mut ends = [None, None];
    for cond in relation.get_conjuncts().iter().filter(|cond| cond.has_var_where(&mut |var| element.contains(var))) {
        let (Cond::NonNegative(row) | Cond::Zero(row)) = cond else { continue };
        let Some((weight, rest)) = row.decompose_linear(axis) else { continue };
        let Some(weight) = weight.as_const().filter(|weight| *weight != 0) else { continue };
        let rest =
            rest.substitute(&|var| Some(indices[element.iter().position(|coordinate| coordinate == var)?].clone()));
        let end = if weight > 0 { (-rest).div_ceil(weight) } else { rest / -weight };
        if matches!(cond, Cond::Zero(_)) {
            return Some([end.clone(), end]);
        }
        ends[usize::from(weight < 0)].get_or_insert(end);
    }
    let [low, high] = ends;
    Some([low?, high?])
}

fn compute_union_bounds(
    requirements: &[AxisRequirement],
    constraints: &Constraints,
    map: impl Fn(&Index) -> Index,
) -> Option<BoundingInterval> {
    let intervals: Vec<BoundingInterval> =
        requirements.iter().map(|requirement| requirement.compute_bounds(&map)).collect::<Option<_>>()?;
    BoundingInterval::from_union(&intervals, constraints)
}

/// A short range of `x % period`, which would otherwise be bounded by the whole period.
fn find_wrapping_range(
    requirements: &[AxisRequirement],
    extent: &Index,
    constraints: &Constraints,
) -> Option<AxisRange> {
    let period = extent.as_const()?;
    let dividend = |index: &Index| match index.as_atom()? {
        Atom::Op(Op::Mod, operands) if operands.1.is_const(period) => Some(operands.0.clone()),
        _ => None,
    };
    let wraps = |requirement: &AxisRequirement| {
        requirement.ends[0] == requirement.ends[1]
            && requirement.is_varying(&requirement.ends[0])
            && dividend(&requirement.ends[0]).is_some()
    };
    requirements.iter().find(|requirement| wraps(requirement))?;
    // Remainders keep their constant in `0..period`, so `x - 1` is shifted back next to `x + 1`.
    let unwrapped = |index: &Index| match dividend(index) {
        Some(x) if x.constant_term() > period / 2 => x - period,
        Some(x) => x,
        None => index.clone(),
    };
    let bounds = compute_union_bounds(requirements, constraints, unwrapped)?;
    let count = find_constant_bound(&bounds.compute_extent_limits(), constraints).filter(|count| *count < period)?;
    Some(AxisRange { period: Some(period), ..AxisRange::new_contiguous(bounds.min, count.into()) })
}

fn find_strided_range(
    requirements: &[AxisRequirement],
    extent: &Index,
    constraints: &Constraints,
) -> Option<AxisRange> {
    let (base, stride) = find_common_stride(requirements).unwrap_or((Index::ZERO, 1));
    let bounds = compute_union_bounds(requirements, constraints, |index| (index - &base) / stride)?;
    let first = base + &bounds.min * stride;
    let mut limits = bounds.compute_extent_limits();
    limits.push((extent - &first).div_ceil(stride));
    if limits.iter().all(|limit| limit.as_const().is_none()) && !limits.contains(extent) {
        limits.extend(find_constant_bound(&limits[..limits.len() - 1], constraints).map(Index::from));
    }
    Some(AxisRange { stride, ..AxisRange::new_contiguous(first, build_min(limits, constraints)) })
}

/// `(base, stride)` such that every needed value is `base` plus a multiple of `stride`.
fn find_common_stride(requirements: &[AxisRequirement]) -> Option<(Index, i64)> {
    let first = requirements.first()?;
    let (_, base) = first.ends[0].partition_terms(|term| first.is_varying(&term.clone().into()));
    let marker = Var::new("offset");
    let mut stride = 0;
    for requirement in requirements {
        let offset = &requirement.ends[0] - &base;
        if requirement.ends[0] != requirement.ends[1] {
            return None;
        }
        let constants = &marker * offset.constant_term() + &marker.duplicate() * stride;
        stride = (offset + constants).compute_coefficient_gcd();
    }
    (stride > 1).then_some((base, stride))
}

/// The guards on the outer loops that all the other blocks share. Where they fail, the moved block need not run either.
pub fn find_common_guard(pairs: &[AccessPair], is_outside: &impl Fn(&Var) -> bool, constraints: &Constraints) -> Cond {
    let Some(first) = pairs.first() else { return Cond::TRUE };
    let is_shared = |cond: &&Cond| {
        !cond.has_var_where(&mut |var| !is_outside(var))
            && cond.has_var_where(&mut |var| !var.is_size())
            && !cond.has_index_where(&mut |index| !has_positive_divisors(index, constraints))
            && pairs.iter().all(|pair| pair.target_access.context.guard.get_conjuncts().contains(cond))
    };
    remove_proved_conjuncts(
        &Cond::all(first.target_access.context.guard.get_conjuncts().iter().filter(is_shared).cloned()),
        constraints,
    )
}
