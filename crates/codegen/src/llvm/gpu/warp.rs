//! Emits the warp-collective instructions.

use inkwell::intrinsics::Intrinsic;
use inkwell::values::InstructionOpcode::{BitCast, Trunc, ZExt};
use tilery_base::gpu::WARP_SIZE;
use tilery_ir::{Buffer, DType, Instruction, InstructionEmitter, Store};

use super::SHARED_SPACE;
use crate::gpu::StoreMode;
use crate::llvm::builder::{Type, Value, get_vector_type, unwrap_build_result};
use crate::llvm::emitter::Emitter;

impl<'c> Emitter<'c, '_, '_> {
    /// Emits the instruction that `store` represents in the current [`StoreMode`].
    pub fn emit_warp_instruction(&mut self, store: &Store) {
        let (result, reads) = (&store.buffer, store.value.collect_loads());
        match self.mode {
            StoreMode::Shuffle(bits) => self.emit_warp_shuffle(reads[0].0, result, bits),
            StoreMode::LoadMatrices { transposed } => {
                let row = self.emit_address(reads[0].0, &reads[0].1[0]);
                let row = self.emit_address_space_cast(SHARED_SPACE, row);
                let name =
                    format!("llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{}.b16", if transposed { ".trans" } else { "" });
                let words = self.builder.build_intrinsic_call(&name, &[row.get_type()], &[row]);
                self.store_result_words(result, words);
            }
            StoreMode::Mma(instruction) => self.emit_mma(instruction, [reads[1].0, reads[2].0, result]),
            StoreMode::Regular | StoreMode::Async => unreachable!("these modes are not warp instructions"),
        }
    }

    fn emit_warp_shuffle(&mut self, source: &Buffer, destination: &Buffer, bits: i64) {
        let (source, destination, bytes) =
            (self.get_base_address(source), self.get_base_address(destination), source.dtype().byte_width() as u32);
        let (b, lanes) = (&self.builder, self.block_threads.min(WARP_SIZE as i64));
        let element_type = b.get_memory_type([DType::U8, DType::U16, DType::U32][bytes.min(4).ilog2() as usize]);
        let [members, bits, last] =
            [(1 << lanes) - 1, bits, WARP_SIZE as i64 - 1].map(|value| b.get_int_constant(DType::U32, value));
        for word in 0..bytes.div_ceil(4) {
            let [source, destination] = [source, destination]
                .map(|start| b.build_gep(element_type, start, b.get_int_constant(DType::I32, word.into())));
            let lane_value =
                b.build_cast(ZExt, b.build_aligned_load(element_type, source, bytes.min(4)), members.get_type());
            let shuffled =
                b.build_intrinsic_call("llvm.nvvm.shfl.sync.bfly.i32", &[], &[members, lane_value, bits, last]);
            b.build_aligned_store(
                destination,
                b.build_cast(Trunc, shuffled.expect("a shuffle has a result"), element_type),
                bytes.min(4),
            );
        }
    }

    fn emit_mma(&mut self, instruction: &Instruction, operands @ [.., accumulator]: [&Buffer; 3]) {
        let InstructionEmitter::WarpMatmul(name) = instruction.emitter else {
            unreachable!("{} is not a matmul", instruction.name)
        };
        let intrinsic = Intrinsic::find(name);
        let function =
            intrinsic.and_then(|x| x.get_declaration(self.builder.module, &[])).expect("LLVM has the intrinsic");
        let mut words = Vec::new();
        for buffer in operands {
            for (address, word_type) in self.emit_word_addresses(buffer) {
                let word = self.builder.build_aligned_load(word_type, address, 4);
                // The instruction itself would truncate the low bits.
                let is_tf32 = buffer != accumulator && buffer.dtype() == DType::F32;
                words.push(
                    is_tf32
                        .then(|| self.builder.build_intrinsic_call("llvm.nvvm.f2tf32.rna", &[], &[word]))
                        .flatten()
                        .unwrap_or(word),
                );
            }
        }
        let cast_operand = |(word, param): (Value<'c>, Value<'c>)| {
            unwrap_build_result(self.builder.raw.build_bit_cast(word, param.get_type(), ""))
        };
        let words: Vec<Value> = words.into_iter().zip(function.get_params()).map(cast_operand).collect();
        let result = self.builder.build_call(function, &words);
        self.store_result_words(accumulator, result);
    }

    /// Emits the address of each 32-bit word of a small private buffer, with the word's type.
    fn emit_word_addresses(&mut self, buffer: &Buffer) -> Vec<(Value<'c>, Type<'c>)> {
        let (elements_per_word, element) =
            (4 / buffer.dtype().byte_width() as i64, self.builder.get_memory_type(buffer.dtype()));
        let word_type = get_vector_type(element, (elements_per_word > 1).then_some(elements_per_word as u32));
        (0..buffer.shape()[0].constant_term() / elements_per_word)
            .map(|word| (self.emit_address(buffer, &(word * elements_per_word).into()), word_type))
            .collect()
    }

    fn store_result_words(&mut self, buffer: &Buffer, result: Option<Value<'c>>) {
        let result = result.expect("the instruction has results").into_struct_value();
        for (word_index, (address, word_type)) in (0..).zip(self.emit_word_addresses(buffer)) {
            let word = unwrap_build_result(self.builder.raw.build_extract_value(result, word_index, ""));
            self.builder.build_aligned_store(
                address,
                unwrap_build_result(self.builder.raw.build_cast(BitCast, word, word_type, "")),
                4,
            );
        }
    }
}
