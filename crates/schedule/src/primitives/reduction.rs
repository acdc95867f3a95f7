//! Steps that decompose and factor reductions.

use tilery_ir::analysis::{Accumulation, StatementContext, collect_read_buffers, collect_written_buffers};
use tilery_ir::{
    Axis, AxisKind, BinaryOp, Block, BlockId, Buffer, Cond, DType, Expr, If, Index, Loop, LoopKind, Scalar, Stmt,
    Store, Var,
};

use super::loops::{compute_extent_bound, compute_invariant_extent, remove_proved_conjuncts};
use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::legality::{self, BlockInstances, build_canonical_nest};
use crate::trace::args;
use crate::tree::{self, Substitution, as_loop, build_lookup};
use crate::{Result, Schedule};

impl Schedule {
    /// Moves a block's init into a block of its own just before a loop around it. The two are named with `_init` and
    /// `_update`; the first is returned, and the second keeps the handle.
    pub fn decompose_reduction(&mut self, block: &BlockId, var: &Var) -> Result<BlockId> {
        self.apply_primitive("decompose_reduction", args![block, var], |candidate| {
            let ((path, block), (top, _)) = (candidate.find_block(block)?, candidate.find_loop(var)?);
            if block.init.is_empty() {
                bail!(UnsupportedForm, "block {} has no init", block.name);
            }
            if !path.starts_with(&top) || tree::find_scope_path(&candidate.func, &path).len() > top.len() {
                bail!(InvalidArgument, "loop {var:?} is not one of the loops of block {}", block.name);
            }
            let (id, init) = hoist_init(candidate, &top, &path, &format!("{}_update", block.name))
                .map_err(|error| error.with_location(var))?;
            candidate.insert_before(&top, init);
            Ok(id)
        })
    }

    /// Gives each iteration of a reduction loop a partial result of its own, along a new axis `factor_axis` of a new
    /// buffer. The returned block computes these under the old loops; the old block then combines them.
    pub fn rfactor(&mut self, var: &Var, factor_axis: i64) -> Result<BlockId> {
        self.apply_primitive("rfactor", args![var, factor_axis], |candidate| {
            let reduction = Reduction::from_loop(candidate, var)?;
            let rank = reduction.store.buffer.rank() as i64;
            if !(-rank - 1..=rank).contains(&factor_axis) {
                bail!(InvalidArgument, "factor_axis is {factor_axis}, but must lie between {} and {rank}", -rank - 1);
            }
            reduction.apply_rfactor(candidate, var, factor_axis.rem_euclid(rank + 1) as usize)
        })
    }
}

/// Takes the init out of the block at `path`, which gets `name`, and returns a nest to run it before the loop `top`.
pub(super) fn hoist_init(
    candidate: &mut CandidateFunc,
    top: &[usize],
    path: &[usize],
    name: &str,
) -> Result<(BlockId, Vec<Stmt>)> {
    let block = tree::as_block(&candidate.get_stmt(path)).expect("the path leads to a block").clone();
    let hoisted = build_init_nest(candidate, top, path, &block)?;
    legality::check_init_hoisting(&candidate.func, top, |access_path| {
        access_path.starts_with(path) && access_path[path.len()] < block.init.len()
    })?;
    candidate.replace_stmt(
        path,
        vec![Block { name: name.into(), init: Vec::new(), reads: None, ..Block::clone(&block) }.into()],
    );
    Ok(hoisted)
}

