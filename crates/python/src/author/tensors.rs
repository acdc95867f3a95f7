//! What `tilery.te` calls.

use bytes::Bytes;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use tilery::ir::script::{self, Value};
use tilery::ir::{Buffer, CallArgument, DType, Expr, ExprKind, Func, Import, Index, Local, Var};
use tilery::te::{self, Compute, Range, Reducer, Reduction, Source, Tensor};

use super::convert::{CallResult, Decode, decode_argument, dispatch, format_type_error, lookup_option};
use super::func::parse_options;
use crate::arrays::Array;
use crate::errors::to_python;
use crate::model::Model;

#[pyfunction]
pub fn tensor_expression(function: &str, arguments: &Bound<PyTuple>) -> CallResult<Py<PyAny>> {
    dispatch! { function, arguments;
        size(name: String) => Index::from(Var::size(&name));
        counter(name: String) => Index::from(Var::new(&name));
        variable_of(var: Var) => Index::from(var);
        operand(name: String, dtype: DType) => Expr::from(Local::new(&name, dtype));
        apply(name: String, operands: Vec<Value>) => script::call_builtin(&name, &operands)?;
        cast(value: Value, dtype: DType) => Value::from_operation(value.cast(dtype)?, &[value])?;
        reinterpret(value: Value, dtype: DType) => value.reinterpret(dtype)?;
        extreme(name: String, dtype: DType) => Expr::from(script::get_numeric_limit(&name, dtype));
        identity(reducer: Reducer, dtype: DType) => Expr::from(reducer.get_identity(dtype));
        truth(value: Value) => evaluate_constant_bool(&value)?;
        value_dtype(value: Value) => value.dtype().as_str();
        dtype(buffer: Buffer) => buffer.dtype().as_str();
        name(buffer: Buffer) => buffer.name();
        loop_name(var: Var) => var.name();
        shape(buffer: Buffer) => buffer.shape().to_vec();
        load(buffer: Buffer, indices: Vec<Value>) => Value::load_element(&buffer, &indices)?;
        placeholder(name: String, dtype: DType, shape: Shape) => Tensor::placeholder(&name, dtype, &shape.0);
        constant(name: String, data: ConstantData) => Tensor::constant(&name, data.dtype, &data.shape, data.bytes);
        compute(name: String, shape: Shape, axes: Vec<AxisVar>, body: Value, over: Option<(Reducer, Vec<Range>)>) =>
            build_compute(&name, shape, axes, &body, over)?;
        scan(name: String, first: Tensor, step: Tensor, state: Tensor) =>
            te::scan(&name, &first, &step, &state).map_err(|error| error.to_string())?;
        external(output: Tensor, library: String, symbol: String, given: Vec<CallArgument>) =>
            build_external_call(&output, Import { library, symbol }, given)?;
        create_func(name: String, params: Vec<Tensor>) => create_ordered_func(&name, &params)?;
    }
}

fn evaluate_constant_bool(value: &Value) -> Result<bool, String> {
    let expr = value.to_expr()?;
    expr.as_const().map(|constant| constant.is_true()).ok_or_else(|| {
        format!(
            "{expr} has no value until the kernel runs\n\
             help: use te.if_then_else, te.all, te.any, te.min and te.max for Python's if, and, or, min and max"
        )
    })
}

fn build_compute(
    name: &str,
    shape: Shape,
    axes: Vec<AxisVar>,
    body: &Value,
    reduction: Option<(Reducer, Vec<Range>)>,
) -> Result<Tensor, String> {
    let (axes, body) = (axes.into_iter().map(|axis| axis.0).collect(), body.to_expr()?);
    let reduction = reduction.filter(|(_, axes)| !axes.is_empty()).map(|(reducer, axes)| Reduction { reducer, axes });
    if let Some(Reduction { reducer, axes }) = &reduction {
        if body.dtype() == DType::Bool && matches!(reducer, Reducer::Sum | Reducer::Product) {
            return Err(format!("{name} adds or multiplies booleans; cast them first"));
        }
        if axes
            .iter()
            .enumerate()
            .any(|(axis_index, axis)| axes[..axis_index].iter().any(|other| other.var == axis.var))
        {
            return Err(format!("{name} reduces over one axis twice"));
        }
    }
    Ok(Tensor::new(name, body.dtype(), shape.0, Source::Compute(Compute { axes, reduction, body })))
}

/// `placeholder` marks the result among `arguments`.
fn build_external_call(
    placeholder: &Tensor,
    import: Import,
    mut arguments: Vec<CallArgument>,
) -> Result<Tensor, String> {
    let is_result = |x: &CallArgument| matches!(x, CallArgument::Input(buffer) if *buffer == **placeholder);
    let output_indices: Vec<usize> = (0..arguments.len()).filter(|index| is_result(&arguments[*index])).collect();
    let [index] = output_indices[..] else {
        return Err(format!("the arguments of {} must hold its output once", import.symbol));
    };
    Ok(te::external(placeholder.name(), placeholder.dtype(), placeholder.shape(), import, |output| {
        arguments[index] = output;
        arguments
    }))
}

