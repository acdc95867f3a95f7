//! The cost of a GEMM's block tile on a GPU.

use tilery_base::gpu::{Gpu, Precision};
use tilery_ir::te::descriptor::BlockTile;
use tilery_ir::{DType, Index, Instruction};

use super::gpu::{
    FMA_PER_CYCLE, GLOBAL_BYTES_PER_CYCLE, GLOBAL_LATENCY_CYCLES, LAUNCH_CYCLES, MAX_HEAD_DIMENSION,
    SHARED_BYTES_PER_CYCLE,
};
use super::{MAX_ACCUMULATION_LENGTH, div_ceil, estimate_gpu_extent, overlap_cycles};
use crate::Knobs;

/// Rows and columns, then the warp grid without tensor cores and with them.
const TILE_SHAPES: [[[i64; 2]; 3]; 10] = [
    [[128, 128], [4, 2], [2, 2]],
    [[128, 64], [4, 1], [2, 2]],
    [[64, 128], [2, 2], [2, 2]],
    [[64, 64], [2, 2], [2, 2]],
    [[128, 32], [4, 1], [4, 1]],
    [[64, 32], [4, 1], [4, 1]],
    [[32, 128], [1, 4], [1, 4]],
    [[32, 64], [2, 2], [2, 2]],
    [[32, 32], [4, 1], [2, 2]],
    [[16, 64], [2, 2], [1, 4]],
];
/// The part of the shorter of arithmetic and memory time that does not overlap the longer. Empirical.
const SERIAL_FRACTION: f64 = 0.2;
/// A split-K slice has at least the K steps that fill the deepest pipeline.
const MIN_STEPS_PER_SLICE: i64 = 4;
/// K is halved up to this often. The partial results take memory in proportion to the output, so a dynamic one gets
/// fewer.
const MAX_K_HALVINGS: u32 = 6;
const MAX_DYNAMIC_K_HALVINGS: u32 = 2;

pub struct GemmProblem {
    pub batch_size: Index,
    pub row_count: Index,
    pub column_count: Index,
    pub k_extent: Index,
    pub operand_dtype: DType,
    /// Whether it has the shape of a GEMM of an attention, both of which must tile their rows alike.
    pub has_attention_shape: bool,
}

#[derive(Clone, Copy)]
pub struct GemmTiling {
    pub tile: BlockTile,
    /// The number of split-K slices, each of which has its own thread blocks.
    pub slice_count: i64,
}

fn list_tiles(operand_dtype: DType, gpu: &Gpu) -> impl Iterator<Item = BlockTile> {
    let operand_bytes = operand_dtype.byte_width() as i64;
    let uses_tensor_cores = matches!(operand_dtype, DType::F16 | DType::BF16)
        || operand_dtype == DType::F32 && gpu.precision == Precision::Tf32;
    let tiles = TILE_SHAPES.map(|[[row_count, column_count], scalar_grid, tensor_core_grid]| {
        // A K step has 64 bytes in a large tile, and more in a small one, where latency dominates.
        let is_small = row_count * column_count <= 32 * 64 && operand_bytes > 2;
        BlockTile {
            row_count,
            column_count,
            k_extent: (if is_small { 128 } else { 64 }) / operand_bytes.max(2),
            warp_grid: if uses_tensor_cores { tensor_core_grid } else { scalar_grid },
            pipeline_depth: if uses_tensor_cores && operand_bytes == 2 { 4 } else { 3 },
            operand_dtype,
            uses_tensor_cores,
        }
    });
    // An eight-byte accumulator takes two registers.
    tiles.into_iter().filter(move |tile| operand_bytes < 8 || tile.row_count * tile.column_count <= 64 * 64)
}

impl GemmProblem {
    pub fn select_tiling(&self, gpu: &Gpu, knobs: &Knobs) -> GemmTiling {
        let tilings: Vec<GemmTiling> = self.rank_tilings(gpu).into_iter().map(|(_, tiling)| tiling).collect();
        let encode_tiling =
            |GemmTiling { tile, slice_count }: &_| (tile.row_count * 1000 + tile.column_count) * 1000 + slice_count;
        let value = knobs.select_value("block_tile", encode_tiling(&tilings[0]), tilings.iter().map(encode_tiling));
        *tilings.iter().find(|tiling| encode_tiling(tiling) == value).unwrap_or(&tilings[0])
    }

    pub fn estimate_cycles(&self, gpu: &Gpu) -> f64 {
        self.rank_tilings(gpu)[0].0
    }

