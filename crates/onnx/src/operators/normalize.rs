use tilery_graph::{Error, Result};
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index};
use tilery_ops::shape::{self, ensure_float, get_axes_from};
use tilery_ops::{self as ops, ensure, math, require};

use super::{Operator, define_multi_output_op, define_op};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_multi_output_op("BatchNormalization", 7, "epsilon momentum spatial training_mode", import_batch_norm),
    // ONNX Runtime's optimizer writes these two into models of any opset.
    define_multi_output_op("LayerNormalization", 1, "axis epsilon stash_type", import_layer_norm),
    define_multi_output_op("SimplifiedLayerNormalization", 1, "axis epsilon stash_type", import_rms_norm),
    define_op("RMSNormalization", 23, "axis epsilon stash_type", |n| Ok(import_rms_norm(n)?.remove(0))),
    define_op("InstanceNormalization", 1, "epsilon", import_instance_norm),
    define_op("GroupNormalization", 18, "epsilon num_groups stash_type", import_group_norm),
    define_op(
        "MeanVarianceNormalization",
        1,
        "across_channels axes epsilon normalize_variance",
        import_mean_variance_norm,
    ),
    define_op("LpNormalization", 1, "axis p", import_lp_norm),
    define_op("LRN", 1, "alpha beta bias size", |n| {
        let (alpha, beta, bias) =
            (n.get_attribute_or("alpha", 1e-4)?, n.get_attribute_or("beta", 0.75)?, n.get_attribute_or("bias", 1.0)?);
        Ok(ops::local_response_norm(n.get_input(0)?, n.get_positive_attribute("size", None)?, alpha, beta, bias)?)
    }),
];

fn read_epsilon(node: &Node) -> Result<f64> {
    node.get_attribute_or("epsilon", 1e-5_f32.into())
}

/// The input in the type that its statistics are computed in, which is never narrower than float32.
fn cast_input_to_stash_type(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    ensure_float(x)?;
    Ok(if node.get_dtype_attribute("stash_type")? == Some(DType::F64) {
        ops::cast(x, DType::F64)
    } else {
        ops::cast_to_accumulator(x)
    })
}

/// `x * scale + bias` as `dtype`. Both broadcast to `x`.
pub(super) fn apply_affine(
    node: &Node,
    x: &Tensor,
    scale: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let broadcast = |parameter: &Tensor| ops::broadcast_to(node, &ops::cast(parameter, x.dtype()), x.shape());
    let scaled = ops::zip(node, "scale", [x, &broadcast(scale)?], |[x, scale]| x * scale)?;
    let shifted =
        bias.map(|bias| ops::zip(node, "shift", [&scaled, &broadcast(bias)?], |[x, bias]| x + bias)).transpose()?;
    Ok(ops::cast(&shifted.unwrap_or(scaled), dtype))
}

/// [`apply_affine`] with the second and third inputs, which are vectors over axis 1 of `x`.
fn apply_affine_per_channel(node: &Node, x: &Tensor) -> Result<Tensor> {
    let (scale, bias) = (
        ops::expand_along_axis(node, "scale", node.get_input(1)?, x, 1)?,
        ops::expand_along_axis(node, "bias", node.get_input(2)?, x, 1)?,
    );
    apply_affine(node, x, &scale, Some(&bias), node.get_input(0)?.dtype())
}

fn import_batch_norm(node: &Node) -> Result<Vec<Tensor>> {
    let [input, scale, bias, mean, variance] = node.get_inputs()?;
    let (epsilon, momentum) = (read_epsilon(node)?, node.get_attribute_or("momentum", f64::from(0.9_f32))?);
    if node.opset < 14 && (1..node.output_count).any(|index| node.has_output(index)) {
        return Err(Error::new_unsupported("training is not supported before opset 14; keep only the first output"));
    }
    if node.opset < 9 && !node.get_attribute_or("spatial", true)? {
        let flat =
            [scale, bias, mean, variance].map(|parameter| ops::reshape(node, parameter, &[parameter.count_elements()]));
        let [scale, bias, mean, variance] = flat;
        let rows = ops::batch_norm(node, &ops::flatten(input, 1)?, [&scale?, &bias?, &mean?, &variance?], epsilon)?;
        return Ok(vec![ops::reshape(node, &rows, input.shape())?]);
    }
    let x = if input.rank() == 1 { ops::unsqueeze(input, &[1])? } else { input.clone() };
    if !node.get_attribute_since(14, "training_mode", false)? {
        return Ok(vec![ops::reshape(
            node,
            &ops::batch_norm(node, &x, [scale, bias, mean, variance], epsilon)?,
            input.shape(),
        )?]);
    }
    let other_axes = [vec![0], get_axes_from(2, &x)].concat();
    let moments = ops::compute_moments(&x, &other_axes)?;
    let (new_mean, new_variance) =
        (ops::squeeze(node, &moments.mean, &other_axes)?, ops::squeeze(node, &moments.variance, &other_axes)?);
    let running = |old: &Tensor, new: &Tensor| {
        shape::require_shape(node, "a running statistic", old, new.shape())?;
        ops::zip(node, "running", [old, new], |[old, new]| {
            (old.cast(new.dtype()) * momentum + new * (1.0 - momentum)).cast(old.dtype())
        })
    };
    let result = ops::batch_norm(node, &x, [scale, bias, &new_mean, &new_variance], epsilon)?;
    Ok(vec![ops::reshape(node, &result, input.shape())?, running(mean, &new_mean)?, running(variance, &new_variance)?])
}

