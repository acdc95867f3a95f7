//! QDQ fusion: a contraction of two dequantized operands becomes an exact integer contraction, scaled afterwards.

use rustc_hash::FxHashMap;
use tilery_ir::te::{Compute, Reducer, Source, Tensor};
use tilery_ir::tree::build_lookup;
use tilery_ir::{BinaryOp, Constraints, DType, Expr, ExprKind, Index, Var};

use super::{apply_to_all_graphs, inherit_origins, rewrite_tensors};
use crate::Graph;

/// A sum of this many products of 8-bit differences always fits in 32 bits.
const MAX_EXACT_REDUCTION_EXTENT: i64 = i32::MAX as i64 / (255 * 255);
/// The maximum number of views and paddings between a dequantization and a contraction. It bounds the recursion.
const MAX_VIEW_COUNT: usize = 4;

/// Rewrites `sum(float32(a - a_zero) * a_scale * float32(b - b_zero) * b_scale)`, where `a` and `b` have 8 bits, their
/// differences are int32, each dequantization is a tensor of its own, and neither scale varies within a sum.
pub fn fuse_qdq_contractions(graph: &mut Graph) {
    apply_to_all_graphs(graph, |graph| {
        let mut matcher = Matcher::default();
        rewrite_tensors(graph, |_, tensor, _| matcher.fuse_contraction(tensor));
    });
}

/// A float32 tensor as int32 values times a scale.
#[derive(Clone)]
struct Dequantized {
    /// The quantized values minus their zero point.
    integers: Tensor,
    /// A constant or a load, in terms of `axes`.
    scale: Expr,
    axes: Vec<Var>,
}

#[derive(Default)]
struct Matcher {
    /// Contractions that share an operand also share its integers.
    operands: FxHashMap<Tensor, Dequantized>,
}

impl Matcher {
    fn fuse_contraction(&mut self, contraction: &Tensor) -> Option<Tensor> {
        let compute = contraction.as_compute()?;
        let reduction = compute.reduction.as_ref().filter(|reduction| reduction.reducer == Reducer::Sum)?;
        let reduction_extent = reduction.axes.iter().map(|axis| &axis.extent).product::<Index>().as_const()?;
        let [left, right] = compute.body.as_binary(BinaryOp::Mul)?;
        let [(left_integer, left_scale), (right_integer, right_scale)] =
            [self.match_load(left, MAX_VIEW_COUNT)?, self.match_load(right, MAX_VIEW_COUNT)?];
        // A scale that broadcasts along an axis of extent one may still be indexed by it.
        let [left_scale, right_scale] =
            [left_scale, right_scale].map(|scale| scale.simplify(&contraction.build_constraints()));
        let scale = &left_scale * &right_scale;
        // A batched matmul of two activations stays float32, where it can fuse into attention.
        let has_weights =
            [left, right].iter().any(|x| x.collect_loads().iter().all(|(x, _)| Tensor::from_buffer(x).is_constant()));
        let has_batch_axis = compute.axes.iter().any(|axis| left.uses_var(axis) && right.uses_var(axis));
        if reduction_extent > MAX_EXACT_REDUCTION_EXTENT
            || reduction.axes.iter().any(|axis| scale.uses_var(&axis.var))
            || !is_per_tensor(&left_scale) && !is_per_tensor(&right_scale)
            || has_batch_axis && !has_weights
        {
            return None;
        }
        let (scale_axes, scale_shape): (Vec<Var>, Vec<Index>) = compute
            .axes
            .iter()
            .cloned()
            .zip(contraction.shape().to_vec())
            .filter(|(axis, _)| scale.uses_var(axis))
            .unzip();
        // The scale is now read even where a padding or an empty axis meant that it was not.
        let mut constraints = Constraints::default();
        scale_axes.iter().zip(&scale_shape).for_each(|(axis, extent)| constraints.bind_var(axis, extent));
        let mut accesses =
            scale.collect_loads().into_iter().flat_map(|(buffer, indices)| indices.iter().zip(buffer.shape()));
        if !accesses.all(|(index, extent)| constraints.can_prove(&index.is_in_range(extent))) {
            return None;
        }
        // As a tensor of its own, a product of constant scales is computed at compile time.
        let scale = match scale.as_const() {
            Some(_) => scale.clone(),
            None => {
                let source =
                    Source::Compute(Compute { axes: scale_axes.clone(), reduction: None, body: scale.clone() });
                inherit_origins(Tensor::new("scale", DType::F32, scale_shape, source), contraction).at(&scale_axes)
            }
        };
        let accumulator = replace_body(contraction, compute, left_integer * right_integer);
        let rescaled = Tensor::compute("rescale", contraction.shape(), |indices| {
            accumulator.at(indices).cast(DType::F32) * substitute_axes(&scale, &compute.axes, indices)
        });
        Some(inherit_origins(rescaled, contraction))
    }

