//! Keeps Winograd's convolution local to each output's receptive field.
//!
//! The transforms mix all pixels of a tile, so each output gets a rounding error in proportion to the tile's largest
//! pixel, or a NaN from any of them. An output whose receptive field has a far smaller magnitude than its tile is
//! therefore computed by direct convolution. Magnitudes are compared as the bits of absolute values: those are ordered,
//! with NaN above infinity.

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index, Scalar, Var};

use crate::winograd::{Correlation, InputLoader, TiledAxis};

/// A tile's magnitude may be `2^6` times a receptive field's. Its rounding error then stays near 1e-4 of that output.
const MAX_EXPONENT_GAP: i64 = 6;
/// The transforms multiply a pixel by less than `2^24`, so a tile that far below the largest float cannot overflow.
const OVERFLOW_EXPONENT_MARGIN: i64 = 24;

/// How one output is computed.
#[derive(Clone, Copy)]
enum Method {
    Winograd,
    /// Its receptive field contains only zeros.
    Zero,
    Direct,
}

/// The convolution before its strides became channels, which pads the filter with zero taps.
pub struct DirectForm<'a> {
    pub axes: Vec<FilterAxis>,
    /// In each group.
    pub channels: Index,
    /// Returns zero past the last receptive field.
    pub pixel: &'a InputLoader<'a>,
    pub weight: &'a dyn Fn(&Index, &[Index], &Index) -> Expr,
}

pub struct FilterAxis {
    pub taps: i64,
    pub stride: i64,
}

/// Gives a stage its algorithm and layout, and returns a view of what is stored. The stage may absorb the listed
/// tensors, which nothing else reads.
pub type LayoutRule<'a> = dyn Fn(&Tensor, &[Tensor]) -> Tensor + 'a;

/// The [`LayoutRule`] that leaves the choice to the planner.
pub fn build_identity_view(stage: &Tensor, _: &[Tensor]) -> Tensor {
    Tensor::compute("view", stage.shape(), |indices| stage.at(indices))
}

fn read_view(view: &Tensor, indices: &[Index]) -> Expr {
    view.inline_element(indices).expect("a view is elementwise")
}

/// The output at `[batch.., spatial.., filter]`: `fast_output`, unless its tile's magnitude makes that inaccurate.
pub(crate) fn guard_locality(conv: &Correlation, indices: &[Index], fast_output: Expr, lay_out: &LayoutRule) -> Expr {
    let (batch_indices, rest) = indices.split_at(conv.batch_shape.len());
    let (filter, spatial_indices) = rest.split_last().expect("an output has a filter index");
    let group = if conv.groups == 1 { Index::ZERO } else { filter / (&conv.filters / conv.groups) };
    let direct = &conv.direct;
    let reduction_shape: Vec<Index> = get_tap_counts(conv).into_iter().chain([direct.channels.clone()]).collect();
    let weights = Tensor::compute(
        "direct_weights",
        &[&reduction_shape, std::slice::from_ref(&conv.filters)].concat(),
        |indices| {
            let [tap @ .., channel, filter] = indices else { unreachable!("the shape has both axes") };
            (direct.weight)(filter, tap, channel)
        },
    );

    // One fused reduction loop keeps the code of this rare path small.
    let reduction_var = Var::new("term");
    let reduction_indices = Index::from(&reduction_var).unflatten(&reduction_shape);
    let (channel, tap) = reduction_indices.split_last().expect("the reduction has a channel index");
    let pixel = (direct.pixel)(
        batch_indices,
        &compute_tap_indices(conv, spatial_indices, tap),
        &(&group * &direct.channels + channel),
    );
    let product = pixel * weights.at(reduction_indices.iter().chain([filter]).cloned());
    let direct_output = Expr::inline_sum(reduction_var, reduction_shape.iter().product(), product);

    let magnitudes = compute_pixel_magnitudes(conv, &weights, lay_out);
    let methods = select_methods(conv, &magnitudes, &compute_tap_scales(conv, &weights, lay_out), lay_out);
    let method = read_view(&methods, &[batch_indices, spatial_indices, &[group]].concat());
    let uses = |candidate: Method| method.equals(candidate as i64);
    // Only the rare value is lazy, so that the outputs of a tile still share their subexpressions.
    let rare_output = Expr::if_then_else(uses(Method::Direct), direct_output, fast_output.make_const(0.0));
    Expr::select(uses(Method::Winograd), fast_output, rare_output)
}

