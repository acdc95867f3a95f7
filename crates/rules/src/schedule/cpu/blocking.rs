//! Cache blocking: how the last fusion group of a loop nest is cut into blocks for caches and threads.

use tilery_base::Target;
use tilery_ir::{Index, Var};
use tilery_schedule::{Result, Schedule};

use super::gemm::GemmTiling;
use super::tiling::{TiledGroup, Tiling};
use crate::Knobs;
use crate::analysis::Access;
use crate::cost::cpu::{
    ATTENTION_BLOCK_TILES, CACHE_LINE_BYTES, ELEMENTWISE_BLOCK_EXTENT, INTERLEAVED_ROW_COUNT,
    MAX_INTERLEAVED_ROW_EXTENT, MAX_TILES_PER_PANEL, MAX_TILES_PER_TASK, MIN_ROWS_TO_HIDE_WEIGHT_LATENCY,
    MIN_TILES_PER_PANEL, PACKING_BLOCK_TILES, REMOTE_CACHE_BYTE_COST, STENCIL_BLOCK_TILES, TASK_WEIGHT_BYTES,
    TRANSPOSE_BLOCK, WINOGRAD_BLOCK_TILES, get_min_task_count, get_resident_bytes,
};
use crate::cost::{div_ceil, estimate_extent, get_min_extent};
use crate::schedule::loops::{AxisRole, LoopNest, reorder_loops, tile_loop};

/// Blocks of columns are whole float32 cache lines, so that two threads share none.
const COLUMN_ALIGNMENT: i64 = CACHE_LINE_BYTES / 4;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum LoopOrder {
    #[default]
    RowsFirst,
    ColumnsFirst,
}

/// By default, each batch item is one block.
#[derive(Default)]
pub struct Blocking {
    /// The extents of a block, where it does not have the whole axis.
    row_count: Option<i64>,
    column_count: Option<i64>,
    /// The iterations of the last batch axis in a block, if more than one.
    batch_size: Option<i64>,
    block_order: LoopOrder,
    /// The order of the register tiles in a block.
    pub tile_order: LoopOrder,
}

/// A loop over blocks.
pub struct OuterLoop {
    pub var: Var,
    pub extent: Index,
    /// The axes of the group's root that it partitions.
    pub axes: Vec<Var>,
}

pub fn select_blocking(last: &TiledGroup, earlier: &[TiledGroup], target: &Target, knobs: &Knobs) -> Blocking {
    let blocking = select_default_blocking(last, earlier, target, knobs);
    let last_tile = earlier.iter().chain([last]).rev().find_map(TiledGroup::as_gemm).map(|gemm| gemm.tile);
    let [height, width] = last_tile.map_or([1, COLUMN_ALIGNMENT], |tile| [tile.row_count, tile.get_column_count()]);
    Blocking {
        row_count: blocking.row_count.map(|count| knobs.select_size("block_rows", count, height)),
        column_count: blocking.column_count.map(|count| knobs.select_size("block_columns", count, width)),
        ..blocking
    }
}

