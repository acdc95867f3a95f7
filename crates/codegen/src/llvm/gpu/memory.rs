//! Emits loads and stores on a GPU, where an access must be aligned to its size.

use inkwell::values::InstructionOpcode::{And, LShr, Shl, Xor};
use tilery_base::gpu::ALIGNMENT;
use tilery_ir::{Buffer, DType, ExprKind, Index, Store};

use super::{GLOBAL_SPACE, SHARED_SPACE};
use crate::gpu::BANK_ROW_BYTES;
use crate::llvm::builder::{Value, get_lane_count, get_vector_type};
use crate::llvm::emitter::{CachedValueKind, Emitter};
use crate::lower::StorageLocation;

const CHUNK_BYTES: i64 = ALIGNMENT as i64;

/// Returns the known alignment, in bytes, of the element at `index`.
fn compute_alignment(buffer: &Buffer, index: &Index) -> u32 {
    let zeros = (index.compute_coefficient_gcd() | index.constant_term() | CHUNK_BYTES).trailing_zeros();
    ((buffer.dtype().byte_width() as u32) << zeros).min(CHUNK_BYTES as u32)
}

impl<'c> Emitter<'c, '_, '_> {
    fn get_swizzled_row_bytes(&self, buffer: &Buffer) -> Option<i64> {
        if let Some(StorageLocation::Shared { swizzled_row_bytes: swizzled_row, .. }) =
            self.kernel.get_storage_location(buffer)
        {
            *swizzled_row
        } else {
            None
        }
    }

