//! The limits of the passes over a whole graph, for every target.

/// The most nodes in an inlined expression. It bounds the depth of every traversal and each kernel's compile time.
pub const MAX_EXPRESSION_NODES: usize = 300;
/// The most atoms in an index of an inlined expression. It bounds the time of the proofs about that index.
pub const MAX_INDEX_COMPLEXITY: usize = 48;
/// Recomputing this many operations costs about as much as the store and the load that it saves.
pub const MAX_RECOMPUTED_OPERATIONS: f64 = 3.0;
/// Such a cheap stage is inlined into this many loads, if each is evaluated this often per element. Empirical.
pub const MAX_RECOMPUTED_LOADS: usize = 3;
pub const MAX_RECOMPUTATION_FACTOR: f64 = 1.5;
/// Padding and concatenation are inlined into this many loads: both passes of a normalization.
pub const MAX_PIECEWISE_LOADS: usize = 2;
/// A constant is recomputed from its source if it is this many times larger, counting the source as at least
/// `MIN_CONSTANT_SOURCE_ELEMENTS`. So every float32 constant of up to 256 KiB is stored.
pub const MAX_CONSTANT_EXPANSION: f64 = 16.0;
pub const MIN_CONSTANT_SOURCE_ELEMENTS: f64 = 4096.0;
/// The most producers that an analysis looks through: a view, padding, a cast and a zero point.
pub const MAX_PRODUCER_DEPTH: u32 = 4;
/// The largest constant whose values a rewrite checks in the interpreter. It bounds compile time.
pub const MAX_INTERPRETED_ELEMENTS: f64 = 65536.0;
/// The most stages in one kernel. It bounds the scheduling time, which grows faster than their number.
pub const MAX_KERNEL_STAGES: usize = 24;
/// Reading an embedding table from a GEMM's panels is strided, which is worth it only if it saves this much memory.
pub const MIN_TIED_TABLE_BYTES: usize = 1 << 20;
/// The most expressions that a transform's selector may have, all of which are unrolled: twice Winograd's most.
pub const MAX_SELECTOR_SIZE: i64 = 2 * tilery_ops::winograd::MAX_INPUT_TILE;
/// A strided constant is repacked unless the copy is this many times larger, as overlapping reads can make it.
pub const MAX_REPACKING_EXPANSION: f64 = 2.0;
/// Packing a run-time operand reads and writes it once, which fewer rows than this do not amortize.
pub const MIN_ROWS_TO_PACK: f64 = 3.0;
/// A batched matmul with fewer columns fills no 128-bit vector, and is better vectorized along the batch.
pub const MIN_BATCHED_COLUMNS: f64 = 4.0;