fn select_default_blocking(last: &TiledGroup, earlier: &[TiledGroup], target: &Target, knobs: &Knobs) -> Blocking {
    let [batch_size, row_count, column_count] =
        [AxisRole::Batch, AxisRole::Row, AxisRole::Column].map(|role| last.get_role_extent(role));
    let has_few_tasks = get_min_extent(&batch_size) < get_min_task_count(target);
    let is_produced_here = |load: &Access| earlier.iter().any(|group| group.root.output == load.buffer);
    match (&last.tiling, earlier.iter().rev().find_map(TiledGroup::as_gemm)) {
        (Tiling::Gemm(gemm), Some(_)) => block_attention(gemm, earlier, target),
        (Tiling::Gemm(gemm), None)
            if is_produced_here(&gemm.weights) && (!is_produced_here(&gemm.data) || !has_few_tasks) =>
        {
            block_packing_gemm(gemm, has_few_tasks, target)
        }
        (Tiling::Gemm(gemm), None) if last.axis_roles.contains(&AxisRole::Group) => {
            block_grouped_gemm(gemm, &last.get_role_extent(AxisRole::Group), target)
        }
        (Tiling::Gemm(gemm), None) if is_produced_here(&gemm.data) => {
            // A block that computes its own prologue is one task, so the blocks themselves must be balanced.
            let blocking = block_prepacked_gemm(gemm, target, knobs);
            let balance_block = |max_rows| match row_count.as_const() {
                Some(row_count) => balance_row_blocks(row_count, max_rows, gemm.tile.row_count, target.threads as i64),
                None => max_rows,
            };
            Blocking { row_count: blocking.row_count.map(balance_block), ..blocking }
        }
        // The weights stay in the cache, and each of many batch items, such as the rows of an image, is a task.
        (Tiling::Gemm(gemm), None)
            if !has_few_tasks && gemm.weights.estimate_buffer_bytes() <= get_resident_bytes(target) as f64 =>
        {
            Blocking::default()
        }
        (Tiling::Gemm(gemm), None) => block_prepacked_gemm(gemm, target, knobs),
        (Tiling::Transform, Some(gemm)) => block_winograd(gemm, target, knobs),
        (Tiling::Transform, None) => Blocking { row_count: Some(1), ..Blocking::default() },
        (Tiling::OuterAxisReduction(reduction), _) => {
            let block_rows = STENCIL_BLOCK_TILES * reduction.tile.row_count;
            let splits_rows = has_few_tasks && row_count.as_const().is_none_or(|count| count >= 4 * block_rows);
            let (column_count, alignment) =
                (estimate_extent(&column_count), reduction.tile.get_column_count().max(COLUMN_ALIGNMENT));
            let block_columns = divide_evenly(column_count, column_count / target.threads as i64, alignment);
            Blocking {
                row_count: splits_rows.then_some(block_rows),
                column_count: (has_few_tasks && !splits_rows && earlier.is_empty()).then_some(block_columns),
                ..Blocking::default()
            }
        }
        (Tiling::Elementwise, _) if !row_count.is_const(1) => {
            let [row_count, column_count] = TRANSPOSE_BLOCK.map(Some);
            Blocking { row_count, column_count, ..Blocking::default() }
        }
        (Tiling::Elementwise, _) => {
            let is_long = column_count.as_const().is_none_or(|count| count >= 2 * ELEMENTWISE_BLOCK_EXTENT);
            let row_axis = last.root.spatial_axes.iter().rev().nth(1);
            let interleaves_rows = earlier.iter().any(|group| matches!(group.tiling, Tiling::InnerAxisReduction))
                && column_count.as_const().is_some_and(|count| count <= MAX_INTERLEAVED_ROW_EXTENT)
                && row_axis.is_some_and(|axis| get_min_extent(&axis.extent) >= INTERLEAVED_ROW_COUNT)
                && get_min_extent(&batch_size) >= INTERLEAVED_ROW_COUNT * get_min_task_count(target);
            Blocking {
                column_count: (is_long && has_few_tasks && earlier.is_empty()).then_some(ELEMENTWISE_BLOCK_EXTENT),
                batch_size: interleaves_rows.then_some(INTERLEAVED_ROW_COUNT),
                ..Blocking::default()
            }
        }
        (Tiling::InnerAxisReduction, _) => Blocking::default(),
    }
}

/// The weights are already packed, and arrive from memory.
fn block_prepacked_gemm(gemm: &GemmTiling, target: &Target, knobs: &Knobs) -> Blocking {
    let (tile, thread_count, cache_bytes) = (gemm.tile, target.threads as i64, get_resident_bytes(target));
    let (row_count, column_count) = (estimate_extent(gemm.get_row_count()), estimate_extent(gemm.get_column_count()));
    let weight_bytes = gemm.estimate_column_bytes().saturating_mul(column_count);
    let is_dynamic = gemm.get_row_count().as_const().is_none();
    let is_weight_stationary = weight_bytes <= if is_dynamic { cache_bytes / 4 } else { cache_bytes }
        && (row_count >= MIN_ROWS_TO_HIDE_WEIGHT_LATENCY * thread_count
            || is_dynamic && weight_bytes <= TASK_WEIGHT_BYTES);
    if knobs.select_flag("weights_stay", is_weight_stationary) {
        // The weights stay in the cache, and the rows stream through it once.
        let tile_count = (TASK_WEIGHT_BYTES / weight_bytes).clamp(1, MAX_TILES_PER_TASK);
        return Blocking { row_count: Some(tile_count * tile.row_count), ..Blocking::default() };
    }
    // A block of rows stays in the cache, and the panels stream through it.
    let resident_tile_count = cache_bytes / gemm.estimate_row_bytes() / tile.row_count;
    let max_rows = resident_tile_count.clamp(MIN_TILES_PER_PANEL, MAX_TILES_PER_PANEL) * tile.row_count;
    let panel_count = estimate_extent(&gemm.get_column_count().div_ceil(tile.get_column_count()));
    let activation_bytes = row_count as f64 * (gemm.estimate_row_bytes() + 4 * column_count) as f64;
    let parallelizes_rows = activation_bytes * REMOTE_CACHE_BYTE_COST > weight_bytes as f64
        || panel_count < get_min_task_count(target) && panel_count % thread_count != 0;
    let block_rows = match is_dynamic {
        true => max_rows,
        false => {
            let thread_count = if knobs.select_flag("share_rows", parallelizes_rows) { thread_count } else { 1 };
            divide_among_threads(row_count, max_rows, tile.row_count, thread_count)
        }
    };
    Blocking {
        row_count: Some(block_rows),
        column_count: Some(tile.get_column_count()),
        tile_order: LoopOrder::ColumnsFirst,
        ..Blocking::default()
    }
}

