//! What `tilery.ops` calls.

use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use tilery::ir::script::{self, Value};
use tilery::ir::{DType, Expr, Index};
use tilery::ops::{
    self, Dropout, Extremum, Gemm, PadMode, Padding, Pooling, Slice, StencilOptions, StrictAnalyzer, TransposedExtents,
};
use tilery::te::{Reducer, Tensor};

use super::convert::{CallResult, Decode, decode_argument, dispatch, lookup_option};
use super::tensors::Shape;

type Axes = Vec<i64>;
type Bias = Option<Tensor>;
type Layout = Option<String>;

#[pyfunction]
pub fn operator(name: &str, arguments: &Bound<PyTuple>) -> CallResult<Py<PyAny>> {
    dispatch_operator(name, arguments).map_err(|failure| failure.with_function_name(name))
}

fn dispatch_operator(name: &str, arguments: &Bound<PyTuple>) -> CallResult<Py<PyAny>> {
    let sizes = &StrictAnalyzer;
    dispatch! { name, arguments;
        elementwise(function: String, operands: Vec<Operand>) => apply_elementwise(&function, &operands)?;
        cast(x: Tensor, dtype: DType) => ops::cast(&x, dtype);
        relu(x: Tensor, threshold: f64) => ops::relu(&x, threshold)?;
        relu6(x: Tensor, threshold: f64) => ops::relu6(&x, threshold)?;
        leaky_relu(x: Tensor, alpha: f64) => ops::leaky_relu(&x, alpha)?;
        prelu(x: Tensor, slopes: Tensor, axis: i64) => ops::prelu(sizes, &x, &slopes, axis)?;
        gelu(x: Tensor, in_tanh: bool) =>
            ops::float_map("gelu", &x, if in_tanh { ops::math::gelu_tanh } else { ops::math::gelu })?;
        dropout(x: Tensor, probability: f64, mode: Dropout) => ops::dropout(&x, probability, mode)?;

        softmax(x: Tensor, axes: Axes) => ops::softmax(&x, &axes)?;
        log_softmax(x: Tensor, axes: Axes) => ops::log_softmax(&x, &axes)?;
        standardize(x: Tensor, axes: Axes, epsilon: f64) => ops::standardize(&x, &axes, epsilon)?;
        rms_norm(x: Tensor, axes: Axes, epsilon: f64) => ops::rms_norm(&x, &axes, epsilon)?;
        batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: f64, form: Layout) =>
            apply_in_optional_layout(&x, form, |x| ops::batch_norm(sizes, x, [&scale, &bias, &mean, &variance], epsilon))?;

        cblas_matmul(a: Tensor, b: Tensor, transposed: [bool; 2], alpha: f64, library: String) =>
            ops::vendor::matmul(sizes, [&a, &b], transposed, alpha, &library)?;
        dnnl_conv(x: Tensor, weights: Tensor, window: StencilOptions, groups: i64, library: String) =>
            ops::vendor::conv(sizes, &x, &weights, &window, groups, &library)?;
        dnnl_softmax(x: Tensor, axis: i64, library: String) => ops::vendor::softmax(&x, axis, &library)?;

        conv(x: Tensor, weights: Tensor, bias: Bias, window: StencilOptions, groups: i64, form: Layout) =>
            apply_in_optional_layout(&x, form, |x| ops::conv(sizes, x, &weights, bias.as_ref(), &window, groups))?;
        depthwise_conv(x: Tensor, weights: Tensor, bias: Bias, window: StencilOptions, form: Layout) =>
            apply_in_optional_layout(&x, form, |x| ops::depthwise_conv(sizes, x, &weights, bias.as_ref(), &window))?;
        winograd_conv(x: Tensor, weights: Tensor, bias: Bias, window: StencilOptions, tile: Axes, form: Layout) =>
            apply_in_optional_layout(&x, form, |x| ops::winograd::winograd_conv(sizes, x, &weights, bias.as_ref(), &window, &tile))?;
        conv_transpose(x: Tensor, weights: Tensor, bias: Bias, window: StencilOptions, groups: i64, extra: Axes, form: Layout) => {
            let extents = TransposedExtents { output_padding: extra, output_shape: Vec::new() };
            apply_in_optional_layout(&x, form, |x| ops::conv_transpose(sizes, x, &weights, bias.as_ref(), &window, groups, &extents))?
        };
        pool(x: Tensor, pooling: Pooling, kernel: Shape, window: StencilOptions, form: Layout) =>
            apply_in_optional_layout(&x, form, |x| ops::pool(sizes, x, pooling, &kernel.0, &window))?;
        adaptive_pool(x: Tensor, pooling: Pooling, extents: Shape, form: Layout) =>
            apply_in_optional_layout(&x, form, |x| ops::adaptive_pool(sizes, x, pooling, &extents.0))?;
        global_pool(x: Tensor, pooling: Pooling, form: Layout) => apply_in_optional_layout(&x, form, |x| ops::global_pool(x, pooling))?;
        pad(x: Tensor, margins: Vec<[Index; 2]>, mode: String, value: Value) =>
            ops::pad(sizes, &x, &margins, &parse_pad_mode(&mode, value.convert_for_store(x.dtype())?)?)?;

        matmul(a: Tensor, b: Tensor, bias: Bias, transpose_a: bool, transpose_b: bool, alpha: f64) =>
            ops::gemm(sizes, &a, &b, bias.as_ref(), Gemm { transpose_a, transpose_b, alpha, beta: 1.0 })?;
        pack_matmul_operand(b: Tensor, width: usize) => ops::pack_matmul_operand(&b, width)?;
        matmul_packed(a: Tensor, panels: Tensor, columns: Index) => ops::matmul_packed(sizes, &a, &panels, &columns)?;
        mul(a: Tensor, b: Tensor, a_rows: usize, b_rows: usize, transpose_b: bool) =>
            ops::mul(sizes, &a, &b, a_rows, b_rows, transpose_b)?;
        einsum(equation: String, operands: Vec<Tensor>) => ops::einsum(sizes, &equation, &operands)?;

        reduce(x: Tensor, reducer: Reducer, axes: Axes, keep: bool) => ops::reduce(&x, reducer, &axes, keep)?;
        mean(x: Tensor, axes: Axes, keep: bool) => ops::mean(&x, &axes, keep)?;
        argmin(x: Tensor, axis: i64, keep: bool) => ops::arg_extreme(sizes, &x, Extremum::Min, axis, keep, false)?;
        argmax(x: Tensor, axis: i64, keep: bool) => ops::arg_extreme(sizes, &x, Extremum::Max, axis, keep, false)?;
        cumsum(x: Tensor, axis: i64, exclusive: bool, reverse: bool) =>
            ops::cumulative(&x, Reducer::Sum, axis, exclusive, reverse)?;

        reshape(x: Tensor, shape: Vec<Index>) => ops::reshape(sizes, &x, &infer_reshape_extent(shape, &x)?)?;
        flatten(x: Tensor, row_axes: usize) => ops::flatten(&x, row_axes)?;
        squeeze(x: Tensor, axes: Axes) => ops::squeeze(sizes, &x, &axes)?;
        unsqueeze(x: Tensor, axes: Axes) => ops::unsqueeze(&x, &axes)?;
        broadcast_to(x: Tensor, shape: Shape) => ops::broadcast_to(sizes, &x, &shape.0)?;
        tile(x: Tensor, repeats: Shape) => ops::tile(sizes, &x, &repeats.0)?;
        transpose(x: Tensor, order: Axes) => ops::transpose(&x, &order)?;
        reverse(x: Tensor, axes: Axes) => ops::reverse(&x, &axes)?;
        concat(parts: Vec<Tensor>, axis: i64) => ops::concat(sizes, &parts, axis)?;
        stack(parts: Vec<Tensor>, axis: i64) => ops::stack(sizes, &parts, axis)?;
        split(x: Tensor, lengths: Shape, axis: i64) => ops::split(sizes, &x, &lengths.0, axis)?;
        split_evenly(x: Tensor, count: u16, axis: i64) => {
            let length = &x.shape()[ops::shape::normalize_axis(axis, x.rank())?] / i64::from(count.max(1));
            ops::split(sizes, &x, &vec![length; count.into()], axis)?
        };
        slice(x: Tensor, chosen: Selection) => ops::slice(sizes, &x, &chosen.slices, &chosen.dropped)?;
        slice_assign(x: Tensor, chosen: Selection, values: Tensor) =>
            ops::slice_assign(sizes, &x, &chosen.slices, &ops::unsqueeze(&values, &chosen.dropped)?)?;
        gather(x: Tensor, indices: Tensor, axis: i64) => ops::gather(sizes, &x, &indices, axis)?;
        scatter_assign(x: Tensor, indices: Tensor, updates: Tensor, axis: i64) =>
            ops::scatter_assign(sizes, &x, &indices, &updates, axis)?;
        scatter_add(x: Tensor, indices: Tensor, updates: Tensor, axis: i64) =>
            ops::scatter_add(sizes, &x, &indices, &updates, axis)?;
        layout_transform(x: Tensor, from: String, to: String) => ops::layout_transform(&x, &from, &to)?;
    }
}

