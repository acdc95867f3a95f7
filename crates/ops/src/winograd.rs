//! Winograd convolution: a tile of `m` outputs of an `r`-tap filter from `m + r - 1` multiplications instead of `m *
//! r`.
//!
//! The three transforms evaluate and interpolate polynomials at a few small points and at infinity.

use tilery_ir::te::descriptor::{Gemm, RegisterTile, Selector, Transform, WeightFormat};
use tilery_ir::te::{Descriptor, Reducer, Tensor};
use tilery_ir::{Expr, Index};

use crate::conv::add_bias;
use crate::shape::{ensure_float, replace_axis};
use crate::stencil::{get_spatial_extents, pad_input};
use crate::winograd_guard::{DirectForm, FilterAxis, LayoutRule, build_identity_view, guard_locality};
use crate::{Result, SizeAnalyzer, StencilOptions, bail, cast, cast_to_accumulator, conv, ensure};

/// Ordered by the rounding error that they add. Opposite points are adjacent, since they share subexpressions.
const INTERPOLATION_POINTS: [f64; 7] = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5];
/// The maximum input tile extent on one axis. Above it, float32 loses too much precision.
pub const MAX_INPUT_TILE: i64 = INTERPOLATION_POINTS.len() as i64 + 1;

/// One spatial axis of a convolution with stride one.
#[derive(Clone, Debug)]
pub struct TiledAxis {
    pub output_extent: Index,
    pub taps: i64,
    pub dilation: i64,
    /// The outputs in one tile. They lie `dilation` apart.
    pub tile: i64,
}

/// `result[batch.., index.., filter]` is the sum over taps and channels of
/// `load_input(batch, index + tap * dilation, channel) * load_weight(filter, tap, channel)`.
pub struct Correlation<'a> {
    pub batch_shape: Vec<Index>,
    pub axes: Vec<TiledAxis>,
    /// In each group.
    pub channels: Index,
    /// In all groups.
    pub filters: Index,
    /// Each group has an equal share of the filters and its own channels. `load_input` indexes channels across all
    /// groups.
    pub groups: i64,
    /// The last tiles also read out of bounds, where this must return zero.
    pub load_input: &'a InputLoader<'a>,
    pub load_weight: &'a dyn Fn(&Index, &[Index], &Index) -> Expr,
    /// The same result as a direct sum, for the outputs that a tile would disturb.
    pub direct: DirectForm<'a>,
}

pub type InputLoader<'a> = dyn Fn(&[Index], &[Index], &Index) -> Expr + 'a;

impl TiledAxis {
    pub fn get_input_tile_extent(&self) -> i64 {
        self.tile + self.taps - 1
    }

    pub fn count_tiles(&self) -> Index {
        self.output_extent.div_ceil(self.tile * self.dilation) * self.dilation
    }

    /// The index of the tile that contains `output_index`.
    pub(crate) fn find_tile(&self, output_index: &Index) -> Index {
        output_index / (self.tile * self.dilation) * self.dilation + output_index % self.dilation
    }

    /// The finite points, each with the product of `x - other` over the other points, lowest power first.
    fn build_basis_polynomials(&self) -> Vec<(f64, Vec<f64>)> {
        let points = &INTERPOLATION_POINTS[..self.get_input_tile_extent() as usize - 1];
        points.iter().map(|&point| (point, expand_roots(points.iter().filter(|other| **other != point)))).collect()
    }

    /// The input transform matrix: for each interpolation point, the coefficients of the input pixels.
    fn build_input_transform(&self) -> Vec<Vec<f64>> {
        let at_infinity = expand_roots(INTERPOLATION_POINTS[..self.get_input_tile_extent() as usize - 1].iter());
        self.build_basis_polynomials().into_iter().map(|(_, polynomial)| polynomial).chain([at_infinity]).collect()
    }

    /// The weight transform matrix: for each interpolation point, the coefficients of the taps.
    fn build_weight_transform(&self) -> Vec<Vec<f64>> {
        let finite = self.build_basis_polynomials().into_iter().map(|(point, polynomial)| {
            let value = polynomial.iter().rev().fold(0.0, |value, coefficient| value * point + coefficient);
            (0..self.taps).map(|tap| point.powi(tap as i32) / value).collect()
        });
        finite.chain([(0..self.taps).map(|tap| f64::from(tap == self.taps - 1)).collect()]).collect()
    }

