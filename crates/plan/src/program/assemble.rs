//! Emits the blocks of a plan as program steps.

use rustc_hash::{FxHashMap, FxHashSet};
use tilery_graph::{self as graph, Graph, HostStep, Value};
use tilery_ir::Index;
use tilery_ir::te::{Source, Tensor};
use tilery_runtime::program::{
    Action, Binding, Block, ExtentPattern, Launch, Operation, OutputAllocation, Requirement, Segment, SizeOp, Step,
    StorageLocation, TensorDefinition, ValueId, ValuePattern,
};
use tilery_runtime::{Error, Result};

use super::memory::ArenaPlan;
use super::sizes::SizeTableBuilder;
use super::weights::WeightLayout;
use super::{BlockPlan, CompiledLaunch, Plan, SegmentPlan, iter_segment_results};
use crate::Kernel;

/// The maximum number of a fused kernel's nodes that an error message lists.
const MAX_LISTED_ORIGINS: usize = 6;

pub struct Assembler<'p> {
    plan: &'p Plan,
    compiled: &'p [CompiledLaunch],
    precomputed_tensors: FxHashSet<&'p Tensor>,
    pub sizes: SizeTableBuilder,
    pub weights: WeightLayout,
    pub launches: Vec<Launch>,
    pub blocks: Vec<Block>,
    pub value_count: u32,
}

/// The state of the block being emitted.
#[derive(Default)]
struct BlockScope {
    steps: Vec<Step>,
    values: FxHashMap<Value, ValueId>,
    /// The index of the last step that defines or reads each value.
    last_step: FxHashMap<ValueId, usize>,
    /// The tensors that are live after the segment that computes them, each with its model output index, if any.
    escaping: FxHashMap<Tensor, Option<u32>>,
}

impl BlockScope {
    /// Records that the next step defines or reads `id`.
    fn record_use(&mut self, id: ValueId) -> ValueId {
        self.last_step.insert(id, self.steps.len());
        id
    }

    fn read_value(&mut self, value: &Value) -> Option<ValueId> {
        self.values.get(value).copied().map(|id| self.record_use(id))
    }
}

