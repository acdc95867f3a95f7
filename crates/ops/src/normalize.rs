use std::convert::identity;

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{Expr, Index};

use crate::shape::{ensure_float, replace_axis};
use crate::{
    PadMode, Result, SizeAnalyzer, StrictAnalyzer, cast, cast_to_accumulator, ensure, expand_along_axis, full, map,
    mean, pad, reduce, zip,
};

/// `x` minus its maximum along `axes`, in at least float32, so that its `exp` cannot overflow.
fn subtract_max(x: &Tensor, axes: &[i64], adjust_max: impl FnOnce(Expr) -> Expr) -> Result<Tensor> {
    ensure_float(x)?;
    let wide = cast_to_accumulator(x);
    let maximum = reduce(&wide, Reducer::Max, axes, true)?;
    zip(&StrictAnalyzer, "below_peak", [&wide, &maximum], |[x, maximum]| x - adjust_max(maximum))
}

/// The softmax over all of `axes` together.
pub fn softmax(x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let weights = map("exp", &subtract_max(x, axes, identity)?, |x| x.exp());
    let total = reduce(&weights, Reducer::Sum, axes, true)?;
    zip(&StrictAnalyzer, "softmax", [&weights, &total], |[weight, total]| (weight / total).cast(x.dtype()))
}

/// A [`softmax`] that gives zeros, not NaN, where every element is minus infinity.
pub fn masked_softmax(x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let replace_value = |x: Expr, old: f64, new: f64| Expr::select(x.equals(old), x.make_const(new), x);
    let weights =
        map("exp", &subtract_max(x, axes, |maximum| replace_value(maximum, f64::NEG_INFINITY, 0.0))?, |x| x.exp());
    let total = reduce(&weights, Reducer::Sum, axes, true)?;
    zip(&StrictAnalyzer, "softmax", [&weights, &total], |[weight, total]| {
        (weight / replace_value(total, 0.0, 1.0)).cast(x.dtype())
    })
}

/// A [`softmax`] over `axes` and one more logit, `sink`, whose weight is dropped. It broadcasts to `x`.
pub fn softmax_with_sink(sizes: &dyn SizeAnalyzer, x: &Tensor, sink: &Tensor, axes: &[i64]) -> Result<Tensor> {
    ensure_float(x)?;
    let logits = cast_to_accumulator(x);
    let sink = cast(sink, logits.dtype());
    let row_max = zip(sizes, "max", [&reduce(&logits, Reducer::Max, axes, true)?, &sink], |[a, b]| a.max(b))?;
    let exponentials = zip(sizes, "exp", [&logits, &row_max], |[logit, row_max]| (logit - row_max).exp())?;
    let operands = [&reduce(&exponentials, Reducer::Sum, axes, true)?, &sink, &row_max];
    let total = zip(sizes, "sum", operands, |[sum, sink, row_max]| sum + (sink - row_max).exp())?;
    zip(sizes, "softmax", [&exponentials, &total], |[exponential, total]| (exponential / total).cast(x.dtype()))
}

pub fn log_softmax(x: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let shifted = subtract_max(x, axes, identity)?;
    let total = reduce(&map("exp", &shifted, |x| x.exp()), Reducer::Sum, axes, true)?;
    let offset = map("log", &total, |total| total.log());
    zip(&StrictAnalyzer, "log_softmax", [&shifted, &offset], |[shifted, offset]| (shifted - offset).cast(x.dtype()))
}

/// Statistics along some axes, which stay with extent one. All are at least float32.
pub struct Moments {
    pub mean: Tensor,
    /// The elements minus their mean.
    pub centered: Tensor,
    pub variance: Tensor,
}

/// Uses two passes, since `mean(x²) - mean(x)²` suffers catastrophic cancellation.
pub fn compute_moments(x: &Tensor, axes: &[i64]) -> Result<Moments> {
    ensure_float(x)?;
    let wide = cast_to_accumulator(x);
    let average = mean(&wide, axes, true)?;
    let centered = zip(&StrictAnalyzer, "centered", [&wide, &average], |[x, mean]| x - mean)?;
    let variance = mean(&map("square", &centered, |x| &x * &x), axes, true)?;
    Ok(Moments { mean: average, centered, variance })
}