fn get_tap_counts(conv: &Correlation) -> Vec<Index> {
    conv.direct.axes.iter().map(|axis| axis.taps.into()).collect()
}

/// The indices of the pixel that `tap` of the output at `spatial_indices` reads.
fn compute_tap_indices(conv: &Correlation, spatial_indices: &[Index], tap: &[Index]) -> Vec<Index> {
    let locate =
        |axis: usize| &spatial_indices[axis] * conv.direct.axes[axis].stride + &tap[axis] * conv.axes[axis].dilation;
    (0..conv.axes.len()).map(locate).collect()
}

/// `[batch.., one extent for each axis.., group]`
fn build_shape(conv: &Correlation, get_extent: impl Fn(&TiledAxis, &FilterAxis) -> Index) -> Vec<Index> {
    let extents = conv.axes.iter().zip(&conv.direct.axes).map(|(tiled, filter)| get_extent(tiled, filter));
    conv.batch_shape.iter().cloned().chain(extents).chain([conv.groups.into()]).collect()
}

fn get_magnitude_bits(value: &Expr) -> Expr {
    value.abs().bitcast(if value.dtype() == DType::F64 { DType::I64 } else { DType::I32 })
}

/// For each pixel that a tile covers, the largest term that any of its channels can add to an output.
fn compute_pixel_magnitudes(conv: &Correlation, weights: &Tensor, lay_out: &LayoutRule) -> Tensor {
    let (channels, group_filters) = (&conv.direct.channels, &conv.filters / conv.groups);
    let reduced_extents = [get_tap_counts(conv), vec![group_filters.clone()]].concat();
    let scale_shape = [conv.groups.into(), channels.clone()];
    let scales = Tensor::reduce("channel_scales", &scale_shape, Reducer::Max, &reduced_extents, |indices, reduced| {
        let (filter, tap) = reduced.split_last().expect("the filters are reduced");
        let weight = weights.at([tap, &[indices[1].clone(), &indices[0] * &group_filters + filter]].concat());
        get_magnitude_bits(&weight)
    });
    let scales = lay_out(&scales, &[]);
    let shape = build_shape(conv, |axis, filter| {
        (axis.count_tiles() * axis.tile + (axis.taps - 1) * axis.dilation) * filter.stride
    });
    let magnitudes =
        Tensor::reduce("magnitudes", &shape, Reducer::Max, std::slice::from_ref(channels), |indices, k| {
            let (group, indices) = indices.split_last().expect("the shape has a group axis");
            let (batch_indices, spatial_indices) = indices.split_at(conv.batch_shape.len());
            let pixel = (conv.direct.pixel)(batch_indices, spatial_indices, &(group * channels + &k[0]));
            get_magnitude_bits(&(pixel * read_view(&scales, &[group.clone(), k[0].clone()]).bitcast(weights.dtype())))
        });
    lay_out(&magnitudes, &[])
}

/// The magnitude of the largest weight of each `[group, tap..]`.
fn compute_tap_scales(conv: &Correlation, weights: &Tensor, lay_out: &LayoutRule) -> Tensor {
    let shape = [vec![conv.groups.into()], get_tap_counts(conv)].concat();
    let reduced_extents = [conv.direct.channels.clone(), &conv.filters / conv.groups];
    let scales = Tensor::reduce("tap_scales", &shape, Reducer::Max, &reduced_extents, |indices, reduced| {
        let filter = &indices[0] * &reduced_extents[1] + &reduced[1];
        get_magnitude_bits(&weights.at([&indices[1..], &[reduced[0].clone(), filter]].concat()))
    });
    lay_out(&scales, &[])
}

