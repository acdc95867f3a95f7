//! Steps that move a block under another block's loop.

use std::sync::Arc;

use tilery_ir::analysis::{Access, collect_accesses, collect_written_buffers, has_remainder};
use tilery_ir::{Axis, AxisKind, Block, BlockId, Buffer, Cond, Index, Loop, Scope, Stmt, Var};

use super::loops::remove_proved_conjuncts;
use super::region::{AccessPair, AxisRange, find_common_guard};
use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::legality::{self, BlockInstances, CanonicalNest, build_canonical_nest};
use crate::query::collect_block_inputs;
use crate::trace::args;
use crate::tree::{self, Path, Substitution, as_block};
use crate::{ErrorKind, Result, Schedule, ScheduleError};

impl Schedule {
    /// Moves a producer into a loop, just before its first consumer there, to compute what one iteration reads. It gets
    /// one new loop for each axis, but none of extent 1 unless `preserve_unit_loops`. Without that, it gets copies of
    /// the tile's loops if they are fused and the tile is much smaller than its bounding box.
    pub fn compute_at(&mut self, block: &BlockId, var: &Var, preserve_unit_loops: bool) -> Result<()> {
        self.apply_primitive("compute_at", args![block, var, preserve_unit_loops], |candidate| {
            let block_move = BlockMove::new(candidate, block, var, preserve_unit_loops)?;
            block_move.check_producer(candidate)?;
            block_move.move_before_consumers(candidate)
        })
    }

    /// Moves a consumer into a loop, just after its last producer there, to consume what one iteration writes.
    pub fn reverse_compute_at(&mut self, block: &BlockId, var: &Var, preserve_unit_loops: bool) -> Result<()> {
        self.apply_primitive("reverse_compute_at", args![block, var, preserve_unit_loops], |candidate| {
            let block_move = BlockMove::new(candidate, block, var, preserve_unit_loops)?;
            block_move.check_consumer(candidate)?;
            block_move.move_after_producers(candidate)
        })
    }

    /// As `compute_at` if the loop comes after the block and `reverse_compute_at` if before, without their
    /// preconditions on where the block's other producers and consumers are.
    pub fn move_block(&mut self, block: &BlockId, var: &Var, preserve_unit_loops: bool) -> Result<()> {
        self.apply_primitive("move_block", args![block, var, preserve_unit_loops], |candidate| {
            let block_move = BlockMove::new(candidate, block, var, preserve_unit_loops)?;
            if block_move.from < block_move.target {
                block_move.move_before_consumers(candidate)
            } else {
                block_move.move_after_producers(candidate)
            }
        })
    }

    /// Moves a block into a loop whose nest has the same extents as the block's leading loops, which it shares
    /// instead. It keeps its other loops, and goes first in the loop if it came before, and last otherwise.
    pub fn simple_compute_at(&mut self, block: &BlockId, var: &Var) -> Result<()> {
        self.apply_primitive("simple_compute_at", args![block, var], |candidate| {
            let block_move = BlockMove::new(candidate, block, var, true)?;
            let shared = tree::find_common_prefix(&block_move.from, &block_move.target).len();
            let loops_to = |path: &[usize]| -> Vec<Loop> {
                let around = tree::get_ancestors(&candidate.func, path, shared).into_iter().filter_map(tree::as_loop);
                around.map(|loop_stmt| Loop::clone(loop_stmt)).collect()
            };
            let (mut block_loops, target_loops) =
                (loops_to(&block_move.from), loops_to(&tree::get_child_path(&block_move.target, 0)));
            if block_loops.len() < target_loops.len() {
                bail!(InvalidArgument, "block {} has fewer loops than the nest of loop {var:?}", block_move.block.name);
            }
            let (mut rest, mut values) = (block_loops.split_off(target_loops.len()), Substitution::new());
            for (old, new) in block_loops.iter().zip(&target_loops) {
                if old.extent.substitute(&tree::build_lookup(&values)) != new.extent {
                    let message = format!("loop {:?} has the extent {}, not {}", old.var, old.extent, new.extent);
                    return Err(ErrorKind::InvalidArgument.with_message(message).with_location(&old.var));
                }
                values.push((old.var.clone(), (&new.var).into()));
            }
            let exclusive = block_move.from.len() - tree::find_exclusive_nest(&candidate.func, &block_move.from).len();
            let shared_loop_count = rest.len().saturating_sub(exclusive);
            for (insert_index, loop_stmt) in rest.iter_mut().enumerate() {
                loop_stmt.extent = loop_stmt.extent.substitute(&tree::build_lookup(&values));
                if insert_index < shared_loop_count {
                    let copy = loop_stmt.var.duplicate();
                    values.push((std::mem::replace(&mut loop_stmt.var, copy.clone()), copy.into()));
                }
            }
            let moved = tree::substitute_vars(&[candidate.get_stmt(&block_move.from)], &values);
            let moved = Block::clone(as_block(&moved[0]).expect("substituting keeps a block a block"));
            let insert_index =
                if block_move.from < block_move.target { 0 } else { target_loops[target_loops.len() - 1].body.len() };
            block_move.insert_moved_block(candidate, insert_index, rest, moved)
        })
    }

