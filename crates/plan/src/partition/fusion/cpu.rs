//! The fusion cost model of a CPU: a row must stay in the cache from one stage to the next.

use tilery_base::Target;
use tilery_ir::te::Tensor;
use tilery_ir::te::descriptor::WeightFormat;
use tilery_rules::cost::cpu::get_resident_bytes;
use tilery_rules::cost::estimate_element_count;

use super::{FusionCostModel, KernelGroup, find_accumulator, has_bounded_rows};

impl FusionCostModel for Target {
    fn can_fuse_step(&self, _: &Tensor, _: &Tensor) -> bool {
        true
    }

    fn is_profitable(&self, group: &KernelGroup, producer: &Tensor, shared_rank: usize) -> bool {
        let output = group.get_output();
        if is_attention_epilogue(output) {
            let shares_all_rows = shared_rank > 0 && shared_rank + 1 >= output.rank();
            return shares_all_rows && (is_row_wise(producer, shared_rank) || is_attention_epilogue(producer));
        }
        let member_ranks = group.members.iter().filter(|member| !member.is_step).map(|member| member.shared_rank);
        let row_rank = member_ranks.fold(shared_rank, usize::min);
        let row_count = estimate_element_count(&output.shape()[..row_rank]);
        let element_count = estimate_element_count(output.shape()).max(estimate_element_count(producer.shape()));
        let row_bytes = element_count / row_count * producer.dtype().byte_width() as f64;
        let fits_cache = row_bytes * row_count <= self.l1_bytes as f64
            || row_bytes <= get_resident_bytes(self) as f64 && row_count >= self.threads as f64;
        fits_cache
            && has_bounded_rows(producer, row_rank)
            && is_row_wise(output, row_rank)
            && is_row_wise(producer, shared_rank)
    }
}

fn is_attention_epilogue(stage: &Tensor) -> bool {
    find_accumulator(stage).is_some_and(|accumulator| accumulator.get_descriptor().is_attention_candidate())
}

/// Whether `stage` is no epilogue, or that of one statistic for each row. A GEMM with panels needs blocks of rows.
fn is_row_wise(stage: &Tensor, row_rank: usize) -> bool {
    find_accumulator(stage).is_none_or(|accumulator| {
        let gemm = accumulator.get_descriptor().as_gemm();
        stage.rank() <= row_rank && gemm.is_none_or(|gemm| gemm.weight_format == WeightFormat::InPlace)
    })
}
