use tilery_graph::{Error, Result};
use tilery_ir::te::Tensor;
use tilery_ir::{Cond, DType, Expr, Index};
use tilery_ops::shape::{self, ensure_float};
use tilery_ops::{self as ops, AxisScale, CoordinateTransform, Interpolation, Resize, Rounding, SizeAnalyzer, ensure};

use super::{Operator, define_op};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_op("Upsample", 7, "mode scales", import_upsample),
    define_op(
        "Resize",
        10,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
         keep_aspect_ratio_policy mode nearest_mode",
        |n| if n.opset < 11 { import_upsample(n) } else { import_resize(n) },
    ),
];

/// Chooses between the scales of two axes, to keep their ratio.
type ScaleSelector = fn(Expr, Expr) -> Expr;

/// Resizing as it was before opset 11.
fn import_upsample(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    let scales = match node.opset {
        ..9 => node
            .require_attribute::<Vec<f64>>("scales")?
            .into_iter()
            .map(|scale| Expr::number(DType::F32, scale))
            .collect(),
        _ => read_floats(node, 1, "the scales")?,
    };
    let modes = [
        ("nearest", Interpolation::Nearest(Rounding::Floor)),
        ("linear", Interpolation::Linear),
        ("bilinear", Interpolation::Linear),
    ];
    let interpolation = node.get_enum_attribute("mode", &modes)?;
    let mut result = x.clone();
    let changes = resolve_scales(node, x, &shape::normalize_axes(&shape::get_axes_from(0, x), x.rank())?, scales)?;
    for (change, effective_change) in changes.iter().zip(reset_scales_if_shape_is_kept(x, &changes)) {
        // The nearest position is rounded down when growing, and up when shrinking.
        let shrinks = |scale: &Expr| {
            node.require_constants("a scale", &ops::full(&[], scale.less_than(1.0))).map(|holds| holds[0].is_true())
        };
        let interpolation = match (interpolation, &change.scale) {
            (Interpolation::Nearest(_), Some(scale)) if node.opset >= 10 && shrinks(scale)? => {
                Interpolation::Nearest(Rounding::Ceil)
            }
            _ => interpolation,
        };
        let options = Resize {
            interpolation,
            coordinates: CoordinateTransform::Asymmetric,
            antialias: false,
            exclude_outside: false,
        };
        result = ops::resize(node, &result, &[effective_change], options)?;
    }
    Ok(result)
}

/// The elements of an optional input. An empty one counts as left out.
fn read_floats(node: &Node, index: usize, role: &str) -> Result<Vec<Expr>> {
    let Some(list) = node.get_optional_input(index)?.filter(|list| !list.count_elements().is_const(0)) else {
        return Ok(Vec::new());
    };
    ensure_float(list)?;
    node.fold_elements(role, list)
}

/// Whether an axis is batch or channel, which are seldom resized.
fn is_batch_or_channel_axis(x: &Tensor, axis: usize) -> bool {
    axis < 2 && x.rank() > 2
}

fn resolve_scales(node: &Node, x: &Tensor, axes: &[usize], scales: Vec<Expr>) -> Result<Vec<AxisScale>> {
    ensure!(scales.len() == axes.len(), "there must be {} scales, but there are {}", axes.len(), scales.len());
    let change = |(&axis, scale): (&usize, Expr)| {
        let input = &x.shape()[axis];
        if scale.as_const().is_none() && is_batch_or_channel_axis(x, axis) && node.assume_value(&scale.equals(1.0)) {
            return Ok(AxisScale::to_extent(axis as i64, input));
        }
        let integer_scale = scale.as_const().map(|scale| scale.to_f64()).filter(|scale| scale.fract() == 0.0);
        let extent = match integer_scale {
            Some(integer_scale) => Expr::from(input * integer_scale as i64),
            None => (Expr::from(input).cast(scale.dtype()) * &scale).floor(),
        };
        let extent = node.read_counts("a resized extent", &[extent])?.remove(0);
        Ok(AxisScale { scale: Some(scale), ..AxisScale::to_extent(axis as i64, extent) })
    };
    axes.iter().zip(scales).map(change).collect()
}

/// Scales slightly above 1 may change no extent. PyTorch and ONNX Runtime then copy the input.
fn reset_scales_if_shape_is_kept(x: &Tensor, changes: &[AxisScale]) -> Vec<AxisScale> {
    let keeps_extent = |change: &AxisScale| match change.scale.as_ref().and_then(Expr::as_const) {
        Some(scale) if !(1.0..2.0).contains(&scale.to_f64()) => Cond::FALSE,
        _ => change.extent.equals(&x.shape()[change.axis as usize]),
    };
    let keeps_shape = Cond::all(changes.iter().map(keeps_extent));
    let reset_scale = |scale: &Expr| match scale.is_const_value(1.0) {
        true => scale.clone(),
        false => Expr::select(keeps_shape.clone(), scale.make_const(1.0), scale.clone()),
    };
    changes.iter().map(|change| AxisScale { scale: change.scale.as_ref().map(reset_scale), ..change.clone() }).collect()
}