    /// Lets the statements in a loop read from a copy of a producer, which can then be scheduled on its own.
    pub fn clone_producer(&mut self, block: &BlockId, var: &Var) -> Result<BlockId> {
        self.apply_primitive("clone_producer", args![block, var], |candidate| {
            let block_move = BlockMove::new(candidate, block, var, false)?;
            block_move.check_only_writer(candidate)?;
            let nest = tree::find_exclusive_nest(&candidate.func, &block_move.from).to_vec();
            if block_move.from > block_move.target
                || block_move.written.iter().any(|buffer| !candidate.func.temps.contains(buffer))
            {
                bail!(UnsupportedForm, "the block must come before the loop, and write only temporaries");
            }
            let (mut copy, mut readers) =
                (tree::duplicate_stmts(&[candidate.get_stmt(&nest)], "_clone"), candidate.get_stmt(&block_move.target));
            for buffer in &block_move.written {
                let cloned_buffer = tree::duplicate_buffer(buffer, "_clone");
                copy[0] = tree::redirect_accesses(&copy[0], buffer, &cloned_buffer, &<[Index]>::to_vec);
                readers = tree::redirect_accesses(&readers, buffer, &cloned_buffer, &<[Index]>::to_vec);
                candidate.func.temps.push(cloned_buffer);
            }
            let inner = (nest.len()..block_move.from.len())
                .fold(&copy[0], |stmt, _| stmt.iter_children().next().unwrap_or(stmt));
            let id = as_block(inner).expect("the copy has the shape of the original").id.clone();
            candidate.replace_stmt(&block_move.target, vec![readers]);
            candidate.insert_after(&nest, copy);
            Ok(id)
        })
    }
}

/// New loops, outermost first, and the moved block bound to them.
type BoundNest = (Vec<Loop>, Block);

struct BlockMove {
    block: Arc<Block>,
    from: Path,
    target: Path,
    written: Vec<Buffer>,
    canonical: CanonicalNest,
    preserve_unit_loops: bool,
}

impl BlockMove {
    fn new(candidate: &CandidateFunc, block: &BlockId, var: &Var, preserve_unit_loops: bool) -> Result<BlockMove> {
        let ((from, block), (target, _)) = (candidate.find_block(block)?, candidate.find_loop(var)?);
        let build_error = |kind: ErrorKind, reason| {
            kind.with_message(format!("loop {var:?} {reason} {}", block.name)).with_location(var)
        };
        if tree::find_scope_path(&candidate.func, &from) != tree::find_scope_path(&candidate.func, &target) {
            return Err(build_error(ErrorKind::DifferentScope, "is not in the same block scope as block"));
        }
        if from.starts_with(&target) {
            return Err(build_error(ErrorKind::LoopIsAncestor, "is already around block"));
        }
        let (written, canonical) = (collect_written_buffers(&candidate.get_stmt(&from)), build_canonical_nest(&block));
        Ok(BlockMove { block, from, target, written, canonical, preserve_unit_loops })
    }

    /// The accesses to `buffers` by anything but the block.
    fn collect_other_accesses(&self, candidate: &CandidateFunc, buffers: &[Buffer]) -> Vec<Access> {
        let mut found = collect_accesses(&candidate.func, &[], buffers);
        found.retain(|access| !access.path.starts_with(&self.from));
        found
    }

    fn check_only_writer(&self, candidate: &CandidateFunc) -> Result<()> {
        match self.collect_other_accesses(candidate, &self.written).iter().find(|access| access.is_write()) {
            Some(other) => {
                let (name, buffer) = (&self.block.name, other.buffer.name());
                bail!(
                    NotCompactDataflow,
                    "block {name} is not the only writer of {buffer}, so the dataflow is not compact; try move_block"
                )
            }
            None => Ok(()),
        }
    }

