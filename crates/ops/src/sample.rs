//! Interpolates a tensor with batch, channel and spatial axes at data-dependent coordinates.

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index};

use crate::conv::add_bias;
use crate::resize::compute_cubic_weight;
use crate::shape::{ensure_float, ensure_same_type, require_shape};
use crate::stencil::{get_output_extents, get_spatial_extents};
use crate::{Result, SizeAnalyzer, StencilOptions, cast, cast_to_accumulator, conv, ensure, require, reshape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sampler {
    pub filter: Filter,
    pub border: Border,
    /// Whether the image ends at the centres of its outer pixels, and not at their edges.
    pub align_corners: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Ties go to the even pixel.
    Nearest,
    Linear,
    Cubic,
}

/// The padding mode outside the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Border {
    Zeros,
    Edge,
    Reflection,
}

impl Sampler {
    /// Linear interpolation, with zeros beyond the image.
    pub const LINEAR: Sampler = Sampler { filter: Filter::Linear, border: Border::Zeros, align_corners: true };

    /// The number of pixels that one sample reads along each axis.
    pub fn get_tap_count(self) -> Index {
        match self.filter {
            Filter::Nearest => 1.into(),
            Filter::Linear => 2.into(),
            Filter::Cubic => 4.into(),
        }
    }

    /// One weighted pixel of the sample at `coordinates`, in pixels, of the image `x[plane]`. The sample is the sum of
    /// these over all `taps`. `x` and the coordinates are floats of one type.
    pub fn build_weighted_tap(self, x: &Tensor, plane: &[Index], coordinates: &[Expr], taps: &[Index]) -> Expr {
        let Some((coordinate, later)) = coordinates.split_first() else { return x.at(plane) };
        let extent = &x.shape()[plane.len()];
        let to_float = |index: Index| Expr::from(index).cast(x.dtype());
        let pixel = match self.filter {
            Filter::Nearest => coordinate.round(),
            _ => coordinate.floor() + to_float(&taps[0] + 1 - self.get_tap_count() / 2),
        };
        let distance = (&pixel - coordinate).abs();
        let weight = match self.filter {
            Filter::Nearest => to_float(Index::ONE),
            Filter::Linear => 1.0 - distance,
            Filter::Cubic => compute_cubic_weight(&distance, -0.75),
        };
        let mirrored = if self.border == Border::Reflection {
            self.reflect_coordinate(&pixel, &to_float(extent.clone()))
        } else {
            pixel.clone()
        };
        let inside = mirrored.cast(DType::I64).max(0_i64).min(Expr::from(extent - 1));
        let term = weight
            * Expr::with_checked_index(inside, extent, "cannot sample an empty image", |index| {
                self.build_weighted_tap(x, &[plane, &[index]].concat(), later, &taps[1..])
            });
        let is_beyond = pixel.less_than(0.0) | pixel.greater_than(to_float(extent - 1));
        if self.border == Border::Zeros { Expr::select(is_beyond, term.make_const(0.0), term) } else { term }
    }

    fn reflect_coordinate(self, pixel: &Expr, extent: &Expr) -> Expr {
        let (start, length) = if self.align_corners { (0.0, (extent - 1.0).max(1.0)) } else { (-0.5, extent.clone()) };
        let period = length * 2.0;
        let offset = (pixel - start).abs();
        let in_period = &offset - (&offset / &period).floor() * &period;
        in_period.min(period - &in_period) + start
    }
}

