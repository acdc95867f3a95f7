//! Emits the functions that the runtime calls: the kernel, and a task for each parallel loop.
//!
//! Each unpacks its arguments and calls a body that takes every buffer as a separate `noalias` parameter, which tells
//! LLVM that they do not overlap.

use std::mem::offset_of;

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::context::Context;
use inkwell::module::{Linkage, Module};
use inkwell::types::{BasicMetadataTypeEnum, FunctionType};
use inkwell::values::FunctionValue;
use tilery_base::{Target, abi};
use tilery_ir::{Buffer, DType, Loop, Var};

use super::builder::{Builder, Type, Value, unwrap_build_result};
use super::emitter::{Emitter, KernelState, Scope};
use crate::Error;
use crate::gpu::StoreMode;
use crate::lower::{LoweredFunc, StorageLocation};

/// Defines the kernel in `module`, and returns the messages of its runtime checks.
pub fn emit_kernel<'c>(
    context: &'c Context,
    module: &Module<'c>,
    lowered: &LoweredFunc,
    target: &Target,
) -> Result<Vec<String>, Error> {
    let mut kernel = KernelState::new(&lowered.buffers, target, DType::I64);
    let pointer = context.ptr_type(Default::default()).into();
    let function = declare_function(context, module, abi::ENTRY_SYMBOL, Linkage::External, &[pointer; 3]);
    let [runtime, params, sizes] = get_parameters(function);
    let mut entry = Emitter::new(Builder::new(context, module, function), &mut kernel, runtime);
    for (index, size) in lowered.sizes.iter().enumerate() {
        let value =
            entry.builder.build_load(entry.builder.get_memory_type(DType::I64), entry.emit_word_address(sizes, index));
        entry.scopes[0].bindings.push((size.clone(), value));
    }
    let workspace =
        entry.builder.build_load(pointer, entry.emit_runtime_field_address(offset_of!(abi::Context, workspace)));
    for (buffer, location) in &lowered.buffers {
        let address = match location {
            StorageLocation::Param(index) => entry.builder.build_load(pointer, entry.emit_word_address(params, *index)),
            StorageLocation::Workspace(offset) => entry.emit_byte_offset(workspace, offset),
            StorageLocation::Stack | StorageLocation::Scratch(_) | StorageLocation::Shared { .. } => continue,
        };
        entry.buffers.insert(buffer.clone(), address);
    }
    entry.emit_outlined_body(|body| body.emit_stmts(&lowered.body));
    super::call::define_imports(module, &kernel.imports);
    kernel.into_check_messages()
}

fn get_function_type<'c>(context: &'c Context, params: &[Type<'c>]) -> FunctionType<'c> {
    let params: Vec<BasicMetadataTypeEnum> = params.iter().map(|param| (*param).into()).collect();
    context.void_type().fn_type(&params, false)
}

pub fn declare_function<'c>(
    context: &'c Context,
    module: &Module<'c>,
    name: &str,
    linkage: Linkage,
    params: &[Type<'c>],
) -> FunctionValue<'c> {
    let function = module.add_function(name, get_function_type(context, params), Some(linkage));
    function.add_attribute(AttributeLoc::Function, get_enum_attribute(context, "nounwind"));
    function
}

pub fn get_enum_attribute(context: &Context, name: &str) -> Attribute {
    context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), 0)
}

fn get_parameters<const N: usize>(function: FunctionValue<'_>) -> [Value<'_>; N] {
    function.get_params().try_into().expect("the function was declared with N parameters")
}

/// The values that an outlined function captures.
struct Environment<'c> {
    buffers: Vec<Buffer>,
    vars: Vec<Var>,
    /// The runtime's context, then the buffers, then the variables.
    values: Vec<Value<'c>>,
}

impl<'c, 'm, 'k> Emitter<'c, 'm, 'k> {
    pub fn new(builder: Builder<'c, 'm>, kernel: &'k mut KernelState<'m>, runtime: Value<'c>) -> Self {
        let (buffers, scopes) = (Default::default(), vec![Scope::default()]);
        Emitter {
            builder,
            kernel,
            runtime,
            buffers,
            scopes,
            lanes: None,
            mask: None,
            mode: StoreMode::Regular,
            block_threads: 1,
            values: Vec::new(),
        }
    }

