//! Cross-thread reductions. Each thread accumulates a partial result, and then the block combines them: by shuffles
//! within a warp, and through shared memory across warps.

use tilery_ir::analysis::{Access, Accumulation, IterVar, get_stmt_at_path};
use tilery_ir::{BinaryOp, Buffer, Cond, Expr, Index, Loop, LoopKind, Scope, Stmt, Store, Var};

use super::context::{PhaseContext, PhaseSplitError};
use super::memory::{BlockTemporaries, TemporaryInfo, declare_register_buffer};
use super::node::{Node, PerAxis, StoreMode, ThreadBlock, find_written_buffers};
use super::rewrite::{build_loop, build_store, collect_accesses_in, get_thread_axis, is_data_dependent};
use crate::lower::{get_identity_element, has_local, wrap_in_guard};

/// A statement in which each thread accumulates into one element that nothing else accesses.
struct ReductionRegion<'a> {
    update: &'a Store,
    op: BinaryOp,
    axes: PerAxis<bool>,
    /// The thread loops that the reduction runs across.
    reduction_vars: Vec<Var>,
    /// The accumulator's initialization, if the statement has one, and the access that adds the partial results.
    init: Vec<Stmt>,
    final_access: Access,
}

/// Lowers the statements in and around a reduction, which may hold further reductions.
type LowerStmts = fn(&PhaseContext, &[Stmt]) -> Result<Vec<Node>, PhaseSplitError>;

