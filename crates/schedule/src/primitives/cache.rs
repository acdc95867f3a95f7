//! Steps that stage a block's input or output in a new buffer.

use tilery_ir::analysis::{
    Access, BoundingInterval, MustWriteSet, StatementContext, are_reads_covered, build_min, collect_accesses,
    has_positive_divisors, may_precede,
};
use tilery_ir::{Axis, AxisKind, Block, BlockId, Buffer, Cond, Index, Scope, Stmt, Store, Var};

use super::layout::BufferIndex;
use super::loops::remove_proved_conjuncts;
use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::trace::args;
use crate::tree::{self, Path};
use crate::{Result, Schedule, legality};

impl Schedule {
    /// Makes a block read its `read_index`th input from a copy. Returns the block that makes the copy, which is placed
    /// as far out as the input's writers allow.
    pub fn cache_read(&mut self, block: &BlockId, read_index: usize, scope: Scope) -> Result<BlockId> {
        self.apply_primitive("cache_read", args![block, read_index, scope], |candidate| {
            let staging = CacheStage::new(candidate, block, BufferIndex::Read(read_index), scope)?;
            let is_unchanged = |inner_accesses: &[Access], depth| {
                let reads =
                    || inner_accesses.iter().filter(|access| staging.is_block_access(access) && access.is_read());
                !inner_accesses
                    .iter()
                    .any(|other| other.is_write() && reads().any(|read| may_precede(other, read, depth)))
            };
            let Some((anchor_path, inner_accesses)) = staging.find_outermost_anchor(candidate, is_unchanged) else {
                bail!(Dependence, "the block may read elements of {} that it wrote itself", staging.buffer.name())
            };
            let reads: Vec<Access> = inner_accesses
                .into_iter()
                .filter(|candidate_access| staging.is_block_access(candidate_access) && candidate_access.is_read())
                .collect();
            let mut load =
                |read: &Buffer, indices: &[Index]| (*read == staging.buffer).then(|| staging.cache.at(indices));
            let reader = candidate.get_stmt(&staging.path).map_exprs(&mut |expr| expr.map_loads(&mut load));
            candidate.replace_stmt(&staging.path, vec![tree::remove_declared_regions(&reader)]);
            candidate.func.temps.push(staging.cache.clone());
            staging.insert_copy_in(candidate, &anchor_path, &reads, staging.cache.name())
        })
    }

    /// Makes a block write its `write_index`th output to a new buffer. Returns the block that copies it back, which is
    /// placed as far out as the output's other users allow. If the block updates existing values, a block named with
    /// `_load` first copies those in.
    pub fn cache_write(&mut self, block: &BlockId, write_index: usize, scope: Scope) -> Result<BlockId> {
        self.apply_primitive("cache_write", args![block, write_index, scope], |candidate| {
            let staging = CacheStage::new(candidate, block, BufferIndex::Write(write_index), scope)?;
            let (buffer, cache) = (&staging.buffer, &staging.cache);
            let is_only_accessor =
                |inner_accesses: &[Access], _| inner_accesses.iter().all(|access| staging.is_block_access(access));
            let (anchor_path, inner_accesses) =
                staging.find_outermost_anchor(candidate, is_only_accessor).expect("a block is alone within itself");
            let context = candidate.compute_context(&anchor_path);
            let [mut reads, mut writes] = [inner_accesses.clone(), inner_accesses.clone()];
            reads.retain(Access::is_read);
            writes.retain(Access::is_write);
            let depth = context.iter_vars.len();
            let reads_own_writes = reads.iter().any(|read| writes.iter().any(|write| may_precede(write, read, depth)));
            let mut writer =
                tree::redirect_accesses(&candidate.get_stmt(&staging.path), buffer, cache, &<[Index]>::to_vec);
            if !reads_own_writes {
                writer = writer.map_exprs(&mut |expr| {
                    expr.map_loads(&mut |read, indices| (read == cache).then(|| buffer.at(indices)))
                });
            }
            let (id, nest) = build_copy_nest(cache.name(), &context, &writes, [buffer, cache], true);
            candidate.replace_stmt(&staging.path, vec![writer]);
            candidate.insert_after(&anchor_path, nest);
            candidate.func.temps.push(cache.clone());
            legality::check_copy_out(&candidate.func, &anchor_path, cache)?;
            if reads_own_writes && !are_reads_covered(&inner_accesses, &inner_accesses, depth) {
                staging.insert_copy_in(candidate, &anchor_path, &reads, &format!("{}_load", cache.name()))?;
            }
            Ok(id)
        })
    }
}

/// A block, one of its buffers, and the cache buffer that replaces it.
struct CacheStage {
    path: Path,
    buffer: Buffer,
    cache: Buffer,
}

impl CacheStage {
    fn new(candidate: &CandidateFunc, block: &BlockId, buffer_index: BufferIndex, scope: Scope) -> Result<CacheStage> {
        let (path, buffer) = buffer_index.find_buffer(candidate, block)?;
        let mut name = format!("{}_{scope}", buffer.name());
        while candidate.func.params.iter().chain(&candidate.func.temps).any(|other| other.name() == name) {
            name.push('_');
        }
        let cache = Buffer::with_storage(&name, buffer.dtype(), buffer.shape().to_vec(), scope, Vec::new());
        Ok(CacheStage { path, buffer, cache })
    }

