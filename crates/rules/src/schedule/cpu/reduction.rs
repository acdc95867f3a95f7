//! The register tiles of reductions that are no GEMMs.

use tilery_base::Target;
use tilery_ir::te::Range;
use tilery_ir::te::descriptor::RegisterTile;
use tilery_ir::{Index, Var};
use tilery_schedule::{Result, Schedule};

use super::blocking::divide_evenly;
use super::prefetch::try_prefetch;
use crate::cost::cpu::{
    MAX_UNROLLED_REDUCTION_STEPS, MAX_UNROLLED_STENCIL_EXTENT, get_accumulator_count, get_cache_line_elements,
    get_float_lane_count,
};
use crate::cost::register_tile::MAX_ROW_COUNT;
use crate::cost::{div_ceil, estimate_extent};
use crate::schedule::group::StageBlock;
use crate::schedule::loops::{LoopNest, get_inner_loops, reorder_loops, split_loop, tile_loop, unroll_register_tile};

/// A reduction with outer-axis vectorization.
pub struct OuterAxisTiling {
    accumulator: StageBlock,
    is_stencil: bool,
    pub tile: RegisterTile,
}

/// A narrow accumulator may have wide inputs, which then take at most two registers.
fn get_lane_count(accumulator: &StageBlock, target: &Target) -> i64 {
    (target.get_lane_count(accumulator.output.dtype()) as i64).min(2 * get_float_lane_count(target))
}

impl OuterAxisTiling {
    pub fn new(accumulator: &StageBlock, is_stencil: bool, target: &Target) -> OuterAxisTiling {
        let (lane_count, axes) = (get_lane_count(accumulator, target), &accumulator.spatial_axes);
        let tile = if is_stencil {
            // Each row keeps its accumulator and about one load in registers.
            let max_row_count = (target.vector_registers as i64 / 2 - 1).min(MAX_ROW_COUNT);
            let row_count = divide_evenly(estimate_extent(&axes[axes.len() - 2].extent), max_row_count, 1);
            RegisterTile { row_count, vector_count: 1, lane_count }
        } else {
            let column_count = &axes[axes.len() - 1].extent;
            let max_count = get_accumulator_count(target) * if column_count.as_const().is_some() { 2 } else { 1 };
            let vector_count = divide_evenly(div_ceil(estimate_extent(column_count), lane_count), max_count, 1);
            RegisterTile { row_count: 1, vector_count, lane_count }
        };
        OuterAxisTiling { accumulator: accumulator.clone(), is_stencil, tile }
    }

    pub fn tile_loops(&self, s: &mut Schedule, epilogue: &StageBlock, nest: LoopNest) -> Result<()> {
        let (block, tile) = (&self.accumulator.block, self.tile);
        let [row_tiles, row] = tile_loop(s, nest.rows.as_ref(), tile.row_count)?;
        let [column_tiles, column] = tile_loop(s, nest.columns.as_ref(), tile.get_column_count())?;
        reorder_loops(s, [&row_tiles, &column_tiles, &row, &column].into_iter().flatten())?;
        column_tiles.iter().try_for_each(|tiles| s.compute_at(block, tiles, true))?;
        unroll_register_tile(s, row.as_ref(), column.as_ref(), tile)?;
        column_tiles
            .iter()
            .filter(|_| self.is_stencil)
            .try_for_each(|tiles| self.prefetch_next_row(s, epilogue, tiles))?;

        let tile_rank = 1 + usize::from(self.is_stencil);
        let mut tile_loops = get_inner_loops(s, block, tile_rank + self.accumulator.reduction_axes.len())?;
        let reduction_loops = tile_loops.split_off(tile_rank);
        reorder_loops(s, reduction_loops.iter().chain(&tile_loops))?;
        let innermost = &reduction_loops[reduction_loops.len() - 1];
        if s.extent(innermost)?.as_const().is_some_and(|extent| extent <= MAX_UNROLLED_STENCIL_EXTENT) {
            s.unroll(innermost)?;
        }
        unroll_register_tile(s, tile_loops[..tile_rank - 1].first(), tile_loops.last(), tile)?;
        s.decompose_reduction(block, &reduction_loops[0]).map(drop)
    }

