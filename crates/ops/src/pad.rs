use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Expr, Index};

use crate::{Result, SizeAnalyzer, ensure, require};

/// How the values of the padding are defined.
#[derive(Clone, Debug)]
pub enum PadMode {
    Constant(Expr),
    /// The nearest element.
    Edge,
    /// The mirror image, which does not repeat the edge.
    Reflect,
    /// Periodic continuation.
    Wrap,
}

/// Pads each axis of `x` by `[before, after]` elements. A negative margin crops.
pub fn pad(sizes: &dyn SizeAnalyzer, x: &Tensor, margins: &[[Index; 2]], mode: &PadMode) -> Result<Tensor> {
    ensure!(
        margins.len() == x.rank(),
        "shape {:?} needs one pair of margins for each axis, not {margins:?}",
        x.shape()
    );
    if let PadMode::Constant(value) = mode {
        ensure!(value.dtype() == x.dtype(), "cannot pad {} with {}", x.dtype(), value.dtype());
    }
    if margins.iter().flatten().all(|margin| margin.is_const(0)) {
        return Ok(x.clone());
    }
    let mut shape = Vec::new();
    for (extent, [before, after]) in x.shape().iter().zip(margins) {
        let message = || format!("margins {margins:?} crop more than all of shape {:?}", x.shape());
        shape.push(sizes.check_result_extent(&(extent + before + after), &message)?);
    }
    if let PadMode::Constant(pad_value) = mode {
        return Ok(pad_to_shape(sizes, x, margins.iter().map(|[before, _]| before), &shape, pad_value.clone()));
    }
    let mut kept = Vec::new();
    for ((extent, margins), padded) in x.shape().iter().zip(margins).zip(&shape) {
        let [start, cropped_end] = margins.each_ref().map(|margin| sizes.simplify(&(-margin).clamp_min(0)));
        let length = extent - &start - cropped_end;
        require!(
            sizes,
            length.greater_than(0) | padded.less_equal(length.clamp_min(0)),
            "cannot extend an empty axis of shape {:?}",
            x.shape()
        );
        kept.push((start, length));
    }
    Ok(Tensor::compute("pad", &shape, |indices| {
        x.at(indices.iter().zip(margins).zip(&kept).map(|((index, margins), (start, length))| {
            start + map_padded_index(sizes, index - &margins[0] - start, length, margins, mode)
        }))
    }))
}

/// The source index in `0..length` for `index`.
fn map_padded_index(
    sizes: &dyn SizeAnalyzer,
    index: Index,
    length: &Index,
    margins: &[Index; 2],
    mode: &PadMode,
) -> Index {
    let all_below = |limit: &Index| Cond::all(margins.iter().map(|margin| margin.less_than(limit)));
    if sizes.can_prove(&all_below(&Index::ONE)) {
        return index;
    }
    match mode {
        PadMode::Constant(_) | PadMode::Edge => index.clamp_min(0).clamp_max(length - 1),
        PadMode::Wrap => index % sizes.simplify(&length.clamp_min(1)),
        PadMode::Reflect => {
            let period = (length - 1) * 2;
            let reflects_once = sizes.try_assume_condition(&all_below(length));
            let in_period = if reflects_once { index.clamp_min(-&index) } else { index % period.clamp_min(1) };
            in_period.clamp_max(period - &in_period)
        }
    }
}

/// A tensor of `shape` that holds `x` at `offsets`, and `pad_value` elsewhere.
pub(crate) fn pad_to_shape<'a>(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    offsets: impl Iterator<Item = &'a Index>,
    shape: &[Index],
    pad_value: Expr,
) -> Tensor {
    Tensor::compute("pad", shape, |indices| {
        let (mut source, mut inside) = (Vec::new(), Cond::TRUE);
        for (axis, offset) in offsets.enumerate() {
            let index = &indices[axis] - offset;
            if !sizes.can_prove(&offset.less_equal(0)) {
                inside = inside & index.greater_equal(0);
            }
            if !sizes.can_prove(&(&shape[axis] - offset).less_equal(&x.shape()[axis])) {
                inside = inside & index.less_than(&x.shape()[axis]);
            }
            source.push(index);
        }
        Expr::if_then_else(inside, x.at(source), pad_value)
    })
}
