//! Algebraic rewrites that move arithmetic to where there is less of it.

use rustc_hash::{FxHashMap, FxHashSet};
use tilery_ir::te::{Compute, Reducer, Source, Tensor, evaluate_f64, sort_topologically};
use tilery_ir::{BinaryOp, Cond, Expr, ExprKind, Index, UnaryOp, Var};
use tilery_rules::cost::estimate_element_count;
use tilery_rules::cost::graph::MAX_INTERPRETED_ELEMENTS;

use super::exactness::ExactStages;
use super::{find_consumers, rewrite_stages};

/// A larger scale could make the weights overflow, and so turn a sum of products of both signs into NaN.
const MAX_FOLDED_SCALE: f64 = 1e6;

/// The two operands of a float sum of products of loads.
fn match_dot_product(stage: &Tensor) -> Option<&[Expr; 2]> {
    let Compute { reduction: Some(reduction), body, .. } = stage.as_compute()? else { return None };
    let is_float_sum = reduction.reducer == Reducer::Sum && stage.dtype().is_float();
    body.as_binary(BinaryOp::Mul).filter(|operands| is_float_sum && operands.iter().all(|x| x.as_load().is_some()))
}

/// Makes a softmax divide once for each row: `e / sum(e)` becomes `e * (1 / sum(e))`, and before a matmul
/// `(e / sum(e)) @ v` becomes `(e @ v) / sum(e)`, so that the division takes no pass of its own.
pub fn defer_softmax_division(roots: &[Tensor]) -> Vec<Tensor> {
    let mut multiply_by_reciprocal =
        |node: &Expr| match_softmax(node).map(|[exponential, sum]| exponential * (1.0 / sum));
    let roots = rewrite_stages(roots, |stage, _| divide_after_matmul(&stage).unwrap_or(stage));
    rewrite_stages(&roots, |stage, _| stage.map_exprs(&mut |body| body.replace_nodes(&mut multiply_by_reciprocal)))
}

/// An exponential, at most one since the maximum was subtracted, and the sum of such values, which is at least one.
fn match_softmax(quotient: &Expr) -> Option<&[Expr; 2]> {
    let operands @ [numerator, denominator] = quotient.as_binary(BinaryOp::Div)?;
    let (exponentials, sums) =
        (Tensor::from_buffer(numerator.as_load()?.0), Tensor::from_buffer(denominator.as_load()?.0));
    let sum = sums.as_compute()?.reduction.as_ref().filter(|sum| sum.reducer == Reducer::Sum)?;
    let (_, indices) = sums.as_compute()?.body.as_load().filter(|(summed, _)| **summed == *exponentials)?;
    let constraints = sums.build_constraints();
    let exponential = exponentials.inline_element(indices)?.simplify(&constraints);
    let ExprKind::Unary(UnaryOp::Exp, exponent) = exponential.kind() else { return None };
    let [logit, row_max] = exponent.as_binary(BinaryOp::Sub)?;

    // The maximum must be that of exactly the logits in this sum.
    let (maxima, indices) = row_max.as_load().filter(|_| !sum.axes.iter().any(|axis| row_max.uses_var(&axis.var)))?;
    let maxima = Tensor::from_buffer(maxima);
    let max = maxima.as_compute()?.reduction.as_ref().filter(|max| max.reducer == Reducer::Max)?;
    let to_sum_axis = |var: &Var| Some((&sum.axes.get(max.axes.iter().position(|axis| axis.var == *var)?)?.var).into());
    let has_same_range = max.axes.iter().map(|axis| &axis.extent).eq(sum.axes.iter().map(|axis| &axis.extent));
    (has_same_range
        && maxima.as_compute()?.instantiate_body(indices).substitute(&to_sum_axis).simplify(&constraints) == *logit)
        .then_some(operands)
}

