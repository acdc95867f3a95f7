//! KV caches: an output that is an input with more entries appended along a dynamic dimension.

use rustc_hash::FxHashMap;
use tilery_base::host::HostOp;
use tilery_ir::te::{Source, Tensor};
use tilery_ir::{Constraints, Expr, ExprKind, Index, Var};
use tilery_ops::shape::replace_axis;

use super::{apply_to_all_graphs, inherit_origins, rewrite_tensors};
use crate::{Action, Graph, HostStep, Value};

/// A cache has at least a batch or head axis, a sequence axis and a feature axis.
const MIN_CACHE_RANK: usize = 3;

/// Replaces the concatenation that extends a cache by a host step, which appends in place where there is capacity.
/// Applicable only to kernels whose buffers are in host memory.
pub fn append_kv_caches_in_place(graph: &mut Graph) {
    apply_to_all_graphs(graph, rewrite_cache_outputs);
}

fn rewrite_cache_outputs(graph: &mut Graph) {
    // For each output that extends a cache, the result of the host step that replaces it.
    let create_present = |value: &Value| {
        let concat = value.as_tensor().filter(|tensor| CacheUpdate::from_concat(tensor).is_some())?;
        Some((value.clone(), Value::from(Tensor::placeholder("present", concat.dtype(), concat.shape()))))
    };
    let presents: FxHashMap<Value, Value> = graph.outputs.iter().filter_map(|x| create_present(&x.value)).collect();
    if presents.is_empty() {
        return;
    }
    let original_outputs = graph.outputs.clone();
    rewrite_tensors(graph, |original, concat, steps| {
        let present = presents.get(&original.clone().into())?;
        let CacheUpdate { past, appended, axis } =
            CacheUpdate::from_concat(concat).expect("redirecting inputs changes no index and no placeholder");
        let capacity = Var::size(&format!("capacity{}", steps.len()));
        let storage = Tensor::placeholder("cache", concat.dtype(), &replace_axis(concat.shape(), axis, &capacity));
        steps.push(HostStep {
            origin: concat.origins().first().cloned().unwrap_or_else(|| concat.name().into()),
            action: Action::Host(HostOp::Append { axis }),
            inputs: vec![past.into(), appended.into()],
            outputs: vec![present.clone(), storage.clone().into()],
        });
        // Kernels take dense tensors, so they read the used prefix of the whole storage.
        Some(inherit_origins(Tensor::compute("filled", concat.shape(), |indices| storage.at(indices)), concat))
    });
    for (output, original) in graph.outputs.iter_mut().zip(original_outputs) {
        if let Some(present) = presents.get(&original.value) {
            output.value = present.clone();
        }
    }
}

struct CacheUpdate {
    past: Tensor,
    appended: Tensor,
    axis: usize,
}

impl CacheUpdate {
    /// `None` unless `concat` is all of a placeholder followed by other values along a dynamic dimension.
    fn from_concat(concat: &Tensor) -> Option<CacheUpdate> {
        let compute = concat.as_compute().filter(|x| x.reduction.is_none() && concat.rank() >= MIN_CACHE_RANK)?;
        let ExprKind::IfThenElse([cond, past_element, appended_element]) = compute.body.kind() else { return None };
        let indices: Vec<Index> = compute.axes.iter().map(Index::from).collect();
        let past = Tensor::from_buffer(past_element.as_load().filter(|(_, past_indices)| *past_indices == indices)?.0);
        let is_sequence_axis = |&axis: &usize| {
            let past_length = &past.shape()[axis];
            past_length.as_const().is_none()
                && *cond == Expr::from(indices[axis].less_than(past_length))
                && replace_axis(concat.shape(), axis, past_length) == past.shape()
        };
        let axis = (0..past.rank()).find(is_sequence_axis).filter(|_| matches!(past.source(), Source::Placeholder))?;
        let past_length = &past.shape()[axis];
        let shape = replace_axis(past.shape(), axis, &concat.shape()[axis] - past_length);
        let appended = match appended_element.as_load() {
            Some((source, source_indices))
                if source.shape() == shape
                    && source_indices == replace_axis(&indices, axis, &indices[axis] - past_length) =>
            {
                Tensor::from_buffer(source)
            }
            _ if Constraints::default().can_prove(&shape[axis].greater_equal(0)) => {
                let appended = Tensor::compute("appended", &shape, |appended_indices| {
                    let shifted = replace_axis(appended_indices, axis, &appended_indices[axis] + past_length);
                    let bindings: Vec<(Var, Index)> = compute.axes.iter().cloned().zip(shifted).collect();
                    appended_element.with_renamed_binders().substitute(&tilery_ir::tree::build_lookup(&bindings))
                });
                inherit_origins(appended, concat)
            }
            _ => return None,
        };
        Some(CacheUpdate { past, appended, axis })
    }
}
