//! The cost of a convolution by Winograd's algorithm and by the direct one.

use tilery_base::Target;
use tilery_base::gpu::Gpu;
use tilery_ir::{DType, Index};
use tilery_ops::winograd::TiledAxis;

use super::block_tile::GemmProblem;
use super::cpu::get_memory_bytes_per_cycle;
use super::extent::estimate_image_extent;
use super::gpu::{GLOBAL_BYTES_PER_CYCLE, LAUNCH_CYCLES, MAX_WINOGRAD_TILE_ELEMENTS};
use super::register_tile::{estimate_step_cycles, rank_tiles};
use super::{estimate_extent, estimate_gpu_extent, overlap_cycles};

/// Winograd's algorithm costs memory and accuracy, so it must be estimated this much faster.
pub const MIN_SPEEDUP: f64 = 1.25;
/// With fewer channels, the input transform does not fill a 256-bit vector.
pub const MIN_CHANNEL_COUNT: i64 = 8;
/// A group of filters is one panel, and a wider one would leave 16 registers less than two rows of accumulators.
pub const MAX_GROUP_VECTOR_COUNT: i64 = 4;
/// How many of the best tilings a tuner may try.
pub const CANDIDATE_COUNT: usize = 5;
/// For one vector through one transform along one axis: a load, a store and about three operations.
const TRANSFORM_CYCLES: f64 = 1.6;
/// The part of the shorter of arithmetic and memory time that does not overlap the longer. Empirical.
const SERIAL_FRACTION: f64 = 0.3;
/// On a GPU, the two transforms and the three reductions of the locality guard.
const EXTRA_LAUNCH_COUNT: f64 = 5.0;

pub struct ConvolutionProblem {
    pub batch_size: Index,
    /// In each group.
    pub channel_count: Index,
    pub filter_count: Index,
}

impl ConvolutionProblem {
    pub fn count_tiles(&self, axes: &[TiledAxis]) -> Index {
        axes.iter().map(TiledAxis::count_tiles).product::<Index>() * &self.batch_size
    }

    /// `output_count` is for one batch item and filter, and `tap_count` for one channel.
    pub fn estimate_direct_cycles(&self, output_count: &Index, tap_count: f64, target: &Target) -> f64 {
        let row_count = output_count * &self.batch_size;
        match target.as_gpu() {
            Some(gpu) => self.estimate_gpu_gemm_cycles(1, row_count, &self.channel_count * tap_count as i64, gpu),
            None => self.estimate_gemm_cycles(tap_count, &estimate_image_extent(&row_count, &self.batch_size), target),
        }
    }

    pub fn estimate_winograd_cycles(&self, axes: &[TiledAxis], target: &Target) -> f64 {
        let gemm_count: i64 = axes.iter().map(TiledAxis::get_input_tile_extent).product();
        if let Some(gpu) = target.as_gpu() {
            return self.estimate_gpu_winograd_cycles(gemm_count, self.count_tiles(axes), gpu);
        }
        let tile_count = estimate_image_extent(&self.count_tiles(axes), &self.batch_size);
        let count_vectors =
            |extent: &Index| estimate_extent(&extent.div_ceil(target.get_lane_count(DType::F32))) as f64;
        // Storing the GEMMs' results and loading them is half a pass more on the side of the filters.
        let pass_count = axes.len() as f64;
        let vector_count =
            count_vectors(&self.channel_count) * pass_count + count_vectors(&self.filter_count) * (pass_count + 0.5);
        let transform_cycles =
            estimate_extent(&tile_count) as f64 * gemm_count as f64 * vector_count * TRANSFORM_CYCLES;
        self.estimate_gemm_cycles(gemm_count as f64, &tile_count, target) + transform_cycles / target.threads as f64
    }

    /// The cycles of `gemm_count` GEMMs of `row_count` rows, whose weights arrive from memory meanwhile.
    fn estimate_gemm_cycles(&self, gemm_count: f64, row_count: &Index, target: &Target) -> f64 {
        let step_count = gemm_count * estimate_extent(&self.channel_count) as f64;
        let tile = rank_tiles(row_count, &self.filter_count, DType::F32, target)[0];
        let step_cycles = estimate_step_cycles(&tile, row_count, &self.filter_count, target);
        let arithmetic_cycles = step_cycles * step_count / target.threads as f64;
        let weight_bytes = step_count * estimate_extent(&self.filter_count) as f64 * DType::F32.byte_width() as f64;
        overlap_cycles(arithmetic_cycles, weight_bytes / get_memory_bytes_per_cycle(target), SERIAL_FRACTION)
    }

    fn estimate_gpu_winograd_cycles(&self, gemm_count: i64, tile_count: Index, gpu: &Gpu) -> f64 {
        if gemm_count > MAX_WINOGRAD_TILE_ELEMENTS {
            return f64::MAX;
        }
        // Each transform reads and writes about as much as its side of the GEMMs.
        let bytes = 2.0
            * (gemm_count * DType::F32.byte_width() as i64) as f64
            * estimate_gpu_extent(&tile_count) as f64
            * (estimate_gpu_extent(&self.channel_count) + estimate_gpu_extent(&self.filter_count)) as f64;
        let transform_cycles =
            EXTRA_LAUNCH_COUNT * LAUNCH_CYCLES + bytes / (GLOBAL_BYTES_PER_CYCLE * gpu.multiprocessors as f64);
        self.estimate_gpu_gemm_cycles(gemm_count, tile_count, self.channel_count.clone(), gpu) + transform_cycles
    }

    fn estimate_gpu_gemm_cycles(&self, gemm_count: i64, row_count: Index, k_extent: Index, gpu: &Gpu) -> f64 {
        let problem = GemmProblem {
            batch_size: gemm_count.into(),
            row_count,
            column_count: self.filter_count.clone(),
            k_extent,
            operand_dtype: DType::F32,
            has_attention_shape: false,
        };
        problem.estimate_cycles(gpu)
    }
}
