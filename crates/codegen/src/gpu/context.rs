//! The state with which the passes that remove thread loops visit a statement.

use std::cell::RefCell;
use std::rc::Rc;

use tilery_ir::{Buffer, Cond, Constraints, Index, Loop, Stmt, Var};

use super::memory::BlockTemporaries;
use super::node::{Node, PerAxis, Phase, StoreMode};
use super::rewrite::get_thread_axis;
use super::uniformity::UniformBuffers;
use crate::lower::wrap_in_guard;

pub enum PhaseSplitError {
    /// This thread loop must run serially.
    UnsupportedBinding(Var),
    Schedule(String),
}

/// The information collected while splitting.
pub struct PhaseAnalysis {
    pub temps: BlockTemporaries,
    pub uniform_buffers: UniformBuffers,
    pub b_operands: Vec<Buffer>,
    /// Each thread loop with its axis.
    pub thread_loops: Vec<(Var, usize)>,
    pub extents: PerAxis<i64>,
}

/// The context of a statement.
#[derive(Clone)]
pub struct PhaseContext<'a> {
    pub analysis: &'a RefCell<PhaseAnalysis>,
    pub reductions: &'a [(Var, Buffer)],
    /// The ranges of all enclosing loops.
    pub constraints: Constraints,
    /// The enclosing thread loops, without their bodies.
    pub thread_loops: Vec<Rc<Loop>>,
    /// The enclosing conditions that differ between threads.
    pub guard: Cond,
}

impl PhaseContext<'_> {
    pub fn is_varying_along(&self, thread_loop: &Loop, written: Option<&Buffer>) -> bool {
        written.is_none_or(|buffer| {
            !self.analysis.borrow().uniform_buffers.contains(&(thread_loop.var.clone(), buffer.clone()))
        })
    }

    /// Builds a phase in which the threads that would write `written` here execute `stmts`.
    pub fn build_phase(&self, mode: StoreMode, stmts: Vec<Stmt>, written: Option<&Buffer>) -> Node {
        let (mut parallel_axes, mut guard) = ([false; 3], self.guard.clone());
        for thread_loop in &self.thread_loops {
            let is_varying = self.is_varying_along(thread_loop, written);
            guard = guard
                & if is_varying { Index::from(&thread_loop.var) } else { Index::ZERO }.less_than(&thread_loop.extent);
            parallel_axes[get_thread_axis(thread_loop.kind).unwrap_or_default()] |= is_varying;
        }
        Node::Phase(Phase { stmts: wrap_in_guard(guard, stmts), parallel_axes, mode })
    }

    pub fn enter_thread_loop(&self, thread_loop: &Loop) -> Result<Self, PhaseSplitError> {
        let Some(max_extent) = self.constraints.compute_interval(&thread_loop.extent).get_finite_max() else {
            let (name, extent) = (thread_loop.var.name(), &thread_loop.extent);
            return Err(PhaseSplitError::Schedule(format!(
                "loop {name} is bound to threadIdx, but its extent {extent} has no constant bound; split it first"
            )));
        };
        let (axis, mut analysis) = (get_thread_axis(thread_loop.kind).unwrap_or_default(), self.analysis.borrow_mut());
        analysis.extents[axis] = analysis.extents[axis].max(max_extent);
        analysis.thread_loops.push((thread_loop.var.clone(), axis));
        let mut inner = self.clone();
        inner.constraints.bind_var(&thread_loop.var, &thread_loop.extent);
        inner.thread_loops.push(Rc::new(Loop { body: Vec::new(), ..thread_loop.clone() }));
        Ok(inner)
    }
}
