//! Strides, dilations and padding of a convolution or pooling kernel on the spatial axes, which follow batch and
//! channel.

use tilery_ir::te::Tensor;
use tilery_ir::{Expr, Index};

use crate::pad::pad_to_shape;
use crate::{Result, SizeAnalyzer, ensure, require};

/// Keeps all products of strides, dilations and extents far from overflow.
const MAX_STEP: i64 = 1 << 30;

/// An empty list means ones for strides and dilations, and zeros for margins.
#[derive(Clone, Debug, Default)]
pub struct StencilOptions {
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    pub padding: Padding,
    /// Whether the last kernel application may extend past the padding, provided that it does not start in it.
    pub ceil_mode: bool,
}

#[derive(Clone, Debug)]
pub enum Padding {
    /// Before and after each spatial axis.
    Explicit(Vec<[i64; 2]>),
    /// Pads to an output extent of `ceil(extent / stride)`. The extra element of an odd total goes at the end.
    SameUpper,
    /// Like `SameUpper`, with the extra element at the start.
    SameLower,
}

impl Default for Padding {
    fn default() -> Padding {
        Padding::Explicit(Vec::new())
    }
}

/// Determines the output extents of a transposed convolution.
#[derive(Clone, Debug, Default)]
pub struct TransposedExtents {
    /// Additional elements at the end of each spatial axis. Empty means none.
    pub output_padding: Vec<i64>,
    /// The spatial output extents, from which the padding is derived. If empty, they are derived from the padding.
    pub output_shape: Vec<Index>,
}

/// The stencil's geometry on one axis.
#[derive(Clone, Debug)]
pub struct StencilAxis {
    pub extent: Index,
    pub taps: Index,
    pub stride: i64,
    pub dilation: i64,
    pub margins: [Index; 2],
    pub output_extent: Index,
}

impl StencilAxis {
    /// The distance from the first tap to just past the last.
    pub fn get_dilated_extent(&self) -> Index {
        (&self.taps - 1) * self.dilation + 1
    }

    /// The index that `tap` reads for `output_index`, relative to the start of the padding.
    pub fn compute_padded_index(&self, output_index: &Index, tap: &Index) -> Index {
        output_index * self.stride + tap * self.dilation
    }

    /// The index that `tap` reads for `output_index`, relative to the first input element.
    pub fn compute_input_index(&self, output_index: &Index, tap: &Index) -> Index {
        self.compute_padded_index(output_index, tap) - &self.margins[0]
    }
}

impl Padding {
    /// `total` divided between the two ends.
    fn split_total_padding(&self, total: &Index) -> [Index; 2] {
        let half = total / 2;
        if matches!(self, Padding::SameUpper) { [half.clone(), total - half] } else { [total - &half, half] }
    }
}

impl StencilOptions {
    /// Validates each axis's stride, dilation and explicit padding. `output_extent` is left zero.
    fn validate_axes(&self, sizes: &dyn SizeAnalyzer, extents: &[Index], kernel: &[Index]) -> Result<Vec<StencilAxis>> {
        let rank = extents.len();
        ensure!(
            kernel.len() == rank,
            "the kernel {kernel:?} does not have the rank of the spatial extents {extents:?}"
        );
        for (role, steps) in [("strides", &self.strides), ("dilations", &self.dilations)] {
            let is_valid = [0, rank].contains(&steps.len()) && steps.iter().all(|step| (1..=MAX_STEP).contains(step));
            ensure!(is_valid, "{role} must be {rank} numbers from 1 to {MAX_STEP}, but are {steps:?}");
        }
        let margins = if let Padding::Explicit(margins) = &self.padding { &margins[..] } else { &[] };
        let is_valid = margins.iter().flatten().all(|margin| (0..=MAX_STEP).contains(margin));
        ensure!(
            is_valid && [0, rank].contains(&margins.len()),
            "padding must be {rank} pairs of numbers from 0 to {MAX_STEP}, but is {margins:?}"
        );
        let build_axis = |axis: usize| {
            require!(sizes, kernel[axis].greater_than(0), "the kernel {kernel:?} is empty");
            Ok(StencilAxis {
                extent: extents[axis].clone(),
                taps: kernel[axis].clone(),
                stride: self.strides.get(axis).copied().unwrap_or(1),
                dilation: self.dilations.get(axis).copied().unwrap_or(1),
                margins: margins.get(axis).unwrap_or(&[0, 0]).map(Index::from),
                output_extent: Index::ZERO,
            })
        };
        (0..rank).map(build_axis).collect()
    }

    /// Resolves the padding and output extent of each axis, for a `kernel` over the spatial `extents`.
    pub fn resolve_axes(
        &self,
        sizes: &dyn SizeAnalyzer,
        extents: &[Index],
        kernel: &[Index],
    ) -> Result<Vec<StencilAxis>> {
        self.count_windows(sizes, extents, kernel, |slack, stride| slack / stride)
    }

    /// Like [`StencilOptions::resolve_axes`], but the division by the stride truncates, as in ONNX's shape inference for pooling.
    /// So a kernel that exceeds the padded input by less than one stride still has one window.
    pub fn resolve_truncating_axes(
        &self,
        sizes: &dyn SizeAnalyzer,
        extents: &[Index],
        kernel: &[Index],
    ) -> Result<Vec<StencilAxis>> {
        self.count_windows(sizes, extents, kernel, |slack, stride| {
            if stride == 1 || sizes.try_assume_condition(&slack.greater_equal(0)) {
                slack / stride
            } else {
                slack.clamp_min(0) / stride - (-slack).clamp_min(0) / stride
            }
        })
    }

