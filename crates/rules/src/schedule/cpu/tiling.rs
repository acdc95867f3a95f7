//! How each fusion group is tiled on a CPU, and the role that this gives to each axis of its root.

use std::ops::Deref;

use tilery_base::Target;
use tilery_ir::te::descriptor::Vectorization;
use tilery_ir::te::{Descriptor, Range};
use tilery_ir::{Func, Index};
use tilery_schedule::{Result, Schedule};

use super::blocking::LoopOrder;
use super::elementwise::{assign_elementwise_roles, tile_elementwise};
use super::gemm::GemmTiling;
use super::reduction::{OuterAxisTiling, tile_inner_axis_reduction};
use super::transform::tile_transform;
use crate::Knobs;
use crate::cost::cpu::{VECTOR_ISSUE_WIDTH, get_float_lane_count};
use crate::schedule::Refusal;
use crate::schedule::group::FusionGroup;
use crate::schedule::loops::{AxisRole, LoopNest};

pub struct TiledGroup {
    group: FusionGroup,
    pub tiling: Tiling,
    /// One for each axis of the root.
    pub axis_roles: Vec<AxisRole>,
    /// Whether the root is an output, or a loop nest that is already scheduled loads it.
    pub is_live_out: bool,
}

pub enum Tiling {
    Gemm(GemmTiling),
    OuterAxisReduction(OuterAxisTiling),
    InnerAxisReduction,
    Transform,
    Elementwise,
}

impl Deref for TiledGroup {
    type Target = FusionGroup;
    fn deref(&self) -> &FusionGroup {
        &self.group
    }
}

impl TiledGroup {
    pub fn from_group(
        group: FusionGroup,
        func: &Func,
        target: &Target,
        knobs: &Knobs,
    ) -> std::result::Result<TiledGroup, Refusal> {
        let (tiling, axis_roles) = match (group.get_descriptor(), group.get_accumulator()) {
            (Descriptor::Transform(_), None) => (Tiling::Transform, group.list_transform_roles()),
            (_, None) => (Tiling::Elementwise, assign_elementwise_roles(&group.root, target)),
            (Descriptor::Gemm(gemm), Some(accumulator)) => {
                let mut roles = assign_epilogue_roles(&group, &[AxisRole::Column, AxisRole::Row]);
                // The groups of a convolution lie inside its rows.
                if roles.first() == Some(&AxisRole::Row) {
                    roles.iter_mut().filter(|role| **role == AxisRole::Batch).for_each(|role| *role = AxisRole::Group);
                }
                (Tiling::Gemm(GemmTiling::new(accumulator, gemm, target, knobs)), roles)
            }
            (Descriptor::Reduction(Vectorization::InnerAxis), _) => {
                (Tiling::InnerAxisReduction, assign_epilogue_roles(&group, &[]))
            }
            (Descriptor::Reduction(vectorization), Some(accumulator)) => {
                let is_stencil = *vectorization == Vectorization::Stencil;
                let inner_roles = &[AxisRole::Column, AxisRole::Row][..1 + usize::from(is_stencil)];
                let tiling = OuterAxisTiling::new(accumulator, is_stencil, target);
                (Tiling::OuterAxisReduction(tiling), assign_epilogue_roles(&group, inner_roles))
            }
            (descriptor, Some(accumulator)) => {
                let name = accumulator.output.name();
                return Err(Refusal(format!("no CPU rule takes the reduction {name}, described as {descriptor:?}")));
            }
        };
        Ok(TiledGroup { is_live_out: func.params.contains(&group.root.output), group, tiling, axis_roles })
    }

    pub fn as_gemm(&self) -> Option<&GemmTiling> {
        if let Tiling::Gemm(gemm) = &self.tiling { Some(gemm) } else { None }
    }

    /// The number of iterations of the axes that have `role`.
    pub fn get_role_extent(&self, role: AxisRole) -> Index {
        let get_factor = |(axis, axis_role): (&Range, &AxisRole)| match (*axis_role, role) {
            (AxisRole::Selector { step, size }, AxisRole::Row) => axis.extent.div_ceil(step * size) * step,
            _ if *axis_role == role => axis.extent.clone(),
            _ => Index::ONE,
        };
        self.root.spatial_axes.iter().zip(&self.axis_roles).map(get_factor).product()
    }

    /// On one core.
    pub fn estimate_cycles(&self, target: &Target) -> f64 {
        let operation_count: f64 = self.iterate_stages().map(|stage| stage.estimate_operation_count()).sum();
        operation_count / (VECTOR_ISSUE_WIDTH as i64 * get_float_lane_count(target)) as f64
    }

    /// `nest` has the loops of one block of the root.
    pub fn tile_loops(
        &self,
        s: &mut Schedule,
        nest: LoopNest,
        tile_order: LoopOrder,
        target: &Target,
        knobs: &Knobs,
    ) -> Result<()> {
        match &self.tiling {
            Tiling::Gemm(gemm) => gemm.tile_loops(s, &self.root, nest, tile_order, target, knobs),
            Tiling::OuterAxisReduction(reduction) => reduction.tile_loops(s, &self.root, nest),
            Tiling::InnerAxisReduction => tile_inner_axis_reduction(s, &self.root, &self.producers[0], target),
            Tiling::Transform => tile_transform(s, self, nest, target),
            Tiling::Elementwise => tile_elementwise(s, self, nest, target, knobs),
        }
    }
}

/// `inner_roles` are those of the accumulator's axes from the last one back. The epilogue's axes that index one of
/// them get its role, and the others are batch axes.
fn assign_epilogue_roles(FusionGroup { root, producers }: &FusionGroup, inner_roles: &[AxisRole]) -> Vec<AxisRole> {
    let load = &root.loads[root.find_load(&producers[0].output).expect("an epilogue loads its accumulator")];
    let get_role = |axis: &Range| {
        let mut roles = load.indices.iter().rev().zip(inner_roles).filter(|(index, _)| index.uses_var(&axis.var));
        roles.next_back().map_or(AxisRole::Batch, |(_, role)| *role)
    };
    root.spatial_axes.iter().map(get_role).collect()
}