    fn check_producer(&self, candidate: &CandidateFunc) -> Result<()> {
        self.check_only_writer(candidate)?;
        if let Some(output) = self.written.iter().find(|buffer| candidate.func.params.contains(buffer)) {
            let (name, output) = (&self.block.name, output.name());
            bail!(OutputBlock, "block {name} writes the parameter {output}; use cache_write or reverse_compute_at");
        }
        match self
            .collect_other_accesses(candidate, &self.written)
            .iter()
            .find(|access| !access.path.starts_with(&self.target))
        {
            Some(other) => Err(build_outside_loop_error(candidate, ErrorKind::ConsumerOutsideLoop, "consumer", other)),
            None => Ok(()),
        }
    }

    fn check_consumer(&self, candidate: &CandidateFunc) -> Result<()> {
        self.check_only_writer(candidate)?;
        let scope = tree::find_scope_path(&candidate.func, &self.from);
        let is_outside = |other: &&Access| {
            other.is_write()
                && other.path.starts_with(scope)
                && other.path < self.from
                && !other.path.starts_with(&self.target)
        };
        match self
            .collect_other_accesses(candidate, &collect_block_inputs(&candidate.get_stmt(&self.from)))
            .iter()
            .find(is_outside)
        {
            Some(other) => Err(build_outside_loop_error(candidate, ErrorKind::ProducerOutsideLoop, "producer", other)),
            None => Ok(()),
        }
    }

    fn move_before_consumers(&self, candidate: &mut CandidateFunc) -> Result<()> {
        let reads = collect_accesses(&candidate.func, &self.target, &self.written);
        let Some(first) = reads.first() else {
            bail!(ConsumerOutsideLoop, "nothing in the loop reads what block {} writes", self.block.name)
        };
        let mut pairs = Vec::new();
        for target_access in &reads {
            let writes = || {
                self.canonical
                    .output_accesses
                    .iter()
                    .filter(|block_access| block_access.is_write() && block_access.buffer == target_access.buffer)
            };
            let distinct = writes().enumerate().filter(|(write_index, block_access)| {
                !writes().take(*write_index).any(|earlier| earlier.indices == block_access.indices)
            });
            pairs.extend(distinct.map(|(_, block_access)| AccessPair { target_access, block_access }));
        }
        self.move_required_points(candidate, &pairs, first.path[self.target.len()])
    }

    /// A point can run once the last element that it reads has been written. Which read that is, is found by trial.
    fn move_after_producers(&self, candidate: &mut CandidateFunc) -> Result<()> {
        let inputs = collect_block_inputs(&candidate.get_stmt(&self.from));
        let mut writes = collect_accesses(&candidate.func, &self.target, &inputs);
        writes.retain(Access::is_write);
        let name = &self.block.name;
        let mut failure =
            ErrorKind::ProducerOutsideLoop.with_message(format!("nothing in the loop writes what block {name} reads"));
        let Some(child_index) = writes.last().map(|last| last.path[self.target.len()] + 1) else { return Err(failure) };
        for block_access in self.canonical.collect_accesses(&inputs).iter().rev() {
            let sources = writes.iter().filter(|target_access| target_access.buffer == block_access.buffer);
            let pairs: Vec<AccessPair> =
                sources.map(|target_access| AccessPair { target_access, block_access }).collect();
            if !pairs.is_empty() {
                match self.move_required_points(candidate, &pairs, child_index) {
                    Ok(()) => return Ok(()),
                    Err(error) => failure = error,
                }
            }
        }
        Err(failure)
    }

    /// Moves the points that `pairs` require to `child_index` in the target loop.
    fn move_required_points(
        &self,
        candidate: &mut CandidateFunc,
        pairs: &[AccessPair],
        child_index: usize,
    ) -> Result<()> {
        let bounding_nest = self.build_bounding_nest(candidate, pairs);
        let Some(mirrored_nest) = self.build_mirrored_nest(candidate, pairs) else {
            return self.try_insert_nest(candidate, child_index, bounding_nest);
        };
        let is_tighter = self.count_max_points(candidate, &mirrored_nest).saturating_mul(2)
            <= self.count_max_points(candidate, &bounding_nest);
        let (first, second) = if is_tighter { (mirrored_nest, bounding_nest) } else { (bounding_nest, mirrored_nest) };
        let result = self.try_insert_nest(candidate, child_index, first);
        result.or_else(|failure| self.try_insert_nest(candidate, child_index, second).map_err(|_| failure))
    }

