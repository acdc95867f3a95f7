//! The irregular operators, which run on the host. [`HostOp`] documents their inputs and outputs.

mod compress;
mod determinant;
mod fourier;
mod keys;
mod nms;
mod non_zero;
mod parallel;
mod random;
mod roi_align;
mod sequence;
mod top_k;
mod unique;

use std::ops::Range;

use tilery_base::host::HostOp;
use tilery_base::{DType, Scalar};

pub use self::fourier::PlanCache;
use crate::pool::ThreadTeam;
use crate::value::Operand;
use crate::{Error, Result, Tensor, Value};

/// The operators' state during one run.
pub struct HostState<'r> {
    generators: random::Generators,
    fft_plans: &'r mut PlanCache,
}

impl HostState<'_> {
    pub fn new(fft_plans: &mut PlanCache) -> HostState<'_> {
        HostState { generators: random::Generators::default(), fft_plans }
    }
}

/// The inputs, out of `count`, whose elements `op` reads. It only forwards the others.
pub fn get_read_input_range(op: &HostOp, count: usize) -> Range<usize> {
    let first = match op {
        HostOp::SequenceConstruct
        | HostOp::SequenceLength
        | HostOp::Optional
        | HostOp::OptionalHasElement
        | HostOp::OptionalGetElement => count,
        HostOp::SequenceInsert => 2,
        HostOp::SequenceErase | HostOp::SequenceAt => 1,
        _ => 0,
    };
    first..count
}

pub fn run_host_op<'a>(
    op: &HostOp,
    inputs: &mut [Operand<'a>],
    state: &mut HostState,
    team: &mut ThreadTeam,
) -> Result<Vec<Value<'a>>> {
    // An edit takes its sequence, which is copied only if another step still reads it.
    let mut edited = match op {
        HostOp::SequenceInsert | HostOp::SequenceErase => {
            sequence::into_tensors(std::mem::take(&mut inputs[0]).into_value())?
        }
        _ => Vec::new(),
    };
    let input = |index: usize| inputs.get(index).map_or(&Value::Absent, |operand| &**operand);
    let tensor = |index: usize| input(index).tensor();
    let scalar = |index: usize| Ok::<_, Error>(tensor(index)?.get_element(0));
    let sequence = || match input(0) {
        Value::Sequence(tensors) => Ok(&tensors[..]),
        other => Err(sequence::report_wrong_type(other)),
    };
    let result: Value = match *op {
        HostOp::NonZero => non_zero::find_non_zero(team, tensor(0)?)?.into(),
        HostOp::TopK { axis, largest } => {
            return Ok(top_k::select_top_k(team, tensor(0)?, scalar(1)?.to_int() as usize, axis, largest)?
                .map(Value::from)
                .into());
        }
        HostOp::Unique { axis, sorted } => {
            return Ok(unique::find_unique(tensor(0)?, axis, sorted)?.map(Value::from).into());
        }
        HostOp::NonMaxSuppression { centered } => {
            let parameters = nms::NmsParameters {
                max_boxes_per_class: usize::try_from(scalar(2)?.to_int()).unwrap_or(0),
                iou_threshold: scalar(3)?.to_f64() as f32,
                score_threshold: scalar(4)?.to_f64(),
            };
            nms::non_max_suppression(team, tensor(0)?, tensor(1)?, centered, &parameters)?.into()
        }
        HostOp::Append { axis } => return Ok(tensor(0)?.append(tensor(1)?, axis)?.map(Value::from).into()),
        HostOp::Dft { inverse } => fourier::transform_rows(team, state.fft_plans, tensor(0)?, inverse)?.into(),
        HostOp::RoiAlign(ref options) => {
            roi_align::align_regions(team, [tensor(0)?, tensor(1)?, tensor(2)?], options)?.into()
        }
        HostOp::Compress { axis } => compress::select_slices(team, tensor(0)?, tensor(1)?, axis)?.into(),
        HostOp::Determinant => determinant::compute_determinants(tensor(0)?)?.into(),
        HostOp::Random { distribution, dtype, seed } => {
            let shape: Vec<usize> = tensor(0)?.iter_elements().map(|extent| extent.to_int() as usize).collect();
            state.generators.sample_tensor(distribution, dtype, &shape, seed)?.into()
        }
        HostOp::SequenceConstruct => {
            Value::Sequence(inputs.iter().map(|value| value.tensor().cloned()).collect::<Result<_>>()?)
        }
        HostOp::SequenceInsert => {
            let length = edited.len();
            let index =
                if inputs.len() > 2 { sequence::normalize_position(scalar(2)?, length, length + 1)? } else { length };
            edited.insert(index, tensor(1)?.clone());
            Value::Sequence(edited)
        }
        HostOp::SequenceErase => {
            edited.remove(sequence::normalize_position(scalar(1)?, edited.len(), edited.len())?);
            Value::Sequence(edited)
        }
        HostOp::SequenceAt => {
            let tensors = sequence()?;
            tensors[sequence::normalize_position(scalar(1)?, tensors.len(), tensors.len())?].clone().into()
        }
        HostOp::SequenceLength => Tensor::from_scalar(to_i64_scalar(sequence()?.len())).into(),
        HostOp::SplitToSequence { axis, keep_axis } => {
            Value::Sequence(sequence::split_to_sequence(tensor(0)?, tensor(1)?, axis, keep_axis)?)
        }
        HostOp::ConcatFromSequence { axis, new_axis } => {
            sequence::concat_from_sequence(sequence()?, axis, new_axis)?.into()
        }
        HostOp::Optional => input(0).clone(),
        HostOp::OptionalHasElement => Tensor::from_scalar((!matches!(input(0), Value::Absent)).into()).into(),
        HostOp::OptionalGetElement if matches!(input(0), Value::Absent) => {
            return Err(Error::new_failed("the optional is empty"));
        }
        HostOp::OptionalGetElement => input(0).clone(),
    };
    Ok(vec![result])
}

