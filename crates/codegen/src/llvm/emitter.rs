//! The state of the function being emitted.

use inkwell::basic_block::BasicBlock;
use inkwell::values::InstructionOpcode;
use rustc_hash::FxHashMap;
use tilery_base::Target;
use tilery_base::abi::Context;
use tilery_ir::{Buffer, DType, Expr, Import, Index, Var};

use super::builder::{Builder, Value};
use crate::Error;
use crate::gpu::StoreMode;
use crate::lower::StorageLocation;

/// The state that all the functions of one kernel share.
pub struct KernelState<'m> {
    pub buffers: &'m [(Buffer, StorageLocation)],
    pub target: &'m Target,
    pub index_type: DType,
    pub check_messages: Vec<String>,
    pub imports: Vec<Import>,
    /// A variable that was used where nothing binds it.
    pub unbound_var: Option<Var>,
}

impl<'m> KernelState<'m> {
    pub fn new(buffers: &'m [(Buffer, StorageLocation)], target: &'m Target, index_type: DType) -> KernelState<'m> {
        KernelState { buffers, target, index_type, check_messages: Vec::new(), imports: Vec::new(), unbound_var: None }
    }

    pub fn get_storage_location(&self, buffer: &Buffer) -> Option<&StorageLocation> {
        self.buffers.iter().find(|(candidate, _)| candidate == buffer).map(|(_, location)| location)
    }

    pub fn into_check_messages(self) -> Result<Vec<String>, Error> {
        self.unbound_var.map_or(Ok(self.check_messages), |var| Err(Error::Unbound(var.name().into())))
    }
}

pub struct Emitter<'c, 'm, 'k> {
    pub builder: Builder<'c, 'm>,
    pub kernel: &'k mut KernelState<'m>,
    /// The address of the runtime's `Context`, or on a GPU of the status.
    pub runtime: Value<'c>,
    pub buffers: FxHashMap<Buffer, Value<'c>>,
    pub scopes: Vec<Scope<'c>>,
    /// The variable and extent of the enclosing vectorized loop.
    pub lanes: Option<(Var, u32)>,
    /// The active lanes, if not all are.
    pub mask: Option<Value<'c>>,
    pub mode: StoreMode,
    /// The number of threads per block, on a GPU.
    pub block_threads: i64,
    /// The values of the current statement's expressions, one table for each enclosing lazy branch.
    pub values: Vec<FxHashMap<Expr, Value<'c>>>,
}

/// A region of code whose start dominates the rest.
#[derive(Default)]
pub struct Scope<'c> {
    /// For a loop: the unterminated block before it, where loop-invariant values are computed.
    pub preheader: Option<BasicBlock<'c>>,
    /// Whether it rarely runs, so that nothing may be hoisted out of it.
    pub is_cold: bool,
    /// Index variables, and locals by their ids.
    pub bindings: Vec<(Var, Value<'c>)>,
    pub cached_values: FxHashMap<(CachedValueKind, Index), Value<'c>>,
}

/// The kind of value that is cached for an index.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum CachedValueKind {
    Value,
    Address(Buffer),
    /// A swizzled offset.
    Swizzled(Buffer),
    /// `u64::MAX` divided by the index.
    Reciprocal,
}

impl<'c> Scope<'c> {
    pub fn from_binding(var: &Var, value: Value<'c>) -> Scope<'c> {
        Scope { bindings: vec![(var.clone(), value)], ..Scope::default() }
    }
}

impl<'c> Emitter<'c, '_, '_> {
    pub fn is_gpu(&self) -> bool {
        self.kernel.target.as_gpu().is_some()
    }

    pub fn get_index_constant(&self, value: i64) -> Value<'c> {
        self.builder.get_int_constant(self.kernel.index_type, value)
    }

    pub fn emit_in_scope<T>(&mut self, scope: Scope<'c>, emit: impl FnOnce(&mut Self) -> T) -> T {
        self.scopes.push(scope);
        self.values.push(FxHashMap::default());
        let result = emit(self);
        self.values.pop();
        self.scopes.pop();
        result
    }

    /// Emits code for the active lanes in which `cond`, a vector, is true.
    pub fn emit_masked<T>(&mut self, cond: Value<'c>, emit: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.mask;
        self.mask = Some(self.apply_lane_mask(cond));
        let result = self.emit_in_scope(Scope::default(), emit);
        self.mask = outer;
        result
    }

    /// Returns `cond`, but false in inactive lanes.
    pub fn apply_lane_mask(&self, cond: Value<'c>) -> Value<'c> {
        self.mask.map_or(cond, |mask| self.builder.build_binary(InstructionOpcode::And, mask, cond))
    }

    /// The depth of the scope that binds `var`, and its value.
    pub fn find_binding(&self, var: &Var) -> Option<(usize, Value<'c>)> {
        let in_scope =
            |scope: &Scope<'c>| scope.bindings.iter().find(|(bound, _)| bound == var).map(|(_, value)| *value);
        self.scopes.iter().enumerate().rev().find_map(|(depth, scope)| Some((depth, in_scope(scope)?)))
    }

    pub fn get_var_value(&mut self, var: &Var, dtype: DType) -> Value<'c> {
        self.find_binding(var).map(|(_, value)| value).unwrap_or_else(|| {
            self.kernel.unbound_var = Some(var.clone());
            self.builder.get_int_constant(dtype, 0)
        })
    }

    pub fn emit_runtime_field_address(&self, offset: usize) -> Value<'c> {
        self.builder.build_gep(
            self.builder.get_memory_type(DType::U8),
            self.runtime,
            self.builder.get_int_constant(DType::I64, offset as i64),
        )
    }

    /// Stops the kernel with `message` if `failed` is true in an active lane. A GPU thread only records the failure,
    /// since other threads may wait for it.
    pub fn emit_runtime_check(&mut self, failed: Value<'c>, message: &str) {
        let check_messages = &mut self.kernel.check_messages;
        let check_index = check_messages.iter().position(|existing| existing == message).unwrap_or_else(|| {
            check_messages.push(message.into());
            check_messages.len() - 1
        });
        let (failure_block, continue_block) = (self.builder.append_block(), self.builder.append_block());
        self.builder.build_conditional_branch(
            self.builder.build_reduce_or(self.apply_lane_mask(failed)),
            failure_block,
            continue_block,
        );
        self.builder.position_at_end(failure_block);
        let status =
            self.emit_runtime_field_address(if self.is_gpu() { 0 } else { std::mem::offset_of!(Context, status) });
        let status = status.into_pointer_value();
        let store = super::builder::unwrap_build_result(
            self.builder.raw.build_store(status, self.builder.get_int_constant(DType::U32, check_index as i64 + 1)),
        );
        store.set_atomic_ordering(inkwell::AtomicOrdering::Monotonic).expect("a store can be atomic");
        if self.is_gpu() {
            self.builder.build_jump(continue_block)
        } else {
            self.builder.build_return()
        }
        self.builder.position_at_end(continue_block);
    }
}
