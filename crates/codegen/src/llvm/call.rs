//! Emits calls into shared libraries, through addresses that the loader resolves.

use std::mem::offset_of;

use inkwell::IntPredicate;
use inkwell::module::Module;
use inkwell::types::{BasicMetadataTypeEnum, BasicType};
use inkwell::values::BasicMetadataValueEnum;
use tilery_base::abi::{Context, IMPORTS_SYMBOL, ResolvedImport};
use tilery_ir::{Call, CallArgument, DType, Import};

use super::builder::{Value, unwrap_build_result};
use super::emitter::Emitter;

/// Defines the import list that the loader reads.
pub fn define_imports(module: &Module, imports: &[Import]) {
    if !imports.is_empty() {
        let list = module.get_context().const_string(Import::encode_list(imports).as_bytes(), false);
        let global = module.add_global(list.get_type(), None, IMPORTS_SYMBOL);
        global.set_initializer(&list);
        global.set_constant(true);
    }
}

impl<'c> Emitter<'c, '_, '_> {
    pub fn emit_external_call(&mut self, call: &Call) {
        let argument = |argument: &CallArgument| match argument {
            CallArgument::Input(buffer) | CallArgument::Output(buffer) => self.get_base_address(buffer),
            CallArgument::Value(value) => self.emit_expr(value),
        };
        let arguments: Vec<Value> = call.arguments.iter().map(argument).collect();
        let (pointer, entry) =
            (self.builder.get_pointer_type(), self.kernel.imports.len() * size_of::<ResolvedImport>());
        self.kernel.imports.push(call.import.clone());
        let table = self.builder.build_load(pointer, self.emit_runtime_field_address(offset_of!(Context, imports)));
        let [function, state] =
            [offset_of!(ResolvedImport, function), offset_of!(ResolvedImport, state)].map(|field| {
                let address = self.emit_byte_offset(table, &(entry + field).into());
                self.builder.build_load(pointer, address)
            });
        if call.import.as_routine().is_none() {
            self.emit_indirect_call(function, &arguments);
            return;
        }
        let argument_array = self.builder.build_alloca(arguments.len() * size_of::<u64>());
        arguments
            .iter()
            .enumerate()
            .for_each(|(index, value)| self.builder.build_store(self.emit_word_address(argument_array, index), *value));
        let status = self.emit_indirect_call(
            function,
            &[state, argument_array, self.builder.get_int_constant(DType::I64, arguments.len() as i64)],
        );
        let failed =
            self.builder.build_int_compare(IntPredicate::NE, status, self.builder.get_int_constant(DType::I32, 0));
        let Import { library, symbol } = &call.import;
        self.emit_runtime_check(failed, &format!("{library} cannot run {symbol} with these sizes"));
    }

    /// Returns the function's `int` result, which is undefined if it returns nothing.
    fn emit_indirect_call(&self, function: Value<'c>, arguments: &[Value<'c>]) -> Value<'c> {
        let types: Vec<BasicMetadataTypeEnum> = arguments.iter().map(|value| value.get_type().into()).collect();
        let values: Vec<BasicMetadataValueEnum> = arguments.iter().map(|value| (*value).into()).collect();
        let signature = self.builder.get_memory_type(DType::I32).fn_type(&types, false);
        let site = unwrap_build_result(self.builder.raw.build_indirect_call(
            signature,
            function.into_pointer_value(),
            &values,
            "",
        ));
        site.try_as_basic_value().basic().expect("the signature has a result")
    }
}