/// The init of the block at `path` as a block of its own, under copies of the loops from `top` that it varies with.
fn build_init_nest(
    candidate: &CandidateFunc,
    top: &[usize],
    path: &[usize],
    block: &Block,
) -> Result<(BlockId, Vec<Stmt>)> {
    let init_cond = block.build_init_cond().substitute(&|var| block.get_binding(var));
    let mut first = candidate.compute_context(path);
    first.add_guard(&(block.predicate.clone() & init_cond.clone()));
    let mut level = candidate.compute_context(top).iter_vars.len();
    let (mut loops, mut substitution, mut guard) = (Vec::new(), Substitution::new(), Cond::TRUE);
    for (length, stmt) in (top.len()..).zip(tree::get_ancestors(&candidate.func, path, top.len() - 1)) {
        match stmt {
            Stmt::Loop(loop_stmt) => {
                let extent = loop_stmt.extent.substitute(&build_lookup(&substitution));
                if init_cond.uses_var(&loop_stmt.var) && first.is_first_iteration(level) {
                    guard = guard & extent.greater_than(0);
                    substitution.push((loop_stmt.var.clone(), Index::ZERO));
                } else {
                    let var = Var::new(&format!("{}_init", loop_stmt.var.name()));
                    substitution.push((loop_stmt.var.clone(), (&var).into()));
                    loops.push(Loop { var, extent, ..Loop::clone(loop_stmt) });
                }
                level += 1;
            }
            Stmt::If(branch) if let Some(cond) = branch.cond.as_cond() => {
                guard = guard & if path[length] < branch.then.len() { cond } else { !cond };
            }
            _ => {
                bail!(UnsupportedForm, "a value or a condition taken from data stands between the loop and the block")
            }
        }
    }
    let (reduced, axes): (Vec<Axis>, Vec<Axis>) =
        block.axes.iter().cloned().partition(|block_axis| block_axis.kind == AxisKind::Reduce);
    let zeros: Substitution = reduced.into_iter().map(|axis| (axis.var, Index::ZERO)).collect();
    let mut constraints = candidate.compute_context(top).constraints().clone();
    loops.iter().for_each(|loop_stmt: &Loop| constraints.bind_var(&loop_stmt.var, &loop_stmt.extent));
    let predicate = remove_proved_conjuncts(
        &(guard & block.predicate.clone() & init_cond).substitute(&build_lookup(&substitution)),
        &constraints,
    );
    let init =
        Block { axes, predicate, init: Vec::new(), body: tree::substitute_vars(&block.init, &zeros), ..block.clone() };
    let init = tree::duplicate_stmts(&tree::substitute_vars(&[init.into()], &substitution), "_init");
    let id = tree::as_block(&init[0]).expect("a copy of a block is a block").id.clone();
    Ok((id, tree::build_loop_nest(loops.into_iter(), init)))
}

/// A block that accumulates into one element for each spatial point, with a nest of its own.
struct Reduction {
    block: Block,
    top: Vec<usize>,
    /// The loops of the nest, each with whether it is a reduction loop. Those have extents in sizes alone.
    loops: Vec<(Loop, bool)>,
    store: Store,
    accumulation: Accumulation,
    /// Which reduction steps are enabled, in terms of the reduction loops.
    step_guard: Cond,
    /// The condition that guards the store, in terms of the axes.
    store_guard: Cond,
    /// Where the nest runs at all, in terms of the other loops.
    predicate: Cond,
}

impl Reduction {
    fn from_loop(candidate: &CandidateFunc, var: &Var) -> Result<Reduction> {
        let (mut path, _) = candidate.find_loop(var)?;
        while as_loop(&candidate.get_stmt(&path)).is_some_and(|loop_stmt| loop_stmt.body.len() == 1) {
            path.push(0);
        }
        let Stmt::Block(block) = candidate.get_stmt(&path) else {
            bail!(UnsupportedForm, "loop {var:?} must hold nothing but loops and one block")
        };
        let (store, store_guard) = tree::match_single_store(&block.body).unzip();
        let accumulation = store.as_ref().and_then(Accumulation::from_store);
        let (Some(store), Some(accumulation)) = (store, accumulation) else {
            bail!(
                UnsupportedForm,
                "block {} must be one sum, product, minimum, maximum or bitwise reduction",
                block.name
            )
        };
        let top = tree::find_exclusive_nest(&candidate.func, &path).to_vec();
        let binds =
            |kind: AxisKind, var: &Var| block.axes.iter().any(|axis| axis.kind == kind && axis.binding.uses_var(var));
        let nest_loops = tree::get_ancestors(&candidate.func, &path, top.len() - 1).into_iter().filter_map(as_loop);
        let is_step = |loop_stmt: &Loop| {
            binds(AxisKind::Reduce, &loop_stmt.var) || loop_stmt.var == *var && loop_stmt.extent.is_const(1)
        };
        let loops: Vec<(Loop, bool)> =
            nest_loops.map(|loop_stmt| (Loop::clone(loop_stmt), is_step(loop_stmt))).collect();
        let store_guard = store_guard.unwrap_or(Cond::TRUE);
        let (block, step_guard, predicate) = (Block::clone(&block), Cond::TRUE, Cond::TRUE);
        let mut reduction = Reduction { block, top, loops, store, accumulation, step_guard, store_guard, predicate };
        reduction.check_form(candidate, &path, var)?;
        reduction.separate_guards(candidate, &path)?;
        Ok(reduction)
    }

