//! Edits that run a block under other loops.

use tilery_ir::analysis::{
    Access, StatementContext, are_reads_covered, collect_accesses, collect_read_buffers, collect_written_buffers,
    get_stmt_at_path, may_precede,
};
use tilery_ir::{AxisKind, Block, Buffer, Func, Stmt};

use super::instances::CanonicalNest;
use super::order::report_dependence_violation;
use super::{BlockInstances, may_conflict};
use crate::Result;
use crate::error::bail;
use crate::tree::{self, as_block};

/// `func` holds one block twice, at `old` and at `new`. Checks that the copy at `new` can replace the other.
///
/// `nest` is the path of the statement that was inserted to hold the new copy.
pub fn check_move(func: &Func, old: &[usize], new: &[usize], nest: &[usize], canonical: &CanonicalNest) -> Result<()> {
    let get_block = |path| &**as_block(get_stmt_at_path(&func.body, path)).expect("both paths lead to the block");
    let ancestor_path = tree::find_common_prefix(old, new);
    let depth = StatementContext::from_path(func, &tree::get_child_path(ancestor_path, 0)).iter_vars.len();
    let moved = MoveCheck {
        func,
        block: get_block(old),
        old,
        new,
        nest,
        ancestor_path,
        depth,
        canonical,
        before: BlockInstances::from_block(func, old, get_block(old), ancestor_path.len()),
        after: BlockInstances::from_block(func, new, get_block(new), ancestor_path.len()),
    };
    moved.check_block()?;
    let written = collect_written_buffers(get_stmt_at_path(&func.body, old));
    let is_recomputed =
        moved.are_consumers_in_target_loop(&written) && canonical.is_idempotent() && moved.computes_complete_points();
    moved.check_coverage(is_recomputed)?;
    let mut ordered = collect_read_buffers(get_stmt_at_path(&func.body, old));
    ordered.retain(|buffer| !written.contains(buffer) && func.writes_buffer(buffer));
    if is_recomputed {
        moved.check_readers(&written)?;
    } else {
        ordered.extend(written);
    }
    moved.check_order(&ordered)
}

struct MoveCheck<'a> {
    func: &'a Func,
    block: &'a Block,
    old: &'a [usize],
    new: &'a [usize],
    nest: &'a [usize],
    /// The innermost statement around both copies, and the number of iteration variables inside it.
    ancestor_path: &'a [usize],
    depth: usize,
    canonical: &'a CanonicalNest,
    before: BlockInstances<'a>,
    after: BlockInstances<'a>,
}