    /// An upper bound on the number of spatial points that a nest runs.
    fn count_max_points(&self, candidate: &CandidateFunc, (loops, block): &BoundNest) -> i64 {
        let (mut constraints, mut points) =
            (candidate.compute_context(&tree::get_child_path(&self.target, 0)).constraints().clone(), 1i64);
        for loop_stmt in loops {
            if block.axes.iter().any(|axis| axis.kind == AxisKind::Spatial && axis.binding.uses_var(&loop_stmt.var)) {
                points = points.saturating_mul(constraints.compute_interval(&loop_stmt.extent).max);
            }
            constraints.bind_var(&loop_stmt.var, &loop_stmt.extent);
        }
        points
    }

    /// The block under copies of the other access's loops, if those were fused. A tile of them is not rectangular: it
    /// starts and ends within a row.
    fn build_mirrored_nest(&self, candidate: &CandidateFunc, pairs: &[AccessPair]) -> Option<BoundNest> {
        let AccessPair { target_access, block_access } = *pairs.last()?;
        let keeps_box =
            block_access.is_write() && (self.preserve_unit_loops || block_access.buffer.scope() == Scope::Shared);
        let has_same_indices = |other: &AccessPair| {
            other.target_access.indices == target_access.indices && other.block_access.indices == block_access.indices
        };
        if keeps_box || !target_access.indices.iter().any(has_remainder) || !pairs.iter().all(has_same_indices) {
            return None;
        }
        let inside = tree::get_child_path(&self.target, 0);
        let (mut known, mut loops, mut copies) =
            (candidate.collect_vars_in_scope(&inside), Vec::new(), Substitution::new());
        let inner = &target_access.context.iter_vars[candidate.compute_context(&inside).iter_vars.len()..];
        for loop_var in
            inner.iter().filter(|loop_var| target_access.indices.iter().any(|index| index.uses_var(&loop_var.var)))
        {
            if loop_var.kind.is_none() || loop_var.extent.has_var_where(&mut |var| !known.contains(var)) {
                return None;
            }
            let copy = Var::new(&format!("ax{}", loops.len()));
            loops.push(tree::build_serial_loop(&copy, &loop_var.extent.substitute(&tree::build_lookup(&copies))));
            copies.push((loop_var.var.clone(), copy.into()));
            known.push(loop_var.var.clone());
        }
        let guards = [&target_access.context.guard, &self.block.predicate].into_iter().flat_map(Cond::get_conjuncts);
        let guard = Cond::all(guards.filter(|cond| !cond.has_var_where(&mut |var| !known.contains(var))).cloned());
        let mut axes = Vec::new();
        for (axis, loop_var) in self.block.axes.iter().zip(&self.canonical.loop_vars) {
            let binding = match block_access.indices.iter().position(|index| index.as_var() == Some(loop_var)) {
                Some(dimension) => target_access.indices[dimension].substitute(&tree::build_lookup(&copies)),
                None => {
                    let full_range_var = Var::new(&format!("ax{}", loops.len()));
                    loops.push(tree::build_serial_loop(&full_range_var, &axis.extent));
                    full_range_var.into()
                }
            };
            axes.push(Axis { binding, ..axis.clone() });
        }
        Some((
            loops,
            Block { axes, predicate: guard.substitute(&tree::build_lookup(&copies)), ..Block::clone(&self.block) },
        ))
    }

    fn try_insert_nest(
        &self,
        candidate: &mut CandidateFunc,
        child_index: usize,
        (loops, mut block): BoundNest,
    ) -> Result<()> {
        match self.insert_moved_block(candidate, child_index, loops.clone(), block.clone()) {
            Err(failure) if failure.kind == ErrorKind::Coverage => {
                // The block may currently run at only some points of its domain, and must be restricted to those.
                let ancestor_path = tree::find_common_prefix(&self.from, &self.target);
                let depth = candidate.compute_context(&tree::get_child_path(ancestor_path, 0)).iter_vars.len();
                let bindings: Vec<Index> = block.axes.iter().map(|axis| axis.binding.clone()).collect();
                let original_domain =
                    BlockInstances::from_block(&candidate.func, &self.from, &self.block, ancestor_path.len())
                        .build_membership_cond(&bindings, depth);
                let mut constraints = candidate
                    .compute_context(&tree::get_child_path(&self.target, 0))
                    .constraints()
                    .with_assumption(&block.predicate);
                loops.iter().for_each(|loop_stmt| constraints.bind_var(&loop_stmt.var, &loop_stmt.extent));
                block.predicate = block.predicate & remove_proved_conjuncts(&original_domain, &constraints);
                self.insert_moved_block(candidate, child_index, loops, block).map_err(|_| failure)
            }
            result => result,
        }
    }

