//! Builds LLVM instructions on scalars and vectors alike: a scalar operand is broadcast to match a vector.

use inkwell::basic_block::BasicBlock;
use inkwell::builder::BuilderError;
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::module::Module;
use inkwell::types::{BasicTypeEnum, VectorType};
use inkwell::values::{BasicMetadataValueEnum, BasicValue, BasicValueEnum, FunctionValue, InstructionOpcode};
use inkwell::{AddressSpace, FloatPredicate, IntPredicate};
use tilery_ir::{DType, Scalar};

pub type Value<'c> = BasicValueEnum<'c>;
pub type Type<'c> = BasicTypeEnum<'c>;

pub struct Builder<'c, 'm> {
    pub context: &'c Context,
    pub module: &'m Module<'c>,
    pub function: FunctionValue<'c>,
    pub raw: inkwell::builder::Builder<'c>,
}

/// Building fails only on a misuse of LLVM, never because of a user's program.
pub fn unwrap_build_result<T>(result: Result<T, BuilderError>) -> T {
    result.expect("the builder is positioned and its operands are well typed")
}

pub fn get_lane_count(value: Value) -> Option<u32> {
    value.is_vector_value().then(|| value.into_vector_value().get_type().get_size())
}

pub fn get_vector_type(element: Type, lanes: Option<u32>) -> Type {
    match (element, lanes) {
        (Type::IntType(element), Some(lanes)) => element.vec_type(lanes).into(),
        (Type::FloatType(element), Some(lanes)) => element.vec_type(lanes).into(),
        (Type::PointerType(element), Some(lanes)) => element.vec_type(lanes).into(),
        _ => element,
    }
}

impl<'c, 'm> Builder<'c, 'm> {
    /// Starts the first block of `function`.
    pub fn new(context: &'c Context, module: &'m Module<'c>, function: FunctionValue<'c>) -> Self {
        let builder = Builder { context, module, function, raw: context.create_builder() };
        builder.position_at_end(builder.append_block());
        builder
    }

