//! The exponential and the functions derived from it.

use std::f64::consts::{LN_2, LOG2_E};

use super::format::{Format, clamp_magnitude, compute_power_of_two, evaluate_polynomial, reduce_argument};
use crate::{DType, Expr};

/// `x` as `rest + 2 ln(root)`, where `root` is a power of two and `|rest| <= ln 2`.
///
/// The square of `root` reaches every subnormal and overflows when it should. Far below that `root` is zero, so that
/// the masked logits of a softmax make no slow subnormal operands.
struct ReducedArgument {
    rest: Expr,
    root: Expr,
}

fn reduce_exp_argument(x: &Expr) -> ReducedArgument {
    let format = Format::from_expr(x);
    let x = clamp_magnitude(x, format.bias as f64 * 2.0 * LN_2);
    let n = format.round_product(&x, LOG2_E / 2.0, format.bias);
    ReducedArgument {
        rest: reduce_argument(&x, &n.value, format.tables.ln_2, 2.0),
        root: format.build_power_of_two(&n.word),
    }
}

pub fn exp(x: &Expr) -> Expr {
    compute_exp_of_sum(x, &x.make_const(-0.0))
}

/// The exponential of `x + tail`, where `tail` is less than one ulp of `x`.
pub fn compute_exp_of_sum(x: &Expr, tail: &Expr) -> Expr {
    let ReducedArgument { rest, root } = reduce_exp_argument(x);
    let rest = rest + tail;
    evaluate_polynomial(&rest, Format::from_expr(x).tables.exp).mul_add(&rest, 1.0) * &root * &root
}

/// `root / (root + exp(-rest) / root)`, in which nothing overflows before the result underflows.
pub fn sigmoid(x: &Expr) -> Expr {
    let (format, ReducedArgument { rest, root }) = (Format::from_expr(x), reduce_exp_argument(x));
    let twice_bias = x.make_const(compute_power_of_two(format.bias)).bitcast(format.word);
    let inverse_root = (twice_bias - root.bitcast(format.word)).bitcast(format.float);
    if x.dtype() == DType::F32 {
        // A rational approximation of `exp(rest)` shares the one division, and halves the dependency chain.
        let square = &rest * &rest;
        let (even, odd) = (square.mul_add(0.099_912_517, 1.0), square.mul_add(0.008_290_194, 0.5));
        let dividend = rest.mul_add(&odd, &even) * &root;
        return &dividend / (-&rest).mul_add(&odd, &even).mul_add(inverse_root, &dividend);
    }
    let mirrored: Vec<f64> =
        format.tables.exp.iter().zip([-1.0, 1.0].iter().cycle()).map(|(c, sign)| c * sign).collect();
    &root / evaluate_polynomial(&rest, &mirrored).mul_add(&rest, 1.0).mul_add(inverse_root, &root)
}

pub fn expm1(x: &Expr) -> Expr {
    let format = Format::from_expr(x);
    let bounded = x.max(-40.0).min(format.select_by_precision(89.0, 710.0));
    // Half of the scale is finite even where the scale is not.
    let n = format.round_product(&bounded, LOG2_E, format.bias - 1);
    let (rest, half_scale) =
        (reduce_argument(&bounded, &n.value, format.tables.ln_2, 1.0), format.build_power_of_two(&n.word));
    let series = (&rest * &rest).mul_add(evaluate_polynomial(&rest, format.tables.expm1), &rest);
    Expr::select(
        x.abs().less_than(compute_power_of_two(-60)),
        x.clone(),
        half_scale.mul_add(series, &half_scale - 0.5) * 2.0,
    )
}

/// The addition formula, at a multiple of `ln(2) / 2`, whose tanh is `(scale - 1) / (scale + 1)`.
pub fn tanh(x: &Expr) -> Expr {
    let format = Format::from_expr(x);
    let x = clamp_magnitude(x, format.select_by_precision(10.0, 20.0));
    let n = format.round_product(&x, 2.0 * LOG2_E, format.bias);
    // The curve flattens faster than the error of a one-part `ln 2` grows.
    let (rest, scale) =
        (reduce_argument(&x, &n.value, &format.tables.ln_2[..1], 0.5), format.build_power_of_two(&n.word));
    let square = &rest * &rest;
    let small = evaluate_polynomial(&square, format.tables.tanh).mul_add(&square, 1.0) * &rest;
    // Written so that a zero keeps its sign.
    let (numerator, denominator) = (-(1.0 - &scale), &scale + 1.0);
    small.mul_add(&denominator, &numerator) / small.mul_add(&numerator, &denominator)
}
