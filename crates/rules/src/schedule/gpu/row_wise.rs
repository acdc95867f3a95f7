//! Stages that work row by row. `threadIdx.y` selects a row, and the threads along `threadIdx.x` share its elements.

use tilery_base::gpu::Gpu;
use tilery_ir::te::descriptor::BlockGemm;
use tilery_ir::{Index, Var};
use tilery_schedule::Result;

use super::gemm::GemmStages;
use super::thread_wise::select_vector_length;
use super::{GpuScheduler, count_elements, list_row_wise_stages};
use crate::analysis::count_leading_vars;
use crate::cost::estimate_gpu_extent;
use crate::cost::gpu::{
    BLOCK_THREAD_COUNT, DYNAMIC_ROW_THREAD_COUNT, LOADS_IN_FLIGHT, MAX_ROW_THREAD_COUNT, MAX_UNROLLED_ROW_STEPS,
    WARP_SIZE, get_vectors_per_thread,
};
use crate::schedule::Refusal;
use crate::schedule::group::{FusionGroup, StageBlock};
use crate::schedule::loops::{fuse_loops, reorder_loops};

/// How the rows that all stages of a kernel share are mapped to threads.
pub struct RowMapping {
    /// The leading axes that select a thread block, and the axes after those that select a row.
    batch_rank: usize,
    row_rank: usize,
    rows_per_block: i64,
    /// The extents of `threadIdx.y` and `threadIdx.x`.
    concurrent_row_count: i64,
    threads_per_row: i64,
    vector_length: i64,
}

impl RowMapping {
    pub fn from_groups(groups: &[FusionGroup], gpu: &Gpu) -> std::result::Result<RowMapping, Refusal> {
        let mapping = match groups.last().and_then(|group| group.get_descriptor().as_block_gemm()) {
            Some(gemm) => RowMapping::from_attention(groups, gemm),
            None => RowMapping::from_row_wise_groups(groups, gpu),
        };
        mapping.ok_or_else(|| Refusal("the stages have no rows in common that a thread block can take".into()))
    }

    /// Each warp takes whole rows of the block tile of `last_gemm`.
    fn from_attention(groups: &[FusionGroup], last_gemm: &BlockGemm) -> Option<RowMapping> {
        let BlockGemm { batch_rank, tile, .. } = *last_gemm;
        let has_same_rows = |group: &FusionGroup| match group.get_descriptor().as_block_gemm() {
            Some(gemm) => gemm.batch_rank == batch_rank && gemm.tile.row_count == tile.row_count,
            None => !list_row_wise_stages(group).is_empty() && group.root.spatial_axes.len() > batch_rank,
        };
        groups.iter().all(has_same_rows).then_some(RowMapping {
            batch_rank,
            row_rank: 1,
            rows_per_block: tile.row_count,
            concurrent_row_count: tile.get_warp_count(),
            threads_per_row: WARP_SIZE,
            vector_length: 1,
        })
    }

    fn from_row_wise_groups(groups: &[FusionGroup], gpu: &Gpu) -> Option<RowMapping> {
        if groups.iter().any(|group| list_row_wise_stages(group).is_empty()) {
            return None;
        }
        let stages: Vec<&StageBlock> = groups.iter().flat_map(list_row_wise_stages).collect();
        let count_shared_axes = |consumer: &&StageBlock| {
            let loads = consumer.loads.iter().filter(|load| stages.iter().any(|stage| stage.output == load.buffer));
            let vars = || consumer.spatial_axes.iter().map(|axis| &axis.var);
            let counts = loads.map(|load| count_leading_vars(&load.indices, vars()));
            counts.fold(consumer.spatial_axes.len(), usize::min)
        };
        let row_rank = stages.iter().map(count_shared_axes).min()?;
        let row_extent = stages.iter().map(|stage| estimate_gpu_extent(&get_row_extent(stage, row_rank))).max()?;
        let max_length = select_vector_length(&stages);
        let vector_length = if row_extent >= WARP_SIZE * max_length / 2 { max_length } else { 1 };
        let threads_per_row = if stages.iter().any(|stage| get_row_extent(stage, row_rank).as_const().is_none()) {
            DYNAMIC_ROW_THREAD_COUNT
        } else {
            let row_count = estimate_gpu_extent(&count_elements(&stages[0].spatial_axes[..row_rank]));
            let vector_count = row_extent / vector_length;
            let thread_count = (vector_count / get_vectors_per_thread(row_count, gpu)).max(vector_count.min(WARP_SIZE));
            ((thread_count as u64).next_power_of_two() as i64).min(MAX_ROW_THREAD_COUNT)
        };
        let rows_per_block = if row_rank == 0 { 1 } else { (BLOCK_THREAD_COUNT / threads_per_row).max(1) };
        Some(RowMapping {
            batch_rank: 0,
            row_rank,
            rows_per_block,
            concurrent_row_count: rows_per_block,
            threads_per_row,
            vector_length,
        })
    }
}

