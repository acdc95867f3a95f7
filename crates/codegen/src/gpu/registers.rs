//! Privatization: decides which temporaries can be private to each thread, and compacts them to the thread's slice.
//!
//! That is possible if, along each axis, either all threads compute the whole buffer, or no two access one element.

use rustc_hash::{FxHashMap, FxHashSet};
use tilery_arith::Term;
use tilery_ir::analysis::Access;
use tilery_ir::tree::remap_accesses;
use tilery_ir::{Buffer, Cond, Constraints, Index, LoopKind, Scope, Stmt, Var};

use super::memory::{BlockTemporaries, add_leading_axes, reshape_buffer};
use super::node::{
    Node, Phase, ThreadBlock, collect_phases, find_read_buffers, find_written_buffers, map_phases, map_stmts,
};
use super::rewrite::{are_independent, collect_accesses_in};
use crate::Error;
use crate::lower::wrap_in_guard;

/// A temporary with no explicit scope is promoted to registers up to this many elements per thread.
const MAX_AUTO_PROMOTED_ELEMENTS: i64 = 128;

/// Buffers with the axes along which every thread computes all of them.
type ReplicatedAxes = FxHashSet<(Buffer, usize)>;

/// Also assigns the phases that logically run once: to the first thread, unless all threads need the result.
pub fn privatize_temporaries(
    mut nodes: Vec<Node>,
    threads: &ThreadBlock,
    temps: &mut BlockTemporaries,
) -> Result<Vec<Node>, Error> {
    for (buffer, temp) in temps.clone() {
        let has_private_copy = |axis| {
            threads.extents[axis] == 1
                || temp.copy_axes.iter().any(|(access_index, _)| *access_index == threads.get_thread_index(axis))
        };
        let mut buffer = buffer;
        let is_private = buffer.scope() != Scope::Shared || threads.count_threads() > 1 && (0..3).all(has_private_copy);
        if !temp.copy_axes.is_empty() {
            (nodes, buffer) = add_leading_axes(&nodes, temps, &buffer, &temp.copy_axes);
        }
        temps.entry(buffer).and_modify(|temp| temp.is_private = is_private);
    }
    let rolled_loop_vars = collect_multi_phase_loops(&nodes);
    loop {
        let replicated = find_replicated_axes(&nodes, temps);
        let nodes = map_phases(&nodes, &|phase| guard_with_first_thread(phase, threads, &replicated));
        let (stmts, mut slices) = (threads.wrap_in_thread_loops(&nodes), FxHashMap::default());
        let candidates: Vec<Buffer> = temps
            .iter()
            .filter(|(_, temp)| temp.is_private && temp.uniform_axes.is_none())
            .map(|x| x.0.clone())
            .collect();
        for buffer in &candidates {
            let buffer_accesses = collect_accesses_in(&stmts, std::slice::from_ref(buffer));
            let partitioned_axes =
                (0..3).filter(|axis| threads.extents[*axis] > 1 && !replicated.contains(&(buffer.clone(), *axis)));
            let (slice, has_explicit_scope) = (
                ThreadSlice::from_accesses(buffer, &buffer_accesses, threads),
                !matches!(buffer.scope(), Scope::Global | Scope::Shared),
            );
            let is_small =
                slice.buffer.count_elements().as_const().is_some_and(|count| count <= MAX_AUTO_PROMOTED_ELEMENTS);
            // Registers need constant indices, and a loop around several phases is too large to unroll automatically.
            let is_rolled = |index: &Index| rolled_loop_vars.iter().any(|var| index.uses_var(var));
            let is_profitable = is_small && !buffer_accesses.iter().flat_map(|access| &access.indices).any(is_rolled);
            if (has_explicit_scope || is_profitable)
                && are_independent(
                    &buffer_accesses,
                    partitioned_axes.filter(|axis| !slice.identifies_thread(threads, *axis)).map(|axis| 2 - axis),
                )
            {
                slices.insert(buffer, slice);
            } else if has_explicit_scope {
                return Err(Error::Schedule(format!(
                    "{} is {}, but one thread may read or write an element that another holds; make it shared, or \
                     bind the loops of its readers and writers the same way",
                    buffer.name(),
                    buffer.scope()
                )));
            } else {
                temps.entry(buffer.clone()).and_modify(|temp| temp.is_private = false);
            }
        }
        if slices.len() == candidates.len() {
            for (old, slice) in &slices {
                let temp = temps.remove(old).unwrap_or_default();
                temps.insert(slice.buffer.clone(), temp);
            }
            let remap = |buffer: &Buffer, access_index: &[Index]| {
                slices.get(buffer).map(|slice| (slice.buffer.clone(), slice.to_local_indices(access_index)))
            };
            return Ok(map_stmts(&nodes, &|stmt| remap_accesses(stmt, &remap)));
        }
    }
}