    /// New loops, and the block bound to them, for the points that `pairs` require.
    fn build_bounding_nest(&self, candidate: &CandidateFunc, pairs: &[AccessPair]) -> BoundNest {
        let inside = tree::get_child_path(&self.target, 0);
        let (context, in_scope) = (candidate.compute_context(&inside), candidate.collect_vars_in_scope(&inside));
        let is_outside = |var: &Var| in_scope.contains(var);
        let kept =
            self.block.predicate.get_conjuncts().iter().filter(|cond| !cond.has_var_where(&mut |var| !is_outside(var)));
        let is_shared = self.written.iter().any(|buffer| buffer.scope() == Scope::Shared);
        let mut predicate = Cond::all(kept.cloned());
        if !is_shared {
            predicate = predicate & find_common_guard(pairs, &is_outside, context.constraints());
        }
        let is_producer = pairs.iter().all(|pair| pair.block_access.is_write());
        let (mut constraints, mut loops, mut axes) =
            (context.constraints().with_assumption(&predicate), Vec::new(), Vec::new());
        for (axis_index, (axis, loop_var)) in self.block.axes.iter().zip(&self.canonical.loop_vars).enumerate() {
            let pairs = if is_producer && axis.kind != AxisKind::Spatial { &[] } else { pairs };
            let range = AxisRange::from_access_pairs(loop_var, &axis.extent, pairs, &context);
            let mut step = Index::ZERO;
            if self.preserve_unit_loops || constraints.compute_interval(&range.count).max != 1 {
                let var = Var::new(&format!("ax{axis_index}"));
                constraints.bind_var(&var, &range.count);
                loops.push(tree::build_serial_loop(&var, &range.count));
                step = var.into();
            } else {
                predicate = predicate & remove_proved_conjuncts(&range.count.greater_than(0), &constraints);
            }
            let binding = range.get_value(&step);
            predicate = predicate
                & remove_proved_conjuncts(
                    &(binding.greater_equal(0) & range.build_required_cond(&binding)),
                    &constraints,
                );
            axes.push(Axis { binding, ..axis.clone() });
        }
        (loops, Block { axes, predicate, ..Block::clone(&self.block) })
    }

    /// Inserts `block`, under `loops`, at `child_index` in the target loop, and removes the old one. An error leaves
    /// the candidate unchanged.
    fn insert_moved_block(
        &self,
        candidate: &mut CandidateFunc,
        child_index: usize,
        loops: Vec<Loop>,
        block: Block,
    ) -> Result<()> {
        let nest = tree::get_child_path(&self.target, child_index);
        let new = [nest.clone(), vec![0; loops.len()]].concat();
        let Stmt::Loop(target) = candidate.get_stmt(&self.target) else { unreachable!("the target is a loop") };
        let mut new_target = Arc::unwrap_or_clone(target);
        new_target.body.splice(child_index..child_index, tree::build_loop_nest(loops.into_iter(), vec![block.into()]));
        let mut func_with_both = candidate.func.clone();
        tree::splice_stmts(&mut func_with_both.body, &self.target, vec![new_target.into()]);
        legality::check_move(&func_with_both, &self.from, &new, &nest, &self.canonical)?;
        tree::remove_stmt(&mut func_with_both, &self.from);
        candidate.func = func_with_both;
        Ok(())
    }
}

fn build_outside_loop_error(candidate: &CandidateFunc, kind: ErrorKind, role: &str, other: &Access) -> ScheduleError {
    let error =
        kind.with_message(format!("a {role} of {} is outside the loop; all must be inside", other.buffer.name()));
    match tree::get_ancestors(&candidate.func, &other.path, 0).into_iter().rev().find_map(as_block) {
        Some(block) => error.with_location(&block.id),
        None => error,
    }
}
