//! Resampling, one axis at a time. Source indices and weights are small tables, computed in float64.

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index};

use crate::shape::{self, ensure_numeric, replace_axis};
use crate::{Result, SizeAnalyzer, StrictAnalyzer, cast, ensure, map, math, reduce, require, zip};

/// A float32 coordinate this close to the midpoint of two indices is a tie, as in ONNX Runtime.
const FLOAT32_TIE_TOLERANCE: f64 = 1e-6;

#[derive(Clone, Copy, Debug)]
pub struct Resize {
    pub interpolation: Interpolation,
    pub coordinates: CoordinateTransform,
    /// Widens the filter when shrinking.
    pub antialias: bool,
    /// Drops the taps that fall outside, which otherwise read the edge.
    pub exclude_outside: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interpolation {
    Nearest(Rounding),
    Linear,
    /// Keys's kernel with this coefficient.
    Cubic(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
}

/// Maps an output index to an input coordinate, as ONNX's coordinate transformation modes of the same names do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CoordinateTransform {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    TfHalfPixelForNearest,
    AlignCorners,
    Asymmetric,
    /// Spans each axis's `region`. Coordinates outside the input produce this value.
    Crop(f64),
}

/// How one axis changes.
#[derive(Clone, Debug)]
pub struct AxisScale {
    pub axis: i64,
    pub extent: Index,
    /// The factor, where it is not the ratio of the extents.
    pub scale: Option<Expr>,
    /// The start and end of a crop, as fractions of the axis.
    pub region: [Expr; 2],
}

impl AxisScale {
    pub fn to_extent(axis: i64, extent: impl Into<Index>) -> AxisScale {
        AxisScale {
            axis,
            extent: extent.into(),
            scale: None,
            region: [0.0, 1.0].map(|end| Expr::number(DType::F64, end)),
        }
    }
}

pub fn resize(sizes: &dyn SizeAnalyzer, x: &Tensor, axes: &[AxisScale], options: Resize) -> Result<Tensor> {
    let axis_indices =
        shape::normalize_axes(&axes.iter().map(|axis_scale| axis_scale.axis).collect::<Vec<_>>(), x.rank())?;
    let mut result = match options.interpolation {
        Interpolation::Nearest(_) => x.clone(),
        _ => cast(x, ensure_numeric(x).map(|()| get_interpolation_dtype(x.dtype()))?),
    };
    for (axis_scale, axis) in axes.iter().zip(axis_indices) {
        let (input, output) = (&x.shape()[axis], &axis_scale.extent);
        let is_valid = output.greater_equal(0) & (input.greater_than(0) | output.equals(0));
        require!(sizes, is_valid, "cannot resize an extent of {input} to {output}");
        let factor = axis_scale.scale.as_ref().and_then(Expr::as_const).map_or(1.0, |scale| scale.to_f64());
        ensure!(factor > 0.0, "a scale must be positive, but is {factor}");
        result = Resampling { axis, input, change: axis_scale, options }.resample_axis(&result)?;
    }
    if result.dtype().is_float() && x.dtype().is_integer() {
        result = map("round", &result, |value| value.round());
    }
    Ok(cast(&result, x.dtype()))
}

fn get_interpolation_dtype(dtype: DType) -> DType {
    match dtype {
        _ if dtype.is_float() => math::get_accumulator_dtype(dtype),
        _ if dtype.byte_width() <= 2 => DType::F32,
        _ => DType::F64,
    }
}

fn index_to_f64(index: impl Into<Index>) -> Expr {
    Expr::from(index.into()).cast(DType::F64)
}

struct Resampling<'a> {
    axis: usize,
    input: &'a Index,
    change: &'a AxisScale,
    options: Resize,
}