    fn capture_environment(&self) -> Environment<'c> {
        let passed = self.kernel.buffers.iter().filter(|(_, location)| !matches!(location, StorageLocation::Stack));
        let (buffers, addresses): (Vec<_>, Vec<_>) =
            passed.filter_map(|(buffer, _)| Some((buffer.clone(), *self.buffers.get(buffer)?))).unzip();
        let (vars, values): (Vec<_>, Vec<_>) = self.scopes.iter().flat_map(|scope| scope.bindings.clone()).unzip();
        Environment { buffers, vars, values: [vec![self.runtime], addresses, values].concat() }
    }

    /// Creates an emitter for another function, in which the environment has `values`.
    fn create_nested_emitter(
        &mut self,
        builder: Builder<'c, 'm>,
        environment: &Environment<'c>,
        values: &[Value<'c>],
    ) -> Emitter<'c, 'm, '_> {
        let (addresses, bound) = values[1..].split_at(environment.buffers.len());
        let mut inner = Emitter::new(builder, self.kernel, values[0]);
        inner.buffers.extend(environment.buffers.iter().cloned().zip(addresses.iter().copied()));
        inner.scopes[0].bindings.extend(environment.vars.iter().cloned().zip(bound.iter().copied()));
        inner
    }

    /// Ends this function with a call to a new one, whose body `emit` generates.
    fn emit_outlined_body(&mut self, emit: impl FnOnce(&mut Emitter<'c, 'm, '_>)) {
        let (context, module, environment) = (self.builder.context, self.builder.module, self.capture_environment());
        let types: Vec<Type> = environment.values.iter().map(Value::get_type).collect();
        let function = declare_function(context, module, "body", Linkage::Internal, &types);
        for index in 1..=environment.buffers.len() {
            function.add_attribute(AttributeLoc::Param(index as u32), get_enum_attribute(context, "noalias"));
        }
        let mut body =
            self.create_nested_emitter(Builder::new(context, module, function), &environment, &function.get_params());
        emit(&mut body);
        body.builder.build_return();
        self.builder.build_call(function, &environment.values);
        self.builder.build_return();
    }

    pub fn emit_parallel_loop(&mut self, for_loop: &Loop) {
        let (context, module, environment) = (self.builder.context, self.builder.module, self.capture_environment());
        let (pointer, int) = (self.builder.get_pointer_type(), self.builder.get_memory_type(DType::I64));
        let function = declare_function(context, module, "task", Linkage::Internal, &[pointer, int, int, pointer]);
        let [captures, begin, end, scratch] = get_parameters(function);
        let b = Builder::new(context, module, function);
        let unpack = |(index, value): (usize, &Value<'c>)| {
            b.build_load(value.get_type(), b.build_gep(int, captures, b.get_int_constant(DType::I64, index as i64)))
        };
        let values: Vec<Value> = environment.values.iter().enumerate().map(unpack).collect();
        let buffers = self.kernel.buffers;
        let mut task = self.create_nested_emitter(b, &environment, &values);
        for (buffer, location) in buffers {
            if let StorageLocation::Scratch(offset) = location {
                let address = task.emit_byte_offset(scratch, offset);
                task.buffers.insert(buffer.clone(), address);
            }
        }
        let bound_vars = [Var::new("begin"), Var::new("end")];
        task.scopes[0].bindings.extend(bound_vars.clone().into_iter().zip([begin, end]));
        task.emit_outlined_body(|body| {
            let [begin, end] = bound_vars.each_ref().map(|var| body.get_var_value(var, DType::I64));
            body.emit_serial_loop(&for_loop.var, begin, end, |body| body.emit_stmts(&for_loop.body));
        });

        let captures = self.builder.build_alloca(environment.values.len() * size_of::<u64>());
        for (index, value) in environment.values.iter().enumerate() {
            self.builder.build_store(self.emit_word_address(captures, index), *value);
        }
        let count = self.emit_index(&for_loop.extent.clamp_min(0));
        let parallel_for =
            self.builder.build_load(pointer, self.emit_runtime_field_address(offset_of!(abi::Context, parallel_for)));
        let task = function.as_global_value().as_pointer_value();
        let arguments = [self.runtime.into(), task.into(), captures.into(), count.into()];
        let callee = get_function_type(context, &[pointer, pointer, pointer, int]);
        unwrap_build_result(self.builder.raw.build_indirect_call(
            callee,
            parallel_for.into_pointer_value(),
            &arguments,
            "",
        ));
    }

    /// The address of an element in an array of 64-bit words.
    pub fn emit_word_address(&self, array: Value<'c>, index: usize) -> Value<'c> {
        self.builder.build_gep(
            self.builder.get_memory_type(DType::I64),
            array,
            self.builder.get_int_constant(DType::I64, index as i64),
        )
    }

    pub fn emit_byte_offset(&mut self, base: Value<'c>, offset: &tilery_ir::Index) -> Value<'c> {
        let offset = self.emit_index(offset);
        self.builder.build_gep(self.builder.get_memory_type(DType::U8), base, offset)
    }
}
