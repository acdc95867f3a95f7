//! Small linear transforms, such as Winograd's. All the expressions that a selector has are unrolled.

use tilery_base::Target;
use tilery_ir::Var;
use tilery_schedule::{Result, Schedule};

use crate::cost::cpu::get_cache_line_elements;
use crate::schedule::group::{FusionGroup, StageBlock};
use crate::schedule::loops::{LoopNest, get_inner_loops, reorder_loops, split_loop};

/// The loops of one step of a transform.
#[derive(Default)]
struct StepLoops {
    outer: Vec<Var>,
    /// The selectors of the step before, which stay loops.
    inherited: Vec<Var>,
    unrolled: Vec<Var>,
    columns: Option<Var>,
}

/// Computes each step for one vector of columns of the step after it.
pub fn tile_transform(s: &mut Schedule, group: &FusionGroup, nest: LoopNest, target: &Target) -> Result<()> {
    let FusionGroup { root, producers } = group;
    let lane_count = target.get_lane_count(root.output.dtype()) as i64;
    let mut loops = StepLoops { outer: nest.rows.into_iter().collect(), columns: nest.columns, ..StepLoops::default() };
    let selectors = (0..root.spatial_axes.len()).filter_map(|axis| group.find_selector(root, axis));
    for (var, selector) in nest.selectors.into_iter().zip(selectors) {
        (if selector.is_inherited { &mut loops.inherited } else { &mut loops.unrolled }).push(var);
    }
    for (index, (step, consumer)) in producers.iter().zip(group.iterate_stages()).enumerate() {
        let vectors = loops.vectorize_columns(s, lane_count)?;
        producers[index..].iter().try_for_each(|stage| s.compute_at(&stage.block, &vectors, true))?;
        let mut vars = get_inner_loops(s, &step.block, step.spatial_axes.len())?;
        loops = StepLoops { columns: vars.pop(), ..StepLoops::default() };
        // A step that only gathers is unrolled along the axis that its consumer combines.
        let is_gather = step.descriptor.as_transform().is_none();
        let gathered_axis = consumer.descriptor.as_transform().filter(|_| is_gather).map(|x| x.operand_axis);
        for (axis, var) in vars.into_iter().enumerate() {
            match group.find_selector(step, axis) {
                Some(selector) if selector.is_inherited => loops.inherited.push(var),
                None if gathered_axis != Some(axis) => loops.outer.push(var),
                _ => loops.unrolled.push(var),
            }
        }
    }
    loops.vectorize_columns(s, lane_count).map(drop)
}

/// Puts the `[row, column]` planes of `stage` an odd number of cache lines apart, since a transform goes across them.
pub fn stagger_planes(s: &mut Schedule, stage: &StageBlock) -> Result<()> {
    let (line, plane_axis) = (get_cache_line_elements(stage.output.dtype()), stage.spatial_axes.len() as i64 - 3);
    if plane_axis < 0 { Ok(()) } else { s.storage_align(&stage.block, 0, plane_axis, 2 * line, line) }
}

impl StepLoops {
    /// Returns the loop over vectors, in which the step before this one belongs.
    fn vectorize_columns(&self, s: &mut Schedule, lane_count: i64) -> Result<Var> {
        let columns = self.columns.as_ref().expect("a transform has a last axis");
        let [vectors, lanes] = split_loop(s, columns, [None, Some(lane_count)])?;
        reorder_loops(
            s,
            self.outer.iter().chain([&vectors]).chain(&self.inherited).chain(&self.unrolled).chain([&lanes]),
        )?;
        self.unrolled.iter().try_for_each(|var| s.unroll(var))?;
        s.vectorize(&lanes)?;
        Ok(vectors)
    }
}