    fn is_block_access(&self, access: &Access) -> bool {
        access.path.starts_with(&self.path)
    }

    /// Fills the cache before the statement at `anchor_path`. Copying the bounding box is simplest, but a temporary may
    /// not be initialized over all of it.
    fn insert_copy_in(
        &self,
        candidate: &mut CandidateFunc,
        anchor_path: &[usize],
        reads: &[Access],
        name: &str,
    ) -> Result<BlockId> {
        let mut attempt = |is_exact: bool| -> Result<BlockId> {
            let (id, nest) = build_copy_nest(
                name,
                &candidate.compute_context(anchor_path),
                reads,
                [&self.cache, &self.buffer],
                is_exact,
            );
            let mut with_copy = candidate.func.clone();
            tree::splice_stmts(
                &mut with_copy.body,
                anchor_path,
                [nest, vec![candidate.get_stmt(anchor_path)]].concat(),
            );
            legality::check_copy_in(&with_copy, anchor_path, &self.buffer, &self.cache)?;
            candidate.func = with_copy;
            Ok(id)
        };
        attempt(false).or_else(|_| attempt(true))
    }

    /// The outermost statement of the scope that holds the block and whose accesses to the buffer satisfy `predicate`,
    /// which also receives the number of iteration variables around it.
    fn find_outermost_anchor(
        &self,
        candidate: &CandidateFunc,
        predicate: impl Fn(&[Access], usize) -> bool,
    ) -> Option<(Path, Vec<Access>)> {
        (tree::find_scope_path(&candidate.func, &self.path).len()..self.path.len()).find_map(|depth| {
            let anchor_path = &self.path[..=depth];
            let mut inner_accesses =
                collect_accesses(&candidate.func, &self.path[..depth], std::slice::from_ref(&self.buffer));
            inner_accesses.retain(|access| access.path.starts_with(anchor_path));
            predicate(&inner_accesses, candidate.compute_context(anchor_path).iter_vars.len())
                .then(|| (anchor_path.to_vec(), inner_accesses))
        })
    }
}

/// A nest for `context` that copies the bounding box of `accesses`, or if `is_exact` only the accessed elements.
fn build_copy_nest(
    name: &str,
    context: &StatementContext,
    accesses: &[Access],
    [to, from]: [&Buffer; 2],
    is_exact: bool,
) -> (BlockId, Vec<Stmt>) {
    let depth = context.iter_vars.len();
    let (mut constraints, mut loops, mut axes) = (context.constraints().clone(), Vec::new(), Vec::new());
    for (dimension, size) in to.shape().iter().enumerate() {
        let compute_bounds = |source_access: &Access| {
            BoundingInterval::from_index(
                &source_access.indices[dimension],
                &source_access.context,
                &source_access.context.get_vars_from_depth(depth),
            )
        };
        let intervals: Option<Vec<BoundingInterval>> = accesses.iter().map(compute_bounds).collect();
        let bounds = intervals.and_then(|intervals| BoundingInterval::from_union(&intervals, context.constraints()));
        let (first, count) = match bounds.filter(|bounds| {
            has_positive_divisors(&bounds.min, &constraints) && has_positive_divisors(&bounds.max, &constraints)
        }) {
            Some(bounds) => {
                let bounds = BoundingInterval {
                    min: bounds.min.as_const().map_or(bounds.min.clone(), |min| min.max(0).into()),
                    ..bounds
                };
                (
                    bounds.min.clone(),
                    build_min(
                        [bounds.compute_extent_limits(), vec![size - &bounds.min]].concat(),
                        context.constraints(),
                    ),
                )
            }
            None => (Index::ZERO, size.clone()),
        };
        let loop_var = Var::new(&format!("ax{dimension}"));
        constraints.bind_var(&loop_var, &count);
        loops.push(tree::build_serial_loop(&loop_var, &count));
        let var = Var::new(&format!("v{dimension}"));
        axes.push(Axis { var, kind: AxisKind::Spatial, extent: size.clone(), binding: first + loop_var });
    }
    let bindings: Vec<Index> = axes.iter().map(|axis| axis.binding.clone()).collect();
    let mut predicate =
        remove_proved_conjuncts(&Cond::all(bindings.iter().map(|binding| binding.greater_equal(0))), &constraints);
    if is_exact {
        let sets = accesses.iter().map(|access| {
            remove_proved_conjuncts(
                &MustWriteSet::from_access(access, depth).build_membership_cond(&bindings),
                &constraints,
            )
        });
        predicate = predicate & Cond::any(sets);
    }
    let indices: Vec<Index> = axes.iter().map(|axis| (&axis.var).into()).collect();
    let store = Store { buffer: to.clone(), value: from.at(&indices), indices };
    let block = Block { predicate, ..Block::new(name, axes, Vec::new(), vec![store.into()]) };
    (block.id.clone(), tree::build_loop_nest(loops.into_iter(), vec![block.into()]))
}