fn divide_after_matmul(stage: &Tensor) -> Option<Tensor> {
    let ([probability, value], compute) = (match_dot_product(stage)?, stage.as_compute()?);
    let (probabilities, indices) = probability.as_load()?;
    let quotient = Tensor::from_buffer(probabilities).inline_element(indices)?;
    let ([exponential, sum], k_axes) = (match_softmax(&quotient)?, &compute.reduction.as_ref()?.axes);
    if k_axes.iter().any(|axis| sum.uses_var(&axis.var)) {
        return None;
    }
    let is_nonempty = Cond::all(k_axes.iter().map(|axis| axis.extent.greater_than(0)));
    let matmul = stage.map_exprs(&mut |_| exponential * value);
    let body = Expr::if_then_else(is_nonempty, matmul.at(&compute.axes) / sum, sum.make_const(0.0));
    let divided = Compute { axes: compute.axes.clone(), reduction: None, body };
    Some(Tensor::new("divided", stage.dtype(), stage.shape().to_vec(), Source::Compute(divided)))
}

/// Constant scales and shifts after a matmul or convolution with constant weights, batch normalization among them,
/// become other weights and one shift. Any other division by a scalar there becomes a multiplication. Neither touches
/// a value that must be exact.
pub fn fold_scales_into_weights(roots: &[Tensor]) -> Vec<Tensor> {
    let tensors = sort_topologically(roots, |_| false);
    let (consumers, exact_stages) = (find_consumers(&tensors, roots), ExactStages::from_roots(&tensors, roots));
    rewrite_stages(roots, |stage, old| {
        let is_foldable = |(index, input): &(usize, Tensor)| {
            match_dot_product(input).is_some() && consumers[&old.inputs()[*index]].len() == 1
        };
        stage.inputs().into_iter().enumerate().filter(is_foldable).fold(stage.clone(), |stage, (_, matmul)| {
            let find_exact_nodes = |body: &Expr| exact_stages.find_nodes(old, body);
            let folded = fold_scale(&stage, &matmul, &find_exact_nodes).unwrap_or(stage);
            match folded.as_compute() {
                Some(_) => folded.map_exprs(&mut |body| multiply_by_reciprocals(body, &find_exact_nodes(body))),
                None => folded,
            }
        })
    })
}

fn multiply_by_reciprocals(body: &Expr, exact_nodes: &FxHashSet<Expr>) -> Expr {
    body.replace_nodes(&mut |node| {
        let [dividend, divisor] = node.as_binary(BinaryOp::Div)?;
        let magnitude = divisor.as_const()?.to_f64().abs();
        let is_power_of_two = magnitude == magnitude.log2().round().exp2();
        let is_applicable = node.dtype().is_float()
            && node.dtype().bit_width() >= 32
            && (1e-4..1e4).contains(&magnitude)
            && (is_power_of_two || !exact_nodes.contains(node));
        is_applicable.then(|| multiply_by_reciprocals(dividend, exact_nodes) * (1.0 / divisor))
    })
}

fn fold_scale(stage: &Tensor, matmul: &Tensor, find_exact_nodes: &dyn Fn(&Expr) -> FxHashSet<Expr>) -> Option<Tensor> {
    let (Compute { axes, reduction: None, body }, Compute { axes: matmul_axes, reduction: Some(reduction), .. }) =
        (stage.as_compute()?, matmul.as_compute()?)
    else {
        return None;
    };
    let [data, weight] = match_dot_product(matmul).filter(|[_, weight]| is_constant(weight))?;
    let [indices] = tilery_rules::list_load_indices(matmul, stage)[..] else { return None };
    let (affine, scale, shift) = match_affine(body, matmul.at(indices));

    // For an axis of `stage` that is a whole axis of `matmul` along which the weights vary, that axis.
    let to_weight_axis = |var: &Var| {
        let matmul_axis = indices.iter().position(|index| index.as_var() == Some(var))?;
        let stage_axis = axes.iter().position(|axis| axis == var)?;
        (matmul.shape()[matmul_axis] == stage.shape()[stage_axis] && weight.uses_var(&matmul_axes[matmul_axis]))
            .then(|| Index::from(&matmul_axes[matmul_axis]))
    };
    let is_foldable = |expr: &Expr| collect_vars(expr).iter().all(|var| to_weight_axis(var).is_some());
    if scale.is_const_value(1.0)
        || !is_foldable(&scale)
        || !is_foldable(&shift)
        || find_exact_nodes(body).contains(&affine)
    {
        return None;
    }
    let k_ranges = reduction.axes.iter().map(|axis| (&axis.var, &axis.extent));
    let ranges: Vec<(&Var, &Index)> = matmul_axes.iter().zip(matmul.shape()).chain(k_ranges).collect();
    let weight = hoist_constant("scaled_weights", &(weight * scale.substitute(&to_weight_axis)), &ranges)?;
    let shift = hoist_constant("shift", &shift, &axes.iter().zip(stage.shape()).collect::<Vec<_>>())?;
    let folded = matmul.map_exprs(&mut |_| data * &weight).at(indices) + shift;
    Some(stage.map_exprs(&mut |body| body.replace_nodes(&mut |node| (*node == affine).then(|| folded.clone()))))
}