impl Decode for CallArgument {
    fn decode(object: &Bound<PyAny>) -> Result<CallArgument, String> {
        if let Ok(tensor) = Tensor::decode(object) {
            return Ok(CallArgument::Input(Buffer::clone(&tensor)));
        }
        Value::decode(object)
            .map_err(|_| format_type_error("a tensor or a number", object))?
            .to_expr()
            .map(CallArgument::Value)
    }
}

/// As in TVM, the parameters keep the order in which they are listed.
fn create_ordered_func(name: &str, params: &[Tensor]) -> Result<Func, String> {
    let is_input = |tensor: &Tensor| matches!(tensor.source(), Source::Placeholder | Source::Constant(_));
    let (inputs, outputs): (Vec<Tensor>, Vec<Tensor>) = params.iter().cloned().partition(is_input);
    let mut func = te::create_func(name, &inputs, &outputs).map_err(|error| error.to_string())?;
    let mut written = func.params.split_off(inputs.len()).into_iter();
    let mut read = func.params.into_iter();
    func.params = params.iter().filter_map(|x| if is_input(x) { read.next() } else { written.next() }).collect();
    Ok(func)
}

#[pyfunction]
pub fn compile_tensors(
    py: Python,
    inputs: &Bound<PyAny>,
    outputs: &Bound<PyAny>,
    threads: &Bound<PyAny>,
    placement: &Bound<PyAny>,
) -> CallResult<Model> {
    let (inputs, outputs, options): (Vec<Tensor>, Vec<(String, Tensor)>, _) =
        (decode_argument(inputs)?, decode_argument(outputs)?, parse_options(threads, placement)?);
    let outputs: Vec<(&str, Tensor)> = outputs.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
    let model = py.detach(|| tilery::compile_tensors(&inputs, &outputs, &options)).map_err(to_python)?;
    let keywords = PyDict::new(py);
    keywords.set_item("threads", options.threads)?;
    keywords.set_item("device", model.device().to_string())?;
    Ok(Model::new(model, keywords))
}

/// The variable of an axis.
pub struct AxisVar(pub Var);

impl Decode for AxisVar {
    fn decode(object: &Bound<PyAny>) -> Result<AxisVar, String> {
        Index::decode(object)?.as_var().cloned().map(AxisVar).ok_or_else(|| format_type_error("an axis", object))
    }
}

pub struct Shape(pub Vec<Index>);

impl Decode for Shape {
    fn decode(object: &Bound<PyAny>) -> Result<Shape, String> {
        let extents: Vec<Index> = decode_argument(object)?;
        script::check_shape(&extents).map(|()| Shape(extents))
    }
}

impl Decode for Range {
    fn decode(object: &Bound<PyAny>) -> Result<Range, String> {
        let (AxisVar(var), extent): (_, Index) = decode_argument(object)?;
        if extent.has_var_where(&mut |var| !var.is_size()) {
            return Err(format!("the extent of {var:?} is {extent}, but may depend only on sizes; use where= instead"));
        }
        Ok(Range { var, extent })
    }
}

/// A name, or an identity, two operands and their combination.
impl Decode for Reducer {
    fn decode(object: &Bound<PyAny>) -> Result<Reducer, String> {
        if object.is_instance_of::<PyString>() {
            let named =
                [("sum", Reducer::Sum), ("prod", Reducer::Product), ("min", Reducer::Min), ("max", Reducer::Max)];
            return lookup_option(&String::decode(object)?, &named);
        }
        let (identity, a, b, combined): (Value, Value, Value, Value) = decode_argument(object)?;
        let local = |value: &Value| match value.to_expr()?.kind() {
            ExprKind::Local(local) => Ok(local.clone()),
            _ => Err(format_type_error("a reducer", object)),
        };
        let (operands, combined) = ([local(&a)?, local(&b)?], combined.convert_for_store(a.dtype())?);
        if !combined.collect_loads().is_empty() {
            return Err("a reducer may read nothing but its two operands".into());
        }
        let identity =
            identity.convert_for_store(a.dtype())?.as_const().ok_or("a reducer's identity must be a constant")?;
        Ok(Reducer::Custom { identity, operands, combined })
    }
}

struct ConstantData {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

impl Decode for ConstantData {
    fn decode(object: &Bound<PyAny>) -> Result<ConstantData, String> {
        let array =
            Array::from_object(object, "constant", None).map_err(|error| error.value(object.py()).to_string())?;
        Ok(ConstantData {
            dtype: array.dtype,
            shape: array.shape().to_vec(),
            bytes: Bytes::copy_from_slice(array.as_bytes()),
        })
    }
}
