//! The fusion cost model of a GPU: a thread block must take its own rows through all the stages of a kernel.

use rustc_hash::FxHashSet;
use tilery_base::gpu::Gpu;
use tilery_ir::te::descriptor::{BlockGemm, Vectorization};
use tilery_ir::te::{Descriptor, Tensor};
use tilery_ir::{ExprKind, Index};
use tilery_rules::cost::estimate_gpu_extent;
use tilery_rules::cost::gpu::{MIN_ROW_EXTENT, get_max_fused_row_extent};
use tilery_rules::cost::graph::MAX_KERNEL_STAGES;
use tilery_rules::{count_shared_axes, is_reduction, list_load_indices};

use super::{FusionCostModel, KernelGroup, find_accumulator, has_bounded_rows};
use crate::partition::Kernel;

impl FusionCostModel for Gpu {
    /// A transform runs in single threads, whereas a reduction and its epilogue take a thread block.
    fn can_fuse_step(&self, producer: &Tensor, consumer: &Tensor) -> bool {
        consumer.get_descriptor().as_transform().is_none() || find_accumulator(producer).is_none()
    }

    fn is_profitable(&self, group: &KernelGroup, producer: &Tensor, shared_rank: usize) -> bool {
        let output = group.get_output();
        if let Some(last_gemm) = find_attention_gemm(output) {
            return shared_rank > last_gemm.batch_rank && can_join_attention(group, &last_gemm, producer);
        }
        let row_rank = group.members.iter().map(|member| member.shared_rank).fold(shared_rank, usize::min);
        let row_count = estimate_gpu_extent(&producer.shape()[..row_rank].iter().product());
        let row_extent = estimate_row_extent(producer, row_rank).max(estimate_row_extent(output, row_rank));
        let stages = group.members.iter().map(|member| &member.stage).chain([producer]);
        has_bounded_rows(producer, row_rank)
            && (MIN_ROW_EXTENT..=get_max_fused_row_extent(row_count, self)).contains(&row_extent)
            && producer.shape()[..row_rank] == output.shape()[..row_rank]
            && stages.filter(|stage| !is_reduction(stage)).all(|stage| is_row_wise(stage, row_rank))
    }
}

fn find_attention_gemm(epilogue: &Tensor) -> Option<BlockGemm> {
    find_accumulator(epilogue)?.get_descriptor().as_block_gemm().copied().filter(|gemm| gemm.is_attention_candidate)
}

/// Whether `producer` is part of the softmax before `last_gemm`, or the GEMM of its scores.
fn can_join_attention(group: &KernelGroup, last_gemm: &BlockGemm, producer: &Tensor) -> bool {
    let (output, row_rank) = (group.get_output(), last_gemm.batch_rank + 1);
    let has_one_column_tile = find_accumulator(output).is_some_and(|x| x.shape()[row_rank].is_const(1));
    // Shared memory holds the tiles of two GEMMs.
    let gemm_count = group.members.iter().filter(|x| x.stage.get_descriptor().as_block_gemm().is_some()).count();
    let is_first_gemm = find_attention_gemm(producer).is_some_and(|gemm| {
        gemm_count == 1 && gemm.batch_rank == last_gemm.batch_rank && gemm.tile.row_count == last_gemm.tile.row_count
    });
    has_one_column_tile
        && (is_row_wise(producer, row_rank) || is_first_gemm)
        && producer.shape()[..row_rank] == output.shape()[..row_rank]
}

/// Whether `stage` is no epilogue, or that of one statistic for each row which the lanes of a warp share.
fn is_row_wise(stage: &Tensor, row_rank: usize) -> bool {
    find_accumulator(stage).is_none_or(|accumulator| {
        stage.rank() <= row_rank && *accumulator.get_descriptor() == Descriptor::Reduction(Vectorization::InnerAxis)
    })
}

/// The elements of `stage` in one row, or for an epilogue the inputs of its reduction.
fn estimate_row_extent(stage: &Tensor, row_rank: usize) -> i64 {
    let reduction = find_accumulator(stage).and_then(|accumulator| accumulator.as_compute()?.reduction.clone());
    let reduction_extents = reduction.iter().flat_map(|reduction| &reduction.axes).map(|axis| &axis.extent);
    estimate_gpu_extent(&stage.shape()[row_rank..].iter().chain(reduction_extents).product())
}

/// Whether each of `tiles` copies only its own batch item and rows of `producer`, which has `row_rank` such axes.
pub(super) fn loads_own_rows(tiles: &Tensor, is_k_innermost: bool, producer: &Tensor, row_rank: usize) -> bool {
    let Some(compute) = tiles.as_compute().filter(|_| (1..=producer.rank()).contains(&row_rank)) else { return false };
    let offset_axis = tiles.rank() - 1 - usize::from(is_k_innermost);
    let own_row = &compute.axes[row_rank - 1] * &tiles.shape()[offset_axis] + &compute.axes[offset_axis];
    let is_own_row =
        |indices: &&[Index]| tiles.build_constraints().simplify_index(&(&indices[row_rank - 1] - &own_row)).is_const(0);
    matches!(compute.body.kind(), ExprKind::Load(..) | ExprKind::IfThenElse(_))
        && count_shared_axes(producer, tiles) + 1 >= row_rank
        && list_load_indices(producer, tiles).iter().all(is_own_row)
}

/// Saves launches by merging consecutive kernels that each copy a slice of the same tensor.
pub fn merge_split_kernels(kernels: Vec<Kernel>) -> Vec<Kernel> {
    let is_slice = |kernel: &Kernel| {
        let ([input], [output]) = (&kernel.inputs[..], &kernel.outputs[..]) else { return false };
        let load = output.as_compute().filter(|x| x.reduction.is_none()).and_then(|x| x.body.as_load());
        load.is_some_and(|(buffer, _)| *buffer == **input)
            && input.count_elements() != output.count_elements()
            && !output.count_elements().is_const(0)
    };
    let mut sequences: Vec<Vec<Kernel>> = Vec::new();
    for kernel in kernels {
        match sequences.last_mut() {
            Some(sequence)
                if sequence.len() < MAX_KERNEL_STAGES
                    && sequence[0].inputs == kernel.inputs
                    && is_slice(&sequence[0])
                    && is_slice(&kernel) =>
            {
                sequence.push(kernel)
            }
            _ => sequences.push(vec![kernel]),
        }
    }
    let merge_sequence = |mut sequence: Vec<Kernel>| match sequence.len() {
        1 => sequence.remove(0),
        _ => Kernel::new(sequence.into_iter().flat_map(|kernel| kernel.outputs).collect(), &FxHashSet::default()),
    };
    sequences.into_iter().map(merge_sequence).collect()
}
