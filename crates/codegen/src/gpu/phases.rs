//! Removes the thread loops. Their bodies become guarded phases, and the control flow around the phases stays uniform
//! across threads, so that a barrier can be inserted between any two.

use std::cell::RefCell;

use tilery_base::gpu::{MAX_BLOCK_THREADS, WARP_SIZE};
use tilery_ir::tree::build_lookup;
use tilery_ir::{Buffer, Cond, Constraints, Index, Loop, LoopKind, Stmt, Var};

use super::context::{PhaseAnalysis, PhaseContext, PhaseSplitError};
use super::fragments::collect_b_operands;
use super::memory::{BlockTemporaries, is_fragment};
use super::node::{AXES, Node, StoreMode, ThreadBlock, find_accessed_buffers, find_written_buffers, map_stmts};
use super::pipeline::get_pipeline_stage_count;
use super::rewrite::{contains_stmt, get_guard_cond, get_thread_axis, is_data_dependent};
use super::uniformity;
use crate::Error;

pub fn split_into_phases(
    stmts: &[Stmt],
    temps: &mut BlockTemporaries,
    reductions: &[(Var, Buffer)],
    constraints: &Constraints,
) -> Result<(Vec<Node>, ThreadBlock), Error> {
    let (uniform, mut serialized_loops) = (uniformity::find_uniform_buffers(stmts, temps), Vec::new());
    let stmts = uniformity::interleave_virtual_threads(stmts, &uniform, temps);
    loop {
        let analysis = PhaseAnalysis {
            temps: temps.clone(),
            uniform_buffers: uniform.clone(),
            b_operands: collect_b_operands(&stmts),
            thread_loops: Vec::new(),
            extents: [1; 3],
        };
        let analysis = RefCell::new(analysis);
        let context = PhaseContext {
            analysis: &analysis,
            reductions,
            constraints: constraints.clone(),
            thread_loops: Vec::new(),
            guard: Cond::TRUE,
        };
        match context.lower_stmts(&uniformity::serialize_thread_loops(&stmts, &uniform, &serialized_loops, &[], false))
        {
            Ok(nodes) => return analysis.into_inner().substitute_thread_indices(&nodes, temps),
            Err(PhaseSplitError::UnsupportedBinding(var)) => serialized_loops.push(var),
            Err(PhaseSplitError::Schedule(message)) => return Err(Error::Schedule(message)),
        }
    }
}

impl PhaseAnalysis {
    /// Rewrites `nodes` in terms of the thread indices.
    fn substitute_thread_indices(
        mut self,
        nodes: &[Node],
        temps: &mut BlockTemporaries,
    ) -> Result<(Vec<Node>, ThreadBlock), Error> {
        let threads = ThreadBlock { vars: AXES.map(|_| Var::new("thread")), extents: self.extents };
        if threads.count_threads() > MAX_BLOCK_THREADS as i64 {
            let [x, y, z] = threads.extents;
            return Err(Error::Schedule(format!(
                "the schedule has {x}×{y}×{z} threads in a block, but the limit is {MAX_BLOCK_THREADS}; \
                 split the loops bound to threadIdx"
            )));
        }
        if self.temps.keys().any(is_fragment) && threads.extents[0] % WARP_SIZE as i64 != 0 {
            return Err(Error::Schedule(format!("with fragments, threadIdx.x must count whole warps of {WARP_SIZE}")));
        }
        for (buffer, temp) in &mut self.temps {
            let has_private_copy = |var: &Var| {
                temp.enclosing_loops.contains(var) && !self.uniform_buffers.contains(&(var.clone(), buffer.clone()))
            };
            let axes = (0..3).filter(|axis| {
                self.thread_loops.iter().any(|(var, loop_axis)| loop_axis == axis && has_private_copy(var))
            });
            let copy_axes: Vec<(Index, i64)> =
                axes.map(|axis| (threads.get_thread_index(axis), threads.extents[axis])).collect();
            temp.copy_axes.extend(copy_axes.into_iter().rev());
        }
        *temps = self.temps;
        let values: Vec<(Var, Index)> =
            self.thread_loops.into_iter().map(|(var, axis)| (var, threads.get_thread_index(axis))).collect();
        Ok((map_stmts(nodes, &|stmt| stmt.substitute(&build_lookup(&values))), threads))
    }
}