/// Samples `x` where `grid`, of shape `[batch, spatial..., rank]`, says. Its coordinates run from -1 to 1 across the
/// image, and list the last spatial axis first.
pub fn grid_sample(sizes: &dyn SizeAnalyzer, x: &Tensor, grid: &Tensor, sampler: Sampler) -> Result<Tensor> {
    ensure_float(grid)?;
    let extents = get_spatial_extents(x)?;
    let rank = extents.len();
    ensure!(
        grid.rank() == x.rank(),
        "a grid of shape {:?} does not fit an input of shape {:?}",
        grid.shape(),
        x.shape()
    );
    let points = &grid.shape()[1..=rank];
    require_shape(sizes, "the grid", grid, &[&x.shape()[..1], points, &[rank.into()]].concat())?;
    let dtype = if [x.dtype(), grid.dtype()].contains(&DType::F64) { DType::F64 } else { DType::F32 };
    let (image, grid) = (cast(x, dtype), cast(grid, dtype));
    let shape = [&x.shape()[..2], points].concat();
    let samples =
        Tensor::reduce("grid_sample", &shape, Reducer::Sum, &vec![sampler.get_tap_count(); rank], |indices, taps| {
            let coordinate = |(axis, extent): (usize, &Index)| {
                let from_start = grid.at([&indices[..1], &indices[2..], &[(rank - 1 - axis).into()]].concat()) + 1.0;
                let extent = Expr::from(extent).cast(dtype);
                if sampler.align_corners {
                    from_start * 0.5 * (extent - 1.0)
                } else {
                    (from_start * extent - 1.0) * 0.5
                }
            };
            sampler.build_weighted_tap(
                &image,
                &indices[..2],
                &extents.iter().enumerate().map(coordinate).collect::<Vec<_>>(),
                taps,
            )
        });
    Ok(cast(&samples, x.dtype()))
}

/// How the taps of a deformable convolution move and are weighted, for each group of channels and each window.
pub struct Deformation<'a> {
    pub groups: i64,
    /// `[batch, groups * taps * rank, windows...]`, in pixels.
    pub offsets: &'a Tensor,
    /// `[batch, groups * taps, windows...]`.
    pub mask: Option<&'a Tensor>,
}

/// A [`conv`] whose taps are moved, and read by linear interpolation.
pub fn deformable_conv(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    stencil: &StencilOptions,
    groups: i64,
    deformation: Deformation,
) -> Result<Tensor> {
    ensure_float(x)?;
    ensure_same_type([x, weights, deformation.offsets].into_iter().chain(bias).chain(deformation.mask))?;
    let kernel = get_spatial_extents(weights)?;
    let kernel_axes = stencil.resolve_axes(sizes, get_spatial_extents(x)?, kernel)?;
    let (rank, taps, channels) = (kernel.len(), kernel.iter().product::<Index>(), &x.shape()[1]);
    ensure!(deformation.groups > 0, "there must be at least one group of offsets");
    let divides = channels.greater_than(0) & (channels % deformation.groups).equals(0);
    require!(sizes, divides, "{} groups of offsets do not divide {channels} channels", deformation.groups);
    let with_channels =
        |channels: Index| [vec![x.shape()[0].clone(), channels], get_output_extents(&kernel_axes)].concat();
    require_shape(sizes, "the offsets", deformation.offsets, &with_channels(&taps * deformation.groups * rank))?;
    deformation
        .mask
        .map(|mask| require_shape(sizes, "the mask", mask, &with_channels(&taps * deformation.groups)))
        .transpose()?;

    let (image, offsets, mask) =
        (cast_to_accumulator(x), cast_to_accumulator(deformation.offsets), deformation.mask.map(cast_to_accumulator));
    let corners = vec![Sampler::LINEAR.get_tap_count(); rank];
    let columns =
        Tensor::reduce("columns", &with_channels(channels * &taps), Reducer::Sum, &corners, |indices, corner| {
            let (channel, tap) = (&indices[1] / &taps, &indices[1] % &taps);
            let slot = &channel / (channels / deformation.groups) * &taps + &tap;
            let at_channel = |channel: Index| [&[indices[0].clone(), channel], &indices[2..]].concat();
            let coordinate = |(axis, tap): (usize, Index)| {
                let undeformed =
                    Expr::from(kernel_axes[axis].compute_input_index(&indices[2 + axis], &tap)).cast(image.dtype());
                undeformed + offsets.at(at_channel(&slot * rank + axis))
            };
            let coordinates: Vec<Expr> = tap.unflatten(kernel).into_iter().enumerate().map(coordinate).collect();
            let term = Sampler::LINEAR.build_weighted_tap(&image, &[indices[0].clone(), channel], &coordinates, corner);
            mask.iter().fold(term, |term, mask| term * mask.at(at_channel(slot.clone())))
        });
    let pointwise = [vec![weights.shape()[0].clone(), &weights.shape()[1] * &taps], vec![Index::ONE; rank]].concat();
    let accumulator = conv(
        sizes,
        &columns,
        &reshape(sizes, &cast_to_accumulator(weights), &pointwise)?,
        None,
        &StencilOptions::default(),
        groups,
    )?;
    Ok(cast(&add_bias(sizes, accumulator, bias)?, x.dtype()))
}
