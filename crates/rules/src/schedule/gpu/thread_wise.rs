//! Kernels in which each thread has outputs of its own: elementwise stages, transpositions, stencils and transforms.

use tilery_ir::te::Range;
use tilery_ir::{Index, Scope, Var};
use tilery_schedule::Result;

use super::{GpuScheduler, count_elements};
use crate::analysis::Access;
use crate::cost::estimate_gpu_extent;
use crate::cost::gpu::{
    BLOCK_THREAD_COUNT, LOADS_IN_FLIGHT, MAX_UNROLLED_STENCIL_EXTENT, MIN_ELEMENTS_PER_THREAD, MIN_VECTORIZED_OUTPUTS,
    TRANSPOSE_THREAD_ROWS, VECTOR_BYTES, WARP_SIZE, get_latency_hiding_thread_count,
};
use crate::schedule::group::{FusionGroup, StageBlock};
use crate::schedule::loops::{LoopNest, get_inner_loops, reorder_loops};

fn is_worth_vectorizing(axes: &[Range]) -> bool {
    count_elements(axes).as_const().is_none_or(|count| count >= MIN_VECTORIZED_OUTPUTS)
}

/// How many elements fill the widest access to the inputs and outputs of `stages`, at most eight.
pub fn select_vector_length(stages: &[&StageBlock]) -> i64 {
    let loaded = stages.iter().filter_map(|stage| Some(&stage.find_main_load()?.buffer));
    let inputs = loaded.filter(|buffer| stages.iter().all(|stage| stage.output != **buffer));
    let outputs = stages.iter().filter(|stage| !stages.iter().any(|other| other.is_consumer_of(stage)));
    let element_bytes = inputs.chain(outputs.map(|stage| &stage.output)).map(|x| x.dtype().byte_width() as i64).max();
    (VECTOR_BYTES / element_bytes.unwrap_or(4)).min(8)
}

