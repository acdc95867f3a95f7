//! GEMMs of small integers, several K steps at a time. The result is exact.

use tilery_base::Target;
use tilery_ir::te::{Source, Tensor};
use tilery_ir::{BinaryOp, DType, Expr, ExprKind, Index, Instruction, PackedDot};
use tilery_ops::shape::replace_axis;

use crate::analysis::{Access, LoopAxis, is_epilogue, simplify_stage};
use crate::cost::count_operations;
use crate::cost::cpu::MAX_WORD_PACKING_OPERATIONS;
use crate::cost::graph::MAX_PRODUCER_DEPTH;

/// Two products of an unsigned byte and a weight of at most this magnitude fit in 16 signed bits.
const MAX_UNSATURATED_WEIGHT: i128 = 64;

/// The minimum and the maximum.
type Bounds = (i128, i128);

/// One K step that multiplies the packed operands of several.
pub struct PackedStep {
    pub dot: PackedDot,
    /// In both operands, the variable of the K axis counts the packed steps.
    pub data: Expr,
    pub weight: Expr,
    /// What was added to all the data to make it unsigned.
    pub zero_point: Option<Expr>,
}

/// `None` unless the operands are small, and `k_axis` runs along the data's last axis from the start of a word.
pub fn pack_integer_step(data: &Access, weight: &Expr, k_axis: &LoopAxis, target: &Target) -> Option<PackedStep> {
    let (load, source) = (data.to_expr(), Tensor::from_buffer(&data.buffer));
    let is_bounded_by = |expr: &Expr, range: Bounds| {
        expr.dtype() == DType::I32 && is_within_bounds(compute_bounds(expr, MAX_PRODUCER_DEPTH), range)
    };
    if !is_bounded_by(&load, DType::I16.get_integer_range()) || !is_bounded_by(weight, DType::I16.get_integer_range()) {
        return None;
    }
    let is_weight_constant = weight.collect_loads().iter().all(|(buffer, _)| Tensor::from_buffer(buffer).is_constant());
    let byte_dot =
        Instruction::select_dot(target, &[PackedDot::Bytes, PackedDot::SaturatingBytes]).map(|dot| match dot {
            PackedDot::SaturatingBytes => (dot, (-MAX_UNSATURATED_WEIGHT, MAX_UNSATURATED_WEIGHT)),
            _ => (dot, DType::I8.get_integer_range()),
        });
    let byte_dot = byte_dot
        .filter(|(_, weight_range)| is_weight_constant && is_bounded_by(weight, *weight_range))
        .and_then(|(dot, _)| Some((dot, Some(find_zero_point(&load, MAX_PRODUCER_DEPTH)?))));
    byte_dot.into_iter().chain([(PackedDot::Halves, None)]).find_map(|(dot, zero_point)| {
        let (part_count, (k_index, outer_indices)) = (dot.get_element_count(), data.indices.split_last()?);
        let word_index = k_index.replace_var(&k_axis.var, &(&k_axis.var * part_count)).exact_div(&part_count.into())?;
        if !k_index.decompose_linear(&k_axis.var)?.0.is_const(1)
            || outer_indices.iter().any(|x| x.uses_var(&k_axis.var))
        {
            return None;
        }
        let words = pack_data_words(&source, dot, zero_point.as_ref());
        let weight = dot.pack_elements(|part| {
            let k = &k_axis.var * part_count + part;
            Expr::if_then_else(k.less_than(&k_axis.extent), weight.replace_var(&k_axis.var, &k), weight.make_const(0.0))
        });
        Some(PackedStep {
            dot,
            data: words.at(replace_axis(&data.indices, outer_indices.len(), word_index)),
            weight,
            zero_point,
        })
    })
}