    pub fn get_pointer_type(&self) -> Type<'c> {
        self.context.ptr_type(AddressSpace::default()).into()
    }

    /// In registers a boolean is one bit, and a 16-bit float is its bits.
    pub fn get_register_type(&self, dtype: DType) -> Type<'c> {
        if dtype == DType::Bool { self.context.bool_type().into() } else { self.get_memory_type(dtype) }
    }

    pub fn get_memory_type(&self, dtype: DType) -> Type<'c> {
        match (dtype, dtype.byte_width()) {
            (DType::F32, _) => self.context.f32_type().into(),
            (DType::F64, _) => self.context.f64_type().into(),
            (_, 1) => self.context.i8_type().into(),
            (_, 2) => self.context.i16_type().into(),
            (_, 4) => self.context.i32_type().into(),
            _ => self.context.i64_type().into(),
        }
    }

    pub fn get_constant(&self, value: Scalar) -> Value<'c> {
        match self.get_register_type(value.dtype()) {
            Type::FloatType(float) => float.const_float(value.to_f64()).into(),
            integer => integer.into_int_type().const_int(value.bits(), false).into(),
        }
    }

    pub fn get_int_constant(&self, dtype: DType, value: i64) -> Value<'c> {
        self.get_constant(Scalar::from_int(dtype, value.into()))
    }

    pub fn get_int_vector(&self, dtype: DType, values: impl Iterator<Item = i64>) -> Value<'c> {
        VectorType::const_vector(&values.map(|value| self.get_int_constant(dtype, value)).collect::<Vec<_>>()).into()
    }

    /// Broadcasts `value` to every lane, unless it is a vector already.
    pub fn build_splat(&self, value: Value<'c>, lanes: Option<u32>) -> Value<'c> {
        let Some(count) = lanes.filter(|_| !value.is_vector_value()) else { return value };
        let first = self.build_insert_element(
            get_vector_type(value.get_type(), lanes).into_vector_type().get_poison().into(),
            value,
            0,
        );
        self.build_shuffle(first, first, (0..count).map(|_| 0))
    }

    pub fn broadcast_operands<const N: usize>(&self, values: [Value<'c>; N]) -> [Value<'c>; N] {
        let lanes = values.iter().find_map(|value| get_lane_count(*value));
        values.map(|value| self.build_splat(value, lanes))
    }

    pub fn build_insert_element(&self, vector: Value<'c>, element: Value<'c>, lane: u32) -> Value<'c> {
        let lane = self.get_int_constant(DType::I32, lane.into()).into_int_value();
        unwrap_build_result(self.raw.build_insert_element(vector.into_vector_value(), element, lane, "")).into()
    }

    pub fn build_extract_element(&self, vector: Value<'c>, lane: u32) -> Value<'c> {
        let lane = self.get_int_constant(DType::I32, lane.into()).into_int_value();
        unwrap_build_result(self.raw.build_extract_element(vector.into_vector_value(), lane, ""))
    }

    /// Selects lanes from the concatenation of `a` and `b`.
    pub fn build_shuffle(&self, a: Value<'c>, b: Value<'c>, lanes: impl Iterator<Item = u32>) -> Value<'c> {
        let mask = self.get_int_vector(DType::I32, lanes.map(i64::from)).into_vector_value();
        unwrap_build_result(self.raw.build_shuffle_vector(a.into_vector_value(), b.into_vector_value(), mask, ""))
            .into()
    }

    pub fn build_binary(&self, op: InstructionOpcode, a: Value<'c>, b: Value<'c>) -> Value<'c> {
        let [a, b] = self.broadcast_operands([a, b]);
        unwrap_build_result(self.raw.build_binop(op, a, b, ""))
    }

    pub fn build_float_neg(&self, float: Value<'c>) -> Value<'c> {
        match float {
            Value::VectorValue(vector) => unwrap_build_result(self.raw.build_float_neg(vector, "")).into(),
            _ => unwrap_build_result(self.raw.build_float_neg(float.into_float_value(), "")).into(),
        }
    }

    pub fn build_not(&self, cond: Value<'c>) -> Value<'c> {
        self.build_binary(InstructionOpcode::Xor, cond, self.get_constant(true.into()))
    }

    /// Converts each lane to `element`.
    pub fn build_cast(&self, op: InstructionOpcode, value: Value<'c>, element: Type<'c>) -> Value<'c> {
        let to = get_vector_type(element, get_lane_count(value));
        if value.get_type() == to { value } else { unwrap_build_result(self.raw.build_cast(op, value, to, "")) }
    }

    pub fn build_int_compare(&self, op: IntPredicate, a: Value<'c>, b: Value<'c>) -> Value<'c> {
        match self.broadcast_operands([a, b]) {
            [Value::VectorValue(a), Value::VectorValue(b)] => {
                unwrap_build_result(self.raw.build_int_compare(op, a, b, "")).into()
            }
            [a, b] => {
                unwrap_build_result(self.raw.build_int_compare(op, a.into_int_value(), b.into_int_value(), "")).into()
            }
        }
    }

    pub fn build_float_compare(&self, op: FloatPredicate, a: Value<'c>, b: Value<'c>) -> Value<'c> {
        match self.broadcast_operands([a, b]) {
            [Value::VectorValue(a), Value::VectorValue(b)] => {
                unwrap_build_result(self.raw.build_float_compare(op, a, b, "")).into()
            }
            [a, b] => {
                unwrap_build_result(self.raw.build_float_compare(op, a.into_float_value(), b.into_float_value(), ""))
                    .into()
            }
        }
    }

    pub fn build_select(&self, cond: Value<'c>, then: Value<'c>, otherwise: Value<'c>) -> Value<'c> {
        let [then, otherwise] = self.broadcast_operands([self.build_splat(then, get_lane_count(cond)), otherwise]);
        unwrap_build_result(match cond {
            Value::VectorValue(cond) => self.raw.build_select(cond, then, otherwise, ""),
            _ => self.raw.build_select(cond.into_int_value(), then, otherwise, ""),
        })
    }

    /// Whether `cond` holds in any lane.
    pub fn build_reduce_or(&self, cond: Value<'c>) -> Value<'c> {
        if cond.is_vector_value() { self.build_math_intrinsic("llvm.vector.reduce.or", [cond]) } else { cond }
    }

    /// Calls an intrinsic that is overloaded on the one type of its operands.
    pub fn build_math_intrinsic<const N: usize>(&self, name: &str, operands: [Value<'c>; N]) -> Value<'c> {
        let operands = self.broadcast_operands(operands);
        self.build_intrinsic_call(name, &[operands[0].get_type()], &operands).expect("the intrinsic has a result")
    }

    pub fn build_intrinsic_call(
        &self,
        name: &str,
        overloads: &[Type<'c>],
        operands: &[Value<'c>],
    ) -> Option<Value<'c>> {
        let declaration = Intrinsic::find(name).and_then(|intrinsic| intrinsic.get_declaration(self.module, overloads));
        self.build_call(declaration.expect("LLVM has the intrinsic"), operands)
    }

    pub fn build_call(&self, function: FunctionValue<'c>, operands: &[Value<'c>]) -> Option<Value<'c>> {
        let operands: Vec<BasicMetadataValueEnum> = operands.iter().map(|operand| (*operand).into()).collect();
        unwrap_build_result(self.raw.build_call(function, &operands, "")).try_as_basic_value().basic()
    }

    /// The address `count` elements after `pointer`; one for each lane if `count` is a vector.
    pub fn build_gep(&self, element: Type<'c>, pointer: Value<'c>, count: Value<'c>) -> Value<'c> {
        use inkwell::types::AsTypeRef;
        use inkwell::values::AsValueRef;
        let (element, pointer, mut count) = (element.as_type_ref(), pointer.as_value_ref(), count.as_value_ref());
        #[allow(unsafe_code)]
        // SAFETY: all three are live in this context, and one index is valid for any element type.
        unsafe {
            let builder = self.raw.as_mut_ptr();
            Value::new(inkwell::llvm_sys::core::LLVMBuildGEP2(builder, element, pointer, &mut count, 1, c"".as_ptr()))
        }
    }

    /// Assumes no alignment.
    pub fn build_load(&self, value_type: Type<'c>, pointer: Value<'c>) -> Value<'c> {
        self.build_aligned_load(value_type, pointer, 1)
    }

    pub fn build_aligned_load(&self, value_type: Type<'c>, pointer: Value<'c>, alignment: u32) -> Value<'c> {
        let value = unwrap_build_result(self.raw.build_load(value_type, pointer.into_pointer_value(), ""));
        value.as_instruction_value().map(|load| load.set_alignment(alignment));
        value
    }

    pub fn build_store(&self, pointer: Value<'c>, value: Value<'c>) {
        self.build_aligned_store(pointer, value, 1);
    }

    pub fn build_aligned_store(&self, pointer: Value<'c>, value: Value<'c>, alignment: u32) {
        let store = unwrap_build_result(self.raw.build_store(pointer.into_pointer_value(), value));
        store.set_alignment(alignment).expect("a store has an alignment");
    }

    /// Allocates stack memory that is live for the whole function.
    pub fn build_alloca(&self, bytes: usize) -> Value<'c> {
        let entry = self.function.get_first_basic_block().expect("the function has been started");
        let entry_builder = self.context.create_builder();
        entry
            .get_first_instruction()
            .map_or_else(|| entry_builder.position_at_end(entry), |first| entry_builder.position_before(&first));
        let slot = unwrap_build_result(entry_builder.build_alloca(self.context.i8_type().array_type(bytes as u32), ""));
        slot.as_instruction().map(|alloca| alloca.set_alignment(tilery_base::abi::ALIGNMENT as u32));
        slot.into()
    }

    pub fn append_block(&self) -> BasicBlock<'c> {
        self.context.append_basic_block(self.function, "")
    }

    pub fn get_insert_block(&self) -> BasicBlock<'c> {
        self.raw.get_insert_block().expect("the builder is positioned")
    }

    pub fn position_at_end(&self, block: BasicBlock<'c>) {
        self.raw.position_at_end(block);
    }

    pub fn build_jump(&self, target: BasicBlock<'c>) {
        unwrap_build_result(self.raw.build_unconditional_branch(target));
    }

    pub fn build_conditional_branch(&self, cond: Value<'c>, then: BasicBlock<'c>, otherwise: BasicBlock<'c>) {
        unwrap_build_result(self.raw.build_conditional_branch(cond.into_int_value(), then, otherwise));
    }

    pub fn build_return(&self) {
        unwrap_build_result(self.raw.build_return(None));
    }
}
