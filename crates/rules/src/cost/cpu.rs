//! The parameters of the cost model for CPUs.

use tilery_base::Target;
use tilery_ir::DType;

// Hardware.

/// On all x86-64 and most AArch64 cores.
pub const CACHE_LINE_BYTES: i64 = 64;
/// Addresses this far apart share an L1 set: the cache is indexed within one 4 KiB page.
pub const L1_WAY_BYTES: i64 = 4096;
/// The vector loads, and the vector operations, that Zen 3, Skylake and Neoverse N1 start in one cycle.
pub const VECTOR_ISSUE_WIDTH: usize = 2;
/// What one core draws from main memory, where a model's weights are between runs: 13.5 GB/s at 3 GHz.
const CORE_MEMORY_BYTES_PER_CYCLE: f64 = 4.5;
/// This many cores saturate two memory channels.
const MEMORY_SATURATING_CORES: usize = 4;

pub fn get_memory_bytes_per_cycle(target: &Target) -> f64 {
    CORE_MEMORY_BYTES_PER_CYCLE * target.threads.min(MEMORY_SATURATING_CORES) as f64
}

/// The bytes that can stay in a core's L2 cache, while other operands stream through its other half.
pub fn get_resident_bytes(target: &Target) -> i64 {
    target.l2_bytes as i64 / 2
}

pub fn get_float_lane_count(target: &Target) -> i64 {
    target.get_lane_count(DType::F32) as i64
}

pub fn get_cache_line_elements(dtype: DType) -> i64 {
    CACHE_LINE_BYTES / dtype.byte_width() as i64
}

// Threads.

/// Starting and joining a parallel loop: several cache line transfers between cores, about 1.5 µs. Empirical.
pub const FORK_CYCLES: f64 = 5000.0;
/// A task must amortize the atomic operation that claims it and the divisions that locate it. Empirical.
pub const MIN_TASK_CYCLES: f64 = 200.0;
/// The share of thread utilization that may be lost to keep a producer's output in the cache. Empirical.
pub const MAX_UTILIZATION_LOSS: f64 = 0.15;
/// The elements that the naive schedule shares among threads: at 3 per cycle they take about `FORK_CYCLES`.
pub const MIN_PARALLEL_ELEMENTS: f64 = 16384.0;
/// The same for the inputs of a reduction, which stores next to nothing.
pub const MIN_PARALLEL_REDUCTION_ELEMENTS: f64 = 2.0 * MIN_PARALLEL_ELEMENTS;

/// With four tasks for each thread, one task more or less changes a thread's load by at most a quarter.
pub fn get_min_task_count(target: &Target) -> i64 {
    4 * target.threads as i64
}

/// With twice as many, finer tasks gain nothing.
pub fn get_ample_task_count(target: &Target) -> i64 {
    2 * get_min_task_count(target)
}

// GEMM algorithms.

/// An elementwise stage with more operations is compute bound, and gains nothing as a prologue. One math function
/// with the arithmetic around it (GELU) is below this.
pub const MAX_PROLOGUE_OPERATIONS: f64 = 32.0;
/// What packing may compute on the way: one scale.
pub const MAX_PACKING_OPERATIONS: f64 = 1.0;
/// What a Winograd transform may compute for each pixel that it reads: padding and a leaky ReLU.
pub const MAX_PIXEL_OPERATIONS: f64 = 5.0;
/// A producer with more operations is a quantization, which gets its own pass with contiguous reads.
pub const MAX_WORD_PACKING_OPERATIONS: f64 = 6.0;
/// With this many rows and columns, a staggered copy of the data is a small part of a GEMM. Empirical.
pub const MIN_EXTENT_TO_STAGGER: f64 = 512.0;
/// Shorter rows, in cache lines, spread over enough L1 sets without padding.
pub const MIN_STAGGERED_ROW_LINES: i64 = 16;
/// An image row of this many pixels has about two register tiles, so the partial one costs little.
pub const MIN_IMAGE_ROW_WIDTH: i64 = 14;
/// With at most this many filters, a padded copy of an image takes about as long as the convolution. Empirical.
pub const MAX_IMPLICIT_PADDING_FILTERS: f64 = 64.0;
/// With more rows than one 6-row register tile, dequantizing a panel once beats doing so in each tile.
pub const MIN_ROWS_TO_DEQUANTIZE_PANELS: i64 = 7;
/// The K extent of a slice of a GEMM that is too long for one accumulator, well below that limit.
pub const SPLIT_K_SLICE_LENGTH: i64 = super::MAX_ACCUMULATION_LENGTH / 8;
/// The K extent of one integer step of a low-bit GEMM. Four weights take a register, so it takes eight per vector.
pub const MAX_INTEGER_STEP: i64 = 32;

/// The vectors of columns in such a step, whose weights may take half of the registers.
pub fn get_integer_step_vector_count(target: &Target) -> i64 {
    (target.vector_registers as i64 / 2 / (MAX_INTEGER_STEP / 4)).max(1)
}

/// The widest panel, in vectors: one row of accumulators and one of weights fill the registers.
pub fn get_max_panel_vector_count(target: &Target) -> i64 {
    target.vector_registers as i64 / 2
}

// GEMM schedules.