/// The extent of a reduction, or else the elements after the first `outer_rank` axes.
fn get_row_extent(stage: &StageBlock, outer_rank: usize) -> Index {
    count_elements(if stage.is_reduction() { &stage.reduction_axes } else { &stage.spatial_axes[outer_rank..] })
}

impl GpuScheduler<'_> {
    /// Groups that share rows, one after another in each thread block.
    pub(super) fn schedule_by_rows(&mut self, groups: &[FusionGroup], mapping: &RowMapping) -> Result<Vec<Var>> {
        let mut nests = Vec::new();
        for sequence in groups.chunk_by(|a, b| [a, b].iter().all(|group| !list_row_wise_stages(group).is_empty())) {
            if let Some(gemm) = GemmStages::from_group(&sequence[0]) {
                nests.push(self.schedule_gemm(&gemm, false)?);
                continue;
            }
            // A row goes through all the stages of a sequence before the next row, so that it can stay in registers.
            let stages = sequence.iter().flat_map(list_row_wise_stages);
            let stage_nests =
                stages.map(|stage| self.schedule_row_wise_stage(stage, mapping)).collect::<Result<_>>()?;
            let mut nest = self.merge_nests(stage_nests)?;
            let row_loops = nest.split_off(nest.len() - 2);
            self.bind_thread_y(&row_loops[0]);
            nests.push(nest);
        }
        self.merge_nests(nests)
    }

    /// Returns the block loops, the loop for `threadIdx.y`, and that over the rows which each of those threads takes.
    fn schedule_row_wise_stage(&mut self, stage: &StageBlock, mapping: &RowMapping) -> Result<Vec<Var>> {
        let RowMapping { batch_rank, row_rank, rows_per_block, concurrent_row_count, .. } = *mapping;
        let mut outer_loops = self.s.get_loops(&stage.block)?;
        let mut inner_loops = outer_loops.split_off(batch_rank + row_rank);
        let row = self.fuse_to_one_loop(stage, &outer_loops.split_off(batch_rank))?;
        let [block, row_step, y] =
            self.split_loop(&row, [None, Some(rows_per_block / concurrent_row_count), Some(concurrent_row_count)])?;
        reorder_loops(&mut self.s, [&y, &row_step])?;
        outer_loops.extend([block, y, row_step]);

        let first_shared_loop = if stage.is_reduction() { inner_loops.len() - stage.reduction_axes.len() } else { 0 };
        let element = fuse_loops(&mut self.s, inner_loops.split_off(first_shared_loop))?;
        let Some(element) = element.filter(|_| !stage.is_reduction() || stage.has_builtin_reducer()) else {
            return Ok(outer_loops);
        };
        let is_aligned =
            get_row_extent(stage, batch_rank + row_rank).exact_div(&mapping.vector_length.into()).is_some();
        let vector_length = if is_aligned { mapping.vector_length } else { 1 };
        let [step, x, lane] = self.split_loop(&element, [None, Some(mapping.threads_per_row), Some(vector_length)])?;
        reorder_loops(&mut self.s, [&x, &step])?;
        self.s.vectorize(&lane)?;
        let unrolled = match self.s.extent(&step)?.as_const() {
            Some(step_count) if step_count <= MAX_UNROLLED_ROW_STEPS => step,
            _ => self.split_loop(&step, [None, Some(LOADS_IN_FLIGHT)])?[1].clone(),
        };
        self.s.unroll(&unrolled)?;
        self.bind_thread_x(&x);
        Ok(outer_loops)
    }
}
