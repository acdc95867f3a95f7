//! Inlines an elementwise stage into its consumers wherever storing it would cost more than it saves.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tilery_ir::te::{Compute, Source, Tensor};
use tilery_ir::{Constraints, Expr, ExprKind};
use tilery_rules::cost::graph::{
    MAX_CONSTANT_EXPANSION, MAX_EXPRESSION_NODES, MAX_INDEX_COMPLEXITY, MAX_PIECEWISE_LOADS, MAX_RECOMPUTATION_FACTOR,
    MAX_RECOMPUTED_LOADS, MAX_RECOMPUTED_OPERATIONS, MIN_CONSTANT_SOURCE_ELEMENTS,
};
use tilery_rules::cost::{count_operations, estimate_element_count};
use tilery_rules::{is_contraction, is_reduction};

use super::{find_consumers, list_stages, merge_origins, replace_inputs};

/// A stage that is stored, with the producers that have been inlined into it so far.
struct StoredStage {
    source: Tensor,
    body: Expr,
    constraints: Constraints,
    origins: Vec<Arc<str>>,
}

pub fn inline_stages(roots: &[Tensor]) -> Vec<Tensor> {
    let stages = list_stages(roots);
    let epilogues = find_epilogues(&stages, roots);
    let mut must_store: FxHashSet<Tensor> = roots.iter().cloned().collect();
    let (mut stored, mut remaining) = (Vec::<StoredStage>::new(), Vec::new());
    // For each tensor, the indices in `stored` of the stages that load it.
    let mut consumer_indices: FxHashMap<Tensor, Vec<usize>> = FxHashMap::default();
    // Consumers come first, so that branches which rejoin, as in GELU, are one expression when their input is decided.
    for stage in stages.iter().rev() {
        let mut indices = consumer_indices.remove(stage).unwrap_or_default();
        indices.sort_unstable();
        indices.dedup();
        let Some(compute) = stage.as_compute() else {
            must_store.extend(stage.inputs());
            remaining.push((stage, None));
            continue;
        };
        let consumers: Vec<&StoredStage> = indices.iter().map(|index| &stored[*index]).collect();
        let should_inline = compute.reduction.is_none()
            && (is_view(&compute.body)
                || !must_store.contains(stage) && is_profitable(stage, compute, &consumers, epilogues.contains(stage)));
        let bodies: Option<Vec<Expr>> =
            consumers.iter().map(|consumer| should_inline.then(|| consumer.inline_producer(stage))?).collect();
        if bodies.is_none() {
            indices.clear();
        }
        let is_stored = bodies.is_none() || must_store.contains(stage);
        for (index, body) in indices.iter().zip(bodies.into_iter().flatten()) {
            stored[*index].body = body;
            stored[*index].origins = merge_origins([stage.origins(), &stored[*index].origins]);
        }
        if is_stored {
            indices.push(stored.len());
            remaining.push((stage, Some(stored.len())));
            let (constraints, origins) = (stage.build_constraints(), stage.origins().to_vec());
            let body = compute.body.simplify(&constraints);
            stored.push(StoredStage { source: stage.clone(), body, constraints, origins });
        }
        stage.inputs().into_iter().for_each(|input| consumer_indices.entry(input).or_default().extend(&indices));
    }

    let mut replacements = FxHashMap::default();
    for (stage, index) in remaining.into_iter().rev() {
        let inlined = index.map_or(stage.clone(), |index| stored[index].to_tensor());
        replacements.insert(stage.clone(), replace_inputs(&inlined, &replacements));
    }
    roots.iter().map(|root| replacements.get(root).unwrap_or(root).clone()).collect()
}

impl StoredStage {
    /// The body with `producer` inlined, unless that is too large.
    fn inline_producer(&self, producer: &Tensor) -> Option<Expr> {
        let body = self.body.map_loads(&mut |buffer, indices| {
            (*buffer == **producer)
                .then(|| producer.inline_element(indices))?
                .map(|value| value.simplify(&self.constraints))
        });
        let (mut node_count, mut max_complexity) = (0, 0);
        body.walk(&mut |_| node_count += 1);
        body.for_each_index(&mut |index| max_complexity = max_complexity.max(index.count_atoms()));
        (node_count <= MAX_EXPRESSION_NODES && max_complexity <= MAX_INDEX_COMPLEXITY).then_some(body)
    }