/// With this many rows for each thread, waiting for the weights during the first tile is negligible. Empirical.
pub const MIN_ROWS_TO_HIDE_WEIGHT_LATENCY: i64 = 256;
/// Fewer register tiles consume a panel faster than the next one arrives from memory. Empirical.
pub const MIN_TILES_PER_PANEL: i64 = 6;
/// More register tiles per panel save no measurable traffic, and leave too few tasks. Empirical.
pub const MAX_TILES_PER_PANEL: i64 = 64;
/// A byte in another core's cache costs this many bytes of weights, which are prefetched. Empirical.
pub const REMOTE_CACHE_BYTE_COST: f64 = 5.0;
/// The weights that one task reads, repeatedly if there are fewer: 1024 multiply-adds of 256 bits for each row.
pub const TASK_WEIGHT_BYTES: i64 = 32 << 10;
/// The most register tiles in such a task. Empirical.
pub const MAX_TILES_PER_TASK: i64 = 16;
/// The register tiles in a block of rows: of a GEMM that packs its weights, and of an attention. Empirical.
pub const PACKING_BLOCK_TILES: i64 = 4;
pub const ATTENTION_BLOCK_TILES: i64 = 8;
/// Enough Winograd tiles to amortize reading a panel, and few enough that their products stay in L2. Empirical.
pub const WINOGRAD_BLOCK_TILES: i64 = 21;
/// An innermost K loop of up to this extent is unrolled whole: one row of a convolution kernel.
pub const MAX_UNROLLED_K_EXTENT: i64 = 8;
/// An odd K extent below this is not unrolled, since its remainder would be a notable part.
pub const MIN_K_EXTENT_WITH_REMAINDER: i64 = 8 * MAX_UNROLLED_K_EXTENT;
/// An epilogue with a math function needs most of the registers.
pub const MIN_SPILLING_EPILOGUE_OPERATIONS: f64 = super::MATH_FUNCTION_OPERATIONS;
/// 128 float32 steps of a register tile last several memory latencies, so its own output lines arrive in time.
pub const MIN_K_BYTES_TO_HIDE_LATENCY: i64 = 512;
/// The most lines that a tile prefetches at once, near the number of misses that a core can have outstanding.
pub const MAX_PREFETCHED_LINES: usize = 32;
/// With fewer panels, rows are read steadily enough for the hardware prefetcher. Empirical.
pub const MIN_PANELS_TO_PREFETCH_ROWS: i64 = 4;

// Other reductions.

/// The bounds on the elements that one lane adds in sequence within a chunk. `sqrt(512) * 2^-24` is about 1e-6.
pub const MAX_CHUNK_LENGTH: i64 = 512;
pub const MIN_CHUNK_LENGTH: i64 = 16;
/// A reduction of up to this many chunks is not split, which at most doubles its error.
pub const MAX_UNSPLIT_CHUNKS: i64 = 4;
/// An inner-axis reduction of up to this many steps is unrolled. Empirical.
pub const MAX_UNROLLED_REDUCTION_STEPS: i64 = 4;
/// A stencil of up to 3×3 taps in one loop is unrolled, so that neighbouring outputs share their loads.
pub const MAX_UNROLLED_STENCIL_EXTENT: i64 = 9;
/// A stencil's row is cut into blocks of this many register tiles, if it has at least four such blocks. Empirical.
pub const STENCIL_BLOCK_TILES: i64 = 8;

/// The independent accumulators that hide the latency of an addition in one pipe.
pub fn get_accumulator_count(target: &Target) -> i64 {
    target.fma_pipes.latency as i64
}

/// The rows of a chunk must stay in L2 from one tile of outputs to the next, beside the kernel's other data.
pub fn get_chunk_bytes(target: &Target) -> i64 {
    get_resident_bytes(target) / 4
}

/// A reduction this long fills a vector, or 16 lanes of a narrow type.
pub fn get_min_inner_axis_extent(dtype: DType, target: &Target) -> i64 {
    target.get_lane_count(dtype).min(16) as i64
}

// Elementwise stages.

/// Float32 rows this many elements apart are 1 KiB apart, which the hardware prefetcher does not follow.
pub const MIN_DISTANT_ROW_STRIDE: f64 = 256.0;
/// A piece of such a row is narrow if it has at most this many vectors, as a GEMM's panel usually does.
pub const MAX_PACKED_PIECE_VECTORS: i64 = 4;
/// Axes are fused until the loop has this many vectors, so that its remainder is about 3% of it.
pub const FUSED_LOOP_VECTORS: i64 = 32;
/// A row of up to this many vectors is unrolled, which resolves its concat boundaries at compile time.
pub const MAX_UNROLLED_ROW_VECTORS: i64 = 16;
/// A block of a transposition reads whole float32 cache lines, and takes 16 KiB of L1: rows, then columns.
pub const TRANSPOSE_BLOCK: [i64; 2] = [CACHE_LINE_BYTES / 4, 256];
/// A long row is shared among threads in blocks of one float32 page.
pub const ELEMENTWISE_BLOCK_EXTENT: i64 = 1024;
/// In a row this short each stage waits for the statistic before it, so this many rows are interleaved. Empirical.
pub const MAX_INTERLEAVED_ROW_EXTENT: i64 = 256;
pub const INTERLEAVED_ROW_COUNT: i64 = 12;
/// The rows of a scan that are interleaved to hide the latency of each step. Empirical.
pub const INTERLEAVED_SCAN_COUNT: i64 = 6;
