//! Emits a PTX entry for each launch.

mod memory;
mod warp;

use inkwell::AddressSpace;
use inkwell::attributes::AttributeLoc;
use inkwell::context::Context;
use inkwell::module::{Linkage, Module};
use inkwell::values::InstructionOpcode::{AddrSpaceCast, Trunc, ZExt};
use tilery_base::Target;
use tilery_base::gpu::{self, Parameter};
use tilery_ir::{DType, Index, Var};

use super::builder::{Builder, Type, Value};
use super::emitter::{Emitter, KernelState};
use super::entry::{declare_function, get_enum_attribute};
use crate::Error;
use crate::gpu::{BANK_ROW_BYTES, Launch, LoweredGpuFunc, Node, Step, StoreMode};
use crate::lower::StorageLocation;

const PTX_KERNEL_CONVENTION: u32 = 71;
const GLOBAL_SPACE: u16 = 1;
const SHARED_SPACE: u16 = 3;

/// The metadata that accompanies the PTX.
#[derive(Default)]
pub struct LaunchMetadata {
    pub steps: Vec<gpu::Step>,
    pub launch_counts: Vec<Index>,
    pub check_messages: Vec<String>,
}

pub fn emit_launches<'c>(
    context: &'c Context,
    module: &Module<'c>,
    lowered: &LoweredGpuFunc,
    sizes: &[Var],
    target: &Target,
) -> Result<LaunchMetadata, Error> {
    let mut entries = EntryEmitter { context, module, sizes, target, metadata: LaunchMetadata::default() };
    let steps = entries.emit_steps(&lowered.steps, &[])?;
    Ok(LaunchMetadata { steps, ..entries.metadata })
}

struct EntryEmitter<'c, 'm> {
    context: &'c Context,
    module: &'m Module<'c>,
    sizes: &'m [Var],
    target: &'m Target,
    metadata: LaunchMetadata,
}

impl<'c, 'm> EntryEmitter<'c, 'm> {
    fn emit_steps(&mut self, steps: &'m [Step], counters: &[Var]) -> Result<Vec<gpu::Step>, Error> {
        let step = |step: &'m Step| match step {
            Step::Launch(launch) => self.emit_entry(launch, counters).map(gpu::Step::Launch),
            Step::Repeat { var, count, body } => Ok(gpu::Step::Repeat {
                count: self.add_launch_count(count.clone()),
                body: self.emit_steps(body, &[counters, std::slice::from_ref(var)].concat())?,
            }),
        };
        steps.iter().map(step).collect()
    }

    /// Registers `count`, and returns its index among the sizes of a call.
    fn add_launch_count(&mut self, count: Index) -> u32 {
        self.metadata.launch_counts.push(count);
        (self.sizes.len() + self.metadata.launch_counts.len() - 1) as u32
    }

    fn emit_entry(&mut self, launch: &'m Launch, counters: &[Var]) -> Result<gpu::Launch, Error> {
        let (context, module) = (self.context, self.module);
        let params = launch.buffers.iter().filter_map(|(buffer, location)| match location {
            StorageLocation::Param(param_index) => Some((Parameter::Buffer(*param_index as u32), Some(buffer))),
            _ => None,
        });
        let addresses: Vec<_> =
            [(Parameter::Status, None), (Parameter::Workspace, None)].into_iter().chain(params).collect();
        let sizes = self.sizes.iter().zip((0..).map(Parameter::Size));
        let scalar_params: Vec<(&Var, Parameter)> =
            sizes.chain(counters.iter().zip((0..).map(Parameter::LoopCounter))).collect();
        let (pointer, int): (Type, Type) = (context.ptr_type(GLOBAL_SPACE.into()).into(), context.i64_type().into());
        let types = [vec![pointer; addresses.len()], vec![int; scalar_params.len()]].concat();
        let name = format!("launch_{}", self.metadata.launch_counts.len());
        let function = declare_function(context, module, &name, Linkage::External, &types);
        function.set_call_conventions(PTX_KERNEL_CONVENTION);
        function.add_attribute(AttributeLoc::Function, get_enum_attribute(context, "convergent"));
        let threads = launch.threads.count_threads();
        function.add_attribute(
            AttributeLoc::Function,
            context.create_string_attribute("nvvm.reqntid", &threads.to_string()),
        );
        // By default, ptxas spills a few registers to fit one more small block. A minimum of two leaves each thread all
        // 255.
        if threads <= 128 {
            function.add_attribute(AttributeLoc::Function, context.create_string_attribute("nvvm.minctasm", "2"));
        }
        // Only read-only buffers: LLVM would move other `noalias` accesses across barriers.
        for (param_index, _) in
            (0..).zip(&addresses).filter(|(_, (_, buffer))| buffer.is_some_and(|x| !launch.writes_buffer(x)))
        {
            for name in ["noalias", "readonly"] {
                function.add_attribute(AttributeLoc::Param(param_index), get_enum_attribute(context, name));
            }
        }

        let mut kernel = KernelState::new(&launch.buffers, self.target, launch.index_type);
        kernel.check_messages = std::mem::take(&mut self.metadata.check_messages);
        let (b, values) = (Builder::new(context, module, function), function.get_params());
        let (pointers, integers) = values.split_at(addresses.len());
        let pointers: Vec<Value> =
            pointers.iter().map(|x| b.build_cast(AddrSpaceCast, *x, b.get_pointer_type())).collect();
        let mut body = Emitter::new(b, &mut kernel, pointers[0]);
        for ((var, _), value) in scalar_params.iter().zip(integers) {
            body.bind_var(
                var,
                body.builder.build_cast(Trunc, *value, body.builder.get_register_type(launch.index_type)),
            );
        }
        body.bind_launch_axes("ctaid", &launch.block_axes);
        let axes = launch.threads.vars.iter().zip(launch.threads.extents).rev();
        body.bind_launch_axes("tid", &axes.map(|(var, extent)| (var.clone(), extent.into())).collect::<Vec<_>>());
        body.buffers.extend(
            addresses.iter().zip(&pointers).filter_map(|((_, buffer), address)| Some(((*buffer)?.clone(), *address))),
        );
        for (buffer, location) in &launch.buffers {
            let address = match location {
                StorageLocation::Workspace(offset) => body.emit_byte_offset(pointers[1], offset),
                StorageLocation::Shared { offset, .. } => {
                    body.emit_byte_offset(body.get_shared_memory(), &(*offset).into())
                }
                _ => continue,
            };
            body.buffers.insert(buffer.clone(), address);
        }
        body.block_threads = threads;
        body.emit_nodes(&launch.body);
        body.builder.build_return();
        self.metadata.check_messages = kernel.into_check_messages()?;

        Ok(gpu::Launch {
            entry: name,
            block_count_index: self
                .add_launch_count(launch.block_axes.iter().map(|(_, extent)| extent.clamp_min(0)).product()),
            threads_per_block: threads as u32,
            shared_bytes: launch.shared_bytes as u32,
            parameters: addresses.iter().map(|x| x.0).chain(scalar_params.iter().map(|x| x.1)).collect(),
        })
    }
}