/// The largest part of `body` that is `x * scale + shift` for constants and has all uses of `x`; `scale`; `shift`.
fn match_affine(body: &Expr, x: Expr) -> (Expr, Expr, Expr) {
    let mut parents: FxHashMap<&Expr, Vec<&Expr>> = FxHashMap::default();
    body.walk(&mut |node| node.iter_operands().for_each(|operand| parents.entry(operand).or_default().push(node)));
    let (mut scale, mut shift, mut affine) = (x.make_const(1.0), x.make_const(-0.0), x);
    while let Some([parent, others @ ..]) = parents.get(&affine).map(Vec::as_slice)
        && others.iter().all(|other| other == parent)
        && let ExprKind::Binary(op, [a, b]) = parent.kind()
    {
        let (is_left, operand) = if *a == affine { (true, b) } else { (false, a) };
        let scale_shift = |op| if shift.is_const_value(-0.0) { shift.clone() } else { shift.apply_binary(op, operand) };
        (scale, shift) = match (op, is_left) {
            _ if !is_constant(operand) => break,
            (BinaryOp::Add, _) | (BinaryOp::Sub, true) => (scale.clone(), shift.apply_binary(*op, operand)),
            (BinaryOp::Mul, _) if is_safe_scale(operand) => (&scale * operand, scale_shift(*op)),
            (BinaryOp::Div, true) if operand.as_const().is_some() && is_safe_scale(&(1.0 / operand)) => {
                (&scale / operand, scale_shift(*op))
            }
            _ => break,
        };
        affine = (*parent).clone();
    }
    (affine, scale, shift)
}

/// Whether every value of the constant `scale` is known to be at most `MAX_FOLDED_SCALE` in magnitude.
fn is_safe_scale(scale: &Expr) -> bool {
    let Some((buffer, _)) = scale.as_load() else {
        return scale.as_const().is_some_and(|value| value.to_f64().abs() <= MAX_FOLDED_SCALE);
    };
    let scales = Tensor::from_buffer(buffer);
    let stages = sort_topologically(std::slice::from_ref(&scales), |_| false);
    stages.iter().all(|stage| estimate_element_count(stage.shape()) <= MAX_INTERPRETED_ELEMENTS)
        && evaluate_f64(&scales, &[], &[]).is_ok_and(|values| values.iter().all(|x| x.abs() <= MAX_FOLDED_SCALE))
}

fn is_constant(expr: &Expr) -> bool {
    expr.as_const().is_some() || expr.as_load().is_some_and(|(buffer, _)| Tensor::from_buffer(buffer).is_constant())
}

fn collect_vars(expr: &Expr) -> Vec<Var> {
    let mut vars = Vec::new();
    expr.for_each_index(&mut |index| index.collect_vars(&mut vars));
    vars
}

/// A load of a new constant that holds `expr` over those of `ranges` that it uses.
fn hoist_constant(name: &str, expr: &Expr, ranges: &[(&Var, &Index)]) -> Option<Expr> {
    if expr.iter_operands().next().is_none() {
        return Some(expr.clone());
    }
    let (axes, shape): (Vec<Var>, Vec<Index>) =
        ranges.iter().filter(|(var, _)| expr.uses_var(var)).map(|&(var, extent)| (var.clone(), extent.clone())).unzip();
    let compute = Compute { axes: axes.clone(), reduction: None, body: expr.clone() };
    let constant = Tensor::new(name, expr.dtype(), shape, Source::Compute(compute));
    constant.is_constant().then(|| constant.at(&axes))
}
