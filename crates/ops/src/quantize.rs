//! Linear quantization: the real value is `(quantized value - zero point) * scale`.

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr};

use crate::shape::{self, ensure_float, ensure_integer, get_axes_from, replace_axis, require_shape};
use crate::{
    Result, SizeAnalyzer, StrictAnalyzer, cast, ensure, expand_along_axis, load_scalar, map, math, reduce, zip,
};

/// A scale and a zero point, each of which broadcasts to the tensor that they describe.
#[derive(Clone, Debug)]
pub struct Quantization {
    pub scale: Tensor,
    pub zero_point: Tensor,
}

impl Quantization {
    /// Reshapes `parameter` to broadcast to `x`. It is per-tensor, per-axis on `axis`, or, if `block` is positive, has
    /// the shape of `x` with one value per `block` indices of `axis`.
    pub fn broadcast_parameter(
        sizes: &dyn SizeAnalyzer,
        role: &str,
        parameter: &Tensor,
        x: &Tensor,
        axis: i64,
        block: i64,
    ) -> Result<Tensor> {
        if let Ok(value) = load_scalar(role, parameter) {
            return Ok(Tensor::compute(role, &[], |_| value));
        }
        ensure!(block >= 0, "the block size is negative: {block}");
        if block == 0 {
            // A dynamic length may turn out to be one.
            if let [length] = parameter.shape()
                && !shape::normalize_axis(axis, x.rank())
                    .is_ok_and(|axis| sizes.try_assume_condition(&length.equals(&x.shape()[axis])))
                && sizes.try_assume_condition(&length.equals(1))
            {
                return Ok(Tensor::compute(role, &[], |_| parameter.at([0])));
            }
            return expand_along_axis(sizes, role, parameter, x, axis);
        }
        let axis = shape::normalize_axis(axis, x.rank())?;
        require_shape(sizes, role, parameter, &replace_axis(x.shape(), axis, x.shape()[axis].div_ceil(block)))?;
        Ok(Tensor::compute(role, x.shape(), |indices| {
            parameter.at(replace_axis(indices, axis, &indices[axis] / block))
        }))
    }

    /// The nearest integers, of the zero point's type. Ties go to even, and what is out of range saturates.
    pub fn quantize(&self, sizes: &dyn SizeAnalyzer, x: &Tensor) -> Result<Tensor> {
        ensure_float(x)?;
        ensure_integer("zero points", &self.zero_point)?;
        zip(sizes, "quantize", [x, &self.scale, &self.zero_point], |[x, scale, zero_point]| {
            let rounded = math::cast_to_accumulator(&(&x / scale.cast(x.dtype()))).round();
            (&rounded + zero_point.cast(rounded.dtype())).cast(zero_point.dtype())
        })
    }

    /// The real values of `x`, in the dtype of the scale.
    pub fn dequantize(&self, sizes: &dyn SizeAnalyzer, x: &Tensor) -> Result<Tensor> {
        ensure_float(&self.scale)?;
        let centered = Quantization::subtract_zero_point(sizes, x, Some(&self.zero_point))?;
        zip(sizes, "dequantize", [&centered, &self.scale], |[centered, scale]| {
            let wide = math::cast_to_accumulator(&scale);
            (centered.cast(wide.dtype()) * wide).cast(scale.dtype())
        })
    }

    /// `x` minus its zero point, as int32: the operand of an exact integer contraction.
    pub fn subtract_zero_point(sizes: &dyn SizeAnalyzer, x: &Tensor, zero_point: Option<&Tensor>) -> Result<Tensor> {
        ensure_integer("quantized values", x)?;
        let Some(zero_point) = zero_point else { return Ok(cast(x, DType::I32)) };
        shape::ensure_same_type([x, zero_point])?;
        zip(sizes, "steps", [x, zero_point], |[x, zero_point]| x.cast(DType::I32) - zero_point.cast(DType::I32))
    }
}

/// The uint8 quantization whose range just covers zero and every element of `x`.
pub fn compute_dynamic_quantization(x: &Tensor) -> Result<Quantization> {
    const QUANTIZED_MAX: f64 = 255.0;
    ensure_float(x)?;
    let low = map("low", &reduce(x, Reducer::Min, &get_axes_from(0, x), false)?, |minimum| minimum.min(0.0));
    let high = map("high", &reduce(x, Reducer::Max, &get_axes_from(0, x), false)?, |maximum| maximum.max(0.0));
    let scale = zip(&StrictAnalyzer, "scale", [&low, &high], |[low, high]| {
        let range = high - low;
        Expr::select(range.equals(0.0), range.make_const(1.0), range / QUANTIZED_MAX)
    })?;
    let zero_point =
        zip(&StrictAnalyzer, "zero_point", [&low, &scale], |[low, scale]| (-low / scale).round().cast(DType::U8))?;
    Ok(Quantization { scale, zero_point })
}