    fn get_reduction_vars(&self) -> Vec<Var> {
        self.loops.iter().filter(|(_, is_step)| *is_step).map(|(loop_stmt, _)| loop_stmt.var.clone()).collect()
    }

    fn check_form(&self, candidate: &CandidateFunc, path: &[usize], var: &Var) -> Result<()> {
        let (block, steps) = (&self.block, self.get_reduction_vars());
        let name = &block.name;
        if !steps.contains(var) {
            bail!(InvalidArgument, "loop {var:?} is not a reduction loop of block {name}");
        }
        let is_step = |var: &Var| steps.contains(var);
        let is_separated = |axis: &Axis| match axis.kind {
            AxisKind::Spatial => !axis.binding.has_var_where(&mut |var| is_step(var)),
            AxisKind::Reduce => {
                !axis.binding.has_var_where(&mut |var| !var.is_size() && !is_step(var))
                    && !self.store.indices.iter().any(|index| index.uses_var(&axis.var))
            }
            AxisKind::Ordered => false,
        };
        let is_own_loop = |var: &Var| self.loops.iter().any(|(loop_stmt, _)| loop_stmt.var == *var);
        if !block.axes.iter().all(is_separated)
            || self
                .loops
                .iter()
                .any(|(loop_stmt, step)| !step && loop_stmt.extent.has_var_where(&mut |var| is_step(var)))
            || block.init.iter().chain(&block.body).any(|stmt| tree::has_var_where(stmt, &is_own_loop))
        {
            bail!(UnsupportedForm, "the reduction loops of block {name} must hold it alone, and bind no spatial axis");
        }
        let accumulator = std::slice::from_ref(&self.store.buffer);
        let is_pure_init = |stmt: &Stmt| {
            collect_written_buffers(stmt) == accumulator && !collect_read_buffers(stmt).contains(&accumulator[0])
        };
        let instances = BlockInstances::from_block(&candidate.func, path, block, self.top.len() - 1);
        if !block.init.iter().all(is_pure_init)
            || !build_canonical_nest(block).has_independent_points()
            || !instances.are_in_domain()
            || !instances.are_in_valid_order(candidate.compute_context(&self.top).iter_vars.len(), true)
        {
            bail!(
                Dependence,
                "each element of {} must be started once, then take each step once",
                accumulator[0].name()
            );
        }
        Ok(())
    }