    /// The output transform matrix: for each output, the coefficients of the interpolation points.
    fn build_output_transform(&self) -> Vec<Vec<f64>> {
        let finite = &INTERPOLATION_POINTS[..self.get_input_tile_extent() as usize - 1];
        let row = |output: i64| {
            finite.iter().map(move |point| point.powi(output as i32)).chain([f64::from(output == self.tile - 1)])
        };
        (0..self.tile).map(|output| row(output).collect()).collect()
    }
}

fn expand_roots<'a>(roots: impl Iterator<Item = &'a f64>) -> Vec<f64> {
    roots.fold(vec![1.0], |polynomial, root| {
        let shifted = [0.0].iter().chain(&polynomial);
        shifted.zip(polynomial.iter().chain(&[0.0])).map(|(lower, same)| lower - root * same).collect()
    })
}

/// A sum of scaled values, as a scale and a sum whose last value is unscaled. Zero terms are left out.
fn build_scaled_sum(terms: impl DoubleEndedIterator<Item = (f64, Expr)>) -> Option<(f64, Expr)> {
    terms.filter(|(weight, _)| *weight != 0.0).rev().reduce(|(scale, sum), (weight, value)| match weight / scale {
        -1.0 => (scale, sum - value),
        ratio => (scale, sum + value * ratio),
    })
}

/// The rows of opposite points differ only in the sign of their odd part, so each part is written to be shared.
fn apply_evaluation_row(row: &[f64], values: &[Expr]) -> Expr {
    let part = |first| {
        build_scaled_sum(
            row.iter().copied().zip(values.iter().cloned()).collect::<Vec<_>>().into_iter().skip(first).step_by(2),
        )
    };
    apply_scale(build_scaled_sum([part(1), part(0)].into_iter().flatten()), &values[0])
}

/// Opposite points have weights of one size, so their sum or difference is written to be shared.
fn apply_interpolation_row(row: &[f64], values: &[Expr]) -> Expr {
    let mut terms: Vec<(f64, Expr)> = row.iter().copied().zip(values.iter().cloned()).collect();
    for first in (1..terms.len().saturating_sub(2)).step_by(2) {
        let pair = build_scaled_sum(terms[first..first + 2].iter().rev().cloned());
        (terms[first], terms[first + 1].0) = (pair.unwrap_or_else(|| terms[first].clone()), 0.0);
    }
    terms.sort_by_key(|(weight, _)| *weight == 1.0);
    apply_scale(build_scaled_sum(terms.into_iter()), &values[0])
}

fn apply_scale(sum: Option<(f64, Expr)>, like: &Expr) -> Expr {
    sum.map_or(like.make_const(0.0), |(scale, sum)| sum * scale)
}

/// Applies row `indices[axis]` of the matrix `rows` to `x` along `axis`.
fn apply_transform_row(
    x: &Tensor,
    indices: &[Index],
    axis: usize,
    rows: &[Vec<f64>],
    sum: fn(&[f64], &[Expr]) -> Expr,
) -> Expr {
    let values: Vec<Expr> =
        (0..x.shape()[axis].as_const().unwrap_or(0)).map(|step| x.at(replace_axis(indices, axis, step))).collect();
    Expr::build_switch(&indices[axis], &rows.iter().map(|row| sum(row, &values)).collect::<Vec<_>>())
}

fn transform_axis(name: &str, x: &Tensor, axis: usize, rows: &[Vec<f64>], sum: fn(&[f64], &[Expr]) -> Expr) -> Tensor {
    let stage = Tensor::compute(name, &replace_axis(x.shape(), axis, rows.len()), |indices| {
        apply_transform_row(x, indices, axis, rows, sum)
    });
    describe_transform(&stage, x, axis, |axis| (axis, 1, stage.shape()[axis].constant_term()))
}

/// Describes `stage` as the transform of `operand` along `operand_axis`. For an axis of `operand`, `locate_selector`
/// gives the axis, step and size of the selector in `stage`.
fn describe_transform(
    stage: &Tensor,
    operand: &Tensor,
    operand_axis: usize,
    locate_selector: impl Fn(usize) -> (usize, i64, i64),
) -> Tensor {
    let inherited_axis = operand.get_descriptor().as_transform().map(|transform| transform.operand_axis);
    let selectors = inherited_axis.into_iter().chain([operand_axis]).map(|selected_axis| {
        let (axis, step, size) = locate_selector(selected_axis);
        Selector { axis, step, size, is_inherited: selected_axis != operand_axis }
    });
    let describe = |operand| Descriptor::Transform(Transform { operand, operand_axis, selectors: selectors.collect() });
    stage.with_descriptor(stage.find_load(operand).map(describe).unwrap_or_default())
}

