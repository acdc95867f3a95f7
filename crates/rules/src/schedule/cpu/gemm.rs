//! The register tiles of a GEMM.

use tilery_base::Target;
use tilery_ir::te::descriptor::{Gemm, RegisterTile, WeightFormat};
use tilery_ir::{Index, Scope, Var};
use tilery_schedule::{Result, Schedule};

use super::blocking::LoopOrder;
use super::prefetch::try_prefetch;
use crate::Knobs;
use crate::analysis::Access;
use crate::cost::cpu::{
    MAX_UNROLLED_K_EXTENT, MIN_K_EXTENT_WITH_REMAINDER, MIN_SPILLING_EPILOGUE_OPERATIONS, MIN_STAGGERED_ROW_LINES,
    get_cache_line_elements,
};
use crate::cost::register_tile::tune_tile_height;
use crate::cost::{count_operations, estimate_element_count, estimate_extent};
use crate::schedule::group::StageBlock;
use crate::schedule::loops::{LoopNest, get_inner_loops, reorder_loops, split_loop, tile_loop, unroll_register_tile};

/// A [`Gemm`] whose operands are resolved to the loads of `accumulator`.
pub struct GemmTiling {
    pub accumulator: StageBlock,
    pub data: Access,
    pub weights: Access,
    pub weight_format: WeightFormat,
    pub tile: RegisterTile,
}

/// The K loops of a register tile.
pub struct KLoops {
    /// The last goes by `unroll_factor`.
    pub loops: Vec<Var>,
    pub unroll_factor: i64,
}

impl GemmTiling {
    pub fn new(accumulator: &StageBlock, gemm: &Gemm, target: &Target, knobs: &Knobs) -> GemmTiling {
        let [data, weights] = [gemm.data, gemm.weights].map(|load| accumulator.loads[load].clone());
        let (weight_format, tile) = (gemm.weight_format, gemm.tile);
        let tiling = GemmTiling { accumulator: accumulator.clone(), data, weights, weight_format, tile };
        let tile = tune_tile_height(tile, tiling.get_row_count(), accumulator.output.dtype(), target, knobs);
        GemmTiling { tile, ..tiling }
    }

    pub fn get_row_count(&self) -> &Index {
        &self.accumulator.output.shape()[self.accumulator.output.rank() - 2]
    }

    pub fn get_column_count(&self) -> &Index {
        &self.accumulator.output.shape()[self.accumulator.output.rank() - 1]
    }

    /// The bytes of the weights of one column.
    pub fn estimate_column_bytes(&self) -> i64 {
        let k_extent = estimate_element_count(self.accumulator.reduction_axes.iter().map(|axis| &axis.extent));
        k_extent as i64 * self.accumulator.output.dtype().byte_width() as i64
    }

    /// The bytes of data that each further row adds, which are fewer than it loads where stencils overlap.
    pub fn estimate_row_bytes(&self) -> i64 {
        let load_count = self.accumulator.loads.iter().filter(|load| load.buffer == self.data.buffer).count() as i64;
        let distinct_bytes = self.data.estimate_buffer_bytes() as i64 / estimate_extent(self.get_row_count());
        (self.estimate_column_bytes() * load_count).min(distinct_bytes).max(1)
    }

    /// If `stage` produces the data as a matrix, puts its rows an odd number of cache lines apart.
    pub fn stagger_data_rows(&self, s: &mut Schedule, stage: &StageBlock) -> Result<()> {
        let (is_data, line) = (stage.output == self.data.buffer, get_cache_line_elements(stage.output.dtype()));
        match stage.output.shape() {
            [_, k_extent] if is_data && estimate_extent(k_extent) >= MIN_STAGGERED_ROW_LINES * line => {
                s.storage_align(&stage.block, 0, 0, 2 * line, line)
            }
            _ => Ok(()),
        }
    }