/// A block of rows stays in the cache while each group takes its part of every row.
fn block_grouped_gemm(gemm: &GemmTiling, group_count: &Index, target: &Target) -> Blocking {
    let (height, row_count) = (gemm.tile.row_count, gemm.get_row_count());
    let output_bytes = estimate_extent(group_count) * estimate_extent(gemm.get_column_count()) * 4;
    let row_bytes = gemm.data.estimate_buffer_bytes() as i64 / estimate_extent(row_count) + output_bytes;
    let max_rows = (get_resident_bytes(target) / 2 / row_bytes / height).max(MIN_TILES_PER_PANEL) * height;
    let block_rows = row_count
        .as_const()
        .map_or(max_rows, |count| divide_among_threads(count, max_rows, height, target.threads as i64));
    Blocking { row_count: Some(block_rows), tile_order: LoopOrder::ColumnsFirst, ..Blocking::default() }
}

/// The kernel packs the weights: a block of panels stays in the cache while all the rows stream through it.
fn block_packing_gemm(gemm: &GemmTiling, has_few_tasks: bool, target: &Target) -> Blocking {
    let (width, thread_count) = (gemm.tile.get_column_count(), if has_few_tasks { target.threads as i64 } else { 1 });
    let panel_count = div_ceil(estimate_extent(gemm.get_column_count()), width);
    let max_panels = (get_resident_bytes(target) / gemm.estimate_column_bytes() / width).clamp(1, panel_count);
    // Uneven blocks would leave a thread idle at the end, so narrower ones are tried too.
    let get_makespan = |panels: &i64| div_ceil(div_ceil(panel_count, *panels), thread_count) * panels;
    let block_panels = (div_ceil(max_panels, 2)..=max_panels).rev().min_by_key(get_makespan).unwrap_or(1);
    Blocking {
        row_count: Some(PACKING_BLOCK_TILES * gemm.tile.row_count),
        column_count: Some(block_panels * width),
        block_order: LoopOrder::ColumnsFirst,
        ..Blocking::default()
    }
}

/// A GEMM of the rows of another: those rows stay in the cache from one to the other.
fn block_attention(gemm: &GemmTiling, earlier: &[TiledGroup], target: &Target) -> Blocking {
    let resident_rows = get_resident_bytes(target) / (2 * gemm.estimate_column_bytes());
    let heights = earlier.iter().filter_map(TiledGroup::as_gemm).map(|gemm| gemm.tile.row_count);
    let common_multiple = heights.fold(gemm.tile.row_count, |multiple, height| {
        (1..=height).map(|factor| multiple * factor).find(|x| x % height == 0).unwrap_or(multiple)
    });
    let max_rows = resident_rows.min(ATTENTION_BLOCK_TILES * gemm.tile.row_count);
    let block_rows = match gemm.get_row_count().as_const() {
        Some(row_count) => divide_evenly(row_count, max_rows, common_multiple),
        None => (max_rows / common_multiple).max(1) * common_multiple,
    };
    Blocking { row_count: Some(block_rows), tile_order: LoopOrder::ColumnsFirst, ..Blocking::default() }
}

/// A block of Winograd tiles is transformed, and then multiplied by one panel of weights after another.
fn block_winograd(gemm: &GemmTiling, target: &Target, knobs: &Knobs) -> Blocking {
    let (height, width, thread_count) = (gemm.tile.row_count, gemm.tile.get_column_count(), target.threads as i64);
    let row_count = estimate_extent(gemm.get_row_count());
    let has_few_panels = estimate_extent(gemm.get_column_count()) < get_min_task_count(target) * width;
    // With few tiles, each thread loads its own part of the weights once, and all of the transformed tiles.
    let (block_order, thread_count) =
        match knobs.select_flag("share_rows", has_few_panels || row_count >= 2 * WINOGRAD_BLOCK_TILES * thread_count) {
            true => (LoopOrder::RowsFirst, thread_count),
            false => (LoopOrder::ColumnsFirst, 1),
        };
    let block_rows = divide_among_threads(row_count, WINOGRAD_BLOCK_TILES / height * height, height, thread_count);
    Blocking { row_count: Some(block_rows), column_count: Some(width), block_order, ..Blocking::default() }
}