    /// Makes the reduction loops rectangular, and partitions the guards into those of reduction steps and of spatial
    /// points.
    fn separate_guards(&mut self, candidate: &CandidateFunc, path: &[usize]) -> Result<()> {
        let (steps, context): (Vec<Var>, StatementContext) =
            (self.get_reduction_vars(), candidate.compute_context(path));
        let mut guard = self.block.predicate.clone();
        for (loop_stmt, _) in self.loops.iter_mut().filter(|(_, is_step)| *is_step) {
            let invariant_extent = compute_invariant_extent(&loop_stmt.extent, context.ranges());
            let mut extent = compute_extent_bound(
                &invariant_extent,
                &context.get_vars_from_depth(0),
                context.ranges(),
                &Default::default(),
            )?;
            if extent != loop_stmt.extent {
                guard = guard & Index::from(&loop_stmt.var).less_than(&loop_stmt.extent);
            }
            if !tilery_ir::Constraints::default().can_prove_non_negative(&extent) {
                extent = extent.clamp_min(0);
            }
            loop_stmt.extent = extent;
        }
        let (step_guards, point_guards): (Vec<Cond>, Vec<Cond>) =
            guard.get_conjuncts().iter().cloned().partition(|cond| cond.has_var_where(&mut |var| steps.contains(var)));
        (self.step_guard, self.predicate) = (Cond::all(step_guards), Cond::all(point_guards));
        let is_foreign = |var: &Var| !var.is_size() && !steps.contains(var);
        let mut extents = self.loops.iter().filter(|(_, is_step)| *is_step).map(|(loop_stmt, _)| &loop_stmt.extent);
        if self.step_guard.has_var_where(&mut |var| is_foreign(var))
            || extents.any(|loop_extent| loop_extent.has_var_where(&mut |var| !var.is_size()))
        {
            bail!(UnsupportedForm, "the range of the reduction in block {} depends on other loops", self.block.name);
        }
        Ok(())
    }

    /// The condition that the old nest runs any reduction step. It must then run the step at which the init runs.
    fn build_non_empty_cond(&self, candidate: &CandidateFunc) -> Result<Cond> {
        let zeros: Substitution = self.get_reduction_vars().into_iter().map(|var| (var, Index::ZERO)).collect();
        let mut constraints = candidate.compute_context(&self.top).constraints().clone();
        let mut has_steps = Cond::TRUE;
        for (loop_stmt, _) in self.loops.iter().filter(|(_, is_step)| *is_step) {
            has_steps = has_steps & remove_proved_conjuncts(&loop_stmt.extent.greater_than(0), &constraints);
            constraints.bind_var(&loop_stmt.var, &loop_stmt.extent);
        }
        let init_cond = self.block.build_init_cond().substitute(&|var| self.block.get_binding(var));
        let first = self.step_guard.substitute(&build_lookup(&zeros));
        if !constraints
            .with_assumption(&self.step_guard)
            .can_prove(&(first.clone() & init_cond.substitute(&build_lookup(&zeros))))
        {
            bail!(Coverage, "block {} might not start its reduction in the first iteration", self.block.name);
        }
        Ok(has_steps & first)
    }

