//! Whole networks of tensor expressions, compiled as models are.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tilery_graph::Graph;
use tilery_ir::Index;
use tilery_ir::te::{Source, Tensor, create_func, sort_topologically};
use tilery_runtime::signature::{Declaration, Dimension, Signature};
use tilery_runtime::{Error, Result};

use crate::pipeline::{self, Phases, Strategy};
use crate::{Model, Options, background};

/// The model from `inputs`, which are placeholders, to the named `outputs`: fused, laid out and with its constants packed.
pub fn compile_tensors(inputs: &[Tensor], outputs: &[(&str, Tensor)], options: &Options) -> Result<Model> {
    let (inputs, target) = (inputs.to_vec(), options.resolve_target()?);
    let signature = Signature {
        inputs: build_declarations(inputs.iter().map(|input| (input.name(), input)))?,
        outputs: build_declarations(outputs.iter().map(|(name, output)| (*name, output)))?,
        ..Signature::default()
    };
    let tensors: Vec<Tensor> = outputs.iter().map(|(_, output)| output.clone()).collect();
    let (threads, device) = (target.threads, options.select_device(&target));
    let program = background::run_on_compiler_pool(None, move |cancellation| {
        check_network(&inputs, &tensors)?;
        let mut graph = Graph::from_tensors(&inputs, &tensors);
        graph
            .outputs
            .iter_mut()
            .zip(&signature.outputs)
            .for_each(|(output, named)| output.name.clone_from(&named.name));
        let (unpacked, _) = pipeline::compile_graph(
            graph,
            signature,
            &target,
            Strategy::Optimized(Arc::default()),
            cancellation,
            Phases::start_timer(),
        )?;
        unpacked.pack_weights(&|_| (), cancellation)
    })?;
    Model::on_device(program, device, Some(threads))
}

fn build_declarations<'a>(tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Result<Vec<Declaration>> {
    let dimension = |extent: &Index| match extent.as_const() {
        Some(extent) => Dimension::Fixed(extent.max(0) as usize),
        None => Dimension::Named(extent.to_string()),
    };
    let mut names = FxHashSet::default();
    let declare = |(name, tensor): (&'a str, &Tensor)| {
        if !names.insert(name) {
            return Err(Error::new_invalid_argument(format!("two inputs or two outputs are called {name:?}"))
                .with_help("give them distinct names"));
        }
        let kind = tilery_graph::Value::from(tensor.clone()).get_type();
        Ok(Declaration { name: name.into(), kind, shape: Some(tensor.shape().iter().map(dimension).collect()) })
    };
    tensors.map(declare).collect()
}

/// The planner trusts its graph, so a user's tensor expressions are verified first.
fn check_network(inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
    if let Some(computed) = inputs.iter().find(|input| !matches!(input.source(), Source::Placeholder)) {
        return Err(Error::new_invalid_argument(format!("the input {} is not a placeholder", computed.name())));
    }
    let constants =
        sort_topologically(outputs, |_| false).into_iter().filter(|x| matches!(x.source(), Source::Constant(_)));
    let given: Vec<Tensor> = inputs.iter().cloned().chain(constants).collect();
    let func = create_func("network", &given, outputs)
        .map_err(|unlisted| Error::new_invalid_argument(unlisted.to_string()))?;
    let input_sizes: Vec<_> = inputs.iter().flat_map(|input| input.shape()).filter_map(Index::as_var).collect();
    match func.sizes.iter().find(|size| !input_sizes.contains(size)) {
        Some(size) => Err(Error::new_invalid_argument(format!("no input has size {size:?} as one of its extents"))),
        None => super::check_func(&func),
    }
}
