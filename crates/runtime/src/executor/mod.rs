//! Executes a program's steps.

mod arguments;
mod control;
mod gpu;
mod kernels;
mod profile;

use std::ops::{Index, IndexMut};
use std::time::Duration;

use arguments::Destination;
use gpu::GpuExecutor;
use profile::HostProfiler;
pub use profile::HostStepRecord;
use smallvec::SmallVec;

use tilery_base::signature::Type;

use crate::arena::Arena;
use crate::cuda::{self, Session, Stream};
use crate::model::Backend;
use crate::pool::ThreadTeam;
use crate::program::{
    Action, Binding, ExtentPattern, Requirement, Segment, SizeId, SizeInstruction, SizeOp, StorageLocation, ValueId,
    ValuePattern,
};
use crate::tensor::Shape;
use crate::value::Operand;
use crate::{Device, Error, ErrorKind, LaunchRecord, Model, Program, Result, RunOptions, Tensor, Value, host};

/// The resources that are reused across runs.
#[derive(Default)]
pub(crate) struct RunState {
    arena: Arena,
    gpu: cuda::SessionCache,
    sizes: SizeTable,
    fft_plans: host::PlanCache,
    has_parallel_loops: bool,
}

type Values<'v> = SmallVec<Value<'v>, 4>;
type Operands<'v> = SmallVec<Operand<'v>, 4>;

pub(crate) fn run_program<'a>(
    model: &Model,
    state: &mut RunState,
    inputs: &[(&str, Value)],
    options: &mut RunOptions<'a, '_>,
) -> Result<Vec<Value<'a>>> {
    let program = &model.program;
    let main = program.blocks.last().ok_or_else(|| Error::new_internal("the program is empty"))?;
    if state.sizes.0.is_empty() {
        state.sizes.0.clone_from(&program.sizes);
    }
    let placement = arguments::resolve_placement(model.device(), inputs, options)?;
    let gpu = match &model.backend {
        Backend::Cpu(_) => None,
        Backend::Gpu { kernels, weights } => {
            let create_stream =
                if placement.has_device_arguments { Stream::new_after_default_stream } else { Stream::new };
            let has_checks = program.kernels.iter().any(|kernel| !kernel.check_messages.is_empty());
            let status_count = if has_checks { program.launches.len() } else { 0 };
            let session = Session::new(create_stream(weights.get_context())?, &mut state.gpu, status_count)?;
            Some(GpuExecutor::new(session, program, kernels, weights))
        }
    };
    let mut team = ThreadTeam::new(model.threads);
    if state.has_parallel_loops {
        // Acquire workers early, to hide their wake-up latency.
        team.rebalance_workers();
    }
    let mut executor = Executor {
        model,
        team,
        gpu,
        arena: &mut state.arena,
        sizes: &mut state.sizes,
        values: vec![Operand::default(); program.value_count as usize],
        host: host::HostState::new(&mut state.fft_plans),
        destinations: arguments::collect_destinations(&mut options.destinations, &options.device_destinations),
        should_stop: options.should_stop,
        profile: options.profile.as_deref_mut(),
        host_profiler: options.host_profile.as_deref_mut().map(HostProfiler::new),
    };
    let mut results = arguments::order_inputs(program, inputs)
        .and_then(|arguments| executor.bind_values(&main.parameters, arguments, ErrorKind::InvalidArgument))
        .and_then(|()| arguments::check_specialized_inputs(program, main, &executor.values))
        .and_then(|()| executor.run_block(program.blocks.len() - 1))
        .map(|results| results.into_iter().map(Operand::into_value).collect::<Values>());
    if let Some(mut gpu) = executor.gpu.take() {
        let transferred = results.and_then(|results| {
            gpu.transfer_outputs(results, &executor.destinations, placement.output_device != Device::Cpu)
        });
        // A kernel's check failure takes precedence over any later host error.
        results = gpu.check_kernel_status().and(transferred);
    }
    let outputs = results.and_then(|results| arguments::write_outputs(program, results, &mut executor.destinations));
    state.has_parallel_loops |= executor.team.has_workers();
    drop(executor);
    state.arena.end_run();
    state.gpu.end_run();
    arguments::borrow_outputs(outputs?, std::mem::take(&mut options.destinations))
}

