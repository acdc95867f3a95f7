//! Steps that eliminate a temporary buffer.

use tilery_ir::analysis::{Access, collect_accesses, collect_read_buffers};
use tilery_ir::{Axis, AxisKind, Block, BlockId, Buffer, Cond, If, Index, Stmt, Store, Var};

use super::loops::remove_proved_conjuncts;
use super::region::solve_for_loop_var;
use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::legality::{self, CanonicalNest, build_canonical_nest};
use crate::trace::args;
use crate::tree::{self, Substitution, as_block, build_lookup};
use crate::{Result, Schedule};

impl Schedule {
    /// Replaces each read of a block's output by the block's expression, and removes the block.
    pub fn compute_inline(&mut self, block: &BlockId) -> Result<()> {
        self.apply_primitive("compute_inline", args![block], |candidate| {
            let (path, block) = candidate.find_block(block)?;
            let elementwise = ElementwiseStore::from_block(&block)?;
            let buffer = &elementwise.store.buffer;
            check_removable(candidate, buffer, &path, &block.name)?;
            let canonical = build_canonical_nest(&block);
            let element: Vec<Var> = buffer.shape().iter().map(|_| Var::new("element")).collect();
            let element_indices: Vec<Index> = element.iter().map(Index::from).collect();
            let Some(write) = canonical.output_accesses.last() else {
                bail!(UnsupportedForm, "block {} never writes", block.name)
            };
            let value = elementwise.store.value.substitute(&build_lookup(&invert_access(
                &block,
                &canonical,
                write,
                &element_indices,
            )?));
            if tree::has_free_value(&value, &[&candidate.func.sizes[..], &element].concat()) {
                bail!(UnsupportedForm, "block {} uses values from around it other than through its axes", block.name);
            }
            let mut inline = |read: &Buffer, indices: &[Index]| {
                let values: Substitution = element.iter().cloned().zip(indices.iter().cloned()).collect();
                (read == buffer).then(|| value.with_renamed_binders().substitute(&build_lookup(&values)))
            };
            let mut inlined = candidate.func.clone();
            for stmt in inlined.body.iter_mut().filter(|stmt| collect_read_buffers(stmt).contains(buffer)) {
                *stmt = tree::remove_declared_regions(&stmt.map_exprs(&mut |expr| expr.map_loads(&mut inline)));
            }
            legality::check_inlining(&candidate.func, &inlined, &path, buffer)?;
            candidate.func = inlined;
            tree::remove_stmt(&mut candidate.func, &path);
            candidate.remove_temp(buffer);
            Ok(())
        })
    }

    /// Folds a block into the producer of a temporary that it alone reads, and removes both it and the temporary.
    pub fn reverse_compute_inline(&mut self, block: &BlockId) -> Result<()> {
        self.apply_primitive("reverse_compute_inline", args![block], |candidate| {
            let (path, consumer) = candidate.find_block(block)?;
            let elementwise = ElementwiseStore::from_block(&consumer)?;
            let mut sources =
                collect_accesses(&candidate.func, &[], &collect_read_buffers(&elementwise.store.clone().into()));
            sources.retain(|access| access.is_write() && access.path < path);
            let name = &consumer.name;
            let Some(source) = sources.last() else { bail!(UnsupportedForm, "block {name} has no producer") };
            let (buffer, producer_path) = (&source.buffer, tree::find_scope_path(&candidate.func, &source.path));
            if producer_path.is_empty()
                || tree::find_scope_path(&candidate.func, producer_path)
                    != tree::find_scope_path(&candidate.func, &path)
            {
                bail!(DifferentScope, "the producer of {} is not a block in the scope of block {name}", buffer.name());
            }
            let producer = as_block(&candidate.get_stmt(producer_path)).expect("a scope is a block").clone();
            let produced = ElementwiseStore::from_block(&producer)?;
            check_removable(candidate, buffer, producer_path, &producer.name)?;
            let buffer_accesses = collect_accesses(&candidate.func, &[], std::slice::from_ref(buffer));
            if buffer_accesses.iter().any(|access| access.is_read() && !access.path.starts_with(&path)) {
                bail!(UnsupportedForm, "block {name} is not the only consumer of {}", buffer.name());
            }
            let (point, guard) = find_consumer_point(candidate, &consumer, &producer, producer_path, &produced.store)?;

            // The consumer first moves into the producer, directly after its store.
            let bound = |axis: &Axis| Axis {
                binding: Index::from(&axis.var).substitute(&build_lookup(&point)),
                ..axis.clone()
            };
            let axes = consumer.axes.iter().map(bound).collect();
            let moved = Block { axes, predicate: produced.guard.clone() & guard, ..Block::clone(&consumer) };
            let mut body = tree::add_guard(&[produced.store.clone().into()], &produced.guard);
            body.push(moved.clone().into());
            candidate.replace_stmt(producer_path, vec![Block { body, ..Block::clone(&producer) }.into()]);
            let new = tree::get_child_path(producer_path, 1);
            legality::check_move(&candidate.func, &path, &new, &new, &build_canonical_nest(&consumer))?;

            let value = elementwise.store.value.substitute(&build_lookup(&point));
            let value =
                value.map_loads(&mut |read, _| (read == buffer).then(|| produced.store.value.with_renamed_binders()));
            let indices =
                elementwise.store.indices.iter().map(|index| index.substitute(&build_lookup(&point))).collect();
            let mut store = Stmt::from(Store { buffer: elementwise.store.buffer.clone(), indices, value });
            let guard = moved.predicate & elementwise.guard.substitute(&build_lookup(&point));
            if !guard.is_true() {
                store = If { cond: guard.into(), then: vec![store], otherwise: Vec::new() }.into();
            }
            let fused = Block { body: vec![store], reads: None, writes: None, ..Block::clone(&producer) };
            candidate.replace_stmt(producer_path, vec![fused.into()]);
            tree::remove_stmt(&mut candidate.func, &path);
            candidate.remove_temp(buffer);
            Ok(())
        })
    }
}