/// The moments about zero, which RMS normalization uses.
pub fn compute_uncentered_moments(x: &Tensor, axes: &[i64]) -> Result<Moments> {
    ensure_float(x)?;
    let centered = cast_to_accumulator(x);
    let variance = mean(&map("square", &centered, |x| &x * &x), axes, true)?;
    Ok(Moments { mean: full(variance.shape(), Expr::number(variance.dtype(), 0.0)), centered, variance })
}

fn compute_inverse_stddev(variance: &Tensor, epsilon: f64) -> Tensor {
    map("inverse_deviation", variance, |variance| 1.0 / (variance + epsilon).sqrt())
}

impl Moments {
    /// The elements with mean zero and variance one, and the factor that scaled them.
    pub fn standardize(&self, epsilon: f64) -> Result<(Tensor, Tensor)> {
        let factor = compute_inverse_stddev(&self.variance, epsilon);
        Ok((
            zip(&StrictAnalyzer, "standardize", [&self.centered, &factor], |[centered, factor]| centered * factor)?,
            factor,
        ))
    }
}

/// `x` with mean zero and variance one along `axes`, as used by layer, instance and group normalization.
pub fn standardize(x: &Tensor, axes: &[i64], epsilon: f64) -> Result<Tensor> {
    Ok(cast(&compute_moments(x, axes)?.standardize(epsilon)?.0, x.dtype()))
}

/// `x` over its root mean square along `axes`.
pub fn rms_norm(x: &Tensor, axes: &[i64], epsilon: f64) -> Result<Tensor> {
    Ok(cast(&compute_uncentered_moments(x, axes)?.standardize(epsilon)?.0, x.dtype()))
}

/// `(x - mean) / sqrt(variance + epsilon) * scale + bias`, each a vector over axis 1.
pub fn batch_norm(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    [scale, bias, mean, variance]: [&Tensor; 4],
    epsilon: f64,
) -> Result<Tensor> {
    ensure_float(x)?;
    let wide = cast_to_accumulator(x);
    let per_channel = |role, vector| expand_along_axis(sizes, role, &cast(vector, wide.dtype()), x, 1);
    let (scale, variance) = (per_channel("scale", scale)?, per_channel("variance", variance)?);
    let factor = zip(sizes, "factor", [&scale, &variance], |[scale, variance]| scale / (variance + epsilon).sqrt())?;
    let operands = [&wide, &per_channel("mean", mean)?, &factor, &per_channel("bias", bias)?];
    zip(sizes, "batch_norm", operands, |[wide, mean, factor, bias]| ((wide - mean) * factor + bias).cast(x.dtype()))
}

/// `x / (bias + alpha * mean(x²))^beta`, the mean taken over `size` neighbouring channels.
pub fn local_response_norm(x: &Tensor, size: i64, alpha: f64, beta: f64, bias: f64) -> Result<Tensor> {
    ensure_float(x)?;
    ensure!(x.rank() >= 2, "the input needs batch and channel axes, but has shape {:?}", x.shape());
    ensure!(size > 0, "the size must be positive, but is {size}");
    let wide = cast_to_accumulator(x);
    let mut margins = vec![[Index::ZERO, Index::ZERO]; x.rank()];
    margins[1] = [((size - 1) / 2).into(), (size / 2).into()];
    let zero = PadMode::Constant(Expr::number(wide.dtype(), 0.0));
    let squares = pad(&StrictAnalyzer, &map("square", &wide, |x| &x * &x), &margins, &zero)?;
    let total = Tensor::reduce("sum", x.shape(), Reducer::Sum, &[size.into()], |indices, neighbour| {
        squares.at(replace_axis(indices, 1, &indices[1] + &neighbour[0]))
    });
    zip(&StrictAnalyzer, "local_response_norm", [&wide, &total], |[wide, total]| {
        (wide / (total * (alpha / size as f64) + bias).pow(beta)).cast(x.dtype())
    })
}