    /// The integer and the scale whose product `load` reads.
    fn match_load(&mut self, load: &Expr, view_count: usize) -> Option<(Expr, Expr)> {
        let (buffer, indices) = load.as_load().filter(|_| load.dtype() == DType::F32)?;
        let tensor = Tensor::from_buffer(buffer);
        if !self.operands.contains_key(&tensor) {
            let dequantized = self.match_tensor(&tensor, view_count)?;
            self.operands.insert(tensor.clone(), dequantized);
        }
        let Dequantized { integers, scale, axes } = &self.operands[&tensor];
        Some((integers.at(indices), substitute_axes(scale, axes, indices)))
    }

    fn match_tensor(&mut self, tensor: &Tensor, view_count: usize) -> Option<Dequantized> {
        let compute = tensor.as_compute().filter(|compute| compute.reduction.is_none())?;
        let (integer, scale) = match compute.body.kind() {
            ExprKind::Load(..) => self.match_load(&compute.body, view_count.checked_sub(1)?)?,
            ExprKind::IfThenElse([cond, inside, fill]) if fill.is_const_value(0.0) && cond.as_cond().is_some() => {
                let (integer, scale) = self.match_load(inside, view_count.checked_sub(1)?)?;
                (Expr::if_then_else(cond, integer, Expr::number(DType::I32, 0.0)), scale)
            }
            ExprKind::Binary(BinaryOp::Mul, [left, right]) => {
                [(left, right), (right, left)].into_iter().find_map(|(value, scale)| {
                    let is_scale = scale.as_const().is_some() || scale.as_load().is_some();
                    Some((match_centered_byte(value).filter(|_| is_scale)?, scale.clone()))
                })?
            }
            // A scale of one has been folded away.
            _ => (match_centered_byte(&compute.body)?, compute.body.make_const(1.0)),
        };
        Some(Dequantized { integers: replace_body(tensor, compute, integer), scale, axes: compute.axes.clone() })
    }
}

/// The int32 that `value` is cast from, if it is an 8-bit integer minus an optional zero point of the same range.
fn match_centered_byte(value: &Expr) -> Option<Expr> {
    let get_byte_dtype = |expr: &Expr| match expr.kind() {
        ExprKind::Cast(source) => Some(source.dtype()).filter(|dtype| matches!(dtype, DType::I8 | DType::U8)),
        _ => None,
    };
    let ExprKind::Cast(integer) = value.kind() else { return None };
    let integer = match integer.as_load() {
        Some((buffer, indices)) => Tensor::from_buffer(buffer).inline_element(indices)?,
        None => integer.clone(),
    };
    let zero = integer.make_const(0.0);
    let [quantized, zero_point] = integer.as_binary(BinaryOp::Sub).map_or([&integer, &zero], <[Expr; 2]>::each_ref);
    let dtype = get_byte_dtype(quantized).filter(|_| integer.dtype() == DType::I32)?;
    let (min, max) = dtype.get_integer_range();
    let is_in_range = match zero_point.as_const() {
        Some(constant) => (min..=max).contains(&constant.to_int()),
        None => get_byte_dtype(zero_point) == Some(dtype),
    };
    is_in_range.then_some(integer)
}

fn is_per_tensor(scale: &Expr) -> bool {
    scale.as_load().is_none_or(|(_, indices)| indices.iter().all(|index| index.as_const().is_some()))
}

fn substitute_axes(expr: &Expr, axes: &[Var], indices: &[Index]) -> Expr {
    let bindings: Vec<(Var, Index)> = axes.iter().cloned().zip(indices.to_vec()).collect();
    expr.substitute(&build_lookup(&bindings))
}

/// A tensor with the name, shape, axes and reduction of `tensor`, whose definition is `compute`.
fn replace_body(tensor: &Tensor, compute: &Compute, body: Expr) -> Tensor {
    let (dtype, source) = (body.dtype(), Source::Compute(Compute { body, ..compute.clone() }));
    inherit_origins(Tensor::new(tensor.name(), dtype, tensor.shape().to_vec(), source), tensor)
}