fn collect_multi_phase_loops(nodes: &[Node]) -> Vec<Var> {
    let mut vars = Vec::new();
    for node in nodes {
        if let Node::Uniform(header, bodies) = node {
            if let Stmt::Loop(x) = header
                && x.kind == LoopKind::Serial
                && collect_phases(&bodies[0]).len() > 1
            {
                vars.push(x.var.clone());
            }
            vars.extend(bodies.iter().flat_map(|body| collect_multi_phase_loops(body)));
        }
    }
    vars
}

fn find_replicated_axes(nodes: &[Node], temps: &BlockTemporaries) -> ReplicatedAxes {
    let is_private = |buffer: &Buffer| temps.get(buffer).is_some_and(|temp| temp.is_private);
    let mut replicated = ReplicatedAxes::default();
    for (buffer, temp) in temps.iter().filter(|(_, temp)| temp.is_private) {
        replicated.extend(
            (0..3)
                .filter(|axis| temp.uniform_axes.is_none_or(|uniform_axes| uniform_axes[*axis]))
                .map(|axis| (buffer.clone(), axis)),
        );
    }
    let phases: Vec<_> = collect_phases(nodes)
        .into_iter()
        .map(|phase| (phase.parallel_axes, find_read_buffers(&phase.stmts), find_written_buffers(&phase.stmts)))
        .collect();
    loop {
        let previous_count = replicated.len();
        for ((parallel_axes, reads, writes), axis) in
            phases.iter().flat_map(|phase| (0..3).map(move |axis| (phase, axis)))
        {
            let mut dependencies = reads.iter().filter(|buffer| is_private(buffer)).chain(writes);
            if parallel_axes[axis] || !dependencies.all(|buffer| replicated.contains(&(buffer.clone(), axis))) {
                let written =
                    writes.iter().filter(|buffer| temps.get(buffer).is_some_and(|temp| temp.uniform_axes.is_none()));
                written.for_each(|buffer| _ = replicated.remove(&(buffer.clone(), axis)));
            }
        }
        if replicated.len() == previous_count {
            return replicated;
        }
    }
}

fn guard_with_first_thread(phase: &Phase, threads: &ThreadBlock, replicated: &ReplicatedAxes) -> Phase {
    let written = find_written_buffers(&phase.stmts);
    let is_replicated =
        |axis: usize| !written.is_empty() && written.iter().all(|x| replicated.contains(&(x.clone(), axis)));
    let first_thread_conds = (0..3)
        .filter(|axis| !phase.parallel_axes[*axis] && !is_replicated(*axis))
        .map(|axis| threads.get_thread_index(axis).equals(0));
    Phase { stmts: wrap_in_guard(Cond::all(first_thread_conds), phase.stmts.clone()), ..*phase }
}

/// One thread's elements of a buffer.
struct ThreadSlice {
    buffer: Buffer,
    axes: Vec<SliceAxis>,
}

/// The mapping from a buffer's index to a thread's local index, along one axis.
#[derive(Default)]
struct SliceAxis {
    /// The thread-dependent part of every index.
    thread_offset: Index,
    /// The stride and extent of each subaxis that only `thread_offset` uses, outermost first.
    thread_subaxes: Vec<(i64, i64)>,
}

