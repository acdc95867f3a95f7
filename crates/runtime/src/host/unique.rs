//! Unique, in expected linear time plus a sort of the distinct slices.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use tilery_base::DType;

use super::keys::Encoder;
use super::{AxisSplit, allocate_zeros, copy_element, get_elements_mut, replace_extent};
use crate::{Result, Tensor};

/// The number of keys that are encoded at once.
const BLOCK_LEN: usize = 256;

/// A set of equal slices.
#[derive(Clone, Copy)]
struct Group {
    first_index: usize,
    count: usize,
}

pub fn find_unique(x: &Tensor, axis: usize, sorted: bool) -> Result<[Tensor<'static>; 4]> {
    let (layout, encoder) = (AxisSplit::from_shape(x.shape(), axis), Encoder::<u64>::new(x.dtype(), false));
    let (mut inverse, input) = (allocate_zeros(DType::I64, &[layout.extent])?, x.bytes());
    let group_ids = get_elements_mut::<i64>(&mut inverse);
    let slice_len = layout.outer_count * layout.inner_count;
    let groups = if slice_len == 1 {
        let mut block = [0; BLOCK_LEN];
        let get_key = |index: usize| {
            if index.is_multiple_of(BLOCK_LEN) {
                encoder.encode_keys(input, index, 1, &mut block[..BLOCK_LEN.min(layout.extent - index)]);
            }
            block[index % BLOCK_LEN]
        };
        group_slices(get_key, sorted, group_ids)
    } else {
        let mut storage = allocate_zeros(DType::U64, &[layout.extent, slice_len])?;
        let keys = get_elements_mut::<u64>(&mut storage);
        for (row_index, row) in keys.chunks_mut(layout.inner_count.max(1)).enumerate() {
            encoder.encode_keys(
                input,
                layout.compute_offset(row_index % layout.outer_count, row_index / layout.outer_count, 0),
                1,
                row,
            );
        }
        let keys = &*keys;
        group_slices(|index| &keys[index * slice_len..][..slice_len], sorted, group_ids)
    };
    let output_layout = AxisSplit { extent: groups.len(), ..layout };
    let distinct = Tensor::from_initializer(x.dtype(), &replace_extent(x.shape(), axis, groups.len()), |output| {
        for (group_id, group) in groups.iter().enumerate() {
            for (outer, inner) in layout.iter_outer_inner() {
                let source = layout.compute_offset(outer, group.first_index, inner);
                copy_element(
                    x.dtype().byte_width(),
                    input,
                    source,
                    output,
                    output_layout.compute_offset(outer, group_id, inner),
                );
            }
        }
    })?;
    let list_field = |get_field: fn(&Group) -> usize| {
        Tensor::from_initializer(DType::I64, &[groups.len()], |bytes| {
            let elements = bytes.as_chunks_mut().0.iter_mut().zip(&groups);
            elements.for_each(|(element, group)| *element = (get_field(group) as i64).to_le_bytes());
        })
    };
    Ok([distinct, list_field(|group| group.first_index)?, inverse, list_field(|group| group.count)?])
}

/// Sets each slice's entry of `group_ids` to the index of its group. `get_key` is called on ascending indices.
fn group_slices<K: Copy + Hash + Ord>(
    mut get_key: impl FnMut(usize) -> K,
    sorted: bool,
    group_ids: &mut [i64],
) -> Vec<Group> {
    let mut ids_by_key = FxHashMap::with_capacity_and_hasher(group_ids.len().min(BLOCK_LEN), Default::default());
    let mut groups = Vec::new();
    for (index, group_id) in group_ids.iter_mut().enumerate() {
        let id = *ids_by_key.entry(get_key(index)).or_insert_with(|| {
            groups.push(Group { first_index: index, count: 0 });
            groups.len() - 1
        });
        groups[id].count += 1;
        *group_id = id as i64;
    }
    if !sorted {
        return groups;
    }
    let mut order: Vec<(K, usize)> = ids_by_key.into_iter().collect();
    order.sort_unstable_by_key(|(key, _)| *key);
    let mut ranks = vec![0; groups.len()];
    order.iter().zip(0..).for_each(|((_, id), rank)| ranks[*id] = rank);
    group_ids.iter_mut().for_each(|id| *id = ranks[*id as usize]);
    order.iter().map(|(_, id)| groups[*id]).collect()
}