impl MoveCheck<'_> {
    /// What the block does at a point must depend on that point alone.
    fn check_block(&self) -> Result<()> {
        let name = &self.block.name;
        let exited_vars = self.before.get_context().get_vars_from_depth(self.depth);
        let is_exited = |var: &_| exited_vars.contains(var);
        let is_bound_outside = |stmt: &&Stmt| matches!(stmt, Stmt::Let(_) | Stmt::Checked(_));
        if self.block.init.iter().chain(&self.block.body).any(|stmt| tree::has_var_where(stmt, &is_exited))
            || self.block.axes.iter().any(|axis| axis.extent.has_var_where(&mut |var| is_exited(var)))
            || tree::get_ancestors(self.func, self.old, self.ancestor_path.len()).iter().any(is_bound_outside)
        {
            bail!(UnsupportedForm, "block {name} uses values from around it other than through its axes");
        }
        if !self.canonical.has_independent_points() {
            bail!(NotCompactDataflow, "different spatial points of block {name} may touch one element that it writes");
        }
        Ok(())
    }

    /// Whether the block is the only writer of these temporaries, and all their readers follow it in its new loop.
    fn are_consumers_in_target_loop(&self, written: &[Buffer]) -> bool {
        let target = &self.nest[..self.nest.len() - 1];
        let is_allowed = |access: &Access| {
            let follows = access.path.starts_with(target) && *access.path > *self.nest && *access.path > *self.old;
            self.is_block_access(access) || follows && !access.is_write()
        };
        written.iter().all(|buffer| self.func.temps.contains(buffer))
            && collect_accesses(self.func, &[], written).iter().all(is_allowed)
    }

    /// Whether the new nest completes the reduction of each point that it starts.
    fn computes_complete_points(&self) -> bool {
        let depth = StatementContext::from_path(self.func, self.nest).iter_vars.len();
        self.after.are_reductions_complete(depth)
            && self.after.are_in_valid_order(depth, self.canonical.are_updates_commutative(self.block))
    }

    fn is_block_access(&self, access: &Access) -> bool {
        access.path.starts_with(self.old) || access.path.starts_with(self.new)
    }

    fn check_coverage(&self, is_recomputed: bool) -> Result<()> {
        let name = &self.block.name;
        if !self.before.are_in_domain() || !self.after.are_subset_of(&self.before, self.depth) {
            bail!(Coverage, "block {name} might run at points where it does not now");
        }
        if !is_recomputed && !self.before.are_subset_of(&self.after, self.depth) {
            bail!(Coverage, "block {name} might no longer run at all the points where it does now");
        }
        let has_steps = self.block.axes.iter().any(|axis| axis.kind != AxisKind::Spatial);
        if !has_steps && (is_recomputed || self.canonical.is_idempotent()) {
            return Ok(());
        }
        let commute = self.canonical.are_updates_commutative(self.block);
        let is_in_valid_order = |instances: &BlockInstances, path: &[usize]| {
            instances.are_in_valid_order(self.depth, commute) || self.repeats_complete_points(instances, path, commute)
        };
        if !is_in_valid_order(&self.before, self.old) || !is_recomputed && !is_in_valid_order(&self.after, self.new) {
            bail!(Coverage, "the steps of block {name} might run twice, or out of order");
        }
        Ok(())
    }

    /// Whether the block's own nest runs all steps of each of its points, so that outer loops can only repeat them.
    fn repeats_complete_points(&self, instances: &BlockInstances, path: &[usize], commute: bool) -> bool {
        let own = tree::find_exclusive_nest(self.func, path).len().max(self.ancestor_path.len() + 1);
        let depth = StatementContext::from_path(self.func, &path[..own]).iter_vars.len();
        (depth..=instances.get_context().iter_vars.len())
            .any(|depth| instances.are_in_valid_order(depth, commute) && instances.are_reductions_complete(depth))
            && self.canonical.is_idempotent()
    }

    fn check_readers(&self, written: &[Buffer]) -> Result<()> {
        let target = &self.nest[..self.nest.len() - 1];
        let depth = StatementContext::from_path(self.func, self.nest).iter_vars.len();
        let (own, readers): (Vec<Access>, Vec<Access>) =
            collect_accesses(self.func, target, written).into_iter().partition(|access| self.is_block_access(access));
        if !are_reads_covered(&readers, &own, depth) {
            bail!(Coverage, "block {} might not compute all that one iteration reads of it", self.block.name);
        }
        Ok(())
    }

    /// Checks that every other access that conflicts with the block stays entirely before it, or entirely after it.
    fn check_order(&self, buffers: &[Buffer]) -> Result<()> {
        if buffers.is_empty() {
            return Ok(());
        }
        let (own, others): (Vec<Access>, Vec<Access>) = collect_accesses(self.func, self.ancestor_path, buffers)
            .into_iter()
            .partition(|access| self.is_block_access(access));
        for other in &others {
            let conflicting = || own.iter().filter(|access| may_conflict(access, other));
            let never_first = || conflicting().all(|access| !may_run_before(other, access, self.depth));
            let never_last = || conflicting().all(|access| !may_run_before(access, other, self.depth));
            if !never_last() && !never_first() {
                return report_dependence_violation(&other.buffer, &format!("moving block {}", self.block.name));
            }
        }
        Ok(())
    }
}

/// Accesses that share no further loop run in program order.
fn may_run_before(a: &Access, b: &Access, depth: usize) -> bool {
    (a.is_lexically_before(b) || a.context.compute_common_depth(&b.context) > depth) && may_precede(a, b, depth)
}
