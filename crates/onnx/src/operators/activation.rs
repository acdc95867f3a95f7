//! The activations that other operators name in an attribute.

use tilery_graph::{Error, Result};
use tilery_ir::Expr;
use tilery_ops::math;

pub type Activation = Box<dyn Fn(Expr) -> Expr>;

/// Takes from `alphas` and `betas` only the parameters that this activation has.
pub fn lookup_activation(
    name: &str,
    alphas: &mut impl Iterator<Item = f64>,
    betas: &mut impl Iterator<Item = f64>,
) -> Result<Activation> {
    let mut alpha = |default| alphas.next().unwrap_or(default);
    let mut beta = |default| betas.next().unwrap_or(default);
    let (function, alpha, beta): (fn(Expr, f64, f64) -> Expr, _, _) = match name.to_lowercase().as_str() {
        "relu" => (|x, _, _| x.max(0.0), 0.0, 0.0),
        "tanh" => (|x, _, _| x.tanh(), 0.0, 0.0),
        "sigmoid" => (|x, _, _| x.sigmoid(), 0.0, 0.0),
        "softsign" => (|x, _, _| math::softsign(x), 0.0, 0.0),
        "softplus" => (|x, _, _| math::softplus(x), 0.0, 0.0),
        "hardswish" => (|x, _, _| math::hard_swish(x), 0.0, 0.0),
        "leakyrelu" => (|x, alpha, _| math::leaky_relu(x.clone(), x.make_const(alpha)), alpha(0.01), 0.0),
        "thresholdedrelu" => (|x, alpha, _| math::thresholded_relu(x, alpha), alpha(1.0), 0.0),
        "elu" => (|x, alpha, _| math::elu(x, alpha), alpha(1.0), 0.0),
        "affine" => (|x, alpha, beta| x * alpha + beta, alpha(1.0), beta(0.0)),
        "scaledtanh" => (|x, alpha, beta| (x * beta).tanh() * alpha, alpha(1.0), beta(1.0)),
        "hardsigmoid" => (math::hard_sigmoid, alpha(0.2), beta(0.5)),
        "clip" => (|x, min, max| x.max(min).min(max), alpha(f64::NEG_INFINITY), beta(f64::INFINITY)),
        _ => return Err(Error::new_unsupported(format!("the activation {name:?} is not supported"))),
    };
    Ok(Box::new(move |x| function(x, alpha, beta)))
}
