//! The allocation scope of each temporary buffer, and the part of it that is live at once.

use super::concurrency::can_share_buffer;
use super::{
    Access, BoundingInterval, StatementContext, collect_accesses, compute_privatization_depth, find_constant_bound,
    has_positive_divisors,
};
use crate::{Buffer, Constraints, Func, Index, LoopKind, Var};

/// The maximum by which a tile may exceed its buffer's extent, so that it holds whole vectors.
const MAX_PADDING: i64 = 64;
/// The maximum tile extent for a buffer of symbolic size.
const MAX_TILE_EXTENT: i64 = 1 << 14;

/// Element `indices` of `buffer` is stored at `indices - origin` of an array of shape `extents`.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub buffer: Buffer,
    /// The allocation scope: the innermost loop whose iterations can each have a private copy, or `None` for the whole
    /// function.
    pub scope_loop: Option<Var>,
    /// In terms of sizes, `scope_loop`, and the loops around it.
    pub origin: Vec<Index>,
    /// In terms of sizes alone; constant wherever a constant bounds them.
    pub extents: Vec<Index>,
}

/// One entry for each of `func.temps`, in order.
pub fn plan_allocations(func: &Func) -> Vec<Allocation> {
    let temp_accesses = collect_accesses(func, &[], &func.temps);
    let accesses_of =
        |buffer: &Buffer| temp_accesses.iter().filter(|access| access.buffer == *buffer).cloned().collect::<Vec<_>>();
    func.temps.iter().map(|buffer| plan_allocation(func, buffer, &accesses_of(buffer))).collect()
}

fn plan_allocation(func: &Func, buffer: &Buffer, accesses: &[Access]) -> Allocation {
    let (origin, extents) = (vec![Index::ZERO; buffer.rank()], buffer.shape().to_vec());
    let mut allocation = Allocation { buffer: buffer.clone(), scope_loop: None, origin, extents };
    let depth = compute_scope_depth(accesses);
    if depth == 0 {
        return allocation;
    }
    let first = &accesses[0];
    allocation.scope_loop = Some(first.context.iter_vars[depth - 1].var.clone());
    let mut contexts =
        (1..=first.path.len()).map(|length| StatementContext::from_path_in_scope(func, &first.path[..length], 0));
    let scope_context =
        contexts.find(|context| context.iter_vars.len() == depth).expect("the allocation scope encloses every access");
    for axis in 0..buffer.rank() {
        if let Some(range) = compute_live_range(accesses, axis, &scope_context) {
            (allocation.origin[axis], allocation.extents[axis]) = range;
        }
    }
    allocation
}

/// Lanes share one copy where they can, since a copy for each lane would keep their loop from being vectorized.
fn compute_scope_depth(accesses: &[Access]) -> usize {
    let mut depth = compute_privatization_depth(accesses);
    let Some(first) = accesses.first() else { return 0 };
    let iter_vars = &first.context.iter_vars;
    for level in (0..depth).rev() {
        match iter_vars[level].kind {
            Some(LoopKind::Vectorized) if can_share_buffer(accesses, level) => depth = level,
            Some(LoopKind::Vectorized | LoopKind::Parallel | LoopKind::Bound(_)) => break,
            Some(LoopKind::Serial | LoopKind::Unrolled) | None => {}
        }
    }
    iter_vars[..depth].iter().rposition(|iter_var| iter_var.kind.is_some()).map_or(0, |level| level + 1)
}

/// The origin and extent along `axis` of the region that one iteration accesses, if that is smaller than the buffer.
fn compute_live_range(accesses: &[Access], axis: usize, scope_context: &StatementContext) -> Option<(Index, Index)> {
    let (constraints, size) = (scope_context.ranges(), &accesses[0].buffer.shape()[axis]);
    let compute_bounds = |access: &Access| {
        BoundingInterval::from_index(
            &access.indices[axis],
            &access.context,
            &access.context.get_vars_from_depth(scope_context.iter_vars.len()),
        )
    };
    let (writes, reads): (Vec<&Access>, Vec<&Access>) = accesses.iter().partition(|access| access.is_write());
    let write_bounds: Vec<BoundingInterval> = writes.into_iter().map(compute_bounds).collect::<Option<_>>()?;
    let mut bounds = BoundingInterval::from_union(&write_bounds, constraints)?;
    if let Some(extent) = find_constant_bound(&bounds.compute_extent_limits(), constraints) {
        bounds.max = &bounds.min + (extent - 1);
    }
    // An uninitialized read must still stay inside the allocation.
    for read in reads {
        let index = &read.indices[axis];
        let is_inside = index.greater_equal(&bounds.min) & index.less_equal(&bounds.max);
        if !read.context.constraints().with_assumption(&index.is_in_range(size)).can_prove(&is_inside) {
            bounds = bounds.union(&compute_bounds(read)?, constraints);
        }
    }
    if !has_positive_divisors(&bounds.min, constraints) {
        return None;
    }
    let limits = bounds.compute_extent_limits();
    let (outer, size_constraints) = (scope_context.get_vars_from_depth(0), Constraints::default());
    let find_size_limit = || {
        limits.iter().find(|limit| {
            !outer.iter().any(|var| limit.uses_var(var)) && has_positive_divisors(limit, &size_constraints)
        })
    };
    let extent = find_constant_bound(&limits, constraints).map(Index::from).or_else(|| find_size_limit().cloned())?;
    // A split by a factor far beyond the buffer must not make the buffer that much larger.
    let is_within_limit = size_constraints.can_prove(&extent.less_equal(size + MAX_PADDING))
        || size.as_const().is_none() && extent.as_const().is_some_and(|extent| extent <= MAX_TILE_EXTENT);
    is_within_limit.then(|| (bounds.min, size_constraints.simplify_index(&extent.clamp_min(0))))
}
