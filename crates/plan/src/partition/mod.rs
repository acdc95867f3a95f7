//! Divides tensor expressions into kernels.

mod algebra;
mod exactness;
mod function;
mod fusion;
mod inline;
mod layout;
mod tied_weights;

use std::rc::Rc;
use std::sync::Arc;

pub use function::{auto_schedule, auto_schedule_with};
use layout::RootLayout;
use rustc_hash::{FxHashMap, FxHashSet};
use tilery_base::Target;
use tilery_ir::te::{Descriptor, Source, Tensor, create_described_func, sort_topologically};
use tilery_ir::{Buffer, Func, Index};
use tilery_rules::{DescribedFunc, Knobs};

/// Returns the knobs to lower a stage with. It sees the stage before any layout is selected, its inputs' included.
pub type StageKnobs<'a> = &'a dyn Fn(&Tensor) -> Rc<Knobs>;

pub struct Partition {
    /// Kernels that load only constants and each other's outputs, at static sizes. They run once, when compiling.
    pub constants: Vec<Kernel>,
    pub segments: Vec<Segment>,
}

/// The kernels that run, in order, before one host step or before the end.
pub struct Segment {
    pub kernels: Vec<Kernel>,
    /// For each root, a tensor with the same bytes: a placeholder, a constant or some kernel's output.
    pub roots: Vec<Tensor>,
}

pub struct Kernel {
    /// Not yet scheduled. Its parameters are `inputs`, then `outputs`.
    pub func: Func,
    /// One for each statement of `func`.
    pub descriptors: Vec<Descriptor>,
    /// Placeholders, constants, or outputs of earlier kernels.
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// The model's nodes that this computes.
    pub origins: Vec<Arc<str>>,
}

/// Each tensor is computed in the first segment that needs it, and may be loaded by later ones.
pub fn partition_graph(roots_by_segment: &[Vec<Tensor>], target: &Target) -> Partition {
    partition_with_knobs(roots_by_segment, target, &|_| Rc::default())
}

pub fn partition_with_knobs(roots_by_segment: &[Vec<Tensor>], target: &Target, get_knobs: StageKnobs) -> Partition {
    run_passes(roots_by_segment, RootLayout::AnyShape, target, get_knobs)
}

/// One kernel for each stage, as it was written.
pub fn partition_unoptimized(roots_by_segment: &[Vec<Tensor>], _: &Target) -> Partition {
    create_kernels(roots_by_segment.to_vec(), &FxHashSet::default())
}

fn run_passes(
    roots_by_segment: &[Vec<Tensor>],
    root_layout: RootLayout,
    target: &Target,
    get_knobs: StageKnobs,
) -> Partition {
    let inlined = inline::inline_stages(&roots_by_segment.concat());
    let deferred = algebra::defer_softmax_division(&inlined);
    let roots = if deferred == inlined { inlined } else { inline::inline_stages(&deferred) };
    let roots = algebra::fold_scales_into_weights(&roots);
    let roots = layout::lower_stages(&roots, root_layout, target, get_knobs);
    let roots = tied_weights::load_tables_from_panels(&roots);
    let fused_stages = fusion::find_fused_stages(&roots, target);

    let mut remaining = &roots[..];
    let segments = roots_by_segment.iter().map(|old| remaining.split_off(..old.len()).unwrap_or_default().to_vec());
    let mut partition = create_kernels(segments.collect(), &fused_stages);
    for segment in partition.segments.iter_mut().filter(|_| target.as_gpu().is_some()) {
        segment.kernels = fusion::merge_split_kernels(std::mem::take(&mut segment.kernels));
    }
    partition
}

/// One kernel for each stage but those of `fused_stages`, which are computed in the kernel of their consumers.
fn create_kernels(roots_by_segment: Vec<Vec<Tensor>>, fused_stages: &FxHashSet<Tensor>) -> Partition {
    let mut partition = Partition { constants: Vec::new(), segments: Vec::new() };
    let mut visited = FxHashSet::default();
    for roots in roots_by_segment {
        let mut kernels = Vec::new();
        for tensor in sort_topologically(&roots, |tensor| visited.contains(tensor)) {
            if is_stage(&tensor) && visited.insert(tensor.clone()) && !fused_stages.contains(&tensor) {
                let list = if tensor.is_constant() { &mut partition.constants } else { &mut kernels };
                list.push(Kernel::new(vec![tensor], fused_stages));
            }
        }
        partition.segments.push(Segment { kernels, roots });
    }
    partition
}