impl ThreadSlice {
    fn from_accesses(buffer: &Buffer, accesses: &[Access], threads: &ThreadBlock) -> ThreadSlice {
        let compute_axis = |(axis, extent): (usize, &Index)| {
            let indices: Vec<(&Index, &Constraints)> =
                accesses.iter().map(|x| (&x.indices[axis], x.context.ranges())).collect();
            SliceAxis::from_indices(&indices, threads)
                .map_or((SliceAxis::default(), extent.clone()), |(axis, count)| (axis, count.into()))
        };
        let (axes, shape) = buffer.shape().iter().enumerate().map(compute_axis).unzip();
        ThreadSlice { buffer: reshape_buffer(buffer, shape), axes }
    }

    /// Whether an element's indices trivially identify the thread along `axis` that owns it.
    fn identifies_thread(&self, threads: &ThreadBlock, axis: usize) -> bool {
        let thread_terms =
            self.axes.iter().filter(|axis| axis.has_separable_terms()).flat_map(|axis| axis.thread_offset.terms());
        let thread_terms: Vec<Index> = thread_terms.map(|term| term.clone().into()).collect();
        let evaluate_terms = |thread| {
            thread_terms.iter().map(|x| x.evaluate(&|var| (*var == threads.vars[axis]).then_some(thread))).collect()
        };
        (0..threads.extents[axis]).map(evaluate_terms).collect::<FxHashSet<Vec<_>>>().len() as i64
            == threads.extents[axis]
    }

    fn to_local_indices(&self, indices: &[Index]) -> Vec<Index> {
        indices.iter().zip(&self.axes).map(|(index, axis)| axis.to_local_index(index)).collect()
    }
}

impl SliceAxis {
    /// Returns the axis and its local extent, if all `indices` depend on the thread in the same way.
    fn from_indices(indices: &[(&Index, &Constraints)], threads: &ThreadBlock) -> Option<(SliceAxis, i64)> {
        let is_thread = |var: &Var| threads.vars.contains(var);
        let (first, ranges) = indices.first()?;
        let (thread_offset, _) =
            first.partition_terms(|term| Index::from(term.clone()).has_var_where(&mut |var| is_thread(var)));
        let has_same_offset =
            |(index, _): &(&Index, _)| !(*index - &thread_offset).has_var_where(&mut |var| is_thread(var));
        if thread_offset.is_const(0)
            || thread_offset.has_var_where(&mut |var| !is_thread(var))
            || !indices.iter().all(has_same_offset)
        {
            return None;
        }
        let to_subaxis = |term: &Term| {
            let range = ranges.compute_interval(&term.clone().into());
            (term.coefficient > 0 && range.min >= 0).then(|| (term.coefficient, range.max / term.coefficient + 1))
        };
        let mut subaxes: Vec<(i64, i64)> = thread_offset.terms().iter().filter_map(to_subaxis).collect();
        subaxes.sort_by(|a, b| b.cmp(a));
        let mut axis = SliceAxis { thread_offset, thread_subaxes: Vec::new() };
        for (stride, extent) in subaxes {
            let is_unused = |(index, constraints): &(&Index, &Constraints)| {
                constraints.simplify_index(&(axis.to_local_index(index) / stride % extent)).is_const(0)
            };
            if extent > 1 && indices.iter().all(is_unused) {
                axis.thread_subaxes.push((stride, extent));
            }
        }
        let max_index = |(index, constraints): &(&Index, &Constraints)| {
            let range = constraints.compute_interval(&constraints.simplify_index(&axis.to_local_index(index)));
            range.get_finite_max().filter(|_| range.min >= 0)
        };
        let max_index = indices.iter().map(max_index).collect::<Option<Vec<i64>>>()?.into_iter().max()?;
        Some((axis, max_index + 1))
    }

    /// Whether each term of `thread_offset` can be recovered from an index.
    fn has_separable_terms(&self) -> bool {
        let are_nested = self.thread_subaxes.windows(2).all(|pair| pair[0].0 % (pair[1].0 * pair[1].1) == 0);
        self.thread_subaxes.len() == self.thread_offset.terms().len() && are_nested
    }

    fn to_local_index(&self, index: &Index) -> Index {
        self.thread_subaxes.iter().fold(index - &self.thread_offset, |rest, (stride, extent)| {
            &rest / (stride * extent) * *stride + rest % *stride
        })
    }
}
