//! The points of its domain at which a block runs, and in what order.

use std::rc::Rc;

use tilery_ir::analysis::{
    Access, AccessKind, IterVar, MustWriteSet, Overlap, StatementContext, are_reads_covered, collect_accesses,
    collect_written_buffers, find_conflicting_pairs, is_loop_carried, may_precede,
};
use tilery_ir::{Axis, AxisKind, Block, Buffer, Cond, DType, Func, Index, Stmt, Var};

use crate::tree;

/// The instances of a block at one path in a function, modeled as accesses to the points of its domain.
pub struct BlockInstances<'a> {
    block: &'a Block,
    /// Indexed by the bindings of all axes.
    points: Access,
}

impl<'a> BlockInstances<'a> {
    /// In terms of the variables in scope inside the statement at `path[..scope]`.
    pub fn from_block(func: &Func, path: &[usize], block: &'a Block, scope: usize) -> BlockInstances<'a> {
        let mut context = StatementContext::from_path_in_scope(func, path, scope);
        context.add_guard(&block.predicate);
        let indices = block.axes.iter().map(|axis| context.resolve_index(&axis.binding)).collect();
        let buffer = Buffer::new("domain", DType::Bool, Vec::new());
        let points =
            Access { buffer, indices, kind: AccessKind::Write, context: Rc::new(context), path: path.to_vec() };
        BlockInstances { block, points }
    }

    pub fn get_context(&self) -> &StatementContext {
        &self.points.context
    }

    fn get_bindings(&self, spatial: bool) -> Vec<Index> {
        let axes = self.block.axes.iter().zip(&self.points.indices);
        axes.filter(|(axis, _)| (axis.kind == AxisKind::Spatial) == spatial).map(|(_, index)| index.clone()).collect()
    }

    pub fn are_in_domain(&self) -> bool {
        let within = |(axis, binding): (&Axis, &Index)| {
            self.get_context().constraints().can_prove(&binding.is_in_range(&axis.extent))
        };
        self.block.axes.iter().zip(&self.points.indices).all(within)
    }

    /// The condition that the point `indices` runs, in one iteration of the `depth` outermost loops.
    pub fn build_membership_cond(&self, indices: &[Index], depth: usize) -> Cond {
        MustWriteSet::from_access(&self.points, depth).build_membership_cond(indices)
    }

    /// Whether `other` runs every point that this does, in the same iteration of the `depth` outermost loops.
    pub fn are_subset_of(&self, other: &BlockInstances, depth: usize) -> bool {
        let membership = other.build_membership_cond(&self.points.indices, depth);
        let constraints = self.get_context().constraints();
        self.get_context().is_guard_exact
            && (constraints.can_prove(&membership) || constraints.simplify_cond(&membership).is_true())
    }

    /// Whether each spatial point that runs in an iteration of the `depth` outermost loops runs its whole reduction
    /// there.
    pub fn are_reductions_complete(&self, depth: usize) -> bool {
        if self.has_canonical_reduction_loops(depth) {
            return true;
        }
        let mut constraints = self.get_context().constraints().clone();
        let any_step = |(axis, binding): (&Axis, &Index)| {
            if axis.kind == AxisKind::Spatial {
                return binding.clone();
            }
            let step = axis.var.duplicate();
            constraints.bind_var(&step, &axis.extent);
            step.into()
        };
        let point: Vec<Index> = self.block.axes.iter().zip(&self.points.indices).map(any_step).collect();
        constraints.can_prove(&self.build_membership_cond(&point, depth))
    }

    /// Whether the loops from `depth` end with one for each non-spatial axis, in order and at full extent, that nothing
    /// else uses.
    fn has_canonical_reduction_loops(&self, depth: usize) -> bool {
        let (context, spatial) = (self.get_context(), self.get_bindings(true));
        let axes = self.block.axes.iter().filter(|axis| axis.kind != AxisKind::Spatial);
        let mut innermost = context.iter_vars[depth..].iter().rev();
        axes.rev().zip(self.get_bindings(false).iter().rev()).all(|(axis, binding)| {
            innermost.next().is_some_and(|IterVar { var, extent, .. }| {
                *extent == axis.extent
                    && (binding.as_var() == Some(var) || extent.is_const(1) && binding.is_const(0))
                    && !context.guard.uses_var(var)
                    && !spatial.iter().any(|index| index.uses_var(var))
            })
        })
    }

    /// Whether no point runs twice in one iteration of the `depth` outermost loops.
    pub fn are_distinct(&self, depth: usize) -> bool {
        !may_precede(&self.points, &self.points, depth)
    }

    /// Whether the reduction steps of each spatial point run once each, and in an order that gives the canonical
    /// result.
    pub fn are_in_valid_order(&self, depth: usize, steps_commute: bool) -> bool {
        let steps = self.get_bindings(false);
        let same_point = Access { indices: self.get_bindings(true), ..self.points.clone() };
        if steps.is_empty() || !self.are_distinct(depth) {
            return steps.is_empty() && self.are_distinct(depth);
        }
        if self.has_canonical_reduction_loops(depth) {
            return true;
        }
        if steps_commute {
            let mut first = self.get_context().clone();
            first.add_guard(&Cond::all(steps.iter().map(|step| step.equals(0))));
            let start = Access { context: Rc::new(first), ..same_point.clone() };
            return self.block.init.is_empty() || !may_precede(&same_point, &start, depth);
        }
        let is_reversed = |later: &dyn Fn(&Index) -> Index| {
            let from = |rest: Cond, step: &Index| later(step).less_than(step) | later(step).equals(step) & rest;
            steps.iter().rev().fold(Cond::FALSE, from)
        };
        Overlap::new(&same_point, &same_point, depth).is_none_or(|overlap| {
            !overlap
                .get_forward_directions()
                .iter()
                .any(|direction| overlap.allows_direction_where(direction, is_reversed))
        })
    }
}

/// A block by itself under one loop for each axis, the spatial ones outermost.
pub struct CanonicalNest {
    /// The variable of each axis's loop, in the order of the axes.
    pub loop_vars: Vec<Var>,
    func: Func,
    spatial_axis_count: usize,
    /// Its accesses to the buffers that it writes.
    pub output_accesses: Vec<Access>,
}

pub fn build_canonical_nest(block: &Block) -> CanonicalNest {
    let loop_vars: Vec<Var> = block.axes.iter().map(|axis| axis.var.duplicate()).collect();
    let axes = block.axes.iter().zip(&loop_vars).map(|(axis, var)| Axis { binding: var.into(), ..axis.clone() });
    let stmt = Stmt::from(Block { axes: axes.collect(), predicate: Cond::TRUE, ..block.clone() });
    let (spatial, steps): (Vec<_>, Vec<_>) =
        block.axes.iter().zip(&loop_vars).partition(|(axis, _)| axis.kind == AxisKind::Spatial);
    let loops = spatial.iter().chain(&steps).map(|(axis, var)| tree::build_serial_loop(var, &axis.extent));
    let written = collect_written_buffers(&stmt);
    let (name, annotations, body) = (String::new(), Default::default(), tree::build_loop_nest(loops, vec![stmt]));
    let func = Func { name, params: Vec::new(), sizes: Vec::new(), temps: Vec::new(), annotations, body };
    let (output_accesses, spatial) = (collect_accesses(&func, &[], &written), spatial.len());
    CanonicalNest { loop_vars, func, spatial_axis_count: spatial, output_accesses }
}

impl CanonicalNest {
    pub fn collect_accesses(&self, buffers: &[Buffer]) -> Vec<Access> {
        collect_accesses(&self.func, &[], buffers)
    }

    /// Whether different spatial points access different elements of the block's outputs.
    pub fn has_independent_points(&self) -> bool {
        find_conflicting_pairs(&self.output_accesses)
            .all(|(a, b)| (0..self.spatial_axis_count).all(|level| !is_loop_carried(a, b, level)))
    }

    /// Whether running a spatial point again gives the same result: of its outputs, it reads only elements that it
    /// wrote.
    pub fn is_idempotent(&self) -> bool {
        are_reads_covered(&self.output_accesses, &self.output_accesses, self.spatial_axis_count)
    }

    /// Whether the steps after the init may run in any order.
    pub fn are_updates_commutative(&self, block: &Block) -> bool {
        let is_step = |access: &&Access| access.path[self.loop_vars.len() + 1] >= block.init.len();
        let steps: Vec<Access> = self.output_accesses.iter().filter(is_step).cloned().collect();
        block.axes.iter().all(|axis| axis.kind != AxisKind::Ordered)
            && find_conflicting_pairs(&steps).all(|(a, b)| a.commutes_with(b))
    }
}
