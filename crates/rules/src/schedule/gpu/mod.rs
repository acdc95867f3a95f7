//! Schedules a kernel for a GPU.
//!
//! Each fusion group gets outer loops of the same extents, which are merged and become the thread blocks. Inside those
//! it has thread loops of its own. Lowering finds where barriers belong, and which temporaries fit in registers.

mod gemm;
mod naive;
mod row_wise;
mod thread_wise;

use gemm::GemmStages;
pub use naive::build_naive_schedule;
use row_wise::RowMapping;
use tilery_base::gpu::Gpu;
use tilery_ir::te::descriptor::Vectorization;
use tilery_ir::te::{Descriptor, Range};
use tilery_ir::{Dimension, Func, Index, Thread, Var};
use tilery_schedule::{Result, Schedule};

use super::Refusal;
use super::group::{FusionGroup, StageBlock};
use super::loops::{fuse_loops, split_loop};
use crate::cost::gpu::{MAX_SHARED_ROW_EXTENT, RESIDENT_BLOCK_COUNT};

/// A schedule, and the loops to bind once the loop structure is final. Each of its methods that schedules stages
/// returns their loops over thread blocks.
struct GpuScheduler<'a> {
    s: Schedule,
    bindings: Vec<(Var, Thread)>,
    gpu: &'a Gpu,
}

pub fn schedule_groups(func: &Func, groups: &[FusionGroup], gpu: &Gpu) -> std::result::Result<Schedule, Refusal> {
    for group in groups.iter().filter(|group| group.get_descriptor().as_block_gemm().is_none()) {
        if let Some(accumulator) = group.get_accumulator().filter(|x| x.output.shape() != group.root.output.shape()) {
            return Err(Refusal(format!("{:?} has an epilogue of another shape", accumulator.output)));
        }
    }
    let mut scheduler = GpuScheduler { s: Schedule::new(func.clone()), bindings: Vec::new(), gpu };
    let block_loops = match (groups, groups[0].get_descriptor(), groups[0].get_accumulator()) {
        ([group], Descriptor::Generic, None) => scheduler.schedule_elementwise(&group.root),
        _ if let Some(stages) = as_independent_stages(groups) => scheduler.schedule_independent_stages(&stages),
        ([group], Descriptor::Transform(_), _) => scheduler.schedule_transform(group),
        ([group], ..) if let Some(gemm) = GemmStages::from_group(group) => scheduler.schedule_gemm(&gemm, true),
        ([group], descriptor, Some(accumulator)) if *descriptor != Descriptor::Reduction(Vectorization::InnerAxis) => {
            scheduler.schedule_outer_axis_reduction(accumulator, &group.root)
        }
        _ => scheduler.schedule_by_rows(groups, &RowMapping::from_groups(groups, gpu)?),
    }?;
    // Rows too long for shared memory take device memory for each block, so the blocks are few and persistent.
    let has_long_rows = |stage: &StageBlock| {
        stage
            .spatial_axes
            .last()
            .is_some_and(|x| x.extent.as_const().is_none_or(|extent| extent > MAX_SHARED_ROW_EXTENT))
    };
    let is_persistent = matches!(groups, [_, .., last] if last.get_descriptor().as_block_gemm().is_some())
        && groups.iter().flat_map(list_row_wise_stages).any(has_long_rows);
    let max_block_count = is_persistent.then_some(RESIDENT_BLOCK_COUNT * gpu.multiprocessors as i64);
    Ok(scheduler.bind_loops(block_loops, max_block_count)?)
}

/// The roots, if all groups are elementwise and none loads another.
fn as_independent_stages(groups: &[FusionGroup]) -> Option<Vec<&StageBlock>> {
    let is_independent = |group: &FusionGroup| {
        group.producers.is_empty()
            && *group.get_descriptor() == Descriptor::Generic
            && !groups.iter().any(|other| group.root.is_consumer_of(&other.root))
    };
    groups.iter().all(is_independent).then(|| groups.iter().map(|group| &group.root).collect())
}

/// The stages of `group` in program order, unless it is a GEMM or a transform.
fn list_row_wise_stages(group: &FusionGroup) -> Vec<&StageBlock> {
    match group.get_descriptor() {
        Descriptor::BlockGemm(_) | Descriptor::Transform(_) => Vec::new(),
        _ => group.get_accumulator().into_iter().chain([&group.root]).collect(),
    }
}

fn count_elements(axes: &[Range]) -> Index {
    axes.iter().map(|axis| &axis.extent).product()
}

impl GpuScheduler<'_> {
    /// Merges loop nests of equal extents, and returns the first.
    fn merge_nests(&mut self, mut nests: Vec<Vec<Var>>) -> Result<Vec<Var>> {
        if nests.len() > 1 {
            self.s.merge(&nests.iter().filter_map(|nest| nest.last().cloned()).collect::<Vec<_>>())?;
        }
        Ok(nests.swap_remove(0))
    }

    fn bind_loops(mut self, block_loops: Vec<Var>, max_block_count: Option<i64>) -> Result<Schedule> {
        let mut block_loop = fuse_loops(&mut self.s, block_loops)?;
        if let (Some(var), Some(max_count)) = (&block_loop, max_block_count)
            && self.s.extent(var)?.as_const().is_none_or(|count| count > 2 * max_count)
        {
            let [wave, block] = self.split_loop(var, [None, Some(max_count)])?;
            self.s.reorder(&[block.clone(), wave])?;
            block_loop = Some(block);
        }
        self.bindings.extend(block_loop.map(|var| (var, Thread::Block(Dimension::X))));
        self.bindings.into_iter().try_for_each(|(var, thread)| self.s.bind(&var, thread))?;
        Ok(self.s)
    }

    fn bind_thread_x(&mut self, var: &Var) {
        self.bindings.push((var.clone(), Thread::Thread(Dimension::X)));
    }

    fn bind_thread_y(&mut self, var: &Var) {
        self.bindings.push((var.clone(), Thread::Thread(Dimension::Y)));
    }

    /// One loop for all of `loops`, which are around `stage`. It has one iteration if there are none.
    fn fuse_to_one_loop(&mut self, stage: &StageBlock, loops: &[Var]) -> Result<Var> {
        match (fuse_loops(&mut self.s, loops.to_vec())?, self.s.get_loops(&stage.block)?.first()) {
            (Some(var), _) => Ok(var),
            (None, Some(outermost)) => self.s.add_unit_loop(outermost),
            (None, None) => self.s.add_unit_loop(&stage.block),
        }
    }

    fn split_loop<const N: usize>(&mut self, var: &Var, extents: [Option<i64>; N]) -> Result<[Var; N]> {
        split_loop(&mut self.s, var, extents)
    }
}
