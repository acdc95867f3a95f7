//! Finds how deep in the outer loops of the last fusion group each earlier group can be computed.

use tilery_ir::{Index, Var};

use super::blocking::OuterLoop;
use super::tiling::TiledGroup;
use crate::cost::cpu::MAX_UTILIZATION_LOSS;
use crate::cost::get_min_extent;
use crate::schedule::group::StageBlock;

pub fn count_min_tasks(loops: &[OuterLoop]) -> i64 {
    loops.iter().fold(1, |count, x| count.saturating_mul(get_min_extent(&x.extent)))
}

/// For each of `earlier`, how many of `outer_loops` it is computed inside. Zero gives it a loop nest of its own.
pub fn select_depths(
    last: &TiledGroup,
    earlier: &[TiledGroup],
    outer_loops: &[OuterLoop],
    thread_count: i64,
) -> Vec<usize> {
    let mut located = LocatedStages { stages: Vec::new(), partitioned_axes: Vec::new() };
    for (loop_index, outer_loop) in outer_loops.iter().enumerate() {
        located.partitioned_axes.extend(outer_loop.axes.iter().map(|axis| (axis.clone(), loop_index)));
    }
    located.add_group(last, outer_loops.len());
    let mut depths = vec![0; earlier.len()];
    for (group, depth) in earlier.iter().zip(&mut depths).rev() {
        let consumer_depth = located.iterate_loads(&group.root).map(|(_, depth, _)| depth).min().unwrap_or(0);
        let would_recompute = |loop_index: &usize| {
            let mut axes = 0..group.root.spatial_axes.len();
            !outer_loops[*loop_index].extent.is_const(1)
                && !axes.any(|axis| located.is_partitioned(&group.root, axis, *loop_index))
        };
        let max_depth = (0..consumer_depth).find(would_recompute).unwrap_or(consumer_depth);
        *depth =
            if !group.is_live_out && has_enough_tasks(outer_loops, max_depth, thread_count) { max_depth } else { 0 };
        located.add_group(group, *depth);
    }
    depths
}

/// A group at `depth` ends the loops that threads can share.
fn has_enough_tasks(outer_loops: &[OuterLoop], depth: usize, thread_count: i64) -> bool {
    let get_utilization = |loops: &[OuterLoop]| {
        let (task_count, thread_count) = (count_min_tasks(loops) as f64, thread_count as f64);
        task_count / (task_count / thread_count).ceil() / thread_count
    };
    let is_dynamic = outer_loops[depth..].iter().any(|x| x.extent.as_const().is_none());
    let max_utilization = if is_dynamic { 1.0 } else { get_utilization(outer_loops) };
    get_utilization(&outer_loops[..depth]) >= max_utilization * (1.0 - MAX_UTILIZATION_LOSS)
}

/// The stages whose depths are known, from the last one back.
struct LocatedStages<'a> {
    stages: Vec<(&'a StageBlock, usize)>,
    /// Each axis of those stages, with the index of each outer loop that partitions it.
    partitioned_axes: Vec<(Var, usize)>,
}

impl<'a> LocatedStages<'a> {
    fn add_group(&mut self, group: &'a TiledGroup, depth: usize) {
        for stage in group.iterate_stages() {
            for (axis, range) in stage.spatial_axes.iter().enumerate() {
                let loop_indices: Vec<usize> = (0..depth).filter(|x| self.is_partitioned(stage, axis, *x)).collect();
                self.partitioned_axes.extend(loop_indices.into_iter().map(|index| (range.var.clone(), index)));
            }
            self.stages.push((stage, depth));
        }
    }

    /// For each load of `producer`: the consumer, its depth, and the indices.
    fn iterate_loads(&self, producer: &StageBlock) -> impl Iterator<Item = (&StageBlock, usize, &[Index])> {
        self.stages.iter().flat_map(move |&(consumer, depth)| {
            let loads = consumer.loads.iter().filter(move |load| load.buffer == producer.output);
            loads.map(move |load| (consumer, depth, &load.indices[..]))
        })
    }

    /// Whether the iterations of outer loop `loop_index` need disjoint parts of `stage` along `axis`.
    fn is_partitioned(&self, stage: &StageBlock, axis: usize, loop_index: usize) -> bool {
        let mut loads = self.iterate_loads(stage).peekable();
        loads.peek().is_some()
            && loads.all(|(consumer, _, indices)| {
                // An elementwise consumer that indexes by anything but its own axes shares elements among blocks.
                let is_tiled =
                    consumer.is_reduction() || stage.is_reduction() || consumer.descriptor.as_transform().is_some();
                let follows_loop = |(var, index): &(Var, usize)| *index == loop_index && indices[axis].uses_var(var);
                (is_tiled || indices[axis].as_var().is_some()) && self.partitioned_axes.iter().any(follows_loop)
            })
    }
}
