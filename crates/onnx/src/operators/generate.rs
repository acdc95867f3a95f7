//! Operators that generate tensors from attributes, shapes and random numbers.

use tilery_base::host::{Distribution, HostOp};
use tilery_graph::{Error, Result};
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index, Scalar};
use tilery_ops::shape::{self, ensure_float, ensure_numeric, ensure_same_type};
use tilery_ops::{self as ops, SizeAnalyzer, ensure, math, require};

use super::{Operator, define_multi_output_op, define_op};
use crate::node::Node;
use crate::tensor;

pub const OPERATORS: &[Operator] = &[
    define_op("Constant", 1, "value sparse_value value_float value_floats value_int value_ints", import_constant),
    define_op("ConstantOfShape", 9, "value", import_constant_of_shape),
    define_op("Shape", 1, "start end", import_shape),
    define_op("Size", 1, "", |n| Ok(ops::full(&[], n.get_input(0)?.count_elements()))),
    define_op("Range", 11, "stash_type", import_range),
    define_op("EyeLike", 9, "dtype k", import_eye_like),
    define_op("RandomNormal", 1, "shape dtype seed mean scale", |n| {
        import_random_normal(n, &read_shape_attribute(n)?, DType::F32)
    })
    .mark_random(),
    define_op("RandomNormalLike", 1, "dtype seed mean scale", |n| {
        import_random_normal(n, n.get_input(0)?.shape(), n.get_input(0)?.dtype())
    })
    .mark_random(),
    define_op("RandomUniform", 1, "shape dtype seed low high", |n| {
        import_random_uniform(n, &read_shape_attribute(n)?, DType::F32)
    })
    .mark_random(),
    define_op("RandomUniformLike", 1, "dtype seed low high", |n| {
        import_random_uniform(n, n.get_input(0)?.shape(), n.get_input(0)?.dtype())
    })
    .mark_random(),
    define_op("Bernoulli", 15, "dtype seed", import_bernoulli).mark_random(),
    define_op("Multinomial", 7, "dtype seed sample_size", import_multinomial).mark_random(),
    define_multi_output_op("Dropout", 7, "ratio seed", import_dropout).mark_random(),
];

/// A vector of these elements.
pub(super) fn build_vector(dtype: DType, elements: impl IntoIterator<Item = impl Into<Expr>>) -> Tensor {
    let elements: Vec<Expr> = elements.into_iter().map(Into::into).collect();
    let shape = [Index::from(elements.len())];
    if elements.is_empty() {
        ops::full(&shape, Scalar::from_int(dtype, 0))
    } else {
        ops::literal("list", &shape, &elements)
    }
}

fn import_constant(node: &Node) -> Result<Tensor> {
    let float = |value: f64| Scalar::from_f64(DType::F32, value);
    let forms = [
        node.get_attribute("value")?.map(tensor::import_constant).transpose()?,
        node.get_attribute("sparse_value")?.map(tensor::import_sparse_constant).transpose()?,
        node.get_attribute("value_float")?.map(|value| ops::full(&[], float(value))),
        node.get_attribute::<i64>("value_int")?.map(|value| ops::full(&[], Index::from(value))),
        node.get_attribute::<Vec<f64>>("value_floats")?
            .map(|values| build_vector(DType::F32, values.into_iter().map(float))),
        node.get_attribute::<Vec<i64>>("value_ints")?
            .map(|values| build_vector(DType::I64, values.into_iter().map(Index::from))),
    ];
    let given = <[Tensor; 1]>::try_from(forms.into_iter().flatten().collect::<Vec<_>>());
    given.map(|[only]| only).map_err(|_| Error::new_invalid_model("exactly one attribute must give the value"))
}

fn import_constant_of_shape(node: &Node) -> Result<Tensor> {
    let value = match node.get_attribute("value")? {
        Some(value) => ops::load_scalar("the value", &tensor::import_constant(value)?)?,
        None => Expr::number(DType::F32, 0.0),
    };
    Ok(ops::full(&node.read_extents(0, "the shape")?, value))
}

