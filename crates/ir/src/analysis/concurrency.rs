//! Whether the iterations of parallel, vectorized and thread-bound loops are free of races.

use rustc_hash::FxHashMap;

use super::{
    Access, AccessKind, Overlap, StatementContext, collect_accesses, collect_written_buffers, find_conflicting_pairs,
    is_loop_carried,
};
use super::{compute_privatization_depth, get_stmt_at_path};
use crate::{Buffer, Func, LoopKind, Stmt, Thread, Var};

/// Concurrent iterations may access one element, and one of them writes it.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "iterations of loop {} run at once, but one may write an element of {} that another reads or writes",
    .var.name(), .buffer.name()
)]
pub struct Race {
    pub var: Var,
    pub buffer: Buffer,
}

/// Checks every concurrent loop.
pub fn check_concurrency(func: &Func) -> Result<(), Race> {
    let mut checker = RaceChecker::new(func);
    func.body
        .iter()
        .enumerate()
        .try_for_each(|(stmt_index, stmt)| checker.check_nested_loops(stmt, &mut vec![stmt_index]))
}

/// Checks loops of one function, and caches the privatization depths of its temporaries.
pub struct RaceChecker<'a> {
    func: &'a Func,
    private_depths: FxHashMap<Buffer, usize>,
}

impl RaceChecker<'_> {
    pub fn new(func: &Func) -> RaceChecker<'_> {
        RaceChecker { func, private_depths: FxHashMap::default() }
    }

    /// Checks the statement at `path`, if it is a concurrent loop.
    pub fn check_loop(&mut self, path: &[usize]) -> Result<(), Race> {
        let stmt = get_stmt_at_path(&self.func.body, path);
        let Stmt::Loop(loop_stmt) = stmt else { return Ok(()) };
        if matches!(loop_stmt.kind, LoopKind::Serial | LoopKind::Unrolled) || loop_stmt.extent.is_const(1) {
            return Ok(());
        }
        let level = StatementContext::from_path(self.func, path).iter_vars.len();
        match collect_written_buffers(stmt).into_iter().find(|buffer| !self.is_race_free(buffer, path, level)) {
            Some(buffer) => Err(Race { var: loop_stmt.var.clone(), buffer }),
            None => Ok(()),
        }
    }

    fn check_nested_loops(&mut self, stmt: &Stmt, path: &mut Vec<usize>) -> Result<(), Race> {
        self.check_loop(path)?;
        for (child_index, child) in stmt.iter_children().enumerate() {
            path.push(child_index);
            self.check_nested_loops(child, path)?;
            path.pop();
        }
        Ok(())
    }

    /// Tries the cheaper tests first.
    fn is_race_free(&mut self, buffer: &Buffer, path: &[usize], level: usize) -> bool {
        if self.private_depths.get(buffer).is_some_and(|depth| *depth > level) {
            return true;
        }
        let (func, buffers) = (self.func, std::slice::from_ref(buffer));
        let loop_accesses = collect_accesses(func, path, buffers);
        let is_trivially_independent =
            |(a, b)| Overlap::new(a, b, level).is_none_or(|overlap| overlap.is_equal_at_level(level));
        let find_depth = || compute_privatization_depth(&collect_accesses(func, &[], buffers));
        find_conflicting_pairs(&loop_accesses).all(is_trivially_independent)
            || func.temps.contains(buffer)
                && *self.private_depths.entry(buffer.clone()).or_insert_with(find_depth) > level
            || can_share_buffer(&loop_accesses, level)
    }
}

/// Whether the iterations of the loop at `level` can share one copy of the buffer of `accesses`.
pub(super) fn can_share_buffer(accesses: &[Access], level: usize) -> bool {
    find_conflicting_pairs(accesses).all(|(a, b)| is_cross_lane_reduction(a, b, level) || !is_loop_carried(a, b, level))
}

/// Whether the two belong to a reduction across vector lanes or across the threads of a GPU block, which lowering
/// combines before it updates the one element.
fn is_cross_lane_reduction(a: &Access, b: &Access, level: usize) -> bool {
    let iter_var = &a.context.iter_vars[level];
    let is_uniform = |access: &Access| {
        let has_no_data = access.context.iter_vars[level..].iter().all(|iter_var| iter_var.kind.is_some());
        has_no_data && !access.indices.iter().any(|index| index.uses_var(&iter_var.var))
    };
    let is_init = || {
        let overlap = Overlap::new(a, b, level);
        a.is_lexically_before(b)
            && overlap
                .is_none_or(|overlap| overlap.get_varying_levels().all(|level| a.context.is_first_iteration(level)))
    };
    matches!(iter_var.kind, Some(LoopKind::Vectorized | LoopKind::Bound(Thread::Thread(_))))
        && matches!(b.kind, AccessKind::Reduce(_))
        && [a, b]
            .iter()
            .all(|access| access.context.reduction_bindings.iter().any(|binding| binding.uses_var(&iter_var.var)))
        && is_uniform(a)
        && is_uniform(b)
        && (a.kind == b.kind || a.kind == AccessKind::Write && is_init())
}
