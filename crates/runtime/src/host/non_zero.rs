//! NonZero: one pass counts, and a second one writes the indices.

use multiversion::multiversion;
use tilery_base::DType;

use super::keys::zero_extend;
use super::parallel::{get_items_per_task, run_tasks};
use super::{allocate_zeros, get_elements_mut};
use crate::pool::ThreadTeam;
use crate::{Result, Tensor};

/// The number of elements whose truth values form one bit mask.
const GROUP_LEN: usize = 32;

pub fn find_non_zero(team: &mut ThreadTeam, x: &Tensor) -> Result<Tensor<'static>> {
    match x.dtype().byte_width() {
        1 => find_with_width::<1>(team, x),
        2 => find_with_width::<2>(team, x),
        4 => find_with_width::<4>(team, x),
        _ => find_with_width::<8>(team, x),
    }
}

fn find_with_width<const WIDTH: usize>(team: &mut ThreadTeam, x: &Tensor) -> Result<Tensor<'static>> {
    // A negative zero is zero.
    let value_mask = !(u64::from(x.dtype().is_float()) << (8 * WIDTH - 1));
    let (elements, shape) = (x.bytes().as_chunks::<WIDTH>().0, x.shape());
    let mut masks = vec![0; elements.len().div_ceil(GROUP_LEN)];
    let groups_per_task = get_items_per_task(masks.len(), WIDTH);
    let tasks = elements.chunks(groups_per_task * GROUP_LEN).zip(masks.chunks_mut(groups_per_task));
    run_tasks(team, tasks, |(elements, masks)| compute_masks(elements, value_mask, masks));

    let count = count_ones(&masks);
    let mut indices = allocate_zeros(DType::I64, &[shape.len(), count])?;
    if indices.count_elements() == 0 {
        return Ok(indices);
    }
    let mut rows: Vec<&mut [i64]> = get_elements_mut(&mut indices).chunks_mut(count).collect();
    let groups_per_task = get_items_per_task(masks.len(), 1 + shape.len() * count / masks.len());
    let tasks = masks.chunks(groups_per_task).enumerate().map(|(task_index, masks)| {
        let count = count_ones(masks);
        let rows: Vec<&mut [i64]> = rows.iter_mut().filter_map(|row| row.split_off_mut(..count)).collect();
        (task_index * groups_per_task * GROUP_LEN, masks, rows)
    });
    run_tasks(team, tasks, |(start, masks, mut rows)| write_indices(shape, start, masks, &mut rows));
    Ok(indices)
}

#[multiversion(targets("x86_64+avx2+popcnt"))]
fn count_ones(masks: &[u32]) -> usize {
    masks.iter().map(|mask| mask.count_ones() as usize).sum()
}

#[multiversion(targets("x86_64+avx2+popcnt"))]
fn compute_masks<const WIDTH: usize>(elements: &[[u8; WIDTH]], value_mask: u64, masks: &mut [u32]) {
    let get_mask = |group: &[[u8; WIDTH]]| {
        let bits = group.iter().map(|element| u32::from(zero_extend(element) & value_mask != 0));
        bits.enumerate().fold(0, |mask, (offset, bit)| mask | bit << offset)
    };
    let (groups, remainder) = elements.as_chunks::<GROUP_LEN>();
    masks.iter_mut().zip(groups).for_each(|(mask, group)| *mask = get_mask(group));
    masks[groups.len()..].fill(get_mask(remainder));
}

/// Writes, to one row for each axis, the indices of the set bits of `masks`, whose first bit is at offset `start`.
fn write_indices(shape: &[usize], start: usize, masks: &[u32], rows: &mut [&mut [i64]]) {
    let Some((offsets, outer_rows)) = rows.split_last_mut() else { return };
    let mut count = 0;
    for (group_index, &(mut mask)) in masks.iter().enumerate() {
        while mask != 0 {
            offsets[count] = (start + group_index * GROUP_LEN) as i64 + i64::from(mask.trailing_zeros());
            count += 1;
            mask &= mask - 1;
        }
    }
    for (axis, row) in outer_rows.iter_mut().enumerate().filter(|(axis, _)| shape[*axis] > 1) {
        let stride: i64 = shape[axis + 1..].iter().product::<usize>() as i64;
        // Consecutive offsets mostly have the same quotient.
        let (mut quotient, mut base) = (0, 0);
        for (index, offset) in row.iter_mut().zip(offsets.iter_mut()) {
            if !(base..base + stride).contains(offset) {
                quotient = *offset / stride;
                base = quotient * stride;
            }
            (*index, *offset) = (quotient, *offset - base);
        }
    }
}
