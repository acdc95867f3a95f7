//! Compress: copies the slices that a mask selects.

use super::non_zero::find_non_zero;
use super::parallel::{get_items_per_task, run_tasks};
use super::{AxisSplit, allocate_zeros, copy_element, get_elements_mut, replace_extent};
use crate::pool::ThreadTeam;
use crate::{Error, Result, Tensor};

pub fn select_slices(team: &mut ThreadTeam, x: &Tensor, mask: &Tensor, axis: usize) -> Result<Tensor<'static>> {
    let (layout, indices) = (AxisSplit::from_shape(x.shape(), axis), find_non_zero(team, mask)?);
    let indices = indices.as_slice::<i64>()?;
    if let Some(index) = indices.last().filter(|index| **index as usize >= layout.extent) {
        return Err(Error::new_failed(format!("index {index} is out of range for axis {axis} of {x:?}")));
    }
    let mut selected = allocate_zeros(x.dtype(), &replace_extent(x.shape(), axis, indices.len()))?;
    if selected.count_elements() == 0 {
        return Ok(selected);
    }
    let (input, slice_bytes) = (x.bytes(), layout.inner_count * x.dtype().byte_width());
    let slices_per_task = get_items_per_task(layout.outer_count * indices.len(), 1 + slice_bytes / 16);
    let tasks = get_elements_mut::<u8>(&mut selected).chunks_mut(slices_per_task * slice_bytes).enumerate();
    run_tasks(team, tasks, |(task_index, output)| {
        let start = task_index * slices_per_task;
        let (mut outer, mut rank) = (start / indices.len(), start % indices.len());
        for destination in 0..output.len() / slice_bytes {
            copy_element(slice_bytes, input, outer * layout.extent + indices[rank] as usize, output, destination);
            (outer, rank) = if rank + 1 < indices.len() { (outer, rank + 1) } else { (outer + 1, 0) };
        }
    });
    Ok(selected)
}