/// The rows of a block, from half of `max_rows` up to it, with which the last thread finishes soonest.
fn balance_row_blocks(row_count: i64, max_rows: i64, tile_height: i64, thread_count: i64) -> i64 {
    let (tile_count, max_tiles) = (div_ceil(row_count, tile_height), max_rows / tile_height);
    let get_makespan = |block_tiles: &i64| {
        let (block_count, remainder) = (tile_count / block_tiles, tile_count % block_tiles);
        block_count / thread_count * block_tiles
            + if block_count % thread_count == 0 { remainder } else { *block_tiles }
    };
    (div_ceil(max_tiles, 2)..=max_tiles).rev().min_by_key(get_makespan).map_or(max_rows, |tiles| tiles * tile_height)
}

/// The extent of equal blocks of about `max_extent`, in whole tiles, whose number is a multiple of `thread_count`.
fn divide_among_threads(extent: i64, max_extent: i64, tile_extent: i64, thread_count: i64) -> i64 {
    let block_count = div_ceil(div_ceil(extent, max_extent), thread_count) * thread_count;
    div_ceil(div_ceil(extent, block_count), tile_extent) * tile_extent
}

/// The extent that gives the minimum number of equal blocks of at most `max_extent`, rounded up to a multiple of
/// `alignment`.
pub fn divide_evenly(extent: i64, max_extent: i64, alignment: i64) -> i64 {
    divide_among_threads(extent, (max_extent / alignment).max(1) * alignment, alignment, 1)
}

impl LoopOrder {
    pub fn order_pair<T>(self, [rows, columns]: [T; 2]) -> [T; 2] {
        if self == LoopOrder::RowsFirst { [rows, columns] } else { [columns, rows] }
    }
}

impl Blocking {
    /// Returns the loops over blocks, and those of one block.
    pub fn split_into_blocks(
        &self,
        s: &mut Schedule,
        group: &TiledGroup,
        nest: LoopNest,
    ) -> Result<(Vec<OuterLoop>, LoopNest)> {
        let list_axes = |has_role: &dyn Fn(AxisRole) -> bool| -> Vec<Var> {
            let axes = group.root.spatial_axes.iter().zip(&group.axis_roles);
            axes.filter(|(_, role)| has_role(**role)).map(|(axis, _)| axis.var.clone()).collect()
        };
        let mut split_blocks = |var: Option<Var>, block_extent: Option<i64>| match block_extent {
            Some(block_extent) => {
                let loop_extent = var.iter().find_map(|var| s.extent(var).ok()?.as_const());
                tile_loop(s, var.as_ref(), block_extent.min(loop_extent.unwrap_or(block_extent)))
            }
            None => Ok([None, var]),
        };
        let [row_blocks, rows] = split_blocks(nest.rows, self.row_count)?;
        let [column_blocks, columns] = split_blocks(nest.columns, self.column_count)?;
        let [batch_blocks, batch_items] = split_blocks(nest.batch.last().cloned(), self.batch_size)?;
        let batch_items = batch_items.filter(|_| batch_blocks.is_some());
        let mut batch = nest.batch;
        batch.last_mut().into_iter().zip(batch_blocks).for_each(|(var, blocks)| *var = blocks);
        let [first, second] = self.block_order.order_pair([
            row_blocks.map(|var| (var, list_axes(&|role| matches!(role, AxisRole::Row | AxisRole::Selector { .. })))),
            column_blocks.map(|var| (var, list_axes(&|role| role == AxisRole::Column))),
        ]);
        let batch_axes = list_axes(&|role| matches!(role, AxisRole::Batch | AxisRole::Group));
        let batch = batch.into_iter().zip(batch_axes).map(|(var, axis)| (var, vec![axis]));
        let (before_batch, after_batch) =
            if group.axis_roles.contains(&AxisRole::Group) { (first, None) } else { (None, first) };
        let outer_loops = before_batch.into_iter().chain(batch).chain(after_batch).chain(second);
        let outer_loops = outer_loops.map(|(var, axes)| Ok(OuterLoop { extent: s.extent(&var)?, var, axes }));
        let outer_loops = outer_loops.collect::<Result<Vec<OuterLoop>>>()?;
        let inner_loops = batch_items.iter().chain(&rows).chain(&nest.selectors).chain(&columns);
        reorder_loops(s, outer_loops.iter().map(|x| &x.var).chain(inner_loops))?;
        Ok((outer_loops, LoopNest { batch: Vec::new(), rows, selectors: nest.selectors, columns }))
    }
}