impl PhaseContext<'_> {
    /// Finds the thread loops, enclosing or in `inner`, whose iterations all accumulate into the element that `update`
    /// writes.
    pub fn find_reduction_thread_loops(&self, update: &Store, inner: &[IterVar]) -> Vec<(Var, usize)> {
        let temps = &self.analysis.borrow().temps;
        let is_reduced = |(var, _): &(Var, usize)| {
            self.reductions.contains(&(var.clone(), update.buffer.clone()))
                && !update.indices.iter().any(|index| index.uses_var(var))
                && temps.get(&update.buffer).is_none_or(|temp| !temp.enclosing_loops.contains(var))
                && Accumulation::from_store(update).is_some()
        };
        let loops =
            self.thread_loops.iter().map(|x| (&x.var, Some(x.kind))).chain(inner.iter().map(|x| (&x.var, x.kind)));
        loops.filter_map(|(var, kind)| Some((var.clone(), get_thread_axis(kind?)?))).filter(is_reduced).collect()
    }

    /// Returns `None` unless `stmt` is the region of a cross-thread reduction.
    pub fn try_lower_cross_thread_reduction(
        &self,
        stmt: &Stmt,
        lower_stmts: LowerStmts,
    ) -> Result<Option<Vec<Node>>, PhaseSplitError> {
        let stmt_slice = std::slice::from_ref(stmt);
        let is_indivisible = matches!(stmt, Stmt::Store(_)) || is_data_dependent(stmt) && !self.thread_loops.is_empty();
        for accumulator in
            find_written_buffers(stmt_slice).iter().filter(|buffer| self.reductions.iter().any(|(_, x)| x == *buffer))
        {
            let accumulator_accesses = collect_accesses_in(stmt_slice, std::slice::from_ref(accumulator));
            let find_reduction_vars = |access: &Access| {
                Some(self.find_reduction_thread_loops(find_store(stmt_slice, access)?, &access.context.iter_vars))
            };
            let Some((first, _)) = accumulator_accesses.iter().filter_map(find_reduction_vars).flatten().next() else {
                continue;
            };
            match self.match_reduction_region(stmt_slice, &accumulator_accesses) {
                Some(region) => return self.lower_reduction_region(stmt, region, lower_stmts).map(Some),
                None if is_indivisible => return Err(PhaseSplitError::UnsupportedBinding(first)),
                None => {}
            }
        }
        Ok(None)
    }

    fn match_reduction_region<'s>(
        &self,
        stmt_slice: &'s [Stmt],
        accumulator_accesses: &[Access],
    ) -> Option<ReductionRegion<'s>> {
        let (init_access, read, write) = match accumulator_accesses {
            [read, write] => (None, read, write),
            [init_access, read, write] => (Some(init_access), read, write),
            _ => return None,
        };
        let update = find_store(stmt_slice, write).filter(|_| read.path == write.path)?;
        let (reduction_vars, axes): (Vec<Var>, Vec<usize>) =
            self.find_reduction_thread_loops(update, &write.context.iter_vars).into_iter().unzip();
        let has_invariant_indices = |access: &Access| {
            let step_vars = self.collect_reduction_vars(access, &reduction_vars);
            access.indices == write.indices
                && !step_vars.iter().any(|var| write.indices.iter().any(|index| index.uses_var(var)))
        };
        // The first iteration of the first thread then determines whether the reduction is empty.
        let execution_cond = self.build_execution_cond(write);
        let has_first_iteration = self
            .constraints
            .with_assumption(&execution_cond)
            .can_prove(&self.substitute_first_iteration(write, &reduction_vars, &execution_cond));
        if reduction_vars.is_empty() || !accumulator_accesses.iter().all(has_invariant_indices) || !has_first_iteration
        {
            return None;
        }
        let mut init = Vec::new();
        if let Some(init_access) = init_access {
            let (value, step_vars) = (
                &find_store(stmt_slice, init_access)?.value,
                self.collect_reduction_vars(init_access, &reduction_vars),
            );
            let constraints = self.constraints.with_assumption(&self.build_execution_cond(init_access));
            let is_first_iteration = init_access.context.is_guard_exact
                && step_vars.iter().all(|var| constraints.can_prove(&Index::from(var).equals(0)));
            let is_invariant = value.collect_loads().is_empty()
                && !step_vars.iter().any(|var| value.uses_var(var))
                && !has_local(value);
            init = self.build_single_store(
                init_access,
                &reduction_vars,
                (is_first_iteration && is_invariant).then(|| value.clone())?,
            );
        }
        let axes = [0, 1, 2].map(|axis| axes.contains(&axis));
        Some(ReductionRegion {
            update,
            op: Accumulation::from_store(update)?.op,
            axes,
            reduction_vars,
            init,
            final_access: write.clone(),
        })
    }

    fn lower_reduction_region(
        &self,
        stmt: &Stmt,
        region: ReductionRegion,
        lower_stmts: LowerStmts,
    ) -> Result<Vec<Node>, PhaseSplitError> {
        let ReductionRegion { update: Store { buffer: accumulator, .. }, op, axes, reduction_vars, init, final_access } =
            region;
        let partial = {
            let mut analysis = self.analysis.borrow_mut();
            let partial = declare_register_buffer(&mut analysis.temps, "partial", accumulator.dtype(), 1, axes);
            let uniform = analysis.uniform_buffers.iter().filter(|(_, buffer)| buffer == accumulator);
            let uniform: Vec<(Var, Buffer)> = uniform.map(|(var, _)| (var.clone(), partial.clone())).collect();
            analysis.uniform_buffers.extend(uniform);
            partial
        };
        let mut outside = PhaseContext { guard: Cond::TRUE, ..self.clone() };
        outside.thread_loops.retain(|x| !reduction_vars.contains(&x.var));
        let final_update = self.build_single_store(
            &final_access,
            &reduction_vars,
            accumulator.at(&final_access.indices).apply_binary(op, &partial.at([0])),
        );
        Ok([
            lower_stmts(&outside, &init)?,
            vec![Node::new_parallel_phase(
                StoreMode::Regular,
                vec![build_store(&partial, [0], get_identity_element(op, accumulator.dtype()).into())],
            )],
            lower_stmts(self, &redirect_to_partial(std::slice::from_ref(stmt), accumulator, &partial))?,
            vec![Node::AllReduce { partial, op, axes }],
            lower_stmts(&outside, &final_update)?,
        ]
        .concat())
    }

    /// Returns the variables that the reduction iterates over at `access`: all except the other thread loops.
    fn collect_reduction_vars(&self, access: &Access, reduction_vars: &[Var]) -> Vec<Var> {
        let serial = access
            .context
            .iter_vars
            .iter()
            .filter(|x| x.kind.and_then(get_thread_axis).is_none() || reduction_vars.contains(&x.var));
        let outer = self.thread_loops.iter().map(|x| &x.var).filter(|var| reduction_vars.contains(var));
        serial.map(|x| &x.var).chain(outer).cloned().collect()
    }

    /// The condition under which `access` executes, as far as it varies between threads or within the statement.
    fn build_execution_cond(&self, access: &Access) -> Cond {
        let loops = self.thread_loops.iter().map(|x| (&x.var, &x.extent));
        let loops = loops.chain(access.context.iter_vars.iter().map(|x| (&x.var, &x.extent)));
        Cond::all(loops.map(|(var, extent)| Index::from(var).is_in_range(extent)))
            & self.guard.clone()
            & access.context.guard.clone()
    }

    fn substitute_first_iteration(&self, access: &Access, reduction_vars: &[Var], cond: &Cond) -> Cond {
        let step_vars = self.collect_reduction_vars(access, reduction_vars);
        cond.substitute(&|var| step_vars.contains(var).then_some(Index::ZERO))
    }

    /// Stores `value` once for each element that `access` writes in the first iteration.
    fn build_single_store(&self, access: &Access, reduction_vars: &[Var], value: Expr) -> Vec<Stmt> {
        let step_vars = self.collect_reduction_vars(access, reduction_vars);
        let first = |var: &Var| step_vars.contains(var).then_some(Index::ZERO);
        // The other thread loops keep their own range guards, which a uniform accumulator ignores.
        let inner = access.context.iter_vars.iter().map(|x| (&x.var, &x.extent));
        let loops = self.thread_loops.iter().map(|x| (&x.var, &x.extent)).chain(inner);
        let nonempty_conds = loops.filter(|(var, _)| step_vars.contains(var)).map(|(_, extent)| extent.greater_than(0));
        let guard = (Cond::all(nonempty_conds) & self.guard.clone() & access.context.guard.clone()).substitute(&first);
        let others = access.context.iter_vars.iter().filter(|x| !step_vars.contains(&x.var));
        others.rev().fold(wrap_in_guard(guard, vec![build_store(&access.buffer, &access.indices, value)]), |body, x| {
            vec![build_loop(x.kind.unwrap_or(LoopKind::Serial), &x.var, x.extent.substitute(&first), body)]
        })
    }
}

