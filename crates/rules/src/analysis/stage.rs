//! The axes and loads of one stage, whether it is a tensor expression or a loop nest.

use tilery_ir::analysis::Accumulation;
use tilery_ir::te::descriptor::LoadIndex;
use tilery_ir::te::{Range, Tensor};
use tilery_ir::{Axis, AxisKind, BlockId, Buffer, Expr, Index, LoopKind, Stmt, Store, Var};

use super::Access;
use crate::cost::{count_operations, estimate_element_count};

#[derive(Clone)]
pub struct Stage {
    pub output: Buffer,
    pub spatial_axes: Vec<Range>,
    pub reduction_axes: Vec<Range>,
    /// What is stored. For a reduction, this loads the accumulator.
    pub value: Expr,
    /// Indexed by [`LoadIndex`], so without the load of the accumulator.
    pub(crate) loads: Vec<Access>,
}

impl Stage {
    pub(crate) fn from_tensor(tensor: &Tensor) -> Option<Stage> {
        let compute = tensor.as_compute()?;
        let to_range = |(var, extent): (&Var, &Index)| Range { var: var.clone(), extent: extent.clone() };
        let spatial_axes = compute.axes.iter().zip(tensor.shape()).map(to_range).collect();
        let (reduction_axes, value) = match &compute.reduction {
            Some(reduction) => {
                (reduction.axes.clone(), reduction.reducer.combine(&tensor.at(&compute.axes), &compute.body))
            }
            None => (Vec::new(), compute.body.clone()),
        };
        Some(Stage::new(tensor, spatial_axes, reduction_axes, value))
    }

    /// `None` unless `stmt` is one serial loop for each axis of a block that writes a whole buffer.
    pub fn from_statement(mut stmt: &Stmt) -> Option<(BlockId, Stage)> {
        let mut loops = Vec::new();
        while let Stmt::Loop(x) = stmt
            && let ([inner], LoopKind::Serial) = (&x.body[..], x.kind)
        {
            loops.push((Index::from(&x.var), &x.extent));
            stmt = inner;
        }
        let Stmt::Block(block) = stmt else { return None };
        let [Stmt::Store(store)] = &block.body[..] else { return None };
        let (spatial_axes, reduction_axes) = block.axes.split_at_checked(store.indices.len())?;
        let covers_dimension = |(axis, (index, extent)): (&Axis, (&Index, &Index))| {
            axis.kind == AxisKind::Spatial && index.as_var() == Some(&axis.var) && *extent == axis.extent
        };
        let is_stage = block.predicate.is_true()
            && block.axes.iter().map(|axis| (axis.binding.clone(), &axis.extent)).eq(loops)
            && spatial_axes.iter().zip(store.indices.iter().zip(store.buffer.shape())).all(covers_dimension)
            && reduction_axes.iter().all(|axis| axis.kind == AxisKind::Reduce)
            && block.init.is_empty() == reduction_axes.is_empty();
        let [spatial_axes, reduction_axes] = [spatial_axes, reduction_axes]
            .map(|axes| axes.iter().map(|axis| Range { var: axis.var.clone(), extent: axis.extent.clone() }).collect());
        is_stage
            .then(|| (block.id.clone(), Stage::new(&store.buffer, spatial_axes, reduction_axes, store.value.clone())))
    }

    fn new(output: &Buffer, spatial_axes: Vec<Range>, reduction_axes: Vec<Range>, value: Expr) -> Stage {
        let mut loads = Access::collect_loads(&value);
        loads.retain(|load| load.buffer != *output);
        Stage { output: output.clone(), spatial_axes, reduction_axes, value, loads }
    }

    pub fn is_reduction(&self) -> bool {
        !self.reduction_axes.is_empty()
    }

    /// Whether it is a reduction whose partial results threads can combine with one built-in operator.
    pub(crate) fn has_builtin_reducer(&self) -> bool {
        let indices = self.spatial_axes.iter().map(|axis| (&axis.var).into()).collect();
        Accumulation::from_store(&Store { buffer: self.output.clone(), indices, value: self.value.clone() }).is_some()
    }

    pub(crate) fn is_consumer_of(&self, producer: &Stage) -> bool {
        self.find_load(&producer.output).is_some()
    }

    pub(crate) fn find_load(&self, buffer: &Buffer) -> Option<LoadIndex> {
        self.loads.iter().position(|load| load.buffer == *buffer)
    }

    /// The load that depends on the most axes, and then has the largest buffer.
    pub(crate) fn find_main_load(&self) -> Option<&Access> {
        self.loads.iter().max_by_key(|load| load.rank_importance(self.iterate_axes().map(|axis| &axis.var)))
    }

    /// The operations of the whole stage, if they outnumber its loads and stores, and otherwise those.
    pub(crate) fn estimate_operation_count(&self) -> f64 {
        let per_element = count_operations(&self.value).max((self.loads.len() + 1) as f64);
        estimate_element_count(self.iterate_axes().map(|axis| &axis.extent)) * per_element
    }

    fn iterate_axes(&self) -> impl Iterator<Item = &Range> {
        self.spatial_axes.iter().chain(&self.reduction_axes)
    }
}