impl Resampling<'_> {
    /// The scale factor, if it is an integer.
    fn find_integer_scale(&self) -> Option<i64> {
        let ratio = if self.input.is_const(0) { 1 } else { self.change.extent.exact_div(self.input)?.as_const()? };
        let is_ratio = self.change.scale.as_ref().is_none_or(|scale| scale.is_const_value(ratio as f64));
        (is_ratio && ratio > 0).then_some(ratio)
    }

    /// Whether coordinates have float32 precision. A float32 scale such as 0.1 is inexact, and only float32 division
    /// cancels its error, so that 1 / 0.1 selects index 10 as it does in PyTorch and ONNX Runtime.
    fn has_float32_coordinates(&self) -> bool {
        self.change.scale.is_some() && matches!(self.options.interpolation, Interpolation::Nearest(_))
    }

    fn round_to_precision(&self, value: Expr) -> Expr {
        if self.has_float32_coordinates() { value.cast(DType::F32).cast(DType::F64) } else { value }
    }

    /// Converts an output distance to an input distance. Multiplying first keeps integer results exact.
    fn unscale_distance(&self, distance: Expr) -> Expr {
        match &self.change.scale {
            Some(scale) => self.round_to_precision(distance / self.round_to_precision(scale.cast(DType::F64))),
            None => distance * index_to_f64(self.input) / index_to_f64(&self.change.extent),
        }
    }

    fn compute_source_coordinate(&self, output_index: &Index) -> Expr {
        let (output, last) = (&self.change.extent, index_to_f64(self.input - 1));
        let center = self.unscale_distance(index_to_f64(output_index) + 0.5);
        let scale_to_length =
            |length: Expr| index_to_f64(output_index) * length / index_to_f64((output - 1).clamp_min(1));
        match self.options.coordinates {
            CoordinateTransform::HalfPixel => center - 0.5,
            CoordinateTransform::HalfPixelSymmetric => self.compute_symmetric_coordinate(output_index),
            CoordinateTransform::PytorchHalfPixel => {
                Expr::select(output.greater_than(1), center - 0.5, index_to_f64(0))
            }
            CoordinateTransform::TfHalfPixelForNearest => {
                Expr::select(self.unscale_distance(index_to_f64(1)).equals(1.0), index_to_f64(output_index), center)
            }
            CoordinateTransform::AlignCorners => scale_to_length(last),
            CoordinateTransform::Asymmetric => self.unscale_distance(index_to_f64(output_index)),
            CoordinateTransform::Crop(_) => {
                let [start, end] = self.change.region.each_ref().map(|end| end.cast(DType::F64));
                let length = (end - &start) * &last;
                start * last + Expr::select(output.greater_than(1), scale_to_length(length.clone()), length * 0.5)
            }
        }
    }

    /// The half-pixel coordinate of `index`, shifted to center the output where its extent was rounded.
    fn compute_symmetric_coordinate(&self, index: &Index) -> Expr {
        let Some(scale) = &self.change.scale else { return self.unscale_distance(index_to_f64(index) + 0.5) - 0.5 };
        let round = |value: Expr| self.round_to_precision(value);
        let scale = round(scale.cast(DType::F64));
        let adjustment = round(index_to_f64(&self.change.extent) / round(index_to_f64(self.input) * &scale));
        let offset = round(index_to_f64(self.input) * 0.5 * (1.0 - adjustment));
        round(offset + (index_to_f64(index) + 0.5) / scale - 0.5)
    }

    fn resample_axis(&self, x: &Tensor) -> Result<Tensor> {
        use {CoordinateTransform::*, Interpolation::Nearest, Rounding::*};
        let (axis, output) = (self.axis, &self.change.extent);
        let shape = replace_axis(x.shape(), axis, output);
        let is_whole_axis = self.change.region[0].is_const_value(0.0) && self.change.region[1].is_const_value(1.0);
        match (self.find_integer_scale(), self.options.interpolation, self.options.coordinates) {
            (Some(1), ..) if is_whole_axis => return Ok(x.clone()),
            (Some(scale), Nearest(Floor), Asymmetric | TfHalfPixelForNearest)
            | (Some(scale), Nearest(HalfDown | HalfUp), HalfPixel | HalfPixelSymmetric | PytorchHalfPixel) => {
                return Ok(Tensor::compute("resize", &shape, |indices| {
                    x.at(replace_axis(indices, axis, &indices[axis] / scale))
                }));
            }
            _ => {}
        }
        let sources = Tensor::compute("sources", std::slice::from_ref(output), |indices| {
            self.compute_source_coordinate(&indices[0])
        });
        let resized = match self.options.interpolation {
            Nearest(rounding) => {
                let tolerance = if self.has_float32_coordinates() { FLOAT32_TIE_TOLERANCE } else { 0.0 };
                let nearest =
                    map("nearest", &sources, |source| self.clamp_index(round_coordinate(source, rounding, tolerance)));
                Tensor::compute("resize", &shape, |indices| self.load_element(x, indices, nearest.at([&indices[axis]])))
            }
            Interpolation::Linear => self.apply_filter(x, &sources, 1, |distance| (1.0 - distance).max(0.0))?,
            Interpolation::Cubic(a) => {
                self.apply_filter(x, &sources, 2, |distance| compute_cubic_weight(&distance, a))?
            }
        };
        let Crop(extrapolation_value) = self.options.coordinates else { return Ok(resized) };
        Ok(Tensor::compute("crop", &shape, |indices| {
            let source = sources.at([&indices[axis]]);
            let inside = source.greater_equal(0.0) & source.less_equal(index_to_f64(self.input - 1));
            Expr::select(inside, resized.at(indices), Expr::number(x.dtype(), extrapolation_value))
        }))
    }

    fn clamp_index(&self, coordinate: Expr) -> Expr {
        coordinate.cast(DType::I64).max(0_i64).min(Expr::from(self.input - 1))
    }

    fn load_element(&self, x: &Tensor, indices: &[Index], source_index: Expr) -> Expr {
        Expr::with_checked_index(source_index, self.input, "a resized index is out of range", |index| {
            x.at(replace_axis(indices, self.axis, index))
        })
    }

    /// Weighs the neighbours of each source by their distance, which past `radius` gives zero.
    fn apply_filter(
        &self,
        x: &Tensor,
        sources: &Tensor,
        radius: i64,
        weight: impl FnOnce(Expr) -> Expr,
    ) -> Result<Tensor> {
        let (axis, output) = (self.axis, &self.change.extent);
        let (support_radius, stretch) = match self.options.antialias {
            // The extent was rounded by at most a half, which bounds a scale that is not known yet.
            true => (
                (self.input * (2 * radius)).div_ceil((output * 2 - 1).clamp_min(1)).clamp_min(radius),
                self.unscale_distance(index_to_f64(1)).max(1.0),
            ),
            false => (Index::from(radius), index_to_f64(1)),
        };
        let table = [output.clone(), &support_radius * 2];
        let neighbour =
            |indices: &[Index]| sources.at(&indices[..1]).floor() + index_to_f64(&indices[1] + 1 - &support_radius);
        let source_indices = Tensor::compute("positions", &table, |indices| self.clamp_index(neighbour(indices)));
        let mut weights = Tensor::compute("weights", &table, |indices| {
            let weight = weight((neighbour(indices) - sources.at(&indices[..1])).abs() / stretch);
            let inside = neighbour(indices).greater_equal(0.0) & neighbour(indices).less_than(index_to_f64(self.input));
            if self.options.exclude_outside { Expr::select(inside, weight, index_to_f64(0)) } else { weight }
        });
        if self.options.antialias || self.options.exclude_outside {
            let totals = reduce(&weights, Reducer::Sum, &[1], true)?;
            weights = zip(&StrictAnalyzer, "weights", [&weights, &totals], |[weight, total]| {
                weight / Expr::select(total.equals(0.0), index_to_f64(1), total)
            })?;
        }
        let weights = cast(&weights, x.dtype());
        let term = |indices: &[Index], tap: &Index| {
            weights.at([&indices[axis], tap]) * self.load_element(x, indices, source_indices.at([&indices[axis], tap]))
        };
        let shape = replace_axis(x.shape(), axis, output);
        Ok(match self.options.antialias {
            true => Tensor::reduce("resize", &shape, Reducer::Sum, &table[1..], |indices, tap| term(indices, &tap[0])),
            false => Tensor::compute("resize", &shape, |indices| {
                (1..2 * radius).fold(term(indices, &Index::ZERO), |sum, tap| sum + term(indices, &tap.into()))
            }),
        })
    }
}

fn round_coordinate(coordinate: Expr, rounding: Rounding, tie_tolerance: f64) -> Expr {
    match rounding {
        Rounding::HalfDown => (coordinate - (0.5 + tie_tolerance)).ceil(),
        Rounding::HalfUp => (coordinate + (0.5 + tie_tolerance)).floor(),
        Rounding::Floor => coordinate.floor(),
        Rounding::Ceil => coordinate.ceil(),
    }
}

/// Keys's cubic convolution kernel at a distance that is not negative.
pub(crate) fn compute_cubic_weight(distance: &Expr, a: f64) -> Expr {
    let near = (distance * (a + 2.0) - (a + 3.0)) * distance * distance + 1.0;
    let far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a;
    Expr::select(distance.less_equal(1.0), near, Expr::select(distance.less_than(2.0), far, distance.make_const(0.0)))
}
