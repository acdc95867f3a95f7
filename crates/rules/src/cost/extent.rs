//! The estimates of dynamic dimensions. No other file assumes a value for one.

use tilery_ir::{Index, Var};

/// A dimension of unknown meaning on a CPU, such as the token count of a sentence.
const CPU_DIMENSION: i64 = 64;
/// The minimum row count for which a register tile is selected: a multiple of the tile heights 2, 3, 4, 6 and 8.
const MIN_GEMM_ROW_COUNT: i64 = 48;
/// The side of an image or the length of a signal: between the 224 of classifiers and the 640 of detectors.
const IMAGE_SIDE: i64 = 320;
/// A dimension of unknown meaning on a GPU, such as the sequence length of a transformer.
const GPU_SEQUENCE_LENGTH: i64 = 512;
/// On a GPU, a dimension that multiplies a static extent of at least `MIN_BATCH_ITEM_EXTENT` is a batch size.
const GPU_BATCH_SIZE: i64 = 2;
const MIN_BATCH_ITEM_EXTENT: i64 = 32;
/// Every dynamic dimension, when the memory planner compares the sizes of tensors.
pub const MEMORY_PLAN_DIMENSION: i64 = 32;
/// Leaves 24 bits for the factors that an estimate is multiplied by.
const MAX_ESTIMATE: i64 = i64::MAX >> 24;

/// The estimated value of `extent` on a CPU, at least one.
pub fn estimate_extent(extent: &Index) -> i64 {
    // An extent such as `size - 100` vanishes at the estimated size, yet may have any value.
    let value = evaluate_extent(extent, CPU_DIMENSION);
    if value == 1 && extent.has_var_where(&mut Var::is_size) { CPU_DIMENSION / 4 } else { value }
}

/// The estimated value of `extent` on a GPU, at least one.
pub fn estimate_gpu_extent(extent: &Index) -> i64 {
    match extent.as_const() {
        None if get_min_extent(extent) >= MIN_BATCH_ITEM_EXTENT => GPU_BATCH_SIZE * get_min_extent(extent),
        None => GPU_SEQUENCE_LENGTH * get_min_extent(extent).min(4),
        Some(extent) => extent.max(1),
    }
}

pub fn estimate_element_count<'a>(extents: impl IntoIterator<Item = &'a Index>) -> f64 {
    extents.into_iter().map(|extent| estimate_extent(extent) as f64).product()
}

pub(super) fn estimate_dynamic_row_count(row_count: &Index) -> i64 {
    estimate_extent(row_count).max(MIN_GEMM_ROW_COUNT)
}

/// `extent` for one image. A batch of one is the worst case, since it reuses each weight the least.
pub(super) fn estimate_image_extent(extent: &Index, batch_size: &Index) -> Index {
    extent.substitute(&|size| Some(if batch_size.uses_var(size) { Index::ONE } else { IMAGE_SIDE.into() }))
}

/// The value of `extent` when every dynamic dimension is one, and at least one.
pub fn get_min_extent(extent: &Index) -> i64 {
    evaluate_extent(extent, 1)
}

/// `index` at the estimated sizes, with `var` at `value` and every other loop variable at zero.
pub fn evaluate_at_estimate(index: &Index, var: &Var, value: i64) -> Option<i64> {
    index.evaluate(&|other| match other {
        _ if other == var => Some(value),
        _ if other.is_size() => Some(CPU_DIMENSION),
        _ => Some(0),
    })
}

fn evaluate_extent(extent: &Index, size: i64) -> i64 {
    extent.evaluate(&|var| Some(if var.is_size() { size } else { 0 })).unwrap_or(MAX_ESTIMATE).clamp(1, MAX_ESTIMATE)
}
