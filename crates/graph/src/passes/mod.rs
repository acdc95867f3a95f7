//! Rewrites of a whole graph. They match expressions and never operator names, so they serve every front end.

mod gemm_dispatch;
mod half_precision;
mod kv_cache;
mod qdq;

pub use gemm_dispatch::dispatch_dynamic_gemms;
pub use half_precision::{HalfStorage, round_to_dtype, widen_half_intermediates};
pub use kv_cache::append_kv_caches_in_place;
pub use qdq::fuse_qdq_contractions;
use rustc_hash::{FxHashMap, FxHashSet};
use tilery_ir::te::{Tensor, sort_topologically};

use crate::{Action, Graph, HostStep, Value};

/// Applies `pass` to each branch and loop body of `graph` at every depth, and then to `graph`.
fn apply_to_all_graphs(graph: &mut Graph, pass: impl Fn(&mut Graph) + Copy) {
    for step in &mut graph.steps {
        match &mut step.action {
            Action::If { then, otherwise } => [then, otherwise].into_iter().for_each(|x| apply_to_all_graphs(x, pass)),
            Action::Loop { body, .. } => apply_to_all_graphs(body, pass),
            Action::ReadSizes(_) | Action::Require { .. } | Action::Host(_) => {}
        }
    }
    pass(graph);
}

/// Replaces each tensor for which `rule` returns another, producers first, and redirects its consumers.
///
/// `rule` gets the original tensor, that tensor with its inputs redirected, and the host steps that run before the first
/// use of it, to which it may append.
fn rewrite_tensors(graph: &mut Graph, mut rule: impl FnMut(&Tensor, &Tensor, &mut Vec<HostStep>) -> Option<Tensor>) {
    let (mut visited, mut replacements) = (FxHashSet::default(), FxHashMap::default());
    let mut rewrite_value = |value: &mut Value, steps: &mut Vec<HostStep>| {
        let Value::Tensor(root) = value else { return };
        for original in sort_topologically(std::slice::from_ref(root), |tensor| visited.contains(tensor)) {
            if visited.insert(original.clone()) {
                let redirected = redirect_inputs(&original, &replacements);
                let replacement = rule(&original, &redirected, steps).unwrap_or(redirected);
                replacements.extend((replacement != original).then_some((original, replacement)));
            }
        }
        if let Some(replacement) = replacements.get(root) {
            root.clone_from(replacement);
        }
    };
    for mut step in std::mem::take(&mut graph.steps) {
        step.inputs.iter_mut().for_each(|input| rewrite_value(input, &mut graph.steps));
        graph.steps.push(step);
    }
    graph.outputs.iter_mut().for_each(|output| rewrite_value(&mut output.value, &mut graph.steps));
}

fn redirect_inputs(tensor: &Tensor, replacements: &FxHashMap<Tensor, Tensor>) -> Tensor {
    if replacements.is_empty() {
        return tensor.clone();
    }
    tensor.map_exprs(&mut |expr| {
        expr.map_loads(&mut |buffer, indices| Some(replacements.get(&Tensor::from_buffer(buffer))?.at(indices)))
    })
}

/// `tensor`, attributed to the model's nodes that `source` is.
fn inherit_origins(tensor: Tensor, source: &Tensor) -> Tensor {
    tensor.set_origins(source.origins().to_vec());
    tensor
}