impl<'p> Assembler<'p> {
    pub fn new(plan: &'p Plan, compiled: &'p [CompiledLaunch]) -> Assembler<'p> {
        Assembler {
            plan,
            compiled,
            precomputed_tensors: plan.constants.iter().flat_map(|kernel| &kernel.outputs).collect(),
            sizes: SizeTableBuilder::default(),
            weights: WeightLayout::default(),
            launches: Vec::new(),
            blocks: Vec::new(),
            value_count: 0,
        }
    }

    /// Returns the index of the new block.
    pub fn emit_block(&mut self, graph: &Graph, plan: &BlockPlan, is_main: bool) -> Result<u32> {
        let checkpoint = self.sizes.create_checkpoint();
        let mut scope =
            BlockScope { escaping: self.find_escaping_tensors(graph, plan, is_main), ..BlockScope::default() };
        let named = graph.inputs.iter().map(|input| (format!("input {:?}", input.name), &input.value));
        let parameters = self.build_binding(&mut scope, named.collect())?;
        for assumption in &graph.assumptions {
            let condition = self.sizes.lower_condition(&assumption.cond)?;
            let message = assumption.message.clone();
            self.push_step(&mut scope, Action::Require { condition, kind: Requirement::Assumed, message });
        }
        let mut results = Vec::new();
        for (index, (segment, required_values)) in plan.0.iter().zip(iter_segment_results(graph)).enumerate() {
            self.emit_segment(&mut scope, segment)?;
            let values = self.materialize_values(&mut scope, &required_values, &segment.stored_roots)?;
            match graph.steps.get(index) {
                Some(step) => self.emit_host_step(&mut scope, step, values, &segment.subgraphs)?,
                None => results = values,
            }
        }
        let mut last_uses: Vec<(ValueId, usize)> = scope.last_step.into_iter().collect();
        last_uses.sort_by_key(|(id, _)| id.0);
        for (id, index) in last_uses {
            // The block's results are read after its last step.
            scope.steps.get_mut(index).into_iter().for_each(|step| step.last_uses.push(id));
        }
        self.sizes.restore_checkpoint(checkpoint);
        self.blocks.push(Block { parameters, steps: scope.steps, results });
        Ok(self.blocks.len() as u32 - 1)
    }

    fn find_escaping_tensors(&self, graph: &Graph, plan: &BlockPlan, is_main: bool) -> FxHashMap<Tensor, Option<u32>> {
        let mut escaping = FxHashMap::default();
        for segment in &plan.0 {
            let kernels = &self.plan.launches[segment.launches.clone()];
            let produced: FxHashSet<&Tensor> = kernels.iter().flat_map(|kernel| &kernel.outputs).collect();
            let live_in = kernels.iter().flat_map(|kernel| &kernel.inputs).filter(|input| !produced.contains(input));
            escaping.extend(live_in.chain(&segment.stored_roots).map(|tensor| (tensor.clone(), None)));
        }
        if let (true, Some(last)) = (is_main, plan.0.last()) {
            let output_indices = (0..).zip(&graph.outputs).filter(|(_, output)| output.value.as_tensor().is_some());
            escaping.extend(last.stored_roots.iter().cloned().zip(output_indices.map(|(index, _)| Some(index))));
        }
        escaping
    }

    fn push_step(&mut self, scope: &mut BlockScope, action: Action) {
        scope.steps.push(Step { size_instructions: self.sizes.take_instructions(), action, last_uses: Vec::new() });
    }

    fn define_value(&mut self, scope: &mut BlockScope, value: Value) -> ValueId {
        let id = ValueId(self.value_count);
        self.value_count += 1;
        scope.values.insert(value, id);
        scope.record_use(id)
    }

    fn define_tensor(&mut self, scope: &mut BlockScope, tensor: &Tensor) -> Result<TensorDefinition> {
        let shape = self.sizes.lower_shape(tensor.shape())?;
        Ok(TensorDefinition { value: self.define_value(scope, tensor.clone().into()), dtype: tensor.dtype(), shape })
    }

    fn build_binding(&mut self, scope: &mut BlockScope, values: Vec<(String, &Value)>) -> Result<Binding> {
        fn get_shape(value: &Value) -> &[Index] {
            value.as_tensor().map_or(&[], |tensor| tensor.shape())
        }
        // An extent may depend on a size that only a later extent binds.
        let mut bind_extent = |extent: &Index| {
            let unbound = extent.as_var().filter(|symbol| symbol.is_size() && !self.sizes.is_bound(symbol))?;
            Some(ExtentPattern::Binds(self.sizes.bind_symbol(unbound)))
        };
        let binders: Vec<Vec<_>> =
            values.iter().map(|(_, x)| get_shape(x).iter().map(&mut bind_extent).collect()).collect();
        let mut patterns = Vec::new();
        for ((name, value), binders) in values.into_iter().zip(binders) {
            let extent = |(binder, extent): (Option<ExtentPattern>, &Index)| {
                binder.map_or_else(|| self.sizes.lower_index(extent).map(ExtentPattern::Equals), Ok)
            };
            let extents = binders.into_iter().zip(get_shape(value)).map(extent).collect::<Result<_>>()?;
            let expected = match value {
                Value::Tensor(tensor) => format!("{}{:?}", tensor.dtype(), tensor.shape()),
                Value::Container(container) => container.kind.to_string(),
            };
            let id = self.define_value(scope, value.clone());
            patterns.push(ValuePattern { value: id, value_type: value.get_type(), extents, name, expected });
        }
        Ok(Binding { patterns, size_instructions: self.sizes.take_instructions() })
    }

    /// Returns the storage location of a tensor defined before the current segment.
    fn get_storage_location(&mut self, scope: &mut BlockScope, tensor: &Tensor) -> Result<StorageLocation> {
        if matches!(tensor.source(), Source::Constant(_)) || self.precomputed_tensors.contains(tensor) {
            return self.weights.allocate_weight(tensor).map(StorageLocation::Weights);
        }
        let id = scope.read_value(&tensor.clone().into());
        id.map(StorageLocation::Value)
            .ok_or_else(|| Error::new_internal(format!("{tensor:?} is read before it has a value")))
    }

    fn emit_segment(&mut self, scope: &mut BlockScope, plan: &SegmentPlan) -> Result<()> {
        let kernels = &self.plan.launches[plan.launches.clone()];
        if kernels.is_empty() {
            return Ok(());
        }
        let mut last_launch = FxHashMap::default();
        for (launch_index, kernel) in kernels.iter().enumerate() {
            last_launch.extend(kernel.inputs.iter().chain(&kernel.outputs).map(|tensor| (tensor, launch_index)));
        }
        let (mut arena, mut slots, mut workspaces) = (ArenaPlan::default(), FxHashMap::default(), Vec::new());
        let (mut output_allocations, mut output_locations) = (Vec::new(), FxHashMap::default());
        let mut scratch_bytes = self.sizes.intern_constant(0);
        for (launch_index, (kernel, compiled)) in kernels.iter().zip(&self.compiled[plan.launches.clone()]).enumerate()
        {
            for tensor in &kernel.outputs {
                if let Some(&output_index) = scope.escaping.get(tensor) {
                    output_locations.insert(tensor, StorageLocation::OutputAllocation(output_allocations.len() as u32));
                    output_allocations
                        .push(OutputAllocation { tensor: self.define_tensor(scope, tensor)?, output_index });
                } else {
                    let estimate = tensor.count_elements() * tensor.dtype().byte_width();
                    slots.insert(tensor, arena.allocate_slot(self.sizes.lower_byte_count(tensor)?, &estimate));
                }
            }
            let workspace = match compiled.workspace_bytes.is_const(0) {
                true => None,
                false => Some(
                    arena.allocate_slot(self.sizes.lower_index(&compiled.workspace_bytes)?, &compiled.workspace_bytes),
                ),
            };
            workspaces.push(workspace);
            workspace.into_iter().for_each(|slot| arena.free_slot(slot));
            for tensor in kernel.inputs.iter().chain(&kernel.outputs) {
                if last_launch.get(tensor) == Some(&launch_index) {
                    last_launch.remove(tensor);
                    slots.get(tensor).into_iter().for_each(|&slot| arena.free_slot(slot));
                }
            }
            let scratch = self.sizes.lower_index(&compiled.scratch_bytes)?;
            scratch_bytes = self.sizes.emit_op(SizeOp::Max, scratch_bytes, scratch);
        }

        let (spans, arena_bytes) = arena.compute_layout(&mut self.sizes);
        for ((kernel, compiled), workspace) in kernels.iter().zip(&self.compiled[plan.launches.clone()]).zip(workspaces)
        {
            let location = |tensor: &Tensor| match (slots.get(&tensor), output_locations.get(&tensor)) {
                (Some(slot), _) => Ok(StorageLocation::Arena(
                    spans[slot.0].compute_centered_offset(self.sizes.lower_byte_count(tensor)?, &mut self.sizes),
                )),
                (None, Some(location)) => Ok(location.clone()),
                (None, None) => self.get_storage_location(scope, tensor),
            };
            let mut launch = Launch {
                kernel: compiled.kernel as u32,
                buffers: kernel.inputs.iter().chain(&kernel.outputs).map(location).collect::<Result<_>>()?,
                sizes: kernel
                    .func
                    .sizes
                    .iter()
                    .map(|symbol| self.sizes.lookup_symbol(symbol))
                    .collect::<Result<_>>()?,
                workspace: workspace.map_or(arena_bytes, |slot| spans[slot.0].start),
                origin: if compiled.has_runtime_checks { format_origins(kernel) } else { String::new() },
            };
            for count in &compiled.launch_counts {
                launch.sizes.push(self.sizes.lower_index(count)?);
            }
            self.launches.push(launch);
        }
        self.push_step(
            scope,
            Action::Kernels(Segment {
                output_allocations,
                launches: plan.launches.clone(),
                arena_bytes,
                scratch_bytes,
            }),
        );
        Ok(())
    }

    /// Puts `required_values` in the value table for the next step. `stored` holds the storage of the tensors among
    /// them.
    fn materialize_values(
        &mut self,
        scope: &mut BlockScope,
        required_values: &[&Value],
        stored: &[Tensor],
    ) -> Result<Vec<ValueId>> {
        for (tensor, stored) in required_values.iter().filter_map(|value| value.as_tensor()).zip(stored) {
            if !scope.values.contains_key(&tensor.clone().into()) {
                let source = self.get_storage_location(scope, stored)?;
                let tensor = self.define_tensor(scope, tensor)?;
                self.push_step(scope, Action::View { source, tensor });
            }
        }
        let make_undefined_error = |value| Error::new_internal(format!("{value:?} is read before it has a value"));
        required_values.iter().map(|value| scope.read_value(value).ok_or_else(|| make_undefined_error(value))).collect()
    }

    fn emit_host_step(
        &mut self,
        scope: &mut BlockScope,
        step: &HostStep,
        inputs: Vec<ValueId>,
        plans: &[BlockPlan],
    ) -> Result<()> {
        let operation = match &step.action {
            graph::Action::Require { cond, message, is_speculation } => {
                let condition = self.sizes.lower_condition(cond)?;
                let kind = if *is_speculation { Requirement::Speculated } else { Requirement::Mandatory };
                self.push_step(
                    scope,
                    Action::Require { condition, kind, message: format!("{}: {message}", step.origin) },
                );
                return Ok(());
            }
            graph::Action::ReadSizes(symbols) => {
                Operation::ReadSizes(symbols.iter().map(|x| self.sizes.bind_symbol(x)).collect())
            }
            graph::Action::Host(op) => Operation::Host(op.clone()),
            graph::Action::If { then, otherwise } => Operation::If {
                then: self.emit_block(then, &plans[0], false)?,
                otherwise: self.emit_block(otherwise, &plans[1], false)?,
            },
            graph::Action::Loop { body, carried } => {
                let body = self.emit_block(body, &plans[0], false)?;
                let mut empty_scan_outputs = Vec::new();
                for scan_output in step.outputs[*carried..].iter().filter_map(Value::as_tensor) {
                    let zero_unbound_sizes =
                        |x: &Index| x.substitute(&|size| (!self.sizes.is_bound(size)).then_some(Index::ZERO));
                    let shape: Vec<Index> = [Index::ZERO]
                        .into_iter()
                        .chain(scan_output.shape()[1..].iter().map(zero_unbound_sizes))
                        .collect();
                    empty_scan_outputs.push((scan_output.dtype(), self.sizes.lower_shape(&shape)?));
                }
                Operation::Loop { body, carried_count: *carried, empty_scan_outputs }
            }
        };
        let size_instructions = self.sizes.take_instructions();
        let results = step.outputs.iter().enumerate().map(|(index, value)| (format!("result {index}"), value));
        let results = self.build_binding(scope, results.collect())?;
        let action = Action::Node { origin: step.origin.to_string(), operation, inputs, results };
        scope.steps.push(Step { size_instructions, action, last_uses: Vec::new() });
        Ok(())
    }
}

fn format_origins(kernel: &Kernel) -> String {
    match &kernel.origins[..] {
        [] => kernel.func.name.clone(),
        [only] => only.to_string(),
        all if all.len() <= MAX_LISTED_ORIGINS => format!("one of {}", all.join(", ")),
        all => format!("one of {} and {} more", all[..MAX_LISTED_ORIGINS].join(", "), all.len() - MAX_LISTED_ORIGINS),
    }
}
