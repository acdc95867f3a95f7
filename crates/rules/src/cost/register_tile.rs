//! The cost of a GEMM's register tile on a CPU.

use tilery_base::Target;
use tilery_ir::te::descriptor::RegisterTile;
use tilery_ir::{DType, Index};

use super::cpu::{VECTOR_ISSUE_WIDTH, get_max_panel_vector_count};
use super::extent::estimate_dynamic_row_count;
use super::{div_ceil, estimate_extent};
use crate::Knobs;

/// Each row needs an address register when rows are unevenly spaced, and x86-64 has about eight available.
pub const MAX_ROW_COUNT: i64 = 8;
/// The cycles of a K step that do not overlap its arithmetic: for each row, for each vector of weights, which come
/// from a farther cache, and for the loop. Empirical.
const ROW_OVERHEAD_CYCLES: f64 = 0.04;
const VECTOR_OVERHEAD_CYCLES: f64 = 0.1;
const LOOP_OVERHEAD_CYCLES: f64 = 0.2;
/// What the masked last tile of a dynamic row count adds, in whole tiles. Empirical.
const DYNAMIC_REMAINDER_TILES: f64 = 0.25;
/// How many of the best tiles a tuner may try.
const CANDIDATE_COUNT: usize = 3;

/// The best tile of each width for a GEMM of this size, the fastest first.
pub fn rank_tiles(row_count: &Index, column_count: &Index, dtype: DType, target: &Target) -> Vec<RegisterTile> {
    let lane_count = target.get_lane_count(dtype) as i64;
    let max_vector_count = div_ceil(estimate_extent(column_count), lane_count).min(get_max_panel_vector_count(target));
    let tiles = (1..=max_vector_count).map(|count| fit_tile_to_panel(count * lane_count, row_count, dtype, target));
    sort_by_cycles(tiles.collect(), row_count, column_count, target)
}

/// The width of the panels of a GEMM of this size.
pub fn select_panel_width(
    row_count: &Index,
    column_count: &Index,
    dtype: DType,
    target: &Target,
    knobs: &Knobs,
) -> i64 {
    let tiles = rank_tiles(row_count, column_count, dtype, target);
    let candidates = tiles.iter().take(CANDIDATE_COUNT).map(|tile| tile.vector_count);
    knobs.select_value("tile_vectors", tiles[0].vector_count, candidates) * tiles[0].lane_count
}

/// The fastest tile that is `panel_width` columns wide.
pub fn fit_tile_to_panel(panel_width: i64, row_count: &Index, dtype: DType, target: &Target) -> RegisterTile {
    rank_tile_heights(panel_width, row_count, dtype, target)[0]
}

/// `tile`, with another height if `knobs` has one. That changes no layout, so it is a knob of the schedule.
pub fn tune_tile_height(
    tile: RegisterTile,
    row_count: &Index,
    dtype: DType,
    target: &Target,
    knobs: &Knobs,
) -> RegisterTile {
    let tiles = rank_tile_heights(tile.get_column_count(), row_count, dtype, target);
    let candidates = tiles.iter().take(CANDIDATE_COUNT).map(|tile| tile.row_count);
    RegisterTile { row_count: knobs.select_value("tile_rows", tile.row_count, candidates), ..tile }
}

fn rank_tile_heights(panel_width: i64, row_count: &Index, dtype: DType, target: &Target) -> Vec<RegisterTile> {
    let lane_count = target.get_lane_count(dtype) as i64;
    let vector_count = div_ceil(panel_width, lane_count);
    // One register holds the broadcast data and, if several rows use them, one holds each vector of weights.
    // An integer multiplication needs one more before it is added.
    let accumulator_count = target.vector_registers as i64 - 1 - vector_count - i64::from(dtype.is_integer());
    let heights = 1..=(accumulator_count / vector_count).clamp(1, MAX_ROW_COUNT);
    let tiles = heights.map(|row_count| RegisterTile { row_count, vector_count, lane_count });
    sort_by_cycles(tiles.collect(), row_count, &panel_width.into(), target)
}

fn sort_by_cycles(
    mut tiles: Vec<RegisterTile>,
    row_count: &Index,
    column_count: &Index,
    target: &Target,
) -> Vec<RegisterTile> {
    let estimate_cycles = |tile: &RegisterTile| estimate_step_cycles(tile, row_count, column_count, target);
    tiles.sort_by(|a, b| estimate_cycles(a).total_cmp(&estimate_cycles(b)));
    tiles
}

/// The cycles of one core for one K step of a whole GEMM.
pub fn estimate_step_cycles(tile: &RegisterTile, row_count: &Index, column_count: &Index, target: &Target) -> f64 {
    // The extent and the number of the whole tiles, and of the remainder.
    let split_extent =
        |extent: i64, size: i64| [(size, (extent / size) as f64), (extent % size, f64::from(extent % size > 0))];
    let row_tiles = match row_count.as_const() {
        Some(row_count) => split_extent(row_count.max(1), tile.row_count),
        None => [
            (tile.row_count, estimate_dynamic_row_count(row_count) as f64 / tile.row_count as f64),
            (tile.row_count, DYNAMIC_REMAINDER_TILES),
        ],
    };
    let column_tiles = split_extent(div_ceil(estimate_extent(column_count), tile.lane_count), tile.vector_count);
    let estimate_tile_cycles = |height: i64, vector_count: i64| {
        let arithmetic =
            ((height * vector_count) as f64 / target.fma_pipes.count as f64).max(target.fma_pipes.latency as f64);
        let loads = (height + vector_count) as f64 / VECTOR_ISSUE_WIDTH as f64;
        arithmetic.max(loads)
            + ROW_OVERHEAD_CYCLES * height as f64
            + VECTOR_OVERHEAD_CYCLES * vector_count as f64
            + LOOP_OVERHEAD_CYCLES
    };
    let tiles = row_tiles.into_iter().flat_map(|rows| column_tiles.map(|columns| (rows, columns)));
    tiles.map(|(rows, columns)| estimate_tile_cycles(rows.0, columns.0) * rows.1 * columns.1).sum()
}
