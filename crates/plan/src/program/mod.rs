//! Assembles a graph's partitions into the program that the runtime executes.

mod assemble;
mod memory;
mod sizes;
mod weights;

use std::ops::Range;

use bytes::Bytes;
use tilery_base::Target;
use tilery_base::signature::Signature;
use tilery_graph::{Action, Graph, HostStep, Value};
use tilery_ir::Index;
use tilery_ir::te::Tensor;
use tilery_runtime::{Program, Result, program};
pub use weights::{PrepackContext, PrepackPlan};

use crate::{Kernel, Partition};

/// A graph and its subgraphs, divided into kernels.
pub struct Plan {
    graph: Graph,
    main: BlockPlan,
    /// The kernels of all blocks, in the order of [`Program::launches`].
    pub launches: Vec<Kernel>,
    /// The kernels that prepack the weights, in topological order.
    pub constants: Vec<Kernel>,
}

/// One segment for each host step of a graph, and one for its outputs.
struct BlockPlan(Vec<SegmentPlan>);

struct SegmentPlan {
    launches: Range<usize>,
    /// For each input tensor of the step, the tensor whose storage it aliases.
    stored_roots: Vec<Tensor>,
    subgraphs: Vec<BlockPlan>,
}

/// The code generator's result for one launch. The byte counts are expressions of the launch's sizes.
pub struct CompiledLaunch {
    /// An index into [`Program::kernels`].
    pub kernel: usize,
    pub has_runtime_checks: bool,
    pub workspace_bytes: Index,
    pub scratch_bytes: Index,
    /// The grid sizes and repeat counts that a launch passes after the function's sizes.
    pub launch_counts: Vec<Index>,
}

impl Plan {
    pub fn new(graph: Graph, partition_graph: &dyn Fn(&[Vec<Tensor>]) -> Partition) -> Plan {
        let (mut launches, mut constants) = (Vec::new(), Vec::new());
        let main = BlockPlan::new(&graph, partition_graph, &mut launches, &mut constants);
        Plan { graph, main, launches, constants }
    }

    /// Returns the program without its weights, the prepacking plan, and the source weights that the plan reads.
    ///
    /// Consumes the graph, so that each source weight can be released after its last use.
    pub fn assemble_program(
        self,
        launches: &[CompiledLaunch],
        kernels: Vec<program::Kernel>,
        signature: Signature,
        target: &Target,
    ) -> Result<(Program, PrepackPlan, Vec<Bytes>)> {
        let mut assembler = assemble::Assembler::new(&self, launches);
        assembler.emit_block(&self.graph, &self.main, true)?;
        let input = |input: &tilery_graph::Input| program::Input {
            name: input.name.clone(),
            specialized_value: input.specialized_contents.as_deref().map(Vec::from),
        };
        let program = Program {
            target: target.clone(),
            signature,
            inputs: self.graph.inputs.iter().map(input).collect(),
            kernels,
            launches: assembler.launches,
            blocks: assembler.blocks,
            sizes: assembler.sizes.into_table(),
            value_count: assembler.value_count,
            weights: Default::default(),
        };
        let (prepack_plan, source_weights) = assembler.weights.into_prepack_plan(&self.constants)?;
        Ok((program, prepack_plan, source_weights))
    }
}

impl BlockPlan {
    fn new(
        graph: &Graph,
        partition_graph: &dyn Fn(&[Vec<Tensor>]) -> Partition,
        launches: &mut Vec<Kernel>,
        constants: &mut Vec<Kernel>,
    ) -> BlockPlan {
        let tensors = |values: Vec<&Value>| values.into_iter().filter_map(Value::as_tensor).cloned().collect();
        let roots: Vec<Vec<Tensor>> = iter_segment_results(graph).map(tensors).collect();
        let graph_partition = partition_graph(&roots);
        constants.extend(graph_partition.constants);
        let mut segments = Vec::new();
        for (index, segment) in graph_partition.segments.into_iter().enumerate() {
            let range = launches.len()..launches.len() + segment.kernels.len();
            launches.extend(segment.kernels);
            let subgraphs = graph.steps.get(index).map_or(Vec::new(), get_subgraphs);
            let subgraphs =
                subgraphs.iter().map(|graph| BlockPlan::new(graph, partition_graph, launches, constants)).collect();
            segments.push(SegmentPlan { launches: range, stored_roots: segment.roots, subgraphs });
        }
        BlockPlan(segments)
    }
}

/// Yields the inputs of each host step, and then the graph's outputs.
fn iter_segment_results(graph: &Graph) -> impl Iterator<Item = Vec<&Value>> {
    let outputs = graph.outputs.iter().map(|output| &output.value).collect();
    graph.steps.iter().map(|step| step.inputs.iter().collect()).chain([outputs])
}

fn get_subgraphs(step: &HostStep) -> Vec<&Graph> {
    match &step.action {
        Action::If { then, otherwise } => vec![then, otherwise],
        Action::Loop { body, .. } => vec![body],
        Action::ReadSizes(_) | Action::Require { .. } | Action::Host(_) => Vec::new(),
    }
}
