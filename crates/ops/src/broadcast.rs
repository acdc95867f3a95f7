//! NumPy's broadcasting.

use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Expr, Index};

use crate::elementwise::load_element;
use crate::sizes::select_simpler_extent;
use crate::{Result, SizeAnalyzer, ensure, require, shape};

/// The shape that `a` and `b` broadcast to.
pub fn broadcast_shape(sizes: &dyn SizeAnalyzer, a: &[Index], b: &[Index]) -> Result<Vec<Index>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (extent, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let cases = [
            (extent.equals(other), select_simpler_extent(extent, other)),
            (other.equals(1), extent.clone()),
            (extent.equals(1), other.clone()),
        ];
        let trivial = cases.iter().find(|(case, _)| case.is_true());
        let proven = trivial.or_else(|| cases.iter().find(|(case, _)| sizes.can_prove(case)));
        *extent = match proven.or_else(|| cases.iter().find(|(case, _)| sizes.try_assume_condition(case))) {
            Some((_, common)) => common.clone(),
            None => {
                require!(sizes, Cond::any(cases.map(|(case, _)| case)), "shapes {a:?} and {b:?} do not broadcast");
                // The product is below the maximum only when one extent is zero.
                extent.clamp_min(other).clamp_max(&*extent * other)
            }
        };
    }
    Ok(shape)
}

/// Maps indices of a broadcast shape to indices of an operand. Trailing axes are aligned.
pub(crate) struct BroadcastMap(Vec<AxisBroadcast>);

enum AxisBroadcast {
    Identity,
    Repeat,
    /// `Identity` or `Repeat`, depending on this dynamic extent: the index is clamped to it.
    Clamp(Index),
}

impl BroadcastMap {
    pub fn new(sizes: &dyn SizeAnalyzer, from: &[Index], to: &[Index]) -> BroadcastMap {
        let classify_axis = |(from, to): (&Index, &Index)| match from {
            _ if from == to => AxisBroadcast::Identity,
            _ if from.is_const(1) => AxisBroadcast::Repeat,
            _ if sizes.can_prove(&from.equals(to)) => AxisBroadcast::Identity,
            _ if sizes.can_prove(&from.equals(1)) => AxisBroadcast::Repeat,
            _ => AxisBroadcast::Clamp(from.clone()),
        };
        BroadcastMap(from.iter().zip(&to[to.len() - from.len()..]).map(classify_axis).collect())
    }

    pub fn map_indices(&self, indices: &[Index]) -> Vec<Index> {
        let map_index = |(broadcast, index): (&AxisBroadcast, &Index)| match broadcast {
            AxisBroadcast::Identity => index.clone(),
            AxisBroadcast::Repeat => Index::ZERO,
            AxisBroadcast::Clamp(extent) => index.clamp_max(extent - 1),
        };
        self.0.iter().zip(&indices[indices.len() - self.0.len()..]).map(map_index).collect()
    }
}

/// Combines the elements of any number of operands, broadcast together.
pub fn zip_all(
    sizes: &dyn SizeAnalyzer,
    name: &str,
    operands: &[&Tensor],
    combine: impl FnOnce(Vec<Expr>) -> Expr,
) -> Result<Tensor> {
    let shape = operands.iter().try_fold(Vec::new(), |shape, x| broadcast_shape(sizes, &shape, x.shape()))?;
    Ok(Tensor::compute(name, &shape, |indices| {
        combine(
            operands
                .iter()
                .map(|x| load_element(x, &BroadcastMap::new(sizes, x.shape(), &shape).map_indices(indices)))
                .collect(),
        )
    }))
}

/// Combines the elements of `N` operands, broadcast together.
pub fn zip<const N: usize>(
    sizes: &dyn SizeAnalyzer,
    name: &str,
    operands: [&Tensor; N],
    combine: impl FnOnce([Expr; N]) -> Expr,
) -> Result<Tensor> {
    zip_all(sizes, name, &operands, |elements| combine(std::array::from_fn(|operand| elements[operand].clone())))
}

/// `x` repeated to fill `shape`.
pub fn broadcast_to(sizes: &dyn SizeAnalyzer, x: &Tensor, shape: &[Index]) -> Result<Tensor> {
    let message = || format!("shape {:?} does not broadcast to {shape:?}", x.shape());
    ensure!(x.rank() <= shape.len(), "{}", message());
    for (from, to) in x.shape().iter().rev().zip(shape.iter().rev()) {
        let (same, repeats) = (from.equals(to), from.equals(1));
        if !(sizes.can_prove(&repeats) || sizes.try_assume_condition(&same) || sizes.try_assume_condition(&repeats)) {
            sizes.require(&(same | repeats), &message)?;
        }
    }
    if x.shape() == shape {
        return Ok(x.clone());
    }
    Ok(Tensor::compute("broadcast", shape, |indices| {
        load_element(x, &BroadcastMap::new(sizes, x.shape(), shape).map_indices(indices))
    }))
}

/// `x` broadcast together with `shape`.
pub fn expand(sizes: &dyn SizeAnalyzer, x: &Tensor, shape: &[Index]) -> Result<Tensor> {
    let common = broadcast_shape(sizes, x.shape(), shape)?;
    if x.shape() == common {
        return Ok(x.clone());
    }
    Ok(Tensor::compute("expand", &common, |indices| {
        load_element(x, &BroadcastMap::new(sizes, x.shape(), &common).map_indices(indices))
    }))
}

/// Reshapes `vector`, which has one entry per index of `axis`, to broadcast with `x`.
pub fn expand_along_axis(
    sizes: &dyn SizeAnalyzer,
    role: &str,
    vector: &Tensor,
    x: &Tensor,
    axis: i64,
) -> Result<Tensor> {
    let axis = shape::normalize_axis(axis, x.rank())?;
    shape::require_shape(sizes, role, vector, &x.shape()[axis..=axis])?;
    let shape = shape::replace_axis(&vec![Index::ONE; x.rank() - axis], 0, &x.shape()[axis]);
    Ok(Tensor::compute(role, &shape, |indices| vector.at(&indices[..1])))
}