/// A block that stores one value at each point, where `guard` holds.
struct ElementwiseStore {
    store: Store,
    guard: Cond,
}

impl ElementwiseStore {
    fn from_block(block: &Block) -> Result<ElementwiseStore> {
        let is_elementwise = block.init.is_empty() && block.axes.iter().all(|axis| axis.kind == AxisKind::Spatial);
        match tree::match_single_store(&block.body) {
            Some((store, guard)) if is_elementwise => Ok(ElementwiseStore { store, guard }),
            _ => {
                let message = format!("block {} must have only spatial axes, and one store", block.name);
                Err(crate::ErrorKind::UnsupportedForm.with_message(message).with_location(&block.id))
            }
        }
    }
}

/// Checks that `buffer` is a temporary that only the block at `path` writes, without reading it.
fn check_removable(candidate: &CandidateFunc, buffer: &Buffer, path: &[usize], name: &str) -> Result<()> {
    if !candidate.func.temps.contains(buffer) {
        bail!(OutputBlock, "block {name} writes the parameter {}, which cannot be removed", buffer.name());
    }
    let buffer_accesses = collect_accesses(&candidate.func, &[], std::slice::from_ref(buffer));
    if buffer_accesses.iter().any(|access| access.is_write() != access.path.starts_with(path)) {
        bail!(NotCompactDataflow, "block {name} must be the only writer of {}, and not read it", buffer.name());
    }
    Ok(())
}

/// The one point of `block` at which `access` can refer to the element at `indices`.
fn invert_access(block: &Block, canonical: &CanonicalNest, access: &Access, indices: &[Index]) -> Result<Substitution> {
    let value =
        |axis: &Axis, loop_var: &Var| match access.indices.iter().position(|index| index.as_var() == Some(loop_var)) {
            Some(dimension) => Some(indices[dimension].clone()),
            None if axis.extent.is_const(1) => Some(Index::ZERO),
            None => {
                let [round_trip_value, _] = solve_for_loop_var(loop_var, access, &access.indices)?;
                let is_inverse = access.context.constraints().can_prove_equal(&round_trip_value, &loop_var.into());
                solve_for_loop_var(loop_var, access, indices).filter(|_| is_inverse).map(|[value, _]| value)
            }
        };
    let point = block
        .axes
        .iter()
        .zip(&canonical.loop_vars)
        .map(|(axis, axis_loop_var)| Some((axis.var.clone(), value(axis, axis_loop_var)?)));
    match point.collect() {
        Some(point) => Ok(point),
        None => bail!(
            UnsupportedForm,
            "an element of {} does not tell the axes of block {}",
            access.buffer.name(),
            block.name
        ),
    }
}

/// The point of `consumer` that reads what `store` writes, in the producer's axes, and when there is one.
fn find_consumer_point(
    candidate: &CandidateFunc,
    consumer: &Block,
    producer: &Block,
    producer_path: &[usize],
    store: &Store,
) -> Result<(Substitution, Cond)> {
    let canonical = build_canonical_nest(consumer);
    let reads = canonical.collect_accesses(std::slice::from_ref(&store.buffer));
    let is_direct =
        |read: &Access| read.context.iter_vars.len() == consumer.axes.len() && read.indices == reads[0].indices;
    let Some(read) = reads.first().filter(|_| reads.iter().all(is_direct)) else {
        bail!(
            UnsupportedForm,
            "block {} must read {} at a single, data-independent index",
            consumer.name,
            store.buffer.name()
        )
    };
    let point = invert_access(consumer, &canonical, read, &store.indices)?;
    let substitution: Substitution =
        canonical.loop_vars.iter().cloned().zip(point.iter().map(|(_, point_value)| point_value.clone())).collect();
    let in_domain = consumer.axes.iter().zip(&point).map(|(axis, (_, value))| value.is_in_range(&axis.extent));
    let is_same_element =
        read.indices.iter().zip(&store.indices).map(|(x, y)| x.substitute(&build_lookup(&substitution)).equals(y));
    let mut constraints = candidate.compute_context(producer_path).constraints().clone();
    producer.axes.iter().for_each(|axis| constraints.bind_var(&axis.var, &axis.extent));
    let guard = remove_proved_conjuncts(&Cond::all(in_domain.chain(is_same_element)), &constraints);
    Ok((point, guard))
}