impl Correlation<'_> {
    /// The result. Transformed weights are laid out in panels as wide as `tile`, and the GEMM covers whole vectors.
    pub fn build_output(&self, tile: RegisterTile, lay_out: &LayoutRule) -> Tensor {
        let (panel, lanes) = (tile.get_column_count(), tile.lane_count);
        let (rank, (pixels, weights)) = (self.axes.len(), (self.transform_inputs(), self.transform_weights(panel)));
        let shape = replace_axis(pixels.shape(), rank + 1, self.filters.div_ceil(lanes) * lanes);
        let accumulator =
            Tensor::reduce("sums", &shape, Reducer::Sum, std::slice::from_ref(&self.channels), |indices, channel| {
                let filter = &indices[rank + 1];
                let group = if self.groups == 1 { Index::ZERO } else { filter / (&self.filters / self.groups) };
                pixels.at([&indices[..=rank], &[group * &self.channels + &channel[0]]].concat())
                    * weights.at([&[filter / panel], &indices[..rank], channel, &[filter % panel]].concat())
            });
        let accumulator = accumulator.with_descriptor(Descriptor::Gemm(Gemm {
            data: 0,
            weights: 1,
            weight_format: WeightFormat::Packed,
            tile,
            has_prologue: true,
            is_attention_candidate: false,
        }));
        self.transform_outputs(Tensor::compute("products", &shape, |indices| accumulator.at(indices)), lay_out)
    }

    /// Applies the output transform to the GEMM result, of shape `[point.., tile, filter]`.
    pub fn transform_outputs(&self, mut accumulator: Tensor, lay_out: &LayoutRule) -> Tensor {
        let rank = self.axes.len();
        for (index, axis) in self.axes[..rank - 1].iter().enumerate() {
            accumulator = transform_axis(
                "partial_outputs",
                &accumulator,
                index,
                &axis.build_output_transform(),
                apply_interpolation_row,
            );
        }
        let outputs = self.axes.iter().map(|axis| axis.output_extent.clone());
        let shape: Vec<Index> = self.batch_shape.iter().cloned().chain(outputs).chain([self.filters.clone()]).collect();
        let result = Tensor::compute("winograd", &shape, |indices| {
            let (batch_indices, rest) = indices.split_at(self.batch_shape.len());
            let (mut tile, mut within) = (batch_indices.to_vec(), Vec::new());
            for (axis, index) in self.axes.iter().zip(rest) {
                tile.push(axis.find_tile(index));
                within.push(index / axis.dilation % axis.tile);
            }
            within.extend([Index::flatten(&tile, &self.get_tile_grid()), rest[rank].clone()]);
            let output = apply_transform_row(
                &accumulator,
                &within,
                rank - 1,
                &self.axes[rank - 1].build_output_transform(),
                apply_interpolation_row,
            );
            guard_locality(self, indices, output, lay_out)
        });
        describe_transform(&result, &accumulator, rank - 1, |axis| {
            let TiledAxis { output_extent: outputs, dilation, tile, .. } = &self.axes[axis];
            let size = outputs.div_ceil(*dilation).as_const().map_or(*tile, |step_count| step_count.min(*tile));
            (self.batch_shape.len() + axis, *dilation, size)
        })
    }

    fn get_tile_grid(&self) -> Vec<Index> {
        self.batch_shape.iter().cloned().chain(self.axes.iter().map(TiledAxis::count_tiles)).collect()
    }

    /// The transformed input, of shape `[point.., tile, channel]`.
    pub fn transform_inputs(&self) -> Tensor {
        let (rank, grid) = (self.axes.len(), self.get_tile_grid());
        let tile_extents = self.axes.iter().map(|axis| Index::from(axis.get_input_tile_extent()));
        let shape: Vec<Index> = tile_extents.chain([grid.iter().product(), &self.channels * self.groups]).collect();
        let patches = Tensor::compute("patches", &shape, |indices| {
            let tile = indices[rank].unflatten(&grid);
            let (batch_indices, tile_indices) = tile.split_at(self.batch_shape.len());
            let compute_input_index = |((axis, tile), step): ((&TiledAxis, &Index), &Index)| {
                (tile / axis.dilation * axis.tile + step) * axis.dilation + tile % axis.dilation
            };
            (self.load_input)(
                batch_indices,
                &self.axes.iter().zip(tile_indices).zip(indices).map(compute_input_index).collect::<Vec<_>>(),
                &indices[rank + 1],
            )
        });
        self.axes.iter().enumerate().fold(patches, |x, (indices, axis)| {
            transform_axis("pixels", &x, indices, &axis.build_input_transform(), apply_evaluation_row)
        })
    }

    /// The transformed weights, of shape `[panel, point.., channel, filter]`.
    pub fn transform_weights(&self, panel: i64) -> Tensor {
        let (rank, taps) = (self.axes.len(), self.axes.iter().map(|axis| Index::from(axis.taps)));
        let shape: Vec<Index> = [self.filters.div_ceil(panel)]
            .into_iter()
            .chain(taps)
            .chain([self.channels.clone(), panel.into()])
            .collect();
        let filters = Tensor::compute("filters", &shape, |indices| {
            (self.load_weight)(
                &(&indices[0] * panel + &indices[rank + 2]).clamp_max(&self.filters - 1),
                &indices[1..=rank],
                &indices[rank + 1],
            )
        });
        self.axes.iter().enumerate().fold(filters, |x, (indices, axis)| {
            transform_axis("weights", &x, indices + 1, &axis.build_weight_transform(), apply_evaluation_row)
        })
    }
}