fn import_layer_norm(node: &Node) -> Result<Vec<Tensor>> {
    let x = cast_input_to_stash_type(node)?;
    let moments = ops::compute_moments(&x, &get_axes_from(node.get_axis_attribute(-1, &x)?, &x))?;
    let (standard, factor) = moments.standardize(read_epsilon(node)?)?;
    let statistic =
        |x: &Tensor| Ok::<_, Error>(ops::cast(x, node.get_dtype_attribute("stash_type")?.unwrap_or(DType::F32)));
    Ok(vec![
        apply_affine(node, &standard, node.get_input(1)?, node.get_optional_input(2)?, node.get_input(0)?.dtype())?,
        statistic(&moments.mean)?,
        statistic(&factor)?,
    ])
}

/// The normalized tensor and its inverse root mean square.
fn import_rms_norm(node: &Node) -> Result<Vec<Tensor>> {
    let (x, scale) = (cast_input_to_stash_type(node)?, node.get_input(1)?);
    let (normalized, factor) =
        ops::compute_uncentered_moments(&x, &get_axes_from(node.get_axis_attribute(-1, &x)?, &x))?
            .standardize(read_epsilon(node)?)?;
    let factor = ops::cast(&factor, node.get_dtype_attribute("stash_type")?.unwrap_or(DType::F32));
    Ok(vec![apply_affine(node, &normalized, scale, None, scale.dtype())?, factor])
}

fn import_instance_norm(node: &Node) -> Result<Tensor> {
    let x = ops::cast_to_accumulator(node.get_input(0)?);
    apply_affine_per_channel(node, &ops::standardize(&x, &get_axes_from(2, &x), read_epsilon(node)?)?)
}

fn import_group_norm(node: &Node) -> Result<Tensor> {
    let (x, groups) = (cast_input_to_stash_type(node)?, node.get_positive_attribute("num_groups", None)?);
    let channels = &x.shape()[shape::normalize_axis(1, x.rank())?];
    require!(node, (channels % groups).equals(0), "{groups} groups do not divide {channels} channels");
    let grouped = ops::reshape(node, &x, &shape::splice_axis(x.shape(), 1, &[Index::from(groups), channels / groups]))?;
    let standard = ops::standardize(&grouped, &get_axes_from(2, &grouped), read_epsilon(node)?)?;
    // Opset 18 has a scale and a bias for each group, not each channel.
    match node.opset {
        ..21 => Ok(ops::reshape(node, &apply_affine_per_channel(node, &standard)?, x.shape())?),
        _ => apply_affine_per_channel(node, &ops::reshape(node, &standard, x.shape())?),
    }
}

fn import_mean_variance_norm(node: &Node) -> Result<Tensor> {
    let (x, epsilon) = (node.get_input(0)?, node.get_attribute_since(29, "epsilon", 1e-9)?);
    let is_across_channels = node.opset < 9 && node.get_attribute_or("across_channels", false)?;
    let listed =
        if is_across_channels { get_axes_from(0, x) } else { node.get_attribute_since(9, "axes", vec![0, 2, 3])? };
    let moments = ops::compute_moments(x, &if listed.is_empty() { get_axes_from(0, x) } else { listed })?;
    if node.opset < 9 && !node.get_attribute_or("normalize_variance", true)? {
        return Ok(ops::cast(&moments.centered, x.dtype()));
    }
    let deviation = ops::map("deviation", &moments.variance, |variance| variance.sqrt() + epsilon);
    Ok(ops::zip(node, "normalize", [&moments.centered, &deviation], |[centered, deviation]| {
        (centered / deviation).cast(x.dtype())
    })?)
}

fn import_lp_norm(node: &Node) -> Result<Tensor> {
    let (x, p) = (node.get_input(0)?, node.get_attribute_or("p", 2_i64)?);
    ensure_float(x)?;
    ensure!(p == 1 || p == 2, "p must be 1 or 2, but is {p}");
    let wide = ops::cast_to_accumulator(x);
    let powers = ops::map("power", &wide, |x| if p == 1 { x.abs() } else { &x * &x });
    let total = ops::reduce(&powers, Reducer::Sum, &[node.get_attribute_or("axis", -1)?], true)?;
    let norm = ops::map("norm", &total, |total| math::power(&total, &total.make_const(1.0 / p as f64)));
    Ok(ops::zip(node, "normalize", [&wide, &norm], |[wide, norm]| {
        Expr::select(norm.equals(0.0), norm.clone(), wide / norm).cast(x.dtype())
    })?)
}
