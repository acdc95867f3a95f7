//! The parameters of the cost model for GPUs.

use tilery_base::gpu::{ALIGNMENT, Gpu};

// Hardware. Rates are per cycle of one multiprocessor, from the throughputs that NVIDIA publishes for sm_80 and sm_90.

pub const WARP_SIZE: i64 = tilery_base::gpu::WARP_SIZE as i64;
/// The widest access of one thread.
pub const VECTOR_BYTES: i64 = ALIGNMENT as i64;
pub const FMA_PER_CYCLE: f64 = 128.0;
/// 32 banks of four bytes.
pub const SHARED_BYTES_PER_CYCLE: f64 = 128.0;
/// One sector from the L2 cache.
pub const GLOBAL_BYTES_PER_CYCLE: f64 = 32.0;
/// About the latency of a load that misses L2.
pub const GLOBAL_LATENCY_CYCLES: f64 = 600.0;
/// What one more kernel in a CUDA graph costs with no work: about 2 µs.
pub const LAUNCH_CYCLES: f64 = 3000.0;

// Occupancy.

/// One warp for each of a multiprocessor's four schedulers.
pub const BLOCK_THREAD_COUNT: i64 = 4 * WARP_SIZE;
/// The loads that a thread keeps in flight, by unrolling. Empirical.
pub const LOADS_IN_FLIGHT: i64 = 4;
/// With fewer outputs, 16-byte accesses would leave about one block for each multiprocessor, or none.
pub const MIN_VECTORIZED_OUTPUTS: i64 = 1 << 16;

/// The threads that hide the latency of memory: four blocks on each multiprocessor.
pub fn get_latency_hiding_thread_count(gpu: &Gpu) -> i64 {
    gpu.multiprocessors as i64 * 4 * BLOCK_THREAD_COUNT
}

/// The threads that saturate memory bandwidth: half of the 2048 that each multiprocessor holds.
pub fn get_saturating_thread_count(gpu: &Gpu) -> i64 {
    2 * get_latency_hiding_thread_count(gpu)
}

// GEMMs.

/// With fewer rows or columns than one tensor core instruction has columns, a GEMM is bound by reading an operand.
pub const MIN_TILED_EXTENT: i64 = 8;
/// An operand that 8 of the largest tiles read is rounded to 16 bits once, in a kernel of its own.
pub const MIN_REUSE_TO_ROUND: i64 = 8 * 128;
/// The widest head of a fused attention, which must fit the widest block tile.
pub const MAX_HEAD_DIMENSION: i64 = 128;
/// An attention has at least one row for this many keys. Fewer rows are better split along K. Empirical.
pub const MAX_KEYS_PER_ATTENTION_ROW: i64 = 8;
/// An operand is copied with K innermost if it has one 32-byte sector of float32 along K.
pub const MIN_CONTIGUOUS_K_EXTENT: i64 = 8;
/// With more shared memory for the pipeline, two blocks would not fit the 228 KiB of an sm_90 multiprocessor.
pub const MAX_PIPELINE_BYTES: i64 = 100 << 10;
/// The shared memory that each GEMM of an attention leaves to the softmax statistics.
pub const SOFTMAX_STATISTICS_BYTES: i64 = 2 << 10;
/// The attention blocks that a multiprocessor holds at once.
pub const RESIDENT_BLOCK_COUNT: i64 = 4;
/// The maximum extent of a row of scores in shared memory: 64 float32 rows take 64 KiB.
pub const MAX_SHARED_ROW_EXTENT: i64 = 256;
/// One thread holds a whole Winograd tile in registers, which F(4×4, 3×3) still allows.
pub const MAX_WINOGRAD_TILE_ELEMENTS: i64 = 36;

// Other reductions.

/// The threads that share one output, under inner-axis and outer-axis vectorization, when chunks are counted.
pub const INNER_AXIS_THREAD_COUNT: i64 = DYNAMIC_ROW_THREAD_COUNT;
pub const OUTER_AXIS_THREAD_COUNT: i64 = 8;
/// The bounds on the elements that one thread adds in sequence within a chunk: enough to amortize the cross-thread
/// reduction, and few enough that the error, about `sqrt(4096) * 2^-24`, stays at 4e-6.
pub const MIN_CHUNK_LENGTH: i64 = 32;
pub const MAX_CHUNK_LENGTH: i64 = 4096;
/// Fewer chunks do not amortize the second launch. Empirical.
pub const MIN_CHUNK_COUNT: i64 = 4;
/// A constant matrix is packed along K if a warp can read K in whole float32 vectors.
pub const MIN_PACKED_DOT_EXTENT: i64 = WARP_SIZE * VECTOR_BYTES / 4;
/// A reduction or a row must occupy half a warp to be shared among its lanes.
pub const MIN_ROW_EXTENT: i64 = WARP_SIZE / 2;
/// Each thread that shares an output of an outer-axis reduction adds at least this many elements. Empirical.
pub const MIN_ELEMENTS_PER_THREAD: i64 = 16;
/// A stencil of up to 7×7 taps is unrolled.
pub const MAX_UNROLLED_STENCIL_EXTENT: i64 = 49;

// Row-wise kernels.

/// For rows of dynamic length: not too few for a vocabulary, nor far too many for a sentence.
pub const DYNAMIC_ROW_THREAD_COUNT: i64 = 256;
/// Half of the most that a block can have, which leaves each thread 128 registers.
pub const MAX_ROW_THREAD_COUNT: i64 = tilery_base::gpu::MAX_BLOCK_THREADS as i64 / 2;
/// The most steps along a row that are unrolled, so that the row can stay in registers.
pub const MAX_UNROLLED_ROW_STEPS: i64 = 16;
/// The rows of a transpose tile that a block's threads copy at once. The tile is one warp wide and high.
pub const TRANSPOSE_THREAD_ROWS: i64 = 8;

/// The vectors that each thread takes of a row: more if there are rows to occupy all multiprocessors. Empirical.
pub fn get_vectors_per_thread(row_count: i64, gpu: &Gpu) -> i64 {
    if row_count >= 8 * gpu.multiprocessors as i64 { 8 } else { 2 }
}

/// The maximum extent of a row that one block processes through several stages. With too few rows to occupy all
/// multiprocessors, it is what the largest block holds in registers. Otherwise it is a language model's vocabulary
/// size.
pub fn get_max_fused_row_extent(row_count: i64, gpu: &Gpu) -> i64 {
    if row_count >= gpu.multiprocessors as i64 { 1 << 16 } else { MAX_ROW_THREAD_COUNT * MAX_UNROLLED_ROW_STEPS }
}