    /// `None` unless the buffer is swizzled.
    pub fn try_emit_swizzled_address(&mut self, buffer: &Buffer, index: &Index) -> Option<Value<'c>> {
        let (row_bytes, bytes) = (self.get_swizzled_row_bytes(buffer)?, buffer.dtype().byte_width() as i64);
        let (bank_row_elements, chunk_count) =
            (row_bytes.max(BANK_ROW_BYTES) / bytes, row_bytes.min(BANK_ROW_BYTES) / CHUNK_BYTES);
        // The swizzle is periodic, so whole periods are added afterwards, where they become immediate offsets.
        let period = bank_row_elements * chunk_count;
        let (intra_period, inter_period) = index.partition_terms(|term| term.coefficient % period != 0);
        let intra_period = intra_period + index.constant_term().rem_euclid(period);
        let inter_period = inter_period - index.constant_term().rem_euclid(period);
        let offset = self.emit_hoisted(CachedValueKind::Swizzled(buffer.clone()), &intra_period, |this, _, _| {
            let (offset, log) = (this.emit_index(&intra_period), |power: i64| i64::from(power.ilog2()));
            let row_index = this.builder.build_binary(
                And,
                this.builder.build_binary(LShr, offset, this.get_index_constant(log(bank_row_elements))),
                this.get_index_constant(chunk_count - 1),
            );
            this.builder.build_binary(
                Xor,
                offset,
                this.builder.build_binary(Shl, row_index, this.get_index_constant(log(CHUNK_BYTES / bytes))),
            )
        });
        let (element, base) = (
            self.builder.get_memory_type(buffer.dtype()),
            self.emit_linear_address(buffer, &inter_period.with_constant_term(0)),
        );
        let address = self.builder.build_gep(element, base, offset);
        Some(self.builder.build_gep(element, address, self.get_index_constant(inter_period.constant_term())))
    }

    /// Returns the index of the first element, if all lanes are active and their elements are contiguous.
    fn match_contiguous_vector(&self, buffer: &Buffer, index: &Index, count: u32) -> Option<Index> {
        let (_, first) = self.match_ramp(index).filter(|(stride, _)| stride.is_const(1) && self.mask.is_none())?;
        let is_one_chunk = count * buffer.dtype().byte_width() as u32 <= compute_alignment(buffer, &first);
        // A register holds one word. Wider values would be packed into pairs that are copied in every iteration.
        let is_word_register = matches!(self.kernel.get_storage_location(buffer), Some(StorageLocation::Stack))
            && buffer.dtype().byte_width() >= 4;
        (!is_word_register && (is_one_chunk || self.get_swizzled_row_bytes(buffer).is_none())).then_some(first)
    }

    pub fn emit_gpu_load(&mut self, buffer: &Buffer, index: &Index) -> Value<'c> {
        let element = self.builder.get_memory_type(buffer.dtype());
        let read = |this: &mut Self, index: &Index, lanes, cond: Option<Value<'c>>| {
            let (value_type, alignment_bytes) = (get_vector_type(element, lanes), compute_alignment(buffer, index));
            let mut load = |this: &mut Self| {
                let address = this.emit_address(buffer, index);
                this.builder.build_aligned_load(value_type, address, alignment_bytes)
            };
            match cond {
                Some(cond) if !this.is_register_access(buffer, index, 1) => {
                    this.emit_branch_with_phi(cond, [&mut load, &mut |_| value_type.const_zero()])
                }
                _ => load(this),
            }
        };
        let Some((lane, count)) = self.lanes.clone().filter(|_| self.is_lane_varying(index)) else {
            return read(self, index, None, self.mask.map(|mask| self.builder.build_reduce_or(mask)));
        };
        if let Some(first) = self.match_contiguous_vector(buffer, index, count) {
            return read(self, &first, Some(count), None);
        }
        (0..count).fold(get_vector_type(element, Some(count)).const_zero(), |vector, lane_index| {
            let cond = self.mask.map(|mask| self.builder.build_extract_element(mask, lane_index));
            let value = read(self, &index.replace_var(&lane, &i64::from(lane_index).into()), None, cond);
            self.builder.build_insert_element(vector, value, lane_index)
        })
    }

    pub fn emit_gpu_store(&mut self, buffer: &Buffer, index: &Index, value: Value<'c>) {
        let write = |this: &mut Self, index: &Index, value, cond: Option<Value<'c>>| {
            let store = |this: &mut Self, branch| {
                if branch == 0 {
                    let address = this.emit_address(buffer, index);
                    this.builder.build_aligned_store(address, value, compute_alignment(buffer, index));
                }
            };
            match cond {
                Some(cond) => this.emit_if_else(cond, &store),
                None => store(this, 0),
            }
        };
        let Some((lane, count)) =
            self.lanes.clone().filter(|_| self.is_lane_varying(index) || get_lane_count(value).is_some())
        else {
            return write(self, index, value, self.mask.map(|mask| self.builder.build_reduce_or(mask)));
        };
        let value = self.builder.build_splat(value, Some(count));
        if let Some(first) = self.match_contiguous_vector(buffer, index, count) {
            return write(self, &first, value, None);
        }
        for lane_index in 0..count {
            let (element, is_active) = (
                self.builder.build_extract_element(value, lane_index),
                self.mask.map(|mask| self.builder.build_extract_element(mask, lane_index)),
            );
            write(self, &index.replace_var(&lane, &i64::from(lane_index).into()), element, is_active);
        }
    }

    /// Returns `None` unless the store is a copy from global memory, optionally zero-filled, that `cp.async` supports.
    pub fn try_emit_async_copy(&mut self, Store { buffer, indices, value }: &Store) -> Option<()> {
        let (cond, load) = match value.kind() {
            ExprKind::IfThenElse([cond, load, fill]) if fill.as_const()?.bits() == 0 => (Some(cond.as_cond()?), load),
            _ => (None, value),
        };
        let ((source, source_indices), count) = (load.as_load()?, self.lanes.as_ref().map_or(1, |(_, count)| *count));
        let bytes = count * buffer.dtype().byte_width() as u32;
        let [to, from] = [(buffer, &indices[0]), (source, &source_indices[0])].map(|(buffer, index)| {
            let first = if count == 1 { index.clone() } else { self.match_contiguous_vector(buffer, index, count)? };
            (compute_alignment(buffer, &first) >= bytes).then_some(first)
        });
        let is_global = matches!(
            self.kernel.get_storage_location(source),
            Some(StorageLocation::Param(_) | StorageLocation::Workspace(_))
        );
        let varies_by_lane =
            cond.as_ref().is_some_and(|cond| cond.has_index_where(&mut |index| self.is_lane_varying(index)));
        if !matches!(bytes, 4 | 8 | 16) || !is_global || varies_by_lane || buffer.dtype() == DType::Bool {
            return None;
        }
        let (to, from) = (to?, from?);
        let (to, mut from, mut length) = (self.emit_address(buffer, &to), self.emit_address(source, &from), Vec::new());
        if let Some(cond) = cond {
            // A length of zero reads nothing, but the address is still kept valid.
            let (cond, start) = (self.emit_cond(&cond), self.get_base_address(source));
            from = self.builder.build_select(cond, from, start);
            length.push(self.builder.build_select(
                cond,
                self.builder.get_int_constant(DType::I32, bytes.into()),
                self.builder.get_int_constant(DType::I32, 0),
            ));
        }
        let (cache, suffix) = (if bytes == 16 { "cg" } else { "ca" }, if length.is_empty() { "" } else { ".s" });
        let operands = [
            vec![self.emit_address_space_cast(SHARED_SPACE, to), self.emit_address_space_cast(GLOBAL_SPACE, from)],
            length,
        ]
        .concat();
        self.builder.build_intrinsic_call(
            &format!("llvm.nvvm.cp.async.{cache}.shared.global.{bytes}{suffix}"),
            &[],
            &operands,
        );
        Some(())
    }
}