fn import_shape(node: &Node) -> Result<Tensor> {
    let shape = node.get_input(0)?.shape();
    let rank = shape.len() as i64;
    let clamped = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let (start, end) =
        (clamped(node.get_attribute_since(15, "start", 0)?), clamped(node.get_attribute_since(15, "end", rank)?));
    Ok(build_vector(DType::I64, shape.get(start..end).unwrap_or_default()))
}

fn import_range(node: &Node) -> Result<Tensor> {
    let operands: [&Tensor; 3] = node.get_inputs()?;
    ensure_same_type(operands)?;
    ensure_numeric(operands[0])?;
    let dtype = operands[0].dtype();
    // Each element is computed from its index, in at least float32, so no rounding error accumulates.
    node.get_attribute_since(27, "stash_type", 1)?;
    let [start, limit, delta] =
        [node.read_scalar(0, "start")?, node.read_scalar(1, "limit")?, node.read_scalar(2, "delta")?];
    ensure!(!delta.is_const_value(0.0), "delta is zero");
    let wide = |x: &Expr| x.cast(if dtype.is_float() { DType::F64 } else { DType::I64 });
    let (distance, step) = (wide(&limit) - wide(&start), wide(&delta));
    let count = match step.as_const().map(Scalar::to_int) {
        _ if dtype.is_float() => (distance / step).ceil().cast(DType::I64),
        Some(1) => distance,
        Some(..=0) => (-distance - &step - 1_i64).floor_div(-step),
        Some(_) => (distance + &step - 1_i64).floor_div(step),
        None => -(-distance).floor_div(step),
    };
    let count = node.read_counts("the length", &[count.max(0_i64)])?;
    Ok(Tensor::compute("range", &count, |indices| {
        let start = math::cast_to_accumulator(&start);
        (&start + Expr::from(&indices[0]).cast(start.dtype()) * math::cast_to_accumulator(&delta)).cast(dtype)
    }))
}

fn import_eye_like(node: &Node) -> Result<Tensor> {
    let x = node.get_input(0)?;
    let (shape, dtype) =
        (shape::unpack_shape::<2>("the input", x)?, node.get_dtype_attribute("dtype")?.unwrap_or(x.dtype()));
    let offset = Expr::from(Index::from(node.get_attribute_or("k", 0_i64)?));
    Ok(Tensor::compute("eye", &shape, |indices| Expr::from(&indices[1] - &indices[0]).equals(offset).cast(dtype)))
}

fn read_shape_attribute(node: &Node) -> Result<Vec<Index>> {
    let shape: Vec<i64> = node.require_attribute("shape")?;
    ensure!(shape.iter().all(|extent| *extent >= 0), "the shape {shape:?} has a negative extent");
    Ok(shape.into_iter().map(Index::from).collect())
}

fn read_float_seed(node: &Node) -> Result<Option<u32>> {
    Ok(node.get_attribute::<f64>("seed")?.map(|seed| (seed as f32).to_bits()))
}

/// Samples that are precise enough for `dtype`.
fn emit_random_samples(
    node: &Node,
    distribution: Distribution,
    shape: &[Index],
    dtype: DType,
    seed: Option<u32>,
) -> Tensor {
    let dtype = if dtype == DType::F64 { dtype } else { DType::F32 };
    let samples = Tensor::placeholder("samples", dtype, shape);
    node.add_host_op(
        HostOp::Random { distribution, dtype, seed },
        vec![build_vector(DType::I64, shape).into()],
        vec![samples.clone().into()],
    );
    samples
}

fn emit_scaled_samples(
    node: &Node,
    distribution: Distribution,
    shape: &[Index],
    default: DType,
    [scale, offset]: [f64; 2],
) -> Result<Tensor> {
    let dtype = node.get_dtype_attribute("dtype")?.unwrap_or(default);
    ensure!(dtype.is_float(), "the samples must be floats, not {dtype}");
    Ok(ops::map("scaled", &emit_random_samples(node, distribution, shape, dtype, read_float_seed(node)?), |x| {
        (x * scale + offset).cast(dtype)
    }))
}