/// The state of one run. `'v` is the lifetime of the inputs, the weights and the destinations.
struct Executor<'v, 'r> {
    model: &'v Model,
    team: ThreadTeam,
    gpu: Option<GpuExecutor<'v, 'r>>,
    arena: &'r mut Arena,
    sizes: &'r mut SizeTable,
    values: Vec<Operand<'v>>,
    host: host::HostState<'r>,
    destinations: Vec<Destination<'v>>,
    should_stop: Option<&'r dyn Fn() -> bool>,
    profile: Option<&'r mut Vec<LaunchRecord>>,
    host_profiler: Option<HostProfiler<'r>>,
}

impl<'v> Executor<'v, '_> {
    fn get_value(&self, id: ValueId) -> &Operand<'v> {
        &self.values[id.0 as usize]
    }

    fn set_value(&mut self, id: ValueId, value: Operand<'v>) {
        self.values[id.0 as usize] = value;
    }

    fn check_not_cancelled(&self) -> Result<()> {
        if self.should_stop.is_some_and(|should_stop| should_stop()) { Err(Error::new_cancelled()) } else { Ok(()) }
    }

    /// Runs a block whose parameters are bound, and leaves none of its results in the table.
    fn run_block(&mut self, block_index: usize) -> Result<Operands<'v>> {
        let block = &self.model.program.blocks[block_index];
        for (step_index, step) in block.steps.iter().enumerate() {
            self.sizes.execute_instructions(&step.size_instructions)?;
            let timer = self.host_profiler.as_ref().map(HostProfiler::start_step);
            self.run_action(&step.action, &step.last_uses)?;
            step.last_uses.iter().for_each(|&id| self.set_value(id, Operand::default()));
            if let (Some(profiler), Some(timer)) = (&mut self.host_profiler, timer) {
                profiler.finish_step(timer, block_index, step_index, &step.action);
            }
        }
        let results = block.results.iter().map(|&id| self.get_value(id).clone()).collect();
        block.results.iter().for_each(|&id| self.set_value(id, Operand::default()));
        Ok(results)
    }

    fn run_action(&mut self, action: &Action, last_uses: &[ValueId]) -> Result<()> {
        match action {
            Action::Kernels(segment) => match &self.model.backend {
                Backend::Cpu(code) => self.run_cpu_segment(segment, code),
                Backend::Gpu { .. } => self.run_gpu_segment(segment),
            },
            Action::View { source, tensor } => {
                let shape = self.sizes.resolve_shape(&tensor.shape);
                let view = match source {
                    StorageLocation::Weights(range) => {
                        Tensor::from_bytes(tensor.dtype, &shape, &self.model.program.weights[range.clone()])
                    }
                    StorageLocation::Value(id) => self.get_value(*id).tensor()?.view(tensor.dtype, &shape),
                    StorageLocation::Arena(_) | StorageLocation::OutputAllocation(_) => {
                        Err(Error::new_internal("a view outlives its segment"))
                    }
                };
                self.set_value(tensor.value, view?.into());
                Ok(())
            }
            Action::Require { condition, .. } if self.sizes[*condition] != 0 => Ok(()),
            Action::Require { kind, message, .. } => Err(match kind {
                Requirement::Assumed => arguments::make_recompile_error(ErrorKind::NeedsCompiler, message),
                Requirement::Speculated => arguments::make_recompile_error(ErrorKind::WrongGuess, message),
                Requirement::Mandatory => Error::new_failed(message),
            }),
            Action::Node { origin, operation, inputs, results } => {
                let inputs = inputs.iter().map(|&id| self.get_value(id).clone()).collect();
                // An operation that holds the only reference to a sequence edits it in place.
                for &id in last_uses {
                    if matches!(self.get_value(id), Operand::Sequence(_)) {
                        self.set_value(id, Operand::default());
                    }
                }
                let values = self.run_operation(operation, inputs);
                values
                    .and_then(|values| self.bind_values(results, values, ErrorKind::Failed))
                    .map_err(|error| error.with_context(origin))
            }
        }
    }

    /// Binds `values` to the patterns of `binding`. A mismatch is an error of kind `error_kind`.
    fn bind_values(&mut self, binding: &Binding, values: Operands<'v>, error_kind: ErrorKind) -> Result<()> {
        let make_mismatch_error = |pattern: &ValuePattern, value: &Value| {
            let ValuePattern { name, expected, .. } = pattern;
            Error::new(error_kind, format!("{name} is {}, but the model takes {expected}", value.describe_type()))
        };
        for (pattern, value) in binding.patterns.iter().zip(values) {
            // Only variant selection depends on the rank inside a sequence, whose tensors may later differ in rank.
            let rank = pattern
                .value_type
                .rank
                .filter(|_| !pattern.value_type.sequence || error_kind == ErrorKind::InvalidArgument);
            // The tensors of a sequence that the run has built have one data type.
            let max_checked_count = if error_kind == ErrorKind::InvalidArgument { usize::MAX } else { 1 };
            if !value.has_type(Type { rank, ..pattern.value_type }, max_checked_count) {
                return Err(make_mismatch_error(pattern, &value));
            }
            for (extent, actual) in zip_extents(pattern, &value) {
                if let ExtentPattern::Binds(size) = extent {
                    self.sizes[size] = actual;
                }
            }
            self.set_value(pattern.value, value);
        }
        self.sizes
            .execute_instructions(&binding.size_instructions)
            .map_err(|error| Error { kind: error_kind, ..error })?;
        for pattern in &binding.patterns {
            let value = self.get_value(pattern.value);
            let is_mismatch =
                |(extent, actual)| matches!(extent, ExtentPattern::Equals(size) if self.sizes[size] != actual);
            if zip_extents(pattern, value).any(is_mismatch) {
                return Err(make_mismatch_error(pattern, value));
            }
        }
        Ok(())
    }
}