fn to_i64_scalar(value: usize) -> Scalar {
    Scalar::from_int(DType::I64, value as i128)
}

/// Builds a tensor from `elements`, in row-major order.
fn collect_tensor(dtype: DType, shape: &[usize], elements: impl Iterator<Item = Scalar>) -> Result<Tensor<'static>> {
    Tensor::from_initializer(dtype, shape, |bytes| {
        elements.enumerate().for_each(|(offset, element)| element.write_element(bytes, offset))
    })
}

fn allocate_zeros(dtype: DType, shape: &[usize]) -> Result<Tensor<'static>> {
    Tensor::from_initializer(dtype, shape, |_| {})
}

/// The elements of a tensor from [`allocate_zeros`].
fn get_elements_mut<'t, T: bytemuck::Pod>(tensor: &'t mut Tensor) -> &'t mut [T] {
    bytemuck::cast_slice_mut(tensor.bytes_mut().expect("a new tensor is not shared"))
}

/// Copies one element of `width` bytes. The widths of data types need no call to `memcpy`.
#[inline(always)]
fn copy_element(width: usize, source: &[u8], source_index: usize, destination: &mut [u8], destination_index: usize) {
    match width {
        1 => destination[destination_index] = source[source_index],
        2 => destination.as_chunks_mut::<2>().0[destination_index] = source.as_chunks().0[source_index],
        4 => destination.as_chunks_mut::<4>().0[destination_index] = source.as_chunks().0[source_index],
        8 => destination.as_chunks_mut::<8>().0[destination_index] = source.as_chunks().0[source_index],
        _ => {
            destination[destination_index * width..][..width].copy_from_slice(&source[source_index * width..][..width])
        }
    }
}

/// A shape collapsed to three axes: the outer axes, one selected axis, and the inner axes.
#[derive(Clone, Copy)]
struct AxisSplit {
    outer_count: usize,
    extent: usize,
    inner_count: usize,
}

impl AxisSplit {
    /// For an empty shape `outer_count` is zero, whatever the other extents are.
    fn from_shape(shape: &[usize], axis: usize) -> AxisSplit {
        let count = |extents: &[usize]| extents.iter().fold(1, |count: usize, extent| count.saturating_mul(*extent));
        let outer_count = if count(shape) == 0 { 0 } else { count(&shape[..axis]) };
        AxisSplit {
            outer_count,
            extent: shape[axis],
            inner_count: if outer_count == 0 { 0 } else { count(&shape[axis + 1..]) },
        }
    }

    fn compute_offset(self, outer: usize, axis_index: usize, inner: usize) -> usize {
        (outer * self.extent + axis_index) * self.inner_count + inner
    }

    /// Iterates over each pair of outer and inner indices.
    fn iter_outer_inner(self) -> impl Iterator<Item = (usize, usize)> + Clone {
        (0..self.outer_count).flat_map(move |outer| (0..self.inner_count).map(move |inner| (outer, inner)))
    }
}

fn replace_extent(shape: &[usize], axis: usize, extent: usize) -> Vec<usize> {
    [&shape[..axis], &[extent], &shape[axis + 1..]].concat()
}