fn apply_in_optional_layout(
    x: &Tensor,
    layout: Layout,
    operator: impl FnOnce(&Tensor) -> ops::Result<Tensor>,
) -> ops::Result<Tensor> {
    match layout {
        Some(layout) => ops::apply_in_layout(x, &layout, operator),
        None => operator(x),
    }
}

enum Operand {
    Tensor(Tensor),
    Value(Value),
}

impl Decode for Operand {
    fn decode(object: &Bound<PyAny>) -> Result<Operand, String> {
        decode_argument(object).map(Operand::Tensor).or_else(|_| decode_argument(object).map(Operand::Value))
    }
}

/// A function of script, on tensors that broadcast together and on single values.
fn apply_elementwise(function: &str, operands: &[Operand]) -> CallResult<Tensor> {
    let tensors: Vec<&Tensor> =
        operands.iter().filter_map(|x| if let Operand::Tensor(x) = x { Some(x) } else { None }).collect();
    let mut status = Ok(());
    let name = if function.starts_with(char::is_alphabetic) { function } else { "elementwise" };
    let result = ops::zip_all(&StrictAnalyzer, name, &tensors, |elements| {
        let mut elements = elements.into_iter();
        let value = |operand: &Operand| match operand {
            Operand::Tensor(_) => elements.next().map(Value::from),
            Operand::Value(value) => Some(value.clone()),
        };
        let applied = script::call_builtin(function, &operands.iter().filter_map(value).collect::<Vec<_>>());
        applied.and_then(|value| value.to_expr()).unwrap_or_else(|reason| {
            status = Err(reason);
            Expr::number(DType::Bool, 0.0)
        })
    })?;
    Ok(status.map(|()| result)?)
}