impl<'c> Emitter<'c, '_, '_> {
    fn bind_var(&mut self, var: &Var, value: Value<'c>) {
        self.scopes[0].bindings.push((var.clone(), value));
    }

    /// Delinearizes a special register into `loop_axes`. No extent is zero, or there would be no launch.
    fn bind_launch_axes(&mut self, register: &str, loop_axes: &[(Var, Index)]) {
        use inkwell::values::InstructionOpcode::{UDiv, URem};
        let read = self.builder.build_intrinsic_call(&format!("llvm.nvvm.read.ptx.sreg.{register}.x"), &[], &[]);
        let (mut rest, index) =
            (read.expect("a register has a value"), self.builder.get_register_type(self.kernel.index_type));
        let outermost = loop_axes.iter().position(|(_, extent)| !extent.is_const(1));
        for (axis_index, (var, extent)) in loop_axes.iter().enumerate().rev() {
            let extent = self.emit_index(extent);
            let extent = self.builder.build_cast(Trunc, extent, rest.get_type());
            let coordinate =
                if Some(axis_index) == outermost { rest } else { self.builder.build_binary(URem, rest, extent) };
            self.bind_var(var, self.builder.build_cast(ZExt, coordinate, index));
            rest = self.builder.build_binary(UDiv, rest, extent);
        }
    }

    fn get_shared_memory(&self) -> Value<'c> {
        let memory = self.builder.module.get_global("shared").unwrap_or_else(|| {
            let space = Some(AddressSpace::from(SHARED_SPACE));
            let memory = self.builder.module.add_global(self.builder.context.i8_type().array_type(0), space, "shared");
            memory.set_alignment(BANK_ROW_BYTES as u32);
            memory
        });
        self.builder.build_cast(AddrSpaceCast, memory.as_pointer_value().into(), self.builder.get_pointer_type())
    }

    fn emit_address_space_cast(&self, space: u16, address: Value<'c>) -> Value<'c> {
        self.builder.build_cast(AddrSpaceCast, address, self.builder.context.ptr_type(space.into()).into())
    }

    fn emit_nodes(&mut self, nodes: &[Node]) {
        for node in nodes {
            let (name, operands) = match node {
                Node::Phase(phase) => {
                    self.mode = phase.mode;
                    self.emit_stmts(&phase.stmts);
                    self.mode = StoreMode::Regular;
                    continue;
                }
                Node::Uniform(header, bodies) => {
                    self.emit_compound_stmt(header, &|this, branch| this.emit_nodes(&bodies[branch]));
                    continue;
                }
                Node::AllReduce { .. } => unreachable!("lowering expands cross-thread reductions"),
                Node::Barrier => ("barrier.cta.sync.aligned.all", vec![self.builder.get_int_constant(DType::I32, 0)]),
                Node::Commit => ("cp.async.commit.group", vec![]),
                Node::Wait(groups) => ("cp.async.wait.group", vec![self.builder.get_int_constant(DType::I32, *groups)]),
            };
            self.builder.build_intrinsic_call(&format!("llvm.nvvm.{name}"), &[], &operands);
        }
    }
}
