//! Schedules a kernel for a CPU.
//!
//! The outer loops of the last fusion group cut the work into blocks for caches and threads. Earlier groups are
//! computed inside those loops, as deep as they can go without recomputation. Then each group gets its register tiles.

mod blocking;
mod compute_location;
mod elementwise;
mod gemm;
mod naive;
mod prefetch;
mod reduction;
mod tiling;
mod transform;

use blocking::{LoopOrder, OuterLoop, select_blocking};
use compute_location::{count_min_tasks, select_depths};
pub use naive::build_naive_schedule;
use tilery_base::Target;
use tilery_ir::Func;
use tilery_schedule::{Result, Schedule};
use tiling::{TiledGroup, Tiling};

use super::Refusal;
use super::group::FusionGroup;
use super::loops::{LoopNest, fuse_loops};
use crate::Knobs;
use crate::cost::cpu::{FORK_CYCLES, MIN_TASK_CYCLES, get_ample_task_count};
use crate::cost::estimate_element_count;

pub fn schedule_groups(
    func: &Func,
    groups: Vec<FusionGroup>,
    target: &Target,
    knobs: &Knobs,
) -> std::result::Result<Schedule, Refusal> {
    // The names of repeated knobs count from the last group.
    let groups = groups.into_iter().rev().map(|group| TiledGroup::from_group(group, func, target, knobs));
    let mut groups = groups.collect::<std::result::Result<Vec<_>, _>>()?;
    groups.reverse();
    let mut s = Schedule::new(func.clone());
    while let Some(last) = groups.pop() {
        schedule_loop_nest(&mut s, &last, &mut groups, target, knobs)?;
    }
    Ok(s)
}

/// Schedules `last`, and removes from `earlier` the groups that it computes inside its loops.
fn schedule_loop_nest(
    s: &mut Schedule,
    last: &TiledGroup,
    earlier: &mut Vec<TiledGroup>,
    target: &Target,
    knobs: &Knobs,
) -> Result<()> {
    if let Some(gemm) = last.as_gemm() {
        earlier.iter().try_for_each(|group| gemm.stagger_data_rows(s, &group.root))?;
    }
    let blocking = select_blocking(last, earlier, target, knobs);
    let nest = LoopNest::from_roles(s, &last.root.block, &last.axis_roles)?;
    let (outer_loops, nest) = blocking.split_into_blocks(s, last, nest)?;
    let estimate_cycles =
        |groups: &[TiledGroup]| groups.iter().chain([last]).map(|group| group.estimate_cycles(target)).sum::<f64>();
    let is_parallel = target.threads > 1 && estimate_cycles(earlier) > FORK_CYCLES;
    let depths = select_depths(last, earlier, &outer_loops, if is_parallel { target.threads as i64 } else { 1 });

    if let Some(max_depth) = depths.iter().max().filter(|depth| **depth > 0) {
        last.producers
            .iter()
            .try_for_each(|stage| s.compute_at(&stage.block, &outer_loops[max_depth - 1].var, true))?;
    }
    let mut nested = Vec::new();
    for (index, &depth) in depths.iter().enumerate().rev().filter(|(_, depth)| **depth > 0) {
        let group = earlier.remove(index);
        group.iterate_stages().try_for_each(|stage| s.compute_at(&stage.block, &outer_loops[depth - 1].var, true))?;
        nested.push(group);
    }
    for group in earlier {
        let mut scheduled_stages = nested.iter().chain([last]).flat_map(|group| group.iterate_stages());
        group.is_live_out |= scheduled_stages.any(|stage| stage.is_consumer_of(&group.root));
    }
    last.tile_loops(s, nest, blocking.tile_order, target, knobs)?;
    for group in &nested {
        if matches!(last.tiling, Tiling::Transform) {
            transform::stagger_planes(s, &group.root)?;
        }
        let nest = LoopNest::from_roles(s, &group.root.block, &group.axis_roles)?;
        group.tile_loops(s, nest, LoopOrder::ColumnsFirst, target, knobs)?;
    }

    let (cycles, min_depth) = (estimate_cycles(&nested), depths.iter().copied().filter(|depth| *depth > 0).min());
    if is_parallel && cycles > FORK_CYCLES {
        parallelize_loops(s, &outer_loops[..min_depth.unwrap_or(outer_loops.len())], cycles, target)?;
    }
    Ok(())
}

/// Makes tasks of `loops`, which take `cycles` in all, but for the inner ones that would make the tasks too short.
fn parallelize_loops(s: &mut Schedule, mut loops: &[OuterLoop], cycles: f64, target: &Target) -> Result<()> {
    while let [outer @ .., _] = loops
        && cycles / estimate_element_count(loops.iter().map(|x| &x.extent)) < MIN_TASK_CYCLES
        && count_min_tasks(outer) >= get_ample_task_count(target)
    {
        loops = outer;
    }
    if loops.iter().all(|x| x.extent.is_const(1)) {
        return Ok(());
    }
    fuse_loops(s, loops.iter().map(|x| x.var.clone()).collect())?.iter().try_for_each(|tasks| s.parallel(tasks))
}