fn resolve_sizes(
    node: &Node,
    x: &Tensor,
    axes: &[usize],
    select_scale: Option<ScaleSelector>,
) -> Result<Vec<AxisScale>> {
    let sizes = node.read_extents(3, "the sizes")?;
    ensure!(sizes.len() == axes.len(), "there must be {} sizes, but they are {sizes:?}", axes.len());
    let to_f64 = |extent: &Index| Expr::from(extent).cast(DType::F64);
    let ratios = axes.iter().zip(&sizes).map(|(&axis, size)| to_f64(size) / to_f64(&x.shape()[axis]));
    let common_scale = select_scale.and_then(|select_scale| ratios.reduce(select_scale));
    let change = |(&axis, size): (&usize, &Index)| {
        let input = &x.shape()[axis];
        let Some(scale) = common_scale.clone() else {
            let stays = size.as_const().is_none()
                && is_batch_or_channel_axis(x, axis)
                && node.try_assume_condition(&size.equals(input));
            return Ok(AxisScale::to_extent(axis as i64, if stays { input } else { size }));
        };
        let extent = node.read_counts("a resized extent", &[(to_f64(input) * &scale + 0.5).floor()])?.remove(0);
        Ok(AxisScale { scale: Some(scale), ..AxisScale::to_extent(axis as i64, extent) })
    };
    axes.iter().zip(&sizes).map(change).collect()
}

fn read_resize_options(node: &Node) -> Result<Resize> {
    use CoordinateTransform::*;
    let roundings = [
        ("round_prefer_floor", Rounding::HalfDown),
        ("round_prefer_ceil", Rounding::HalfUp),
        ("floor", Rounding::Floor),
        ("ceil", Rounding::Ceil),
    ];
    let interpolations = [
        ("nearest", Interpolation::Nearest(node.get_enum_attribute("nearest_mode", &roundings)?)),
        ("linear", Interpolation::Linear),
        ("cubic", Interpolation::Cubic(node.get_attribute_or("cubic_coeff_a", -0.75)?)),
    ];
    let coordinates = [
        ("half_pixel", HalfPixel),
        ("half_pixel_symmetric", HalfPixelSymmetric),
        ("pytorch_half_pixel", PytorchHalfPixel),
        ("tf_half_pixel_for_nn", TfHalfPixelForNearest),
        ("align_corners", AlignCorners),
        ("asymmetric", Asymmetric),
        ("tf_crop_and_resize", Crop(node.get_attribute_or("extrapolation_value", 0.0)?)),
    ];
    Ok(Resize {
        interpolation: node.get_enum_attribute("mode", &interpolations)?,
        coordinates: node.get_enum_attribute("coordinate_transformation_mode", &coordinates)?,
        antialias: node.get_attribute_since(18, "antialias", false)?,
        exclude_outside: node.get_attribute_or("exclude_outside", false)?,
    })
}

fn import_resize(node: &Node) -> Result<Tensor> {
    let (x, options) = (node.get_input(0)?, read_resize_options(node)?);
    let axes = shape::normalize_axes(&node.get_attribute_since(18, "axes", shape::get_axes_from(0, x))?, x.rank())?;
    let policies: [(_, Option<ScaleSelector>); 3] =
        [("stretch", None), ("not_larger", Some(|a, b| a.min(b))), ("not_smaller", Some(|a, b| a.max(b)))];
    let policy = node.get_enum_attribute("keep_aspect_ratio_policy", &policies)?;
    let (scales, sizes) = (
        read_floats(node, 2, "the scales")?,
        node.get_optional_input(3)?.filter(|sizes| !sizes.count_elements().is_const(0)),
    );
    let mut changes = match sizes {
        None if !scales.is_empty() => resolve_scales(node, x, &axes, scales)?,
        Some(_) if scales.is_empty() => resolve_sizes(node, x, &axes, policy)?,
        _ => return Err(Error::new_invalid_model("exactly one of scales and sizes must be given")),
    };
    // Only a crop has a use for the region.
    if node.get_optional_input(1)?.is_some() && matches!(options.coordinates, CoordinateTransform::Crop(_)) {
        let region = read_floats(node, 1, "the region")?;
        ensure!([0, 2 * axes.len()].contains(&region.len()), "the region must have {} entries", 2 * axes.len());
        let (starts, ends) = region.split_at(region.len() / 2);
        for ((change, start), end) in changes.iter_mut().zip(starts).zip(ends) {
            change.region = [start.clone(), end.clone()];
        }
    }
    Ok(ops::resize(node, x, &reset_scales_if_shape_is_kept(x, &changes), options)?)
}