    /// A stencil crosses many pixels at once, which the hardware prefetcher cannot follow. So each tile prefetches, in
    /// order, its share of the input that the next image row is the first to load, and of the outputs stored soon.
    fn prefetch_next_row(&self, s: &mut Schedule, epilogue: &StageBlock, tile_loop: &Var) -> Result<()> {
        let (accumulator, tile) = (&self.accumulator, self.tile);
        let (Some(load), [.., y, x, channel], [tap_y, tap_x]) =
            (accumulator.find_main_load(), &accumulator.spatial_axes[..], &accumulator.reduction_axes[..])
        else {
            return Ok(());
        };
        let get_stride = |axis: &Range, tap: &Range| {
            let stride = load.get_stride(&axis.var)?.exact_div(&load.get_stride(&tap.var)?)?;
            stride.as_const().filter(|stride| (1..=2).contains(stride))
        };
        let (Some(stride_y), Some(stride_x), true) =
            (get_stride(y, tap_y), get_stride(x, tap_x), load.is_contiguous(&channel.var))
        else {
            return Ok(());
        };
        let to_row_start = |var: &Var| [x, channel, tap_x].iter().any(|axis| axis.var == *var).then_some(Index::ZERO);
        let progress = &x.var * &channel.extent + &channel.var * tile.row_count;
        let indices: Vec<Index> = accumulator.spatial_axes.iter().map(|axis| (&axis.var).into()).collect();
        let output_start = Index::flatten(&indices, accumulator.output.shape()).substitute(&to_row_start)
            + &channel.extent * (2 * tile.row_count);
        let input_start = load.offset.replace_var(&tap_y.var, &tap_y.extent).substitute(&to_row_start);

        let (block, mut loops) = (s.lookup_block(&accumulator.block)?.clone(), s.get_loops(&accumulator.block)?);
        let inner_loops = loops.split_off(loops.iter().position(|var| var == tile_loop).map_or(0, |index| index + 1));
        for (buffer, start, rate) in
            [(&load.buffer, input_start, stride_y * stride_x), (&epilogue.output, output_start, 1)]
        {
            let start = (start + &progress * rate).substitute(&|axis| block.get_binding(axis));
            let start = start.substitute(&|var| inner_loops.contains(var).then_some(Index::ZERO));
            let is_parameter = s.func().params.contains(buffer);
            let element_count = if is_parameter { tile.row_count * tile.get_column_count() * rate } else { 0 };
            for offset in (0..element_count).step_by(get_cache_line_elements(buffer.dtype()) as usize) {
                try_prefetch(s, tile_loop, buffer, &start + offset);
            }
        }
        Ok(())
    }
}

/// Each lane reduces its share of the elements, and then the lanes are combined.
pub fn tile_inner_axis_reduction(
    s: &mut Schedule,
    epilogue: &StageBlock,
    accumulator: &StageBlock,
    target: &Target,
) -> Result<()> {
    let (block, reduction_axes) = (&accumulator.block, &accumulator.reduction_axes);
    if let Some(output_loop) = get_inner_loops(s, &epilogue.block, epilogue.spatial_axes.len())?.last()
        && !s.get_loops(block)?.contains(output_loop)
    {
        s.compute_at(block, output_loop, true)?;
    }
    let (lane_count, max_vector_count) = (get_lane_count(accumulator, target), get_accumulator_count(target));
    let extent = reduction_axes[reduction_axes.len() - 1].extent.as_const();
    let vector_count = match extent {
        Some(extent) if extent < lane_count => return Ok(()),
        Some(extent) => [max_vector_count, 2].into_iter().find(|count| extent >= 2 * count * lane_count).unwrap_or(1),
        None => 2,
    };
    let mut reduction_loops = get_inner_loops(s, block, reduction_axes.len())?;
    let innermost = reduction_loops.pop().expect("a reduction has a loop");
    let [steps, lanes] = split_loop(s, &innermost, [None, Some(vector_count * lane_count)])?;
    let partial = s.rfactor(&lanes, accumulator.spatial_axes.len() as i64)?;
    s.vectorize(&lanes)?;
    s.decompose_reduction(&partial, reduction_loops.first().unwrap_or(&steps))?;
    if extent.is_some_and(|extent| extent <= MAX_UNROLLED_REDUCTION_STEPS * vector_count * lane_count) {
        s.unroll(&steps)?;
    }
    let combined_lanes = get_inner_loops(s, block, 1)?.remove(0);
    s.decompose_reduction(block, &combined_lanes)?;
    s.vectorize(&combined_lanes)
}
