//! Emits packed dot products with the rows of the instruction table.

use inkwell::intrinsics::Intrinsic;
use inkwell::values::InstructionOpcode::{Add, Mul, SExt};
use tilery_ir::{BinaryOp, DType, Expr, Instruction, InstructionEmitter};

use super::builder::{Value, get_lane_count, get_vector_type, unwrap_build_result};
use super::emitter::Emitter;

impl<'c> Emitter<'c, '_, '_> {
    /// `None` unless `expr` is or adds a vector of dot products for which the target has an instruction.
    pub fn emit_dot_instruction(&mut self, expr: &Expr) -> Option<Value<'c>> {
        let (accumulator, (dot, operands)) = match expr.as_binary(BinaryOp::Add) {
            Some([accumulator, addend]) => (accumulator.clone(), addend.as_packed_dot()?),
            None => expr.as_packed_dot().map(|dot| (expr.make_const(0.0), dot))?,
        };
        let values = [&accumulator, operands[0], operands[1]].map(|operand| self.emit_expr(operand));
        let [accumulator, left, right] = self.builder.broadcast_operands(values);
        let lanes = get_lane_count(left)?;
        let instruction = Instruction::select_fastest(self.kernel.target, |row| row.implements_dot(dot, lanes))?;
        let dot_products = match instruction.emitter {
            InstructionEmitter::Accumulate(name) => {
                return Some(self.call_vector_intrinsic(name, lanes, &[accumulator, left, right]));
            }
            InstructionEmitter::MultiplyAddPairsTwice([byte_intrinsic, half_intrinsic]) => {
                let halves = self.call_vector_intrinsic(byte_intrinsic, lanes, &[left, right]);
                let ones =
                    self.builder.build_splat(self.builder.get_int_constant(DType::I16, 1), get_lane_count(halves));
                self.call_vector_intrinsic(half_intrinsic, lanes, &[halves, ones])
            }
            InstructionEmitter::WidenMultiplyAddPairs => self.emit_int16_dot_product([left, right], lanes),
            InstructionEmitter::WarpMatmul(_) => unreachable!("{} is not a dot product", instruction.name),
        };
        Some(self.builder.build_binary(Add, accumulator, dot_products))
    }

    /// Emits the pattern from which LLVM selects `pmaddwd`, which is also efficient on NEON.
    fn emit_int16_dot_product(&self, words: [Value<'c>; 2], lanes: u32) -> Value<'c> {
        let b = &self.builder;
        let [x, y] = words.map(|words| {
            let halves = unwrap_build_result(b.raw.build_bit_cast(
                words,
                get_vector_type(b.get_memory_type(DType::I16), Some(2 * lanes)),
                "",
            ));
            b.build_cast(SExt, halves, b.get_memory_type(DType::I32))
        });
        let products = b.build_binary(Mul, x, y);
        let [low, high] =
            [0, 1].map(|first| b.build_shuffle(products, products, (0..lanes).map(|lane| 2 * lane + first)));
        b.build_binary(Add, low, high)
    }

    /// Calls an LLVM intrinsic on the bits of `operands`. An overloaded one is taken on int32 lanes and their bytes.
    fn call_vector_intrinsic(&self, name: &str, lanes: u32, operands: &[Value<'c>]) -> Value<'c> {
        let intrinsic = Intrinsic::find(name).expect("LLVM has the intrinsic");
        let overloads = [(DType::I32, lanes), (DType::I8, 4 * lanes)]
            .map(|(dtype, count)| get_vector_type(self.builder.get_memory_type(dtype), Some(count)));
        let overloads = if intrinsic.is_overloaded() { &overloads[..] } else { &[] };
        let function = intrinsic.get_declaration(self.builder.module, overloads).expect("the overloads are given");
        let cast_operand = |(operand, param): (&Value<'c>, Value<'c>)| {
            unwrap_build_result(self.builder.raw.build_bit_cast(*operand, param.get_type(), ""))
        };
        let operands: Vec<Value> = operands.iter().zip(function.get_params()).map(cast_operand).collect();
        self.builder.build_call(function, &operands).expect("the intrinsic has a result")
    }
}