impl GpuScheduler<'_> {
    pub(super) fn schedule_elementwise(&mut self, stage: &StageBlock) -> Result<Vec<Var>> {
        if let Some((load, axis)) = find_transposed_load(stage) {
            return self.schedule_transposition(stage, load, axis);
        }
        let vector_length = if is_worth_vectorizing(&stage.spatial_axes) { select_vector_length(&[stage]) } else { 1 };
        let [block, thread, lane] = self.distribute_outputs(stage, BLOCK_THREAD_COUNT, vector_length)?;
        self.bind_thread_x(&thread);
        self.s.vectorize(&lane)?;
        Ok(vec![block])
    }

    /// The outputs of a split in one launch, with as many thread blocks as the largest needs.
    pub(super) fn schedule_independent_stages(&mut self, stages: &[&StageBlock]) -> Result<Vec<Var>> {
        let vector_length = select_vector_length(stages);
        let block_count = stages.iter().fold(Index::ZERO, |block_count, stage| {
            block_count.clamp_min(count_elements(&stage.spatial_axes).div_ceil(BLOCK_THREAD_COUNT * vector_length))
        });
        let mut nests = Vec::new();
        for stage in stages {
            let fused = self.fuse_to_one_loop(stage, &self.s.get_loops(&stage.block)?)?;
            let extents = [block_count.clone(), BLOCK_THREAD_COUNT.into(), vector_length.into()];
            let mut nest = self.s.split(&fused, &extents.map(Some))?;
            self.s.vectorize(&nest.remove(2))?;
            nests.push(nest);
        }
        let mut nest = self.merge_nests(nests)?;
        self.bind_thread_x(&nest.remove(1));
        Ok(nest)
    }

    /// Returns the loops over thread blocks, threads and vector lanes.
    fn distribute_outputs(&mut self, stage: &StageBlock, thread_count: i64, vector_length: i64) -> Result<[Var; 3]> {
        let loops = self.s.get_loops(&stage.block)?;
        let fused = self.fuse_to_one_loop(stage, &loops[..stage.spatial_axes.len()])?;
        self.split_loop(&fused, [None, Some(thread_count), Some(vector_length)])
    }

    /// Copies square tiles to shared memory along `axis`, where `load` is contiguous, and stores them along the last.
    fn schedule_transposition(&mut self, stage: &StageBlock, load: &Access, axis: usize) -> Result<Vec<Var>> {
        const STEP_COUNT: i64 = WARP_SIZE / TRANSPOSE_THREAD_ROWS;
        let mut block_loops = self.s.get_loops(&stage.block)?;
        let (columns, rows) = (block_loops.remove(block_loops.len() - 1), block_loops.remove(axis));
        let [row_tile, step, y] = self.split_loop(&rows, [None, Some(STEP_COUNT), Some(TRANSPOSE_THREAD_ROWS)])?;
        let [column_tile, x] = self.split_loop(&columns, [None, Some(WARP_SIZE)])?;
        block_loops.extend([row_tile, column_tile.clone()]);
        reorder_loops(&mut self.s, block_loops.iter().chain([&y, &x, &step]))?;
        self.s.unroll(&step)?;
        self.bind_thread_y(&y);
        self.bind_thread_x(&x);

        let read_index = self.s.reads(&stage.block)?.iter().position(|input| *input == load.buffer);
        let copy = self.s.cache_read(&stage.block, read_index.unwrap_or_default(), Scope::Shared)?;
        self.s.compute_at(&copy, &column_tile, true)?;
        let [strided_axis, contiguous_axis] = [stage.spatial_axes.len() - 1, axis].map(|axis| {
            load.indices.iter().position(|index| index.uses_var(&stage.spatial_axes[axis].var)).unwrap_or_default()
        });
        let copy_loops = get_inner_loops(&self.s, &copy, load.indices.len())?;
        self.s.storage_align(&copy, 0, strided_axis as i64, 2, 1)?;
        let [step, y] = self.split_loop(&copy_loops[strided_axis], [Some(STEP_COUNT), Some(TRANSPOSE_THREAD_ROWS)])?;
        self.s.unroll(&step)?;
        self.bind_thread_y(&y);
        self.bind_thread_x(&copy_loops[contiguous_axis]);
        Ok(block_loops)
    }

    /// Adjacent threads take adjacent outputs. If there are too few outputs, several threads share each reduction.
    pub(super) fn schedule_outer_axis_reduction(
        &mut self,
        accumulator: &StageBlock,
        epilogue: &StageBlock,
    ) -> Result<Vec<Var>> {
        let (spatial_axes, reduction_extent) = (&accumulator.spatial_axes, count_elements(&accumulator.reduction_axes));
        let max_sharing = (get_latency_hiding_thread_count(self.gpu)
            / estimate_gpu_extent(&count_elements(spatial_axes)))
        .min(estimate_gpu_extent(&reduction_extent) / MIN_ELEMENTS_PER_THREAD)
        .min(WARP_SIZE);
        let threads_per_output =
            if max_sharing >= 2 && accumulator.has_builtin_reducer() { 1 << max_sharing.ilog2() } else { 1 };
        let max_length = select_vector_length(&[accumulator, epilogue]);
        let is_vectorized = threads_per_output == 1
            && spatial_axes.last().is_some_and(|axis| axis.extent.exact_div(&max_length.into()).is_some())
            && is_worth_vectorizing(spatial_axes);
        let vector_length = if is_vectorized { max_length } else { 1 };
        let thread_count = (BLOCK_THREAD_COUNT / threads_per_output).max(WARP_SIZE);

        let reduction_loops = get_inner_loops(&self.s, &accumulator.block, accumulator.reduction_axes.len())?;
        let [block, thread, lane] = self.distribute_outputs(accumulator, thread_count, vector_length)?;
        if threads_per_output > 1 {
            let fused = self.fuse_to_one_loop(accumulator, &reduction_loops)?;
            let [step, unrolled, y] =
                self.split_loop(&fused, [None, Some(LOADS_IN_FLIGHT), Some(threads_per_output)])?;
            reorder_loops(&mut self.s, [&y, &step, &unrolled])?;
            self.s.unroll(&unrolled)?;
            self.bind_thread_y(&y);
        } else {
            reorder_loops(&mut self.s, reduction_loops.iter().chain([&lane]))?;
            self.s.vectorize(&lane)?;
            if reduction_extent.as_const().is_some_and(|extent| extent <= MAX_UNROLLED_STENCIL_EXTENT) {
                reduction_loops.iter().try_for_each(|var| self.s.unroll(var))?;
            }
        }
        let [_, epilogue_thread, epilogue_lane] = self.distribute_outputs(epilogue, thread_count, vector_length)?;
        self.s.vectorize(&epilogue_lane)?;
        self.bind_thread_x(&thread);
        self.s.merge(&[thread, epilogue_thread])?;
        Ok(vec![block])
    }

    /// One thread takes a tile of one channel through all the steps.
    pub(super) fn schedule_transform(&mut self, group: &FusionGroup) -> Result<Vec<Var>> {
        let nest = LoopNest::from_roles(&mut self.s, &group.root.block, &group.list_transform_roles())?;
        let outer_loops: Vec<Var> = nest.rows.into_iter().chain(nest.columns).collect();
        reorder_loops(&mut self.s, outer_loops.iter().chain(&nest.selectors))?;
        let fused = self.fuse_to_one_loop(&group.root, &outer_loops)?;
        let [block, thread] = self.split_loop(&fused, [None, Some(BLOCK_THREAD_COUNT)])?;
        let mut inner_loops = nest.selectors;
        for step in &group.producers {
            self.s.compute_at(&step.block, &thread, true)?;
            inner_loops.extend(get_inner_loops(&self.s, &step.block, step.spatial_axes.len())?);
        }
        inner_loops.iter().try_for_each(|var| self.s.unroll(var))?;
        self.bind_thread_x(&thread);
        Ok(vec![block])
    }
}

/// If `stage` only copies, its load and the axis along which that is contiguous, if it is not the last.
fn find_transposed_load(stage: &StageBlock) -> Option<(&Access, usize)> {
    let ((last, outer_axes), [load]) = (stage.spatial_axes.split_last()?, &stage.loads[..]) else { return None };
    let axis = outer_axes.iter().position(|axis| load.is_contiguous(&axis.var))?;
    let find_unit_stride_index = |var: &Var| {
        let [index] = load.indices.iter().filter(|index| index.uses_var(var)).collect::<Vec<_>>()[..] else {
            return None;
        };
        index.decompose_linear(var).filter(|(stride, _)| stride.is_const(1)).map(|_| index)
    };
    let are_distinct = find_unit_stride_index(&last.var)? != find_unit_stride_index(&outer_axes[axis].var)?;
    let fills_tiles = [last, &outer_axes[axis]].iter().all(|x| estimate_gpu_extent(&x.extent) >= WARP_SIZE / 4);
    (are_distinct && fills_tiles && stage.value.as_load().is_some()).then_some((load, axis))
}