fn find_store<'a>(stmts: &'a [Stmt], access: &Access) -> Option<&'a Store> {
    if let Stmt::Store(store) = get_stmt_at_path(stmts, &access.path) {
        access.is_write().then_some(&**store)
    } else {
        None
    }
}

/// Rewrites `stmts` to accumulate into `partial`, and removes the initialization of `accumulator`.
fn redirect_to_partial(stmts: &[Stmt], accumulator: &Buffer, partial: &Buffer) -> Vec<Stmt> {
    let redirect = |stmt: &Stmt| match stmt {
        Stmt::Store(x) if x.buffer == *accumulator => {
            let Accumulation { op, operand } = Accumulation::from_store(x)?;
            Some(build_store(partial, [0], partial.at([0]).apply_binary(op, &operand)))
        }
        _ => Some(stmt.map_bodies(&mut |body| redirect_to_partial(body, accumulator, partial)))
            .filter(|x| !matches!(x, Stmt::If(_) | Stmt::Loop(_)) || x.iter_children().next().is_some()),
    };
    stmts.iter().filter_map(redirect).collect()
}

/// Expands each [`Node::AllReduce`].
pub fn expand_all_reduces(nodes: &[Node], threads: &ThreadBlock, temps: &mut BlockTemporaries) -> Vec<Node> {
    let expanded = |node: &Node| match node {
        Node::AllReduce { partial, op, axes } => build_all_reduce(partial, *op, *axes, threads, temps),
        _ => vec![node.map_bodies(&mut |body| expand_all_reduces(body, threads, temps))],
    };
    nodes.iter().flat_map(expanded).collect()
}

fn build_all_reduce(
    partial: &Buffer,
    op: BinaryOp,
    axes: PerAxis<bool>,
    threads: &ThreadBlock,
    temps: &mut BlockTemporaries,
) -> Vec<Node> {
    let add = |operand: Expr| build_store(partial, [0], partial.at([0]).apply_binary(op, &operand));
    let (mut member, mut member_count, mut group) = (Index::ZERO, 1, Index::ZERO);
    for axis in (0..3).rev() {
        let (linear_index, extent) = (if axes[axis] { &mut member } else { &mut group }, threads.extents[axis]);
        *linear_index = &*linear_index * extent + threads.get_thread_index(axis);
        member_count *= if axes[axis] { extent } else { 1 };
    }
    let contiguous_threads = (0..3).take_while(|axis| axes[*axis] || threads.extents[*axis] == 1);
    let contiguous_threads: i64 = contiguous_threads.map(|axis| threads.extents[axis]).product();
    let width = threads
        .get_uniform_lane_count()
        .map_or(1, |lanes| 1 << contiguous_threads.trailing_zeros().min(lanes.trailing_zeros()));

    let (mut nodes, other) = (Vec::new(), declare_register_buffer(temps, "other", partial.dtype(), 1, [false; 3]));
    for bit in 0..i64::ilog2(width) {
        nodes.push(Node::new_parallel_phase(
            StoreMode::Shuffle(1 << bit),
            vec![build_store(&other, [0], partial.at([0]))],
        ));
        nodes.push(Node::new_parallel_phase(StoreMode::Regular, vec![add(other.at([0]))]));
    }
    if member_count > width {
        let (count, step) = (member_count / width, Var::new("part"));
        let shape = vec![count.into(), (threads.count_threads() / member_count).into()];
        let parts = Buffer::with_storage("parts", partial.dtype(), shape, Scope::Shared, Vec::new());
        temps.insert(parts.clone(), TemporaryInfo::default());
        let store_partial = build_store(&parts, [&member / width, group.clone()], partial.at([0]));
        nodes.push(Node::new_parallel_phase(
            StoreMode::Regular,
            wrap_in_guard((&member % width).equals(0), vec![store_partial]),
        ));
        let first = build_store(partial, [0], parts.at([Index::ZERO, group.clone()]));
        let rest = Loop::new_serial(step.clone(), (count - 1).into(), vec![add(parts.at([&step + 1, group]))]);
        let kind = if count <= 32 { LoopKind::Unrolled } else { LoopKind::Serial };
        nodes.push(Node::new_parallel_phase(StoreMode::Regular, vec![first, Loop { kind, ..rest }.into()]));
    }
    nodes
}
