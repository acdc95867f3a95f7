//! Steps that change where and how a temporary buffer is stored.

use std::rc::Rc;

use tilery_ir::analysis::{
    Access, AccessKind, MustWriteSet, StatementContext, collect_accesses, collect_written_buffers,
    has_positive_divisors, may_precede,
};
use tilery_ir::{
    Axis, AxisKind, Block, BlockId, Buffer, Constraints, Expr, Index, Scope, Stmt, Store, StrideAlignment, Var,
};

use super::loops::{MAX_FACTOR, remove_proved_conjuncts};
use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::query::collect_block_inputs;
use crate::trace::args;
use crate::tree::{self, Path, Substitution, build_lookup};
use crate::{Result, Schedule};

/// A buffer, by its index among those that a block reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferIndex {
    Read(usize),
    Write(usize),
}

/// New indices as a function of the old ones, and of sizes.
#[derive(Clone, Debug)]
pub struct IndexMap {
    pub(crate) from: Vec<Var>,
    pub(crate) to: Vec<Index>,
}

impl IndexMap {
    pub fn new(rank: usize, map: impl FnOnce(&[Index]) -> Vec<Index>) -> IndexMap {
        let from: Vec<Var> = (0..rank).map(|axis| Var::new(&format!("i{axis}"))).collect();
        IndexMap { to: map(&from.iter().map(Index::from).collect::<Vec<_>>()), from }
    }

    fn apply(&self, indices: &[Index]) -> Vec<Index> {
        let values: Substitution = self.from.iter().cloned().zip(indices.iter().cloned()).collect();
        self.to.iter().map(|index| index.substitute(&build_lookup(&values))).collect()
    }
}

impl BufferIndex {
    /// The path of the block, and the buffer.
    pub(super) fn find_buffer(self, candidate: &CandidateFunc, block: &BlockId) -> Result<(Path, Buffer)> {
        let (path, block) = candidate.find_block(block)?;
        let (buffer_index, buffers, verb) = match self {
            BufferIndex::Read(buffer_index) => {
                (buffer_index, collect_block_inputs(&candidate.get_stmt(&path)), "reads")
            }
            BufferIndex::Write(buffer_index) => {
                (buffer_index, collect_written_buffers(&candidate.get_stmt(&path)), "writes")
            }
        };
        let names: Vec<&str> = buffers.iter().map(Buffer::name).collect();
        match buffers.get(buffer_index) {
            Some(buffer) => Ok((path, buffer.clone())),
            None => bail!(InvalidArgument, "block {} {verb} {names:?}, so it has no buffer {buffer_index}", block.name),
        }
    }

    fn find_temp(self, candidate: &CandidateFunc, block: &BlockId) -> Result<Buffer> {
        let (_, buffer) = self.find_buffer(candidate, block)?;
        if !candidate.func.temps.contains(&buffer) {
            bail!(
                OutputBlock,
                "the caller stores the parameter {}; stage it with cache_read or cache_write",
                buffer.name()
            );
        }
        Ok(buffer)
    }
}

impl Schedule {
    /// Moves the temporary that is a block's `write_index`th output to another scope.
    pub fn set_scope(&mut self, block: &BlockId, write_index: usize, scope: Scope) -> Result<()> {
        self.apply_primitive("set_scope", args![block, write_index, scope], |candidate| {
            let old = BufferIndex::Write(write_index).find_temp(candidate, block)?;
            let new =
                Buffer::with_storage(old.name(), old.dtype(), old.shape().to_vec(), scope, old.alignments().to_vec());
            redeclare_buffer(candidate, &old, new, &<[Index]>::to_vec);
            Ok(())
        })
    }

    /// Pads a temporary so that the stride of `axis`, in elements, is `offset` more than a multiple of `factor`.
    pub fn storage_align(
        &mut self,
        block: &BlockId,
        write_index: usize,
        axis: i64,
        factor: i64,
        offset: i64,
    ) -> Result<()> {
        self.apply_primitive("storage_align", args![block, write_index, axis, factor, offset], |candidate| {
            let old = BufferIndex::Write(write_index).find_temp(candidate, block)?;
            let rank = old.rank() as i64;
            if !(-rank..rank).contains(&axis) {
                bail!(InvalidArgument, "{old:?} has no axis {axis}");
            }
            if !(1..=MAX_FACTOR).contains(&factor) || !(0..factor).contains(&offset) {
                bail!(
                    InvalidArgument,
                    "the factor must lie between 1 and {MAX_FACTOR}, and the offset from 0 up to it"
                );
            }
            let axis = axis.rem_euclid(rank) as usize;
            let others = old.alignments().iter().copied().filter(|alignment| alignment.axis != axis);
            let alignments = others.chain([StrideAlignment { axis, factor, offset }]).collect();
            let new = Buffer::with_storage(old.name(), old.dtype(), old.shape().to_vec(), old.scope(), alignments);
            redeclare_buffer(candidate, &old, new, &<[Index]>::to_vec);
            Ok(())
        })
    }