    fn apply_rfactor(&self, candidate: &mut CandidateFunc, var: &Var, factor_axis: usize) -> Result<BlockId> {
        let accumulator = &self.store.buffer;
        let predicate = self.build_non_empty_cond(candidate)? & self.predicate.clone();
        let count = self
            .loops
            .iter()
            .find(|(loop_stmt, _)| loop_stmt.var == *var)
            .map(|(loop_stmt, _)| loop_stmt.extent.clone());
        let count = count.expect("the loop is in the nest");
        let with_part =
            |indices: &[Index], part: Index| [&indices[..factor_axis], &[part], &indices[factor_axis..]].concat();
        let shape = with_part(accumulator.shape(), count.clone());
        let parts = Buffer::new(&format!("{}_rf", accumulator.name()), accumulator.dtype(), shape);
        let spatial = || self.block.axes.iter().filter(|axis| axis.kind == AxisKind::Spatial).cloned();
        let accumulate = |buffer: &Buffer, indices: Vec<Index>, operand: &Expr| {
            let value = buffer.at(&indices).apply_binary(self.accumulation.op, operand);
            Stmt::from(Store { buffer: buffer.clone(), indices, value })
        };

        let (mut axes, mut as_axes): (Vec<Axis>, Substitution) = (spatial().collect(), Substitution::new());
        for (loop_stmt, _) in self.loops.iter().filter(|(_, is_step)| *is_step) {
            let kind = if loop_stmt.var == *var { AxisKind::Spatial } else { AxisKind::Reduce };
            let axis_var = Var::new(&format!("v{}", loop_stmt.var.name()));
            as_axes.push((loop_stmt.var.clone(), (&axis_var).into()));
            axes.push(Axis { var: axis_var, kind, extent: loop_stmt.extent.clone(), binding: (&loop_stmt.var).into() });
        }
        let old_axes = self.block.axes.iter().filter(|axis| axis.kind == AxisKind::Reduce);
        let old_axes: Substitution = old_axes
            .map(|old_axis| (old_axis.var.clone(), old_axis.binding.substitute(&build_lookup(&as_axes))))
            .collect();
        let indices = with_part(&self.store.indices, Index::from(var).substitute(&build_lookup(&as_axes)));
        let start = Store { buffer: parts.clone(), indices: indices.clone(), value: self.get_identity().into() };
        let mut step = accumulate(&parts, indices, &self.accumulation.operand.substitute(&build_lookup(&old_axes)));
        // The guard goes inside the block, so that a part with no steps still gets its identity.
        let guard =
            self.step_guard.substitute(&build_lookup(&as_axes)) & self.store_guard.substitute(&build_lookup(&old_axes));
        if !guard.is_true() {
            step = If { cond: guard.into(), then: vec![step], otherwise: Vec::new() }.into();
        }
        let (init, body) = match axes.iter().any(|axis| axis.kind == AxisKind::Reduce) {
            true => (vec![start.into()], vec![step]),
            false => (Vec::new(), vec![start.into(), step]),
        };
        let partial = Block { predicate: predicate.clone(), ..Block::new(&self.block.name, axes, init, body) };
        let partial = tree::duplicate_stmts(&[partial.into()], "_rf");
        let id = tree::as_block(&partial[0]).expect("a copy of a block is a block").id.clone();
        let first = tree::build_loop_nest(self.loops.iter().map(|(loop_stmt, _)| loop_stmt.clone()), partial);

        let part = Axis {
            var: Var::new(&format!("v{}", var.name())),
            kind: AxisKind::Reduce,
            extent: count,
            binding: var.into(),
        };
        let operand = parts.at(with_part(&self.store.indices, (&part.var).into()));
        let zeros: Substitution = old_axes.iter().map(|(axis, _)| (axis.clone(), Index::ZERO)).collect();
        let combined = Block {
            axes: spatial().chain([part]).collect(),
            predicate,
            reads: None,
            init: tree::substitute_vars(&self.block.init, &zeros),
            body: vec![accumulate(accumulator, self.store.indices.clone(), &operand)],
            ..self.block.clone()
        };
        let second = self.build_combining_nest(var, combined);
        candidate.func.temps.push(parts);
        candidate.replace_stmt(&self.top, [first, second].concat());
        Ok(id)
    }

    /// `block` under copies of the spatial loops and of the loop `var`.
    fn build_combining_nest(&self, var: &Var, block: Block) -> Vec<Stmt> {
        let (mut loops, mut substitution) = (Vec::new(), Substitution::new());
        for (loop_stmt, is_step) in self.loops.iter().filter(|(loop_stmt, is_step)| !is_step || loop_stmt.var == *var) {
            let (new_var, extent) =
                (loop_stmt.var.duplicate(), loop_stmt.extent.substitute(&build_lookup(&substitution)));
            substitution.push((loop_stmt.var.clone(), (&new_var).into()));
            loops.push(Loop {
                var: new_var,
                extent,
                kind: if *is_step { LoopKind::Serial } else { loop_stmt.kind },
                ..loop_stmt.clone()
            });
        }
        tree::build_loop_nest(loops.into_iter(), tree::substitute_vars(&[block.into()], &substitution))
    }

    fn get_identity(&self) -> Scalar {
        let dtype: DType = self.store.buffer.dtype();
        match self.accumulation.op {
            BinaryOp::Mul => Scalar::from_int(dtype, 1),
            BinaryOp::Min => Scalar::max_value(dtype),
            BinaryOp::Max => Scalar::min_value(dtype),
            BinaryOp::And => Scalar::from_int(dtype, -1),
            _ => Scalar::from_int(dtype, 0),
        }
    }
}