fn parse_pad_mode(name: &str, value: Expr) -> Result<PadMode, String> {
    use PadMode::*;
    lookup_option(name, &[("constant", Constant(value)), ("edge", Edge), ("reflect", Reflect), ("wrap", Wrap)])
}

/// `shape`, with an extent of -1 inferred from the element count of `x`.
fn infer_reshape_extent(mut shape: Vec<Index>, x: &Tensor) -> Result<Vec<Index>, String> {
    if let Some(inferred_axis) = shape.iter().position(|extent| extent.is_const(-1)) {
        let left = x.count_elements().exact_div(&-shape.iter().product::<Index>());
        shape[inferred_axis] = left.ok_or_else(|| format!("cannot reshape {:?} to {shape:?}", x.shape()))?;
    }
    script::check_shape(&shape).map(|()| shape)
}

impl Decode for Dropout {
    fn decode(object: &Bound<PyAny>) -> Result<Dropout, String> {
        let modes =
            [("upscale_in_train", Dropout::UpscaleInTraining), ("downgrade_in_infer", Dropout::DowngradeInInference)];
        lookup_option(&String::decode(object)?, &modes)
    }
}

impl Decode for Pooling {
    fn decode(object: &Bound<PyAny>) -> Result<Pooling, String> {
        let average = |exclusive| Pooling::Average { exclusive };
        lookup_option(
            &String::decode(object)?,
            &[("max", Pooling::Max), ("avg", average(true)), ("padded_avg", average(false))],
        )
    }
}

impl Decode for Padding {
    fn decode(object: &Bound<PyAny>) -> Result<Padding, String> {
        if object.is_instance_of::<PyString>() {
            return lookup_option(
                &String::decode(object)?,
                &[("same", Padding::SameUpper), ("same_lower", Padding::SameLower)],
            );
        }
        decode_argument(object).map(Padding::Explicit)
    }
}

impl Decode for StencilOptions {
    fn decode(object: &Bound<PyAny>) -> Result<StencilOptions, String> {
        decode_argument(object).map(|(strides, padding, dilations, ceil_mode)| StencilOptions {
            strides,
            dilations,
            padding,
            ceil_mode,
        })
    }
}

/// NumPy's subscript: for each axis a start, a stop, a step, and whether it is a single index.
struct Selection {
    slices: Vec<Slice>,
    dropped: Axes,
}

impl Decode for Selection {
    fn decode(object: &Bound<PyAny>) -> Result<Selection, String> {
        type Part = (Option<Index>, Option<Index>, Option<i64>, bool);
        let parts: Vec<Part> = decode_argument(object)?;
        let mut selection = Selection { slices: Vec::new(), dropped: Vec::new() };
        for (axis, (start, stop, step, is_single_index)) in (0..).zip(parts) {
            let step = step.unwrap_or(1);
            let beyond = Index::from(i64::MAX * step.signum());
            let start = start.unwrap_or_else(|| Index::from(if step < 0 { -1 } else { 0 }));
            let end = if is_single_index && !start.is_const(-1) { &start + 1 } else { stop.unwrap_or(beyond) };
            selection.slices.push(Slice { axis, start, end, step });
            selection.dropped.extend(is_single_index.then_some(axis));
        }
        Ok(selection)
    }
}