    /// Stores each element of a temporary at the indices that `map` gives. The new shape is the smallest that holds
    /// them. With a `pad_value`, a new block named with `_pad` first fills the padding.
    pub fn transform_layout(
        &mut self,
        block: &BlockId,
        buffer: BufferIndex,
        map: &IndexMap,
        pad_value: Option<f64>,
    ) -> Result<()> {
        self.apply_primitive("transform_layout", args![block, buffer, map, pad_value], |candidate| {
            let old = buffer.find_temp(candidate, block)?;
            let image = build_image_access(candidate, &old, map)?;
            let mut shape = Vec::new();
            for index in &image.indices {
                let last = image
                    .context
                    .ranges()
                    .compute_upper_bound(index, &map.from)
                    .filter(|bound| has_positive_divisors(bound, &Constraints::default()));
                match last.filter(|_| image.context.ranges().can_prove_non_negative(index)) {
                    Some(last) => shape.push(Constraints::default().simplify_index(&(last + 1).clamp_min(0))),
                    None => bail!(InvalidArgument, "the new index {index} may be negative, or has no bound"),
                }
            }
            let new = Buffer::with_storage(old.name(), old.dtype(), shape, old.scope(), Vec::new());
            if new.count_elements().has_var_where(&mut |var| !var.is_size()) {
                bail!(InvalidArgument, "the new shape {:?} is too large", new.shape());
            }
            if may_precede(&image, &image, 0) {
                bail!(Dependence, "the map may send two elements of {} to the same indices", old.name());
            }
            let first_use =
                collect_accesses(&candidate.func, &[], std::slice::from_ref(&old)).first().map(|access| access.path[0]);
            redeclare_buffer(candidate, &old, new.clone(), &|indices| map.apply(indices));
            if let (Some(value), Some(stmt_index)) = (pad_value, first_use) {
                candidate.insert_before(&[stmt_index], build_padding_nest(&new, &image, value));
            }
            Ok(())
        })
    }
}

fn redeclare_buffer(candidate: &mut CandidateFunc, old: &Buffer, new: Buffer, map: &impl Fn(&[Index]) -> Vec<Index>) {
    candidate.func.body =
        candidate.func.body.iter().map(|stmt| tree::redirect_accesses(stmt, old, &new, map)).collect();
    candidate.func.temps.iter_mut().filter(|temp| *temp == old).for_each(|temp| *temp = new.clone());
}

/// A write of each element of `buffer` at its new indices.
fn build_image_access(candidate: &CandidateFunc, buffer: &Buffer, map: &IndexMap) -> Result<Access> {
    if map.from.len() != buffer.rank() {
        bail!(InvalidArgument, "the map takes {} indices, but the buffer is {buffer:?}", map.from.len());
    }
    let context = StatementContext::from_loops(map.from.iter().zip(buffer.shape()));
    let is_foreign = |var: &Var| !map.from.contains(var) && !candidate.func.sizes.contains(var);
    if let Some(index) = map.to.iter().find(|new_index| {
        new_index.has_var_where(&mut |var| is_foreign(var)) || !has_positive_divisors(new_index, context.ranges())
    }) {
        bail!(
            InvalidArgument,
            "the new index {index} may use only the old indices and sizes, and never divide by zero"
        );
    }
    let (buffer, indices) = (buffer.clone(), map.to.iter().map(|index| context.resolve_index(index)).collect());
    Ok(Access { buffer, indices, kind: AccessKind::Write, context: Rc::new(context), path: Vec::new() })
}

/// A nest that stores `value` in the elements outside `image`, if there can be any.
fn build_padding_nest(buffer: &Buffer, image: &Access, value: f64) -> Vec<Stmt> {
    let loop_vars: Vec<Var> = (0..buffer.rank()).map(|axis| Var::new(&format!("ax{axis}"))).collect();
    let grid = || loop_vars.iter().zip(buffer.shape());
    let is_data = MustWriteSet::from_access(image, 0)
        .build_membership_cond(&loop_vars.iter().map(Index::from).collect::<Vec<_>>());
    let predicate = !remove_proved_conjuncts(&is_data, StatementContext::from_loops(grid()).ranges());
    if predicate.is_false() {
        return Vec::new();
    }
    let axis = |(loop_var, extent): (&Var, &Index)| {
        let var = Var::new(&format!("v{}", loop_var.name()));
        Axis { var, kind: AxisKind::Spatial, extent: extent.clone(), binding: loop_var.into() }
    };
    let axes: Vec<Axis> = grid().map(axis).collect();
    let indices = axes.iter().map(|axis| (&axis.var).into()).collect();
    let store = Store { buffer: buffer.clone(), indices, value: Expr::number(buffer.dtype(), value) };
    let block = Block::new(&format!("{}_pad", buffer.name()), axes, Vec::new(), vec![store.into()]);
    tree::build_loop_nest(
        grid().map(|(var, extent)| tree::build_serial_loop(var, extent)),
        vec![Block { predicate, ..block }.into()],
    )
}