    /// Without `ceil_mode`, `divide` gives the number of strides in the padded extent less the kernel's span.
    fn count_windows(
        &self,
        sizes: &dyn SizeAnalyzer,
        extents: &[Index],
        kernel: &[Index],
        divide: impl Fn(&Index, i64) -> Index,
    ) -> Result<Vec<StencilAxis>> {
        let mut kernel_axes = self.validate_axes(sizes, extents, kernel)?;
        for axis in &mut kernel_axes {
            let Padding::Explicit(_) = self.padding else {
                axis.output_extent = axis.extent.div_ceil(axis.stride);
                let missing = (&axis.output_extent - 1) * axis.stride + axis.get_dilated_extent() - &axis.extent;
                axis.margins = self.padding.split_total_padding(&sizes.simplify(&missing.clamp_min(0)));
                continue;
            };
            let through_data = &axis.margins[0] + &axis.extent;
            let slack = &through_data + &axis.margins[1] - axis.get_dilated_extent();
            let count = match self.ceil_mode {
                true => (slack.div_ceil(axis.stride) + 1).clamp_max(through_data.div_ceil(axis.stride)),
                false => divide(&slack, axis.stride) + 1,
            };
            let message = || format!("the kernel {kernel:?} does not fit the padded spatial extents {extents:?}");
            axis.output_extent = sizes.check_result_extent(&count, &message)?;
        }
        Ok(kernel_axes)
    }

    /// Resolves the axes of a transposed convolution of `input`. `output_extent` is the extent covered, minus the
    /// padding.
    pub fn resolve_transposed_axes(
        &self,
        sizes: &dyn SizeAnalyzer,
        input: &[Index],
        kernel: &[Index],
        TransposedExtents { output_padding: extra, output_shape: exact }: &TransposedExtents,
    ) -> Result<Vec<StencilAxis>> {
        let rank = input.len();
        let is_valid = [0, rank].contains(&extra.len()) && extra.iter().all(|extra| *extra >= 0);
        ensure!(is_valid, "the output padding must be {rank} numbers, none negative, but is {extra:?}");
        ensure!([0, rank].contains(&exact.len()), "the output shape must have {rank} extents, but is {exact:?}");
        let mut axes = self.validate_axes(sizes, input, kernel)?;
        for (index, axis) in axes.iter_mut().enumerate() {
            let unpadded_extent =
                (&axis.extent - 1) * axis.stride + axis.get_dilated_extent() + extra.get(index).copied().unwrap_or(0);
            let same = (!matches!(self.padding, Padding::Explicit(_))).then(|| &axis.extent * axis.stride);
            let count = match exact.get(index).cloned().or(same) {
                Some(count) => {
                    axis.margins =
                        self.padding.split_total_padding(&sizes.simplify(&(unpadded_extent - &count).clamp_min(0)));
                    count
                }
                None => unpadded_extent - &axis.margins[0] - &axis.margins[1],
            };
            axis.output_extent =
                sizes.check_result_extent(&count, &|| format!("the output extent {count} is negative"))?;
        }
        Ok(axes)
    }
}

pub fn get_spatial_extents(x: &Tensor) -> Result<&[Index]> {
    ensure!(x.rank() >= 3, "the input needs batch, channel and spatial axes, but has shape {:?}", x.shape());
    Ok(&x.shape()[2..])
}

pub(crate) fn get_output_extents(kernel_axes: &[StencilAxis]) -> Vec<Index> {
    kernel_axes.iter().map(|axis| axis.output_extent.clone()).collect()
}

/// The indices that `tap` reads for `output_indices` in the result of [`pad_input`].
pub(crate) fn compute_padded_indices(
    kernel_axes: &[StencilAxis],
    output_indices: &[Index],
    tap: &[Index],
) -> Vec<Index> {
    kernel_axes
        .iter()
        .zip(output_indices)
        .zip(tap)
        .map(|((axis, output_indices), tap)| axis.compute_padded_index(output_indices, tap))
        .collect()
}

/// Pads `x` with `pad_value` as far as any tap reads.
pub(crate) fn pad_input(sizes: &dyn SizeAnalyzer, x: &Tensor, kernel_axes: &[StencilAxis], pad_value: Expr) -> Tensor {
    let extent = |axis: &StencilAxis| {
        let declared = &axis.margins[0] + &axis.extent + &axis.margins[1];
        let reach = (&axis.output_extent - 1) * axis.stride + axis.get_dilated_extent();
        if sizes.can_prove(&(reach.less_equal(&declared) | axis.output_extent.less_equal(0))) {
            declared
        } else {
            declared.clamp_min(reach)
        }
    };
    let shape: Vec<Index> = x.shape()[..2].iter().cloned().chain(kernel_axes.iter().map(extent)).collect();
    let unpadded = [Index::ZERO, Index::ZERO];
    let offsets = unpadded.iter().chain(kernel_axes.iter().map(|axis| &axis.margins[0]));
    if shape == x.shape() && offsets.clone().all(|offset| offset.is_const(0)) {
        return x.clone();
    }
    pad_to_shape(sizes, x, offsets, &shape, pad_value)
}
