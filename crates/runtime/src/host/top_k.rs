//! TopK. Keys are encoded so that the best element has the minimum key.

use multiversion::multiversion;
use tilery_base::DType;

use super::keys::{Encoder, Key};
use super::parallel::{get_items_per_task, run_tasks};
use super::{AxisSplit, allocate_zeros, copy_element, get_elements_mut, replace_extent};
use crate::pool::ThreadTeam;
use crate::{Result, Tensor};

/// The number of keys that are encoded at once.
const BLOCK_LEN: usize = 256;
/// The number of keys that one vector comparison with the threshold skips.
const GROUP_LEN: usize = 16;
/// Up to this `k`, a row of one block is scanned `k` times, which has no data-dependent branch.
const MAX_SCAN_COUNT: usize = 16;

pub fn select_top_k(
    team: &mut ThreadTeam,
    x: &Tensor,
    k: usize,
    axis: usize,
    largest: bool,
) -> Result<[Tensor<'static>; 2]> {
    let shape = replace_extent(x.shape(), axis, k);
    let (mut values, mut indices) = (allocate_zeros(x.dtype(), &shape)?, allocate_zeros(DType::I64, &shape)?);
    if values.count_elements() > 0 {
        let (layout, width) = (AxisSplit::from_shape(x.shape(), axis), x.dtype().byte_width());
        let (input_len, output_len) = (layout.extent * layout.inner_count, k * layout.inner_count);
        let slice_count = get_items_per_task(layout.outer_count, input_len + 32 * output_len);
        let value_chunks = get_elements_mut::<u8>(&mut values).chunks_mut(slice_count * output_len * width);
        let index_chunks = get_elements_mut::<i64>(&mut indices).chunks_mut(slice_count * output_len);
        let tasks = x.bytes().chunks(slice_count * input_len * width).zip(value_chunks.zip(index_chunks));
        run_tasks(team, tasks, |(input, (values, indices))| {
            let has_narrow_keys = width <= 4 && u32::try_from(layout.extent).is_ok();
            let select = if has_narrow_keys { select_rows::<u32> } else { select_rows::<u64> };
            let layout = AxisSplit { outer_count: indices.len() / output_len, ..layout };
            select(Selection { dtype: x.dtype(), layout, k, largest }, input, values, indices);
        });
    }
    Ok([values, indices])
}

struct Selection {
    dtype: DType,
    layout: AxisSplit,
    k: usize,
    largest: bool,
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn select_rows<K: Key>(selection: Selection, input: &[u8], values: &mut [u8], indices: &mut [i64]) {
    let Selection { dtype, layout, k, largest } = selection;
    let (encoder, output_layout) = (Encoder::<K>::new(dtype, largest), AxisSplit { extent: k, ..layout });
    let (mut block, mut best) = ([K::MAX; BLOCK_LEN], Vec::new());
    let is_short = k <= MAX_SCAN_COUNT && layout.extent <= BLOCK_LEN;
    for (outer, inner) in layout.iter_outer_inner() {
        best.clear();
        if is_short {
            encoder.encode_keys(
                input,
                layout.compute_offset(outer, 0, inner),
                layout.inner_count,
                &mut block[..layout.extent],
            );
            extract_minima(&mut block[..layout.extent], k, &mut best);
        }
        if best.len() < k {
            best.clear();
            // Once `k` candidates are known, only a key below the worst of them can be selected.
            let mut threshold = None;
            for start in (0..layout.extent).step_by(BLOCK_LEN) {
                let keys = &mut block[..BLOCK_LEN.min(layout.extent - start)];
                encoder.encode_keys(input, layout.compute_offset(outer, start, inner), layout.inner_count, keys);
                for (group_index, group) in keys.chunks(GROUP_LEN).enumerate() {
                    append_candidates(group, start + group_index * GROUP_LEN, threshold, &mut best);
                    if best.len() >= 2 * k && layout.extent > 4 * k {
                        threshold = Some(K::split_entry(*best.select_nth_unstable(k - 1).1).0);
                        best.truncate(k);
                    }
                }
            }
            best.select_nth_unstable(k - 1);
            best[..k].sort_unstable();
        }
        for (rank, entry) in best[..k].iter().enumerate() {
            let (index, destination) = (K::split_entry(*entry).1, output_layout.compute_offset(outer, rank, inner));
            indices[destination] = index as i64;
            copy_element(dtype.byte_width(), input, layout.compute_offset(outer, index, inner), values, destination);
        }
    }
}

/// Appends the keys that are below `threshold`, with indices counted from `start`.
#[inline(always)]
fn append_candidates<K: Key>(keys: &[K], start: usize, threshold: Option<K>, candidates: &mut Vec<K::Entry>) {
    let is_candidate = |key: K| threshold.is_none_or(|threshold| key < threshold);
    if keys.as_array::<GROUP_LEN>().is_some_and(|keys| !is_candidate(keys.iter().copied().fold(K::MAX, K::min))) {
        return;
    }
    // Every entry is stored and the count advances conditionally, since a branch would be unpredictable.
    let (mut entries, mut count) = ([K::MAX.with_index(0); GROUP_LEN], 0);
    for (offset, &key) in keys.iter().enumerate() {
        entries[count % GROUP_LEN] = key.with_index(start + offset);
        count += usize::from(is_candidate(key));
    }
    candidates.extend_from_slice(&entries[..count]);
}

/// Moves up to `k` minima from `keys` to `minima`. It stops early at `K::MAX`, which also marks an extracted key.
#[inline(always)]
fn extract_minima<K: Key>(keys: &mut [K], k: usize, minima: &mut Vec<K::Entry>) {
    for _ in 0..k {
        let min = keys.iter().copied().fold(K::MAX, K::min);
        if min == K::MAX {
            return;
        }
        let get_match = |(key, index): (&K, u32)| if *key == min { index } else { u32::MAX };
        let index = keys.iter().zip(0..keys.len() as u32).map(get_match).fold(u32::MAX, u32::min) as usize;
        minima.push(min.with_index(index));
        keys[index] = K::MAX;
    }
}