/// An ungrouped [`conv`] of stride one, by tiles of `tile` outputs along each spatial axis.
pub fn winograd_conv(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    stencil: &StencilOptions,
    tile: &[i64],
) -> Result<Tensor> {
    let direct = conv(sizes, x, weights, bias, stencil, 1)?;
    ensure_float(x)?;
    let kernel_axes = stencil.resolve_axes(sizes, get_spatial_extents(x)?, &weights.shape()[2..])?;
    ensure!(tile.len() == kernel_axes.len(), "the tile {tile:?} needs one extent for each spatial axis");
    let mut axes = Vec::new();
    for (kernel_axis, &tile) in kernel_axes.iter().zip(tile) {
        let (Some(taps), 1) = (kernel_axis.taps.as_const(), kernel_axis.stride) else {
            bail!("Winograd's convolution needs a static kernel shape and strides of one")
        };
        ensure!(
            tile > 0 && tile <= MAX_INPUT_TILE + 1 - taps,
            "a tile of {tile} with {taps} taps does not take 1 to {MAX_INPUT_TILE} products"
        );
        axes.push(TiledAxis {
            output_extent: kernel_axis.output_extent.clone(),
            taps,
            dilation: kernel_axis.dilation,
            tile,
        });
    }
    let (wide, weights) = (cast_to_accumulator(x), cast_to_accumulator(weights));
    let zero = Expr::number(wide.dtype(), 0.0);
    let image = pad_input(sizes, &wide, &kernel_axes, zero.clone());
    let pixel: &InputLoader = &|batch_indices, spatial_indices, channel| {
        let inside = spatial_indices.iter().zip(&image.shape()[2..]).map(|(index, extent)| index.less_than(extent));
        let read = image.at([batch_indices, std::slice::from_ref(channel), spatial_indices].concat());
        Expr::if_then_else(tilery_ir::Cond::all(inside), read, zero.clone())
    };
    let weight = &|filter: &Index, tap: &[Index], channel: &Index| {
        weights.at([&[filter.clone(), channel.clone()], tap].concat())
    };
    let filter_axes = axes.iter().map(|axis| FilterAxis { taps: axis.taps, stride: 1 }).collect();
    let correlation = Correlation {
        batch_shape: x.shape()[..1].to_vec(),
        axes,
        channels: x.shape()[1].clone(),
        filters: weights.shape()[0].clone(),
        groups: 1,
        load_input: pixel,
        load_weight: weight,
        direct: DirectForm { axes: filter_axes, channels: x.shape()[1].clone(), pixel, weight },
    };
    let channels_last =
        correlation.build_output(RegisterTile { row_count: 1, vector_count: 1, lane_count: 1 }, &build_identity_view);
    let accumulator = Tensor::compute("conv", direct.shape(), |indices| {
        channels_last.at([&indices[..1], &indices[2..], &indices[1..2]].concat())
    });
    Ok(cast(&add_bias(sizes, accumulator, bias)?, x.dtype()))
}
