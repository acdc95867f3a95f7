//! Elementwise stages, among them transpositions and packing.

use tilery_base::Target;
use tilery_ir::ExprKind;
use tilery_schedule::{Result, Schedule};

use super::tiling::TiledGroup;
use crate::analysis::Access;
use crate::cost::cpu::{
    FUSED_LOOP_VECTORS, MAX_PACKED_PIECE_VECTORS, MAX_UNROLLED_ROW_VECTORS, MIN_DISTANT_ROW_STRIDE,
    get_float_lane_count,
};
use crate::cost::{MAX_DENSE_STRIDE, estimate_extent};
use crate::schedule::loops::{AxisRole, LoopNest, reorder_loops, tile_loop};
use crate::{Knobs, Stage};

pub fn assign_elementwise_roles(stage: &Stage, target: &Target) -> Vec<AxisRole> {
    let (axes, lane_count) = (&stage.spatial_axes, get_float_lane_count(target));
    let mut roles = vec![AxisRole::Batch; axes.len()];
    let Some(last) = axes.last() else { return roles };
    // A copy of a narrow piece from each of many distant rows takes a few rows at a time through all the pieces.
    if let ([piece, row, _], Some(load)) = (&axes[..], stage.find_main_load())
        && load.is_contiguous(&last.var)
        && last.extent.as_const().is_some_and(|width| load.estimate_stride(&piece.var, &piece.extent) == width as f64)
        && load.estimate_stride(&row.var, &row.extent) >= MIN_DISTANT_ROW_STRIDE
        && estimate_extent(&last.extent) <= MAX_PACKED_PIECE_VECTORS * lane_count
    {
        return vec![AxisRole::Group, AxisRole::Row, AxisRole::Column];
    }
    // A transposition goes by square tiles, whose rows run along the axis that is contiguous in the input.
    let strided_load = stage.find_main_load().filter(|x| x.estimate_stride(&last.var, &last.extent) > MAX_DENSE_STRIDE);
    let transposed_axis = strided_load.and_then(|load| axes.iter().position(|axis| load.is_contiguous(&axis.var)));
    let sufficient_extent = if transposed_axis.is_some() { i64::MAX } else { FUSED_LOOP_VECTORS * lane_count };
    for (role, innermost) in [(AxisRole::Column, Some(axes.len() - 1)), (AxisRole::Row, transposed_axis)] {
        let Some(mut axis) = innermost else { continue };
        let mut extent = axes[axis].extent.clone();
        roles[axis] = role;
        while axis > 0 && extent.as_const().is_none_or(|x| x < sufficient_extent) && can_fuse_with_next(stage, axis - 1)
        {
            axis -= 1;
            roles[axis] = role;
            extent = extent * &axes[axis].extent;
        }
    }
    roles
}

/// Whether every load is linear in the fusion of `axis` and the next one, and nothing else depends on them.
fn can_fuse_with_next(stage: &Stage, axis: usize) -> bool {
    let (outer, inner) = (&stage.spatial_axes[axis], &stage.spatial_axes[axis + 1]);
    let mut is_only_in_loads = true;
    stage.value.walk(&mut |node| {
        if matches!(node.kind(), ExprKind::Index(_) | ExprKind::Cond(_) | ExprKind::Checked(..)) {
            is_only_in_loads &= !node.uses_var(&outer.var) && !node.uses_var(&inner.var)
        }
    });
    let is_linear = |load: &Access| {
        let strides = load.get_stride(&outer.var).zip(load.get_stride(&inner.var));
        strides.is_some_and(|(outer_stride, inner_stride)| outer_stride == inner_stride * &inner.extent)
    };
    is_only_in_loads && stage.loads.iter().all(is_linear)
}

pub fn tile_elementwise(
    s: &mut Schedule,
    group: &TiledGroup,
    nest: LoopNest,
    target: &Target,
    knobs: &Knobs,
) -> Result<()> {
    let (Some(columns), Some(last)) = (nest.columns, group.root.spatial_axes.last()) else { return Ok(()) };
    let (lane_count, column_count) = (get_float_lane_count(target), s.extent(&columns)?.as_const());
    let mut is_piecewise = false;
    group
        .root
        .value
        .walk(&mut |node| is_piecewise |= matches!(node.kind(), ExprKind::Cond(x) if x.uses_var(&last.var)));
    // Several registers at a time overlap the long dependency chains of math functions. A transposition goes by square
    // tiles, and a concatenation by the narrowest vectors, since one that crosses a concat boundary is slow.
    let register_count = match column_count {
        _ if nest.rows.is_some() || is_piecewise => 1,
        Some(_) => 4,
        None => 2,
    };
    let width = knobs.select_value("registers", register_count, [2, 4, 1]) * lane_count;
    let [vectors, lanes] = tile_loop(s, Some(&columns), width)?;
    let [row_tiles, rows] = tile_loop(s, nest.rows.as_ref(), width)?;
    match &nest.batch[..] {
        [pieces] if group.axis_roles[0] == AxisRole::Group => {
            reorder_loops(s, row_tiles.iter().chain([pieces]).chain(&vectors).chain(&rows).chain(&lanes))?
        }
        _ => reorder_loops(s, [&vectors, &row_tiles, &rows, &lanes].into_iter().flatten())?,
    }
    let is_short = column_count.is_some_and(|count| count <= MAX_UNROLLED_ROW_VECTORS * lane_count);
    let unrolls_vectors = is_piecewise && rows.is_none() && is_short;
    rows.iter().chain(vectors.iter().filter(|_| unrolls_vectors)).try_for_each(|var| s.unroll(var))?;
    lanes.iter().try_for_each(|lanes| s.vectorize(lanes))
}