impl PhaseContext<'_> {
    fn lower_stmts(&self, stmts: &[Stmt]) -> Result<Vec<Node>, PhaseSplitError> {
        Ok(stmts.iter().map(|stmt| self.lower_stmt(stmt)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn lower_stmt(&self, stmt: &Stmt) -> Result<Vec<Node>, PhaseSplitError> {
        if let Some(nodes) = self.try_lower_cross_thread_reduction(stmt, |context, stmts| context.lower_stmts(stmts))? {
            return Ok(nodes);
        }
        if let Some(nodes) = self.try_distribute_over_lanes(stmt)? {
            return Ok(nodes);
        }
        let is_indivisible = matches!(stmt, Stmt::Store(_)) || is_data_dependent(stmt) && !self.thread_loops.is_empty();
        if is_indivisible || self.is_single_phase(stmt) {
            let written = find_written_buffers(std::slice::from_ref(stmt));
            return Ok(vec![self.build_phase(StoreMode::Regular, vec![stmt.clone()], written.first())]);
        }
        match stmt {
            Stmt::Loop(x) if get_thread_axis(x.kind).is_some() => self.enter_thread_loop(x)?.lower_stmts(&x.body),
            Stmt::Loop(x) => self.lower_uniform_loop(x),
            Stmt::If(x)
                if let Some(cond) =
                    get_guard_cond(stmt).filter(|cond| cond.has_var_where(&mut |var| self.is_thread_var(var))) =>
            {
                let branch =
                    |cond, body| PhaseContext { guard: self.guard.clone() & cond, ..self.clone() }.lower_stmts(body);
                Ok([branch(cond.clone(), &x.then)?, branch(!cond, &x.otherwise)?].concat())
            }
            _ => {
                let mut inner = self.clone();
                if let Stmt::Checked(x) = stmt {
                    inner.constraints.bind_var(&x.index.var, &x.index.extent);
                }
                let mut bodies = Vec::new();
                let header = stmt.map_bodies(&mut |body| {
                    bodies.push(inner.lower_stmts(body));
                    Vec::new()
                });
                let mut next = bodies.into_iter();
                let mut next = || next.next().unwrap_or(Ok(Vec::new()));
                Ok(vec![Node::Uniform(header, [next()?, next()?])])
            }
        }
    }

    fn is_thread_var(&self, var: &Var) -> bool {
        self.thread_loops.iter().any(|x| x.var == *var)
    }

    /// Whether the same threads execute all of `stmt`, without communication.
    fn is_single_phase(&self, stmt: &Stmt) -> bool {
        let stmt_slice = std::slice::from_ref(stmt);
        let needs_other_threads = |inner: &Stmt| match inner {
            Stmt::Loop(x) => get_thread_axis(x.kind).is_some() || get_pipeline_stage_count(x).is_some(),
            Stmt::Store(x) => !self.find_reduction_thread_loops(x, &[]).is_empty(),
            _ => matches!(inner, Stmt::Block(_)),
        };
        let (written, is_in_lane_loop) =
            (find_written_buffers(stmt_slice), self.thread_loops.iter().any(|x| get_thread_axis(x.kind) == Some(0)));
        // Which threads repeat a write that logically runs once depends on where its buffer is allocated.
        let has_same_writers = written.len() <= 1
            || self.thread_loops.iter().all(|x| written.iter().all(|buffer| self.is_varying_along(x, Some(buffer))))
                && is_in_lane_loop;
        has_same_writers
            && !contains_stmt(stmt, needs_other_threads)
            && (is_in_lane_loop || !find_accessed_buffers(stmt_slice).iter().any(is_fragment))
    }

    /// All threads iterate to the maximum extent of any thread.
    fn lower_uniform_loop(&self, for_loop: &Loop) -> Result<Vec<Node>, PhaseSplitError> {
        let (mut inner, mut extent) = (self.clone(), for_loop.extent.clone());
        if let Some(first) = self.thread_loops.iter().find(|thread| for_loop.extent.uses_var(&thread.var)) {
            let vars: Vec<Var> = self.thread_loops.iter().map(|thread| thread.var.clone()).collect();
            extent = self
                .constraints
                .compute_upper_bound(&for_loop.extent, &vars)
                .ok_or_else(|| PhaseSplitError::UnsupportedBinding(first.var.clone()))?;
            inner.guard = inner.guard & Index::from(&for_loop.var).less_than(&for_loop.extent);
        }
        inner.constraints.bind_var(&for_loop.var, &extent);
        let kind = match for_loop.kind {
            LoopKind::Unrolled | LoopKind::Vectorized => LoopKind::Unrolled,
            _ => LoopKind::Serial,
        };
        Ok(vec![Node::new_loop(Loop { kind, extent, ..for_loop.clone() }, inner.lower_stmts(&for_loop.body)?)])
    }
}