/// The [`Method`] for each `[batch.., spatial.., group]`.
fn select_methods(conv: &Correlation, magnitudes: &Tensor, tap_scales: &Tensor, lay_out: &LayoutRule) -> Tensor {
    let spatial_axes = conv.batch_shape.len()..conv.batch_shape.len() + conv.axes.len();
    let replace_spatial_indices = |indices: &[Index], spatial_indices: Vec<Index>| {
        [&indices[..spatial_axes.start], &spatial_indices, &indices[spatial_axes.end..]].concat()
    };
    let map_spatial_indices = |indices: &[Index], map: fn(&TiledAxis, &Index) -> Index| -> Vec<Index> {
        conv.axes.iter().zip(&indices[spatial_axes.clone()]).map(|(axis, index)| map(axis, index)).collect()
    };
    let reduce_stencil = |name, shape: &[Index], extents: &[Index], tap_scales: Option<&Tensor>, get_first_output| {
        let maxima = Tensor::reduce(name, shape, Reducer::Max, extents, |indices, tap| {
            let pixel = compute_tap_indices(conv, &map_spatial_indices(indices, get_first_output), tap);
            let magnitude = read_view(magnitudes, &replace_spatial_indices(indices, pixel));
            let Some(tap_scales) = tap_scales else { return magnitude };
            // A pixel under a zero tap, as in a masked convolution, only shows that the window is not all zeros.
            let is_masked = read_view(tap_scales, &[&indices[spatial_axes.end..], tap].concat()).equals(0);
            magnitude.min(Expr::select(
                is_masked,
                magnitude.make_const(1.0),
                Scalar::max_value(magnitude.dtype()).into(),
            ))
        });
        lay_out(&maxima, &[])
    };
    let patch_extents =
        &build_shape(conv, |axis, filter| (axis.get_input_tile_extent() * filter.stride).into())[spatial_axes.clone()];
    let tile_shape = build_shape(conv, |axis, _| axis.count_tiles());
    let tile_maxima = reduce_stencil("tile_maxima", &tile_shape, patch_extents, None, |axis, tile| {
        tile / axis.dilation * axis.tile * axis.dilation + tile % axis.dilation
    });
    let shape = build_shape(conv, |axis, _| axis.output_extent.clone());
    let stencil_maxima =
        reduce_stencil("window_maxima", &shape, &get_tap_counts(conv), Some(tap_scales), |_, spatial_indices| {
            spatial_indices.clone()
        });

    let (word, fraction_bits) = (magnitudes.dtype(), if magnitudes.dtype() == DType::I64 { 52 } else { 23 });
    let infinity_exponent = (1 << (word.bit_width() as i64 - 1 - fraction_bits)) - 1;
    let from_exponent = |exponent: i64| Expr::from(Scalar::from_int(word, (exponent << fraction_bits).into()));
    let methods = Tensor::compute("methods", &shape, |indices| {
        let stencil_max = read_view(&stencil_maxima, indices);
        let tile = read_view(
            &tile_maxima,
            &replace_spatial_indices(indices, map_spatial_indices(indices, TiledAxis::find_tile)),
        );
        let is_in_range = (&tile - &stencil_max).less_equal(from_exponent(MAX_EXPONENT_GAP))
            & tile.less_than(from_exponent(infinity_exponent - OVERFLOW_EXPONENT_MARGIN));
        // A receptive field that contains a NaN gives NaN by either method.
        let is_fast = is_in_range | stencil_max.greater_than(from_exponent(infinity_exponent));
        let encode = |method: Method| Expr::number(DType::I32, f64::from(method as i32));
        let nonzero_method = Expr::select(is_fast, encode(Method::Winograd), encode(Method::Direct));
        Expr::select(stencil_max.equals(0), encode(Method::Zero), nonzero_method)
    });
    lay_out(&methods, &stencil_maxima.inputs())
}