/// `source` plus `zero_point`, with its last axis packed into the words that `dot` takes.
fn pack_data_words(source: &Tensor, dot: PackedDot, zero_point: Option<&Expr>) -> Tensor {
    let (k_axis, part_count) = (source.rank() - 1, dot.get_element_count());
    let k_extent = &source.shape()[k_axis];
    let load_shifted = |indices: &[Index]| {
        let value = source.inline_element(indices).filter(|x| !is_epilogue(x)).unwrap_or_else(|| source.at(indices));
        zero_point.into_iter().fold(value, |value, zero_point| value + zero_point)
    };
    let is_expensive = source.as_compute().is_some_and(|x| count_operations(&x.body) > MAX_WORD_PACKING_OPERATIONS);
    let part_dtype = if dot == PackedDot::Halves { DType::I16 } else { DType::U8 };
    let narrowed = is_expensive.then(|| {
        simplify_stage(Tensor::compute("narrowed", source.shape(), |indices| load_shifted(indices).cast(part_dtype)))
    });
    simplify_stage(Tensor::compute(
        "words",
        &replace_axis(source.shape(), k_axis, k_extent.div_ceil(part_count)),
        |indices| {
            dot.pack_elements(|part| {
                let indices = replace_axis(indices, k_axis, &indices[k_axis] * part_count + part);
                let value =
                    narrowed.as_ref().map_or_else(|| load_shifted(&indices), |x| x.at(&indices).cast(DType::I32));
                Expr::if_then_else(indices[k_axis].less_than(k_extent), value, Expr::number(DType::I32, 0.0))
            })
        },
    ))
}

/// The scalar that makes every value of `expr` an unsigned byte when added to it. Zero padding stays in range.
fn find_zero_point(expr: &Expr, max_depth: u32) -> Option<Expr> {
    let (quantized, zero_point) = match expr.kind() {
        _ if max_depth == 0 => return None,
        ExprKind::Load(buffer, indices) => {
            return find_zero_point(&Tensor::from_buffer(buffer).inline_element(indices)?, max_depth - 1);
        }
        ExprKind::IfThenElse([_, value, fill]) if fill.is_const_value(0.0) => {
            return find_zero_point(value, max_depth - 1);
        }
        ExprKind::Binary(BinaryOp::Sub, [quantized, zero_point]) => (quantized, zero_point.clone()),
        _ => (expr, expr.make_const(0.0)),
    };
    let ExprKind::Cast(byte) = quantized.kind() else { return None };
    let byte_range =
        Some(byte.dtype()).filter(|dtype| dtype.is_integer() && dtype.bit_width() == 8)?.get_integer_range();
    let mut is_scalar = true;
    zero_point.for_each_index(&mut |index| is_scalar &= index.as_const().is_some());
    (is_scalar && is_within_bounds(compute_bounds(&zero_point, MAX_PRODUCER_DEPTH), byte_range))
        .then(|| zero_point - byte_range.0 as i64)
}

fn is_within_bounds(inner: Bounds, outer: Bounds) -> bool {
    inner.0 >= outer.0 && inner.1 <= outer.1
}

/// Looks through at most `max_depth` operations and stages.
fn compute_bounds(expr: &Expr, max_depth: u32) -> Bounds {
    let (dtype, dtype_range) = (expr.dtype(), expr.dtype().get_integer_range());
    let bounds = match expr.kind() {
        _ if !dtype.is_integer() => return dtype_range,
        ExprKind::Const(value) => (value.to_int(), value.to_int()),
        ExprKind::Cast(x) if !x.dtype().is_float() => compute_bounds(x, max_depth),
        ExprKind::Binary(BinaryOp::Sub, [a, b]) if max_depth > 0 => {
            let (a, b) = (compute_bounds(a, max_depth - 1), compute_bounds(b, max_depth - 1));
            (a.0 - b.1, a.1 - b.0)
        }
        ExprKind::IfThenElse([_, a, b]) if max_depth > 0 => {
            let (a, b) = (compute_bounds(a, max_depth - 1), compute_bounds(b, max_depth - 1));
            (a.0.min(b.0), a.1.max(b.1))
        }
        ExprKind::Load(buffer, indices) => match Tensor::from_buffer(buffer).source() {
            Source::Constant(data) if dtype.bit_width() == 8 => compute_byte_bounds(data, dtype),
            _ if max_depth == 0 => dtype_range,
            _ => Tensor::from_buffer(buffer)
                .inline_element(indices)
                .map_or(dtype_range, |x| compute_bounds(&x, max_depth - 1)),
        },
        _ => dtype_range,
    };
    if is_within_bounds(bounds, dtype_range) { bounds } else { dtype_range }
}

fn compute_byte_bounds(data: &[u8], dtype: DType) -> Bounds {
    // Flipping the sign bit orders signed bytes as unsigned ones.
    let bias = if dtype.is_signed() { 0x80 } else { 0 };
    let (min, max) = data.iter().fold((u8::MAX, 0), |(min, max), byte| (min.min(byte ^ bias), max.max(byte ^ bias)));
    (i128::from(min.min(max)) - i128::from(bias), i128::from(max) - i128::from(bias))
}
