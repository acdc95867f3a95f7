//! Selects an algorithm and a layout for each stage in topological order, so that each follows from those before it.

use rustc_hash::FxHashMap;
use tilery_base::Target;
use tilery_ir::Index;
use tilery_ir::te::Tensor;
use tilery_rules::{is_reduction, lower_stage};

use super::{StageKnobs, find_consumers, is_stage, list_stages, merge_origins, squeeze_shape, unsqueeze_indices};

/// What may replace a root. It always has the root's elements in the root's order.
#[derive(Clone, Copy, PartialEq)]
pub enum RootLayout {
    AnyShape,
    /// A stage of its own, whose axes are the root's but for those of extent one. On a GPU, some may be fused.
    SameAxes,
}

pub fn lower_stages(roots: &[Tensor], root_layout: RootLayout, target: &Target, get_knobs: StageKnobs) -> Vec<Tensor> {
    let stages = list_stages(roots);
    let consumers = find_consumers(&stages, roots);
    // For each stage, one of the same shape that only loads what is stored.
    let mut views: FxHashMap<Tensor, Tensor> = FxHashMap::default();
    for source in &stages {
        let constraints = source.build_constraints();
        let mut load_stored = |input: &_, indices: &[Index]| {
            Some(views.get(&Tensor::from_buffer(input))?.inline_element(indices)?.simplify(&constraints))
        };
        let stage = source.map_exprs(&mut |expr| expr.map_loads(&mut load_stored));
        let is_view = stage.as_compute().is_some_and(|x| x.reduction.is_none() && x.body.as_load().is_some());
        if is_view && consumers[source].iter().all(|consumer| consumer.as_compute().is_none() || consumer == source) {
            views.insert(source.clone(), stage);
            continue;
        }
        // A reduction inlines an elementwise producer as its prologue. An elementwise stage becomes the epilogue of a
        // reduction, unless only the reduction runs at compile time.
        let is_fusable = |input: &&Tensor| {
            let is_prologue = is_reduction(source) && !is_reduction(input);
            let is_epilogue =
                !is_reduction(source) && is_reduction(input) && input.is_constant() == source.is_constant();
            views.contains_key(*input) && consumers[*input].len() == 1 && (is_prologue || is_epilogue)
        };
        let fusable: Vec<Tensor> = source.inputs().iter().filter(is_fusable).flat_map(|x| views[x].inputs()).collect();
        let lowered = lower_stage(&stage, &fusable, target, &get_knobs(source));
        let inlined = fusable.iter().filter(|x| !is_reduction(source) && !lowered.stored.inputs().contains(x));
        lowered.stored.set_origins(merge_origins(inlined.map(Tensor::origins).chain([source.origins()])));
        views.insert(source.clone(), lowered.view);
    }

    let mut outputs: Vec<Tensor> = Vec::new();
    for root in roots {
        let view = views.get(root).cloned().unwrap_or_else(|| Tensor::compute("view", root.shape(), |i| root.at(i)));
        let can_replace_root = |stored: &Tensor| {
            let has_same_axes = squeeze_shape(stored) == squeeze_shape(root) || target.as_gpu().is_some();
            root_layout == RootLayout::AnyShape || is_stage(stored) && has_same_axes && !outputs.contains(stored)
        };
        let output = find_aliased_tensor(&view).filter(can_replace_root).unwrap_or_else(|| copy_view(&view, root));
        outputs.push(output);
    }
    outputs
}

/// The tensor that `view` loads, if it loads all of it in order.
fn find_aliased_tensor(view: &Tensor) -> Option<Tensor> {
    let compute = view.as_compute()?;
    let (stored, stored_indices) = compute.body.as_load()?;
    let view_indices: Vec<Index> = compute.axes.iter().map(Index::from).collect();
    let distance = Index::flatten(stored_indices, stored.shape()) - Index::flatten(&view_indices, view.shape());
    (view.build_constraints().simplify_index(&distance).is_const(0) && stored.count_elements() == view.count_elements())
        .then(|| Tensor::from_buffer(stored))
}

fn copy_view(view: &Tensor, root: &Tensor) -> Tensor {
    let copy = Tensor::compute("copy", &squeeze_shape(view), |indices| {
        view.inline_element(&unsqueeze_indices(view, indices.iter().cloned())).expect("a view is elementwise")
    });
    copy.set_origins(root.origins().to_vec());
    copy
}