    /// Each tiling after its cycles, the fastest first.
    fn rank_tilings(&self, gpu: &Gpu) -> Vec<(f64, GemmTiling)> {
        let k_extent = self.k_extent.as_const();
        let min_slice_count = k_extent.map_or(1, |extent| div_ceil(extent, MAX_ACCUMULATION_LENGTH).max(1));
        let is_dynamic = [&self.batch_size, &self.row_count, &self.column_count].iter().any(|x| x.as_const().is_none());
        let max_halvings = if is_dynamic { MAX_DYNAMIC_K_HALVINGS } else { MAX_K_HALVINGS };
        let is_applicable = |tile: &BlockTile| !self.has_attention_shape || self.is_attention_tile(tile, gpu);
        let mut ranked = Vec::new();
        for tile in list_tiles(self.operand_dtype, gpu).filter(is_applicable) {
            let step_count = k_extent.filter(|_| !self.has_attention_shape).map_or(0, |extent| extent / tile.k_extent);
            let tilings = (0..=max_halvings)
                .map(|halvings| min_slice_count << halvings)
                .filter(|count| *count == min_slice_count || step_count / count >= MIN_STEPS_PER_SLICE)
                .map(|slice_count| GemmTiling { tile, slice_count });
            ranked.extend(tilings.map(|tiling| (self.estimate_tiling_cycles(tiling, gpu), tiling)));
        }
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked
    }

    /// The height depends on the rows alone, and an output as narrow as a head is one tile wide.
    fn is_attention_tile(&self, tile: &BlockTile, gpu: &Gpu) -> bool {
        let block_count = estimate_gpu_extent(&self.batch_size) * div_ceil(estimate_gpu_extent(&self.row_count), 64);
        let row_count = if block_count >= gpu.multiprocessors as i64 * 3 / 4 { 64 } else { 32 };
        let head_dimension = self.column_count.as_const().filter(|extent| *extent <= MAX_HEAD_DIMENSION);
        let column_count = head_dimension.map_or(64, |extent| (extent as u64).next_power_of_two().max(32) as i64);
        [tile.row_count, tile.column_count] == [row_count, column_count]
    }

    fn estimate_tiling_cycles(&self, GemmTiling { tile, slice_count }: GemmTiling, gpu: &Gpu) -> f64 {
        let [batch_size, row_count, column_count, k_extent] =
            [&self.batch_size, &self.row_count, &self.column_count, &self.k_extent].map(estimate_gpu_extent);
        let tile_count = div_ceil(row_count, tile.row_count) * div_ceil(column_count, tile.column_count);
        let wave_count = (batch_size as f64 * (tile_count * slice_count) as f64 / gpu.multiprocessors as f64).ceil();
        let operand_bytes = tile.operand_dtype.byte_width() as f64;
        let [height, width, tile_k_extent] =
            [tile.row_count, tile.column_count, tile.k_extent].map(|extent| extent as f64);
        let warp_loads = height * tile.warp_grid[1] as f64 + width * tile.warp_grid[0] as f64;
        // Without tensor cores, the lanes of a warp load each operand about three times.
        let (fma_rate, shared_loads) =
            match Instruction::find_matmul(tile.operand_dtype).filter(|_| tile.uses_tensor_cores) {
                Some(instruction) => (instruction.get_multiply_adds_per_cycle(), warp_loads + height + width),
                None => (FMA_PER_CYCLE * 4.0 / operand_bytes.max(4.0), 3.0 * warp_loads),
            };
        let arithmetic_cycles = height * width * tile_k_extent / fma_rate;
        let cycles_per_byte = (shared_loads / SHARED_BYTES_PER_CYCLE).max((height + width) / GLOBAL_BYTES_PER_CYCLE);
        let memory_cycles = tile_k_extent * operand_bytes * cycles_per_byte;
        let step_cycles = (wave_count * overlap_cycles(arithmetic_cycles, memory_cycles, SERIAL_FRACTION))
            .max(GLOBAL_LATENCY_CYCLES / (tile.pipeline_depth - 1) as f64);
        let store_cycles = wave_count * height * width * 4.0 / GLOBAL_BYTES_PER_CYCLE;
        let second_pass_cycles = if slice_count > 1 { LAUNCH_CYCLES + store_cycles } else { 0.0 };
        let step_count = div_ceil(div_ceil(k_extent, tile.k_extent), slice_count);
        step_count as f64 * step_cycles + store_cycles + second_pass_cycles
    }
}