impl Kernel {
    fn new(outputs: Vec<Tensor>, fused_stages: &FxHashSet<Tensor>) -> Kernel {
        let is_input = |tensor: &Tensor| !outputs.contains(tensor) && !fused_stages.contains(tensor);
        let (inputs, stages): (Vec<Tensor>, Vec<Tensor>) =
            sort_topologically(&outputs, is_input).into_iter().partition(is_input);
        let (func, descriptors) =
            create_described_func(outputs[0].name(), &inputs, &outputs).expect("every input is listed");
        Kernel { func, descriptors, inputs, outputs, origins: merge_origins(stages.iter().map(Tensor::origins)) }
    }

    pub fn as_described_func(&self) -> DescribedFunc<'_> {
        DescribedFunc { func: &self.func, descriptors: &self.descriptors }
    }
}

fn is_stage(tensor: &Tensor) -> bool {
    matches!(tensor.source(), Source::Compute(_) | Source::Update(_) | Source::External(_))
}

/// The stages that `roots` depend on, in topological order.
fn list_stages(roots: &[Tensor]) -> Vec<Tensor> {
    sort_topologically(roots, |_| false).into_iter().filter(is_stage).collect()
}

/// The origins of all `lists`, each once.
fn merge_origins<'a>(lists: impl IntoIterator<Item = &'a [Arc<str>]>) -> Vec<Arc<str>> {
    let mut seen = FxHashSet::default();
    lists.into_iter().flatten().filter(|origin| seen.insert(*origin)).cloned().collect()
}

/// The graph with `rewrite` applied to each stage, whose inputs have been replaced by then. It also gets the old stage.
fn rewrite_stages(roots: &[Tensor], mut rewrite: impl FnMut(Tensor, &Tensor) -> Tensor) -> Vec<Tensor> {
    let mut replacements: FxHashMap<Tensor, Tensor> = FxHashMap::default();
    for old in list_stages(roots) {
        let stage = rewrite(replace_inputs(&old, &replacements), &old);
        replacements.extend((stage != old).then_some((old, stage)));
    }
    roots.iter().map(|root| replacements.get(root).unwrap_or(root).clone()).collect()
}

fn replace_inputs(stage: &Tensor, replacements: &FxHashMap<Tensor, Tensor>) -> Tensor {
    let mut replace_load =
        |input: &Buffer, indices: &[Index]| Some(replacements.get(&Tensor::from_buffer(input))?.at(indices));
    stage.map_exprs(&mut |expr| expr.map_loads(&mut replace_load))
}

/// For each tensor, those of `stages` that load it. A root is also its own consumer, which stands for the caller.
fn find_consumers(stages: &[Tensor], roots: &[Tensor]) -> FxHashMap<Tensor, Vec<Tensor>> {
    let mut consumers: FxHashMap<Tensor, Vec<Tensor>> =
        roots.iter().map(|root| (root.clone(), vec![root.clone()])).collect();
    for stage in stages {
        stage.inputs().into_iter().for_each(|input| consumers.entry(input).or_default().push(stage.clone()));
    }
    consumers
}

/// The shape of `buffer` without its axes of extent one.
fn squeeze_shape(buffer: &Buffer) -> Vec<Index> {
    buffer.shape().iter().filter(|extent| !extent.is_const(1)).cloned().collect()
}

/// `indices`, with a zero inserted for each axis of `buffer` whose extent is one.
fn unsqueeze_indices(buffer: &Buffer, indices: impl IntoIterator<Item = Index>) -> Vec<Index> {
    let mut indices = indices.into_iter();
    let take_index = |extent: &Index| if extent.is_const(1) { None } else { indices.next() };
    buffer.shape().iter().map(take_index).map(Option::unwrap_or_default).collect()
}