fn import_random_normal(node: &Node, shape: &[Index], default: DType) -> Result<Tensor> {
    emit_scaled_samples(
        node,
        Distribution::Normal,
        shape,
        default,
        [node.get_attribute_or("scale", 1.0)?, node.get_attribute_or("mean", 0.0)?],
    )
}

fn import_random_uniform(node: &Node, shape: &[Index], default: DType) -> Result<Tensor> {
    let low = node.get_attribute_or("low", 0.0)?;
    emit_scaled_samples(node, Distribution::Uniform, shape, default, [node.get_attribute_or("high", 1.0)? - low, low])
}

fn import_bernoulli(node: &Node) -> Result<Tensor> {
    let probabilities = node.get_input(0)?;
    ensure_float(probabilities)?;
    let dtype = node.get_dtype_attribute("dtype")?.unwrap_or(probabilities.dtype());
    let samples = emit_random_samples(
        node,
        Distribution::Uniform,
        probabilities.shape(),
        probabilities.dtype(),
        read_float_seed(node)?,
    );
    Ok(ops::zip(node, "bernoulli", [&samples, probabilities], |[sample, probability]| {
        sample.less_than(math::cast_to_accumulator(&probability)).cast(dtype)
    })?)
}

fn import_multinomial(node: &Node) -> Result<Tensor> {
    let [batch, classes] = shape::unpack_shape("the input", node.get_input(0)?)?;
    let dtype = node.get_dtype_attribute("dtype")?.unwrap_or(DType::I32);
    ensure!(matches!(dtype, DType::I32 | DType::I64), "the samples must be int32 or int64, not {dtype}");
    require!(node, classes.greater_than(0), "there are no classes");
    let probabilities = ops::softmax(&ops::cast(node.get_input(0)?, DType::F64), &[1])?;
    let bounds = ops::cumulative(&probabilities, Reducer::Sum, 1, false, false)?;
    let shape = [batch, node.get_positive_attribute("sample_size", Some(1))?.into()];
    let samples = emit_random_samples(node, Distribution::Uniform, &shape, DType::F64, read_float_seed(node)?);
    let inner_bounds = [node.simplify(&(classes - 1))];
    Ok(Tensor::reduce("multinomial", &shape, Reducer::Sum, &inner_bounds, |indices, class| {
        bounds.at([&indices[0], &class[0]]).less_equal(samples.at(indices)).cast(dtype)
    }))
}

fn import_dropout(node: &Node) -> Result<Vec<Tensor>> {
    let x = node.get_input(0)?;
    ensure_float(x)?;
    if node.opset < 12 {
        node.get_attribute_or("ratio", 0.5)?;
        let mask_type = if node.opset < 10 { x.dtype() } else { DType::Bool };
        return Ok(vec![x.clone(), ops::full(x.shape(), Scalar::from_int(mask_type, 1))]);
    }
    let seed = node.get_attribute::<i64>("seed")?.map(|seed| seed as u32);
    let ratio = node.read_optional_scalar(1, "the ratio")?.unwrap_or_else(|| Expr::number(DType::F32, 0.5));
    let training = node.read_optional_scalar(2, "the training mode")?.map(|flag| flag.cast(DType::Bool));
    let Some(training) = training.filter(|training| !training.is_const_value(0.0)) else {
        return Ok(vec![x.clone(), ops::full(x.shape(), Scalar::from(true))]);
    };
    let samples = emit_random_samples(node, Distribution::Uniform, x.shape(), x.dtype(), seed);
    let ratio = Expr::select(training, ratio.cast(samples.dtype()), Expr::number(samples.dtype(), 0.0));
    let kept = ops::map("kept", &samples, |sample| sample.greater_equal(&ratio));
    let scaled = |[x, kept]: [Expr; 2]| {
        (math::cast_to_accumulator(&x) * kept.cast(ratio.dtype()) / (1.0 - &ratio)).cast(x.dtype())
    };
    Ok(vec![ops::zip(node, "dropout", [x, &kept], scaled)?, kept])
}
