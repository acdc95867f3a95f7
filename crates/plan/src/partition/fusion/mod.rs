//! Decides which stages share a kernel, and so never reach main memory.
//!
//! Going from consumers to producers, a stage joins the kernel that has all its consumers in two cases: their
//! descriptor makes it a step of the same algorithm, or it can be computed row by row with them and the target's cost
//! model finds that profitable.

mod cpu;
mod gpu;

pub use gpu::merge_split_kernels;
use rustc_hash::{FxHashMap, FxHashSet};
use tilery_base::Target;
use tilery_ir::te::{Descriptor, Tensor};
use tilery_rules::cost::graph::MAX_KERNEL_STAGES;
use tilery_rules::{count_shared_axes, is_reduction};

use super::{find_consumers, list_stages};

/// The stages of one kernel, from its output back.
struct KernelGroup {
    members: Vec<Member>,
}

struct Member {
    stage: Tensor,
    /// How many of its leading axes are those of the kernel's output. They index the rows.
    shared_rank: usize,
    /// Whether it is a step of its consumer's algorithm.
    is_step: bool,
}

/// What a target contributes to the decision.
trait FusionCostModel {
    /// Whether `producer`, a step of the algorithm of `consumer`, can be in the same kernel.
    fn can_fuse_step(&self, producer: &Tensor, consumer: &Tensor) -> bool;

    /// Whether to compute the elementwise stage `producer` in `group`, with which it shares `shared_rank` axes.
    fn is_profitable(&self, group: &KernelGroup, producer: &Tensor, shared_rank: usize) -> bool;
}

/// The stages that are computed in the kernel of a later one.
pub fn find_fused_stages(roots: &[Tensor], target: &Target) -> FxHashSet<Tensor> {
    let stages = list_stages(roots);
    let consumers = find_consumers(&stages, roots);
    let (mut groups, mut group_indices) = (Vec::<KernelGroup>::new(), FxHashMap::<&Tensor, usize>::default());
    for stage in stages.iter().rev() {
        // The host computes constants.
        let cost_model: &dyn FusionCostModel = match target.as_gpu() {
            Some(gpu) if !stage.is_constant() => gpu,
            _ => target,
        };
        let consumers = &consumers[stage];
        let fused = group_indices.get(&consumers[0]).copied().and_then(|group_index| {
            Some((group_index, groups[group_index].try_fuse_producer(stage, consumers, cost_model)?))
        });
        let (group_index, member) = fused.unwrap_or_else(|| {
            groups.push(KernelGroup { members: Vec::new() });
            (groups.len() - 1, Member { stage: stage.clone(), shared_rank: stage.rank(), is_step: false })
        });
        groups[group_index].members.push(member);
        group_indices.insert(stage, group_index);
    }
    groups.into_iter().flat_map(|group| group.members.into_iter().skip(1)).map(|member| member.stage).collect()
}

impl KernelGroup {
    fn get_output(&self) -> &Tensor {
        &self.members[0].stage
    }

    /// `producer` as a member, if it should be one.
    fn try_fuse_producer(
        &self,
        producer: &Tensor,
        consumers: &[Tensor],
        cost_model: &dyn FusionCostModel,
    ) -> Option<Member> {
        let (output, first_consumer) = (self.get_output(), &consumers[0]);
        let is_operand = |load| first_consumer.get_operand(load).as_ref() == Some(producer);
        let runs_together = output.is_constant() == producer.is_constant()
            || first_consumer.get_descriptor().get_recomputed_operand().is_some_and(is_operand);
        if !runs_together || consumers.iter().chain([producer]).any(|stage| stage.as_compute().is_none()) {
            return None;
        }
        let shared_rank = consumers.iter().try_fold(usize::MAX, |shared_rank, consumer| {
            let member = self.members.iter().find(|member| member.stage == *consumer)?;
            Some(shared_rank.min(propagate_shared_rank(producer, member)?))
        })?;
        let is_accumulator = is_reduction(producer) && !is_reduction(first_consumer);
        let is_step = consumers.len() == 1
            && (is_accumulator || first_consumer.get_descriptor().list_fused_operands().into_iter().any(is_operand))
            && cost_model.can_fuse_step(producer, first_consumer);
        let is_elementwise = |stage: &Tensor| !is_reduction(stage) && *stage.get_descriptor() == Descriptor::Generic;
        let is_fused = is_step
            || self.members.len() < MAX_KERNEL_STAGES
                && is_elementwise(producer)
                && is_elementwise(output)
                && cost_model.is_profitable(self, producer, shared_rank);
        is_fused.then(|| Member { stage: producer.clone(), shared_rank, is_step })
    }
}

/// How many leading axes `producer` shares with the kernel's output by way of `consumer`. The stages of a
/// `BlockGemm` have tiles as their axes, and pass on the shared rank of the matrices that they stand for.
fn propagate_shared_rank(producer: &Tensor, consumer: &Member) -> Option<usize> {
    let Member { stage: consumer, shared_rank, .. } = consumer;
    match (producer.get_descriptor(), consumer.get_descriptor()) {
        (Descriptor::BlockGemm(_), _) | (_, Descriptor::Fragment) => Some(*shared_rank),
        (_, Descriptor::BlockGemm(gemm)) => {
            let has_rows = consumer.get_operand(gemm.operands[0].load).as_ref() == Some(producer);
            Some(if has_rows && *shared_rank > gemm.batch_rank { gemm.batch_rank + 1 } else { 0 })
        }
        (_, Descriptor::SharedTile { is_k_innermost }) => {
            gpu::loads_own_rows(consumer, *is_k_innermost, producer, *shared_rank).then_some(*shared_rank)
        }
        _ => Some(count_shared_axes(producer, consumer).min(*shared_rank)),
    }
}

/// The reduction whose epilogue `stage` is.
fn find_accumulator(stage: &Tensor) -> Option<Tensor> {
    stage.inputs().into_iter().find(is_reduction)
}

/// A row with two dynamic dimensions, such as an image, is too large to keep on chip.
fn has_bounded_rows(stage: &Tensor, shared_rank: usize) -> bool {
    stage.shape().iter().skip(shared_rank).filter(|extent| extent.as_const().is_none()).count() <= 1
}
