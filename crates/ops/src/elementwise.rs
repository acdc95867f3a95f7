//! Elementwise operators.

use tilery_ir::te::{Source, Tensor};
use tilery_ir::{BinaryOp, CompareOp, DType, Expr, Index, UnaryOp};

use crate::shape::{ensure_float, ensure_numeric, ensure_same_type};
use crate::{Result, SizeAnalyzer, ensure, math, zip};

/// Loads an element. A single-element constant is inlined into the expression, where it can be folded.
pub(crate) fn load_element(x: &Tensor, indices: &[Index]) -> Expr {
    let is_single = || x.shape().iter().all(|extent| extent.is_const(1));
    let is_literal = || match x.source() {
        Source::Compute(compute) => compute.body.collect_loads().is_empty(),
        source => matches!(source, Source::Constant(_)),
    };
    let literal = (is_single() && is_literal()).then(|| x.inline_element(&vec![Index::ZERO; x.rank()]));
    literal.flatten().unwrap_or_else(|| x.at(indices))
}

/// The only element of `x`, of any rank. `role` names it in the error.
pub fn load_scalar(role: &str, x: &Tensor) -> Result<Expr> {
    ensure!(x.count_elements().is_const(1), "{role} must be a single value, but has shape {:?}", x.shape());
    Ok(load_element(x, &vec![Index::ZERO; x.rank()]))
}

pub fn full(shape: &[Index], value: impl Into<Expr>) -> Tensor {
    Tensor::compute("full", shape, |_| value.into())
}

pub fn map(name: &str, x: &Tensor, function: impl FnOnce(Expr) -> Expr) -> Tensor {
    Tensor::compute(name, x.shape(), |indices| function(load_element(x, indices)))
}

/// Maps floats, computing in at least float32.
pub fn float_map(name: &str, x: &Tensor, function: impl FnOnce(Expr) -> Expr) -> Result<Tensor> {
    ensure_float(x)?;
    Ok(map(name, x, |element| function(math::cast_to_accumulator(&element)).cast(x.dtype())))
}

pub fn cast(x: &Tensor, dtype: DType) -> Tensor {
    if x.dtype() == dtype { x.clone() } else { map("cast", x, |element| element.cast(dtype)) }
}

/// Casts `x` to its accumulator dtype.
pub fn cast_to_accumulator(x: &Tensor) -> Tensor {
    cast(x, math::get_accumulator_dtype(x.dtype()))
}

pub fn unary(op: UnaryOp, x: &Tensor) -> Result<Tensor> {
    let name = format!("{op:?}").to_lowercase();
    ensure!(op.accepts_dtype(x.dtype()), "{name} does not apply to {}", x.dtype());
    Ok(map(&name, x, |element| element.apply_unary(op)))
}

pub fn binary(sizes: &dyn SizeAnalyzer, op: BinaryOp, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let name = format!("{op:?}").to_lowercase();
    ensure_same_type([a, b])?;
    ensure!(op.accepts_dtype(a.dtype()), "{name} does not apply to {}", a.dtype());
    zip(sizes, &name, [a, b], |[a, b]| a.apply_binary(op, &b))
}

pub fn compare(sizes: &dyn SizeAnalyzer, op: CompareOp, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    ensure_same_type([a, b])?;
    zip(sizes, "compare", [a, b], |[a, b]| a.compare(op, &b))
}

/// `base` to the power of `exponent`, in the type of `base`. Integer powers of integers are exact.
pub fn power(sizes: &dyn SizeAnalyzer, base: &Tensor, exponent: &Tensor) -> Result<Tensor> {
    ensure_numeric(base)?;
    ensure_numeric(exponent)?;
    zip(sizes, "power", [base, exponent], |[base, exponent]| math::power(&base, &exponent))
}

/// `then` where `condition` holds and `otherwise` elsewhere, all broadcast together.
pub fn select(sizes: &dyn SizeAnalyzer, condition: &Tensor, then: &Tensor, otherwise: &Tensor) -> Result<Tensor> {
    ensure!(condition.dtype() == DType::Bool, "the condition must be bool, but is {}", condition.dtype());
    ensure_same_type([then, otherwise])?;
    zip(sizes, "select", [condition, then, otherwise], |[holds, a, b]| Expr::select(holds, a, b))
}

/// A tensor of static `shape` that holds `elements`, which must not be empty, in row-major order.
pub fn literal(name: &str, shape: &[Index], elements: &[Expr]) -> Tensor {
    let Some(constants) = elements.iter().map(Expr::as_const).collect::<Option<Vec<_>>>() else {
        return Tensor::compute(name, shape, |indices| Expr::build_switch(&Index::flatten(indices, shape), elements));
    };
    let dtype = elements[0].dtype();
    let mut data = vec![0; constants.len() * dtype.byte_width()];
    constants.iter().enumerate().for_each(|(offset, constant)| constant.write_element(&mut data, offset));
    Tensor::new(name, dtype, shape.to_vec(), Source::Constant(data.into()))
}