/// Pairs each extent of `pattern` with the actual extent of `value`.
fn zip_extents(pattern: &ValuePattern, value: &Value) -> impl Iterator<Item = (ExtentPattern, i64)> {
    let shape = value.as_tensors().first().map_or(&[][..], Tensor::shape);
    pattern.extents.iter().copied().zip(shape.iter().map(|&extent| extent as i64))
}

#[derive(Default)]
struct SizeTable(Vec<i64>);

impl SizeTable {
    fn execute_instructions(&mut self, instructions: &[SizeInstruction]) -> Result<()> {
        for &SizeInstruction { result, op, operands: [a, b] } in instructions {
            let (a, b) = (self[a], self[b]);
            self[result] = op.apply_checked(a, b).ok_or_else(|| match op {
                SizeOp::AssertGreaterEqual => Error::new_failed(format!("these inputs give a tensor an extent of {a}")),
                SizeOp::Div | SizeOp::Mod if b == 0 => {
                    Error::new_failed("these inputs cause a division by zero in a size")
                }
                _ => Error::new_failed("these inputs make a size overflow 64 bits").with_help("try smaller inputs"),
            })?;
        }
        Ok(())
    }

    /// The program has checked that extents and offsets are not negative.
    fn get_unsigned(&self, id: SizeId) -> usize {
        self[id] as usize
    }

    fn resolve_shape(&self, extents: &[SizeId]) -> Shape {
        extents.iter().map(|&extent| self.get_unsigned(extent)).collect()
    }

    fn build_launch_record(&self, program: &Program, segment: &Segment, index: usize, time: Duration) -> LaunchRecord {
        let launch = &program.launches[index];
        let offset = |location: &StorageLocation| match location {
            StorageLocation::Arena(offset) => Some(self.get_unsigned(*offset)),
            _ => None,
        };
        LaunchRecord {
            time,
            launch: index,
            sizes: launch.sizes.iter().map(|&size| self[size]).collect(),
            arena_offsets: launch.buffers.iter().map(offset).collect(),
            workspace_offset: self.get_unsigned(launch.workspace),
            arena_bytes: self.get_unsigned(segment.arena_bytes),
        }
    }
}

impl Index<SizeId> for SizeTable {
    type Output = i64;
    fn index(&self, id: SizeId) -> &i64 {
        &self.0[id.0 as usize]
    }
}

impl IndexMut<SizeId> for SizeTable {
    fn index_mut(&mut self, id: SizeId) -> &mut i64 {
        &mut self.0[id.0 as usize]
    }
}