    fn to_tensor(&self) -> Tensor {
        let Some(compute) = self.source.as_compute() else { return self.source.clone() };
        let source = Source::Compute(Compute { body: self.body.clone(), ..compute.clone() });
        let stage = Tensor::new(self.source.name(), self.source.dtype(), self.source.shape().to_vec(), source);
        stage.set_origins(self.origins.clone());
        stage
    }

    fn estimate_iteration_count(&self) -> f64 {
        let reduction = self.source.as_compute().and_then(|compute| compute.reduction.as_ref());
        let reduction_extents = reduction.iter().flat_map(|reduction| &reduction.axes).map(|axis| &axis.extent);
        estimate_element_count(self.source.shape().iter().chain(reduction_extents))
    }
}

/// Whether `body` only moves data, or computes it from its indices with at most one operation.
fn is_view(body: &Expr) -> bool {
    body.as_load().is_some() || body.collect_loads().is_empty() && count_operations(body) <= 1.0
}

/// Whether `body` only selects, by its indices, among loads and constants: padding and concatenation.
fn is_piecewise(body: &Expr) -> bool {
    match body.kind() {
        ExprKind::IfThenElse([cond, a, b]) => cond.as_cond().is_some() && is_piecewise(a) && is_piecewise(b),
        _ => body.iter_operands().next().is_none(),
    }
}

fn is_profitable(stage: &Tensor, compute: &Compute, consumers: &[&StoredStage], is_epilogue: bool) -> bool {
    let element_count = estimate_element_count(stage.shape());
    let input_sizes = compute.body.collect_loads().into_iter().map(|(input, _)| estimate_element_count(input.shape()));
    let is_cheap = || count_operations(&compute.body) <= MAX_RECOMPUTED_OPERATIONS;
    if stage.is_constant() && consumers.iter().any(|consumer| !consumer.source.is_constant()) {
        // A stored constant costs nothing at run time, unless it is far larger than its source.
        let source_size = input_sizes.sum::<f64>().max(MIN_CONSTANT_SOURCE_ELEMENTS);
        return element_count > MAX_CONSTANT_EXPANSION * source_size && is_cheap();
    }
    let count_loads =
        |x: &&StoredStage| x.body.collect_loads().iter().filter(|(buffer, _)| **buffer == **stage).count();
    let load_count: usize = consumers.iter().map(count_loads).sum();
    if is_piecewise(&compute.body) {
        return load_count <= MAX_PIECEWISE_LOADS && !consumers.iter().any(|x| is_contraction(&x.to_tensor()));
    }
    let recomputation_factor =
        consumers.iter().map(|consumer| consumer.estimate_iteration_count() / element_count).fold(0.0, f64::max);
    let is_recomputable = input_sizes.filter(|size| *size >= element_count).count() <= 1 && is_cheap() && !is_epilogue;
    load_count == 1 && recomputation_factor <= 1.0
        || is_recomputable && load_count <= MAX_RECOMPUTED_LOADS && recomputation_factor <= MAX_RECOMPUTATION_FACTOR
}

/// The elementwise stages that follow a reduction of their size with no fan-out between. They are free in its kernel.
fn find_epilogues(stages: &[Tensor], roots: &[Tensor]) -> FxHashSet<Tensor> {
    let (consumers, mut epilogues) = (find_consumers(stages, roots), FxHashSet::default());
    for stage in stages.iter().filter(|stage| !is_reduction(stage)) {
        let is_fusable = |input: &Tensor| {
            (is_reduction(input) || epilogues.contains(input))
                && consumers[input].len() == 1
                && estimate_element_count(input.shape()) == estimate_element_count(stage.shape())
        };
        if stage.inputs().iter().any(is_fusable) {
            epilogues.insert(stage.clone());
        }
    }
    epilogues
}
