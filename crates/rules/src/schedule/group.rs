//! Divides the stages of a kernel into fusion groups, for every target.

use std::ops::Deref;

use tilery_ir::BlockId;
use tilery_ir::te::Descriptor;
use tilery_ir::te::descriptor::{LoadIndex, Selector};

use super::Refusal;
use super::loops::AxisRole;
use crate::Stage;

/// A stage of an unscheduled kernel.
#[derive(Clone)]
pub struct StageBlock {
    pub block: BlockId,
    pub stage: Stage,
    pub descriptor: Descriptor,
}

/// An elementwise stage and the producers that are tiled with it, in registers or in shared memory.
pub struct FusionGroup {
    pub root: StageBlock,
    /// Consumers first: a reduction whose epilogue is `root`, then the tiles of its operands; or else the earlier
    /// steps of a transform.
    pub producers: Vec<StageBlock>,
}

impl Deref for StageBlock {
    type Target = Stage;
    fn deref(&self) -> &Stage {
        &self.stage
    }
}

/// `stages` and the result are in program order.
pub fn group_stages(mut stages: Vec<StageBlock>) -> Result<Vec<FusionGroup>, Refusal> {
    let mut groups = Vec::new();
    while let Some(root) = stages.pop() {
        if root.is_reduction() {
            return Err(Refusal(format!("the reduction {} has no elementwise epilogue", root.output.name())));
        }
        let mut producers = Vec::new();
        match stages.iter().position(|stage| stage.is_reduction() && root.is_consumer_of(stage)) {
            Some(index) => take_with_operands(index, &mut stages, &mut producers),
            None if has_own_selector(&root) => take_transform_steps(&root, &mut stages, &mut producers),
            None => {}
        }
        groups.insert(0, FusionGroup { root, producers });
    }
    Ok(groups)
}

/// Moves stage `index` to `producers`, and then the stages of any operands that it loads tile by tile.
fn take_with_operands(index: usize, stages: &mut Vec<StageBlock>, producers: &mut Vec<StageBlock>) {
    let stage = stages.remove(index);
    producers.push(stage.clone());
    if matches!(stage.descriptor, Descriptor::BlockGemm(_) | Descriptor::Fragment) {
        for load in stage.descriptor.list_fused_operands() {
            find_producer(stages, &stage, load).into_iter().for_each(|x| take_with_operands(x, stages, producers));
        }
    }
}

fn take_transform_steps(root: &StageBlock, stages: &mut Vec<StageBlock>, producers: &mut Vec<StageBlock>) {
    while let consumer = producers.last().unwrap_or(root)
        && let Some(transform) = consumer.descriptor.as_transform()
        && let Some(index) = find_producer(stages, consumer, transform.operand)
        && let step = &stages[index]
        && !step.is_reduction()
        && !stages.iter().any(|other| other.is_consumer_of(step) || other.is_reduction() && step.is_consumer_of(other))
    {
        producers.push(stages.remove(index));
    }
}

fn find_producer(stages: &[StageBlock], consumer: &Stage, load: LoadIndex) -> Option<usize> {
    stages.iter().position(|stage| stage.output == consumer.loads[load].buffer)
}

/// A transform with none selects along its vectorized axis, and is scheduled as an elementwise stage.
fn has_own_selector(stage: &StageBlock) -> bool {
    stage.descriptor.as_transform().is_some_and(|x| x.selectors.iter().any(|selector| !selector.is_inherited))
}

impl FusionGroup {
    pub fn get_accumulator(&self) -> Option<&StageBlock> {
        self.producers.first().filter(|stage| stage.is_reduction())
    }

    /// The descriptor that decides how the group is tiled.
    pub fn get_descriptor(&self) -> &Descriptor {
        match self.get_accumulator() {
            Some(accumulator) => &accumulator.descriptor,
            None if has_own_selector(&self.root) => &self.root.descriptor,
            None => &Descriptor::Generic,
        }
    }

    /// The root, then the producers.
    pub fn iterate_stages(&self) -> impl Iterator<Item = &StageBlock> {
        [&self.root].into_iter().chain(&self.producers)
    }

    /// The producer in this group of what `consumer` loads.
    pub fn find_producer(&self, consumer: &Stage, load: LoadIndex) -> Option<&StageBlock> {
        Some(&self.producers[find_producer(&self.producers, consumer, load)?])
    }

    /// The selector along `axis` of `step`, a stage of a transform. An inherited one needs its producer in the group.
    pub fn find_selector<'a>(&self, step: &'a StageBlock, axis: usize) -> Option<&'a Selector> {
        let transform = step.descriptor.as_transform()?;
        let has_producer = self.find_producer(step, transform.operand).is_some();
        transform.selectors.iter().find(|selector| selector.axis == axis && (has_producer || !selector.is_inherited))
    }

    /// The role of each axis of the root, which is a transform.
    pub fn list_transform_roles(&self) -> Vec<AxisRole> {
        let get_role = |axis| match self.find_selector(&self.root, axis) {
            Some(&Selector { step, size, .. }) => AxisRole::Selector { step, size },
            None => AxisRole::Row,
        };
        (0..self.root.spatial_axes.len() - 1).map(get_role).chain([AxisRole::Column]).collect()
    }
}