    pub fn tile_loops(
        &self,
        s: &mut Schedule,
        epilogue: &StageBlock,
        nest: LoopNest,
        tile_order: LoopOrder,
        target: &Target,
        knobs: &Knobs,
    ) -> Result<()> {
        let [row_tiles, row] = tile_loop(s, nest.rows.as_ref(), self.tile.row_count)?;
        let [panels, column] = tile_loop(s, nest.columns.as_ref(), self.tile.get_column_count())?;
        let tile_loops: Vec<&Var> = tile_order.order_pair([&row_tiles, &panels]).into_iter().flatten().collect();
        reorder_loops(s, tile_loops.iter().copied().chain(&row).chain(&column))?;
        let tile_loop = tile_loops.last().copied();
        let epilogue_lines = match (&row, &column) {
            (Some(row), Some(column)) => self.list_epilogue_lines(s, epilogue, [row, column], target)?,
            _ => Vec::new(),
        };
        self.tile_epilogue(s, epilogue, tile_loop, [row.as_ref(), column.as_ref()], knobs)?;
        let k_loops = self.tile_accumulator(s, knobs)?;
        if !knobs.select_flag("prefetch", true) {
            return Ok(());
        }
        if let Some(tile_loop) = tile_loop {
            let lines = epilogue_lines.into_iter().chain(self.list_next_image_row_lines(s, tile_loop)?);
            lines.for_each(|(buffer, offset)| try_prefetch(s, tile_loop, &buffer, offset));
        }
        // The panels of a batch are packed inside its loop, and are in the cache already.
        let is_uncached = s.func().params.contains(&self.weights.buffer) || self.accumulator.spatial_axes.len() == 2;
        match tile_order {
            LoopOrder::ColumnsFirst if is_uncached => self.prefetch_next_panel(s, row_tiles.as_ref(), &k_loops),
            LoopOrder::ColumnsFirst => Ok(()),
            LoopOrder::RowsFirst => self.prefetch_next_rows(s, panels.as_ref(), &k_loops, target),
        }
    }

    /// Computes the accumulator in `tile_loop`, and vectorizes the loops of the epilogue within a tile.
    fn tile_epilogue(
        &self,
        s: &mut Schedule,
        epilogue: &StageBlock,
        tile_loop: Option<&Var>,
        [row, column]: [Option<&Var>; 2],
        knobs: &Knobs,
    ) -> Result<()> {
        let is_long = count_operations(&epilogue.value) >= MIN_SPILLING_EPILOGUE_OPERATIONS;
        let (true, Some(tile_loop)) = (knobs.select_flag("stage_sums", is_long), tile_loop) else {
            tile_loop.into_iter().try_for_each(|tile_loop| s.compute_at(&self.accumulator.block, tile_loop, true))?;
            return unroll_register_tile(s, row, column, self.tile);
        };
        // A long epilogue needs the registers, so the accumulators go to the stack and it takes them row by row.
        let read_index = s.reads(&epilogue.block)?.iter().position(|buffer| *buffer == self.accumulator.output);
        let copy = s.cache_read(&epilogue.block, read_index.unwrap_or_default(), Scope::Local)?;
        s.compute_at(&copy, tile_loop, true)?;
        s.compute_at(&self.accumulator.block, tile_loop, true)?;
        let copy_loops = get_inner_loops(s, &copy, 2)?;
        unroll_register_tile(s, copy_loops.first(), copy_loops.last(), self.tile)?;
        column.into_iter().try_for_each(|column| s.vectorize(column))
    }

    /// Puts the K loops around one register tile.
    fn tile_accumulator(&self, s: &mut Schedule, knobs: &Knobs) -> Result<KLoops> {
        let mut loops = get_inner_loops(s, &self.accumulator.block, 2 + self.accumulator.reduction_axes.len())?;
        let [row, column] = [loops.remove(0), loops.remove(0)];
        reorder_loops(s, loops.iter().chain([&row, &column]))?;
        let innermost = loops.pop().expect("a GEMM has a K loop");
        let unroll_factor = match s.extent(&innermost)?.as_const() {
            Some(extent) if extent <= MAX_UNROLLED_K_EXTENT && !loops.is_empty() => extent,
            Some(extent) if extent % 2 == 1 && extent < MIN_K_EXTENT_WITH_REMAINDER => 1,
            _ => knobs.select_value("unroll", 2, [4, 1, 8]),
        };
        let [steps, unrolled] = split_loop(s, &innermost, [None, Some(unroll_factor)])?;
        loops.push(steps);
        s.unroll(&unrolled)?;
        unroll_register_tile(s, Some(&row), Some(&column), self.tile)?;
        s.decompose_reduction(&self.accumulator.block, &loops[0])?;
        Ok(KLoops { loops, unroll_factor })
    }
}
