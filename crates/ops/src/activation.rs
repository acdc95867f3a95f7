use tilery_ir::te::Tensor;

use crate::shape::{ensure_numeric, ensure_same_type};
use crate::{Result, SizeAnalyzer, ensure, expand_along_axis, float_map, map, math, zip};

/// `max(x, threshold)`. Propagates NaN.
pub fn relu(x: &Tensor, threshold: f64) -> Result<Tensor> {
    ensure_numeric(x)?;
    Ok(map("relu", x, |x| x.max(threshold)))
}

/// `min(max(x, threshold), 6)`.
pub fn relu6(x: &Tensor, threshold: f64) -> Result<Tensor> {
    ensure_numeric(x)?;
    Ok(map("relu6", x, |x| x.max(threshold).min(6.0)))
}

/// `x` with its negative elements times `alpha`.
pub fn leaky_relu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    float_map("leaky_relu", x, |x| math::leaky_relu(x.clone(), x.make_const(alpha)))
}

/// A leaky ReLU with one slope per index of `axis`.
pub fn prelu(sizes: &dyn SizeAnalyzer, x: &Tensor, slopes: &Tensor, axis: i64) -> Result<Tensor> {
    ensure_numeric(x)?;
    ensure_same_type([x, slopes])?;
    let slopes = expand_along_axis(sizes, "slopes", slopes, x, axis)?;
    zip(sizes, "prelu", [x, &slopes], |[x, slope]| math::leaky_relu(x, slope))
}

/// Whether dropout is compensated by scaling in inference or in training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropout {
    DowngradeInInference,
    UpscaleInTraining,
}

/// Dropout as it acts in inference.
pub fn dropout(x: &Tensor, probability: f64, mode: Dropout) -> Result<Tensor> {
    ensure!((0.0..=1.0).contains(&probability), "the dropout probability must be from 0 to 1, but is {probability}");
    match mode {
        Dropout::DowngradeInInference => float_map("dropout", x, |x| x * (1.0 - probability)),
        Dropout::UpscaleInTraining => Ok(x.clone()),
    }
}
