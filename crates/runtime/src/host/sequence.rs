//! Splits a tensor into a sequence, and concatenates a sequence.

use tilery_base::Scalar;

use super::{AxisSplit, replace_extent};
use crate::{Error, Result, Tensor, Value};

/// The maximum number of tensors that a split may produce.
const MAX_PARTS: usize = 1 << 24;

pub fn report_wrong_type(value: &Value) -> Error {
    Error::new_failed(format!("expected a sequence, but found {}", value.describe_type()))
}

pub fn into_tensors(value: Value<'_>) -> Result<Vec<Tensor<'_>>> {
    match value {
        Value::Sequence(tensors) => Ok(tensors),
        other => Err(report_wrong_type(&other)),
    }
}

/// Resolves `position`, which counts from the end of a sequence of `length` if negative, to an index below `limit`.
pub fn normalize_position(position: Scalar, length: usize, limit: usize) -> Result<usize> {
    let position = position.to_int();
    let from_start = usize::try_from(if position < 0 { position + length as i128 } else { position });
    let out_of_range = || Error::new_failed(format!("position {position} is out of range for a sequence of {length}"));
    from_start.ok().filter(|index| *index < limit).ok_or_else(out_of_range)
}

fn compute_part_lengths(split_lengths: &Tensor, extent: usize) -> Option<Vec<usize>> {
    let lengths: Vec<usize> =
        split_lengths.iter_elements().map(|length| length.to_int().try_into().ok()).collect::<Option<_>>()?;
    if !split_lengths.shape().is_empty() {
        return (lengths.iter().try_fold(0_usize, |sum, length| sum.checked_add(*length)) == Some(extent))
            .then_some(lengths);
    }
    let length = Some(lengths[0]).filter(|length| *length > 0 && extent / length <= MAX_PARTS)?;
    Some((0..extent).step_by(length).map(|start| length.min(extent - start)).collect())
}

pub fn split_to_sequence(
    x: &Tensor,
    split_lengths: &Tensor,
    axis: usize,
    keep_axis: bool,
) -> Result<Vec<Tensor<'static>>> {
    let (axis_split, element_bytes) = (AxisSplit::from_shape(x.shape(), axis), x.dtype().byte_width());
    let make_error =
        || Error::new_failed(format!("the lengths do not split axis {axis} of {x:?} into at most {MAX_PARTS} parts"));
    let mut start = 0;
    let part = |length: usize| {
        let mut shape = replace_extent(x.shape(), axis, length);
        if !keep_axis {
            shape.remove(axis);
        }
        let (first, chunk_bytes) = (start, length * axis_split.inner_count * element_bytes);
        start += length;
        Tensor::from_initializer(x.dtype(), &shape, |bytes| {
            for outer in 0..axis_split.outer_count {
                bytes[outer * chunk_bytes..][..chunk_bytes].copy_from_slice(
                    &x.bytes()[axis_split.compute_offset(outer, first, 0) * element_bytes..][..chunk_bytes],
                );
            }
        })
    };
    compute_part_lengths(split_lengths, axis_split.extent).ok_or_else(make_error)?.into_iter().map(part).collect()
}

pub fn concat_from_sequence(parts: &[Tensor], axis: usize, new_axis: bool) -> Result<Tensor<'static>> {
    let first = parts.first().ok_or_else(|| Error::new_failed("there is nothing to concatenate"))?;
    let (mut common_shape, mut total_extent) = (None, 0_usize);
    for part in parts {
        let mut shape = part.shape().to_vec();
        if new_axis && axis <= shape.len() {
            shape.insert(axis, 1);
        }
        let extent = shape.get_mut(axis).map(std::mem::take);
        match extent.filter(|_| *common_shape.get_or_insert_with(|| shape.clone()) == shape) {
            Some(extent) => total_extent = total_extent.saturating_add(extent),
            None => return Err(Error::new_failed(format!("cannot concatenate {first:?} and {part:?} on axis {axis}"))),
        }
    }
    let shape = replace_extent(&common_shape.unwrap_or_default(), axis, total_extent);
    let rows = AxisSplit::from_shape(&shape, axis).outer_count;
    Tensor::from_initializer(first.dtype(), &shape, |mut bytes| {
        for (row, part) in (0..rows).flat_map(|row| parts.iter().map(move |part| (row, part.bytes()))) {
            let chunk_bytes = part.len() / rows;
            bytes[..chunk_bytes].copy_from_slice(&part[row * chunk_bytes..][..chunk_bytes]);
            bytes = &mut bytes[chunk_bytes..];
        }
    })
}
