//! Emits loads and stores. Inactive lanes access no memory, except on the kernel's own stack.

use inkwell::IntPredicate;
use inkwell::module::Linkage;
use inkwell::values::InstructionOpcode::{And, ZExt};
use tilery_ir::{Buffer, DType, Expr, Index, Prefetch, Store};

use super::builder::{Value, get_lane_count, get_vector_type};
use super::emitter::Emitter;
use crate::gpu::StoreMode;
use crate::lower::{StorageLocation, match_accumulation};

/// Up to this stride, a strided read loads the whole range and shuffles out its lanes.
const MAX_SHUFFLED_STRIDE: i64 = 4;
/// The size of the widest vector after lowering.
const MAX_VECTOR_BYTES: u32 = 1024;

impl<'c> Emitter<'c, '_, '_> {
    pub fn get_base_address(&mut self, buffer: &Buffer) -> Value<'c> {
        let b = &self.builder;
        *self.buffers.entry(buffer.clone()).or_insert_with(|| {
            b.build_alloca(buffer.shape()[0].as_const().unwrap_or(0).max(0) as usize * buffer.dtype().byte_width())
        })
    }

    fn is_on_stack(&self, buffer: &Buffer) -> bool {
        matches!(self.kernel.get_storage_location(buffer), Some(StorageLocation::Stack))
    }

    /// Whether a whole vector at `first` may be accessed under any mask, which keeps the buffer in registers.
    pub fn is_register_access(&self, buffer: &Buffer, first: &Index, count: u32) -> bool {
        let fits = first
            .as_const()
            .is_some_and(|first| first >= 0 && Some(first + i64::from(count)) <= buffer.shape()[0].as_const());
        fits && self.is_on_stack(buffer)
    }

    /// Reads zeros if `cond`, a scalar, is given and false.
    pub fn emit_load(&mut self, buffer: &Buffer, index: &Index, cond: Option<Value<'c>>) -> Value<'c> {
        let stored =
            if self.is_gpu() { self.emit_gpu_load(buffer, index) } else { self.emit_cpu_load(buffer, index, cond) };
        match buffer.dtype() {
            DType::Bool => {
                self.builder.build_int_compare(IntPredicate::NE, stored, self.builder.get_int_constant(DType::U8, 0))
            }
            _ => stored,
        }
    }

    fn emit_cpu_load(&mut self, buffer: &Buffer, index: &Index, cond: Option<Value<'c>>) -> Value<'c> {
        let element = self.builder.get_memory_type(buffer.dtype());
        let Some((lane, count)) = self.lanes.clone().filter(|_| self.is_lane_varying(index)) else {
            let mask = self.mask.filter(|_| !self.is_register_access(buffer, index, 1));
            let cond = if mask.is_some() { cond.map(|cond| self.apply_lane_mask(cond)).or(mask) } else { cond };
            let address = self.emit_guarded_address(buffer, index, cond.map(|cond| self.builder.build_reduce_or(cond)));
            return self.builder.build_load(element, address);
        };
        let vector = get_vector_type(element, Some(count));
        let ramp = self.match_ramp(index).and_then(|(stride, first)| Some((stride.as_const()?, first)));
        let is_unmasked = |first| self.mask.is_none() || self.is_register_access(buffer, first, count);
        match ramp {
            Some((1, first)) if is_unmasked(&first) => {
                let address = self.emit_guarded_address(buffer, &first, cond);
                self.builder.build_load(vector, address)
            }
            Some((stride, first)) if let Some(column) = self.try_emit_column_load(buffer, stride, &first, count) => {
                column
            }
            Some((stride, first)) if self.mask.is_none() && stride.abs() <= MAX_SHUFFLED_STRIDE && cond.is_none() => {
                let (mut start, mut length) =
                    ((stride * i64::from(count - 1)).min(0), stride.abs() * i64::from(count - 1) + 1);
                // If the buffer consists of groups of `stride` elements, load whole groups, which reads can share.
                let is_grouped = |index: &Index| stride > 0 && index.exact_div(&stride.into()).is_some();
                if is_grouped(&first.with_constant_term(0)) && is_grouped(&buffer.shape()[0]) {
                    (start, length) = (-first.constant_term().rem_euclid(stride), stride * i64::from(count));
                }
                let address = self.emit_address(buffer, &(first + start));
                let wide_vector = self.builder.build_load(get_vector_type(element, Some(length as u32)), address);
                self.builder.build_shuffle(
                    wide_vector,
                    wide_vector,
                    (0..count).map(|lane| (stride * i64::from(lane) - start) as u32),
                )
            }
            _ if !matches!(ramp, Some((1, _))) && !self.is_lane_varying(&index.replace_var(&lane, &Index::ZERO)) => {
                // Faster than a gather instruction, and each lane's index is simplified separately.
                let mask = self.mask.take();
                let loaded = (0..count).fold(vector.const_zero(), |vector, lane_index| {
                    let is_active = mask.map(|mask| self.builder.build_extract_element(mask, lane_index));
                    let cond = cond.into_iter().chain(is_active).reduce(|a, b| self.builder.build_binary(And, a, b));
                    let value =
                        self.emit_cpu_load(buffer, &index.replace_var(&lane, &i64::from(lane_index).into()), cond);
                    self.builder.build_insert_element(vector, value, lane_index)
                });
                self.mask = mask;
                loaded
            }
            _ => {
                let mask = self.builder.build_splat(
                    self.apply_lane_mask(cond.unwrap_or(self.builder.get_constant(true.into()))),
                    Some(count),
                );
                let (name, address) = match ramp {
                    Some((1, first)) => ("llvm.masked.load", self.emit_address(buffer, &first)),
                    _ => ("llvm.masked.gather", self.emit_address(buffer, index)),
                };
                let loaded = self.builder.build_intrinsic_call(
                    name,
                    &[vector, address.get_type()],
                    &[address, mask, vector.const_zero()],
                );
                loaded.expect("a load has a result")
            }
        }
    }

    /// Loads one column of a square buffer in registers, by swapping successively smaller blocks between its rows. The
    /// columns share most of the shuffles.
    fn try_emit_column_load(&mut self, tile: &Buffer, stride: i64, first: &Index, tile_size: u32) -> Option<Value<'c>> {
        let is_square =
            stride == i64::from(tile_size) && tile.shape()[0].is_const(stride * stride) && tile_size.is_power_of_two();
        let column =
            first.as_const().filter(|first| is_square && (0..stride).contains(first) && self.is_on_stack(tile))? as u32;
        let vector = get_vector_type(self.builder.get_memory_type(tile.dtype()), Some(tile_size));
        let addresses: Vec<Value> = (0..stride).map(|row| self.emit_address(tile, &(row * stride).into())).collect();
        let mut rows: Vec<Value> =
            addresses.into_iter().map(|address| self.builder.build_load(vector, address)).collect();
        while rows.len() > 1 {
            let block = rows.len() as u32 / 2;
            let get_source_lane =
                |lane: u32| (lane & !block | column & block) + if lane & block == 0 { 0 } else { tile_size };
            let (upper, lower) = rows.split_at(block as usize);
            rows = upper
                .iter()
                .zip(lower)
                .map(|(a, b)| self.builder.build_shuffle(*a, *b, (0..tile_size).map(get_source_lane)))
                .collect();
        }
        rows.pop()
    }

    fn emit_guarded_address(&mut self, buffer: &Buffer, index: &Index, cond: Option<Value<'c>>) -> Value<'c> {
        let address = self.emit_address(buffer, index);
        let Some(cond) = cond else { return address };
        let zeros = self.builder.module.get_global("zeros").unwrap_or_else(|| {
            let array = self.builder.context.i8_type().array_type(MAX_VECTOR_BYTES);
            let zeros = self.builder.module.add_global(array, None, "zeros");
            zeros.set_initializer(&array.const_zero());
            zeros.set_constant(true);
            zeros.set_linkage(Linkage::Private);
            zeros.set_alignment(tilery_base::abi::ALIGNMENT as u32);
            zeros
        });
        self.builder.build_select(cond, address, zeros.as_pointer_value().into())
    }

    pub fn emit_store(&mut self, store: &Store) {
        if self.mode == StoreMode::Async && self.try_emit_async_copy(store).is_some() {
            return;
        }
        let (buffer, index) = (&store.buffer, &store.indices[0]);
        let lanes = self.lanes.clone().filter(|_| self.is_lane_varying(index));
        let value = match match_accumulation(store).filter(|_| self.lanes.is_some() && lanes.is_none()) {
            Some((op, operand)) => self.emit_horizontal_reduction(op, &buffer.at([index]), operand),
            None => self.emit_expr(&store.value),
        };
        let value = self.builder.build_cast(ZExt, value, self.builder.get_memory_type(buffer.dtype()));
        if self.is_gpu() {
            return self.emit_gpu_store(buffer, index, value);
        }
        let Some((lane, count)) = lanes else { return self.emit_scalar_store(buffer, index, value) };
        let value = self.builder.build_splat(value, Some(count));
        let contiguous = self.match_ramp(index).filter(|(stride, _)| stride.is_const(1)).map(|(_, first)| first);
        match (contiguous, self.mask) {
            (Some(first), None) => {
                let address = self.emit_address(buffer, &first);
                self.builder.build_store(address, value);
            }
            (Some(first), Some(mask)) if self.is_register_access(buffer, &first, count) => {
                let address = self.emit_address(buffer, &first);
                self.builder.build_store(
                    address,
                    self.builder.build_select(mask, value, self.builder.build_load(value.get_type(), address)),
                );
            }
            (None, None) => {
                for lane_index in 0..count {
                    let address = self.emit_address(buffer, &index.replace_var(&lane, &i64::from(lane_index).into()));
                    self.builder.build_store(address, self.builder.build_extract_element(value, lane_index));
                }
            }
            (contiguous, Some(mask)) => {
                let name = if contiguous.is_some() { "llvm.masked.store" } else { "llvm.masked.scatter" };
                let address = self.emit_address(buffer, contiguous.as_ref().unwrap_or(index));
                self.builder.build_intrinsic_call(
                    name,
                    &[value.get_type(), address.get_type()],
                    &[value, address, mask],
                );
            }
        }
    }

    /// If several lanes write the element, the last active lane takes effect.
    fn emit_scalar_store(&mut self, buffer: &Buffer, index: &Index, value: Value<'c>) {
        let address = self.emit_address(buffer, index);
        let lanes = get_lane_count(value).or(self.mask.and_then(get_lane_count));
        let (Some(mask), Some(count)) = (self.mask, lanes) else {
            return self.builder.build_store(
                address,
                lanes.map_or(value, |count| self.builder.build_extract_element(value, count - 1)),
            );
        };
        let (value, addresses) =
            (self.builder.build_splat(value, Some(count)), self.builder.build_splat(address, Some(count)));
        self.builder.build_intrinsic_call(
            "llvm.masked.scatter",
            &[value.get_type(), addresses.get_type()],
            &[value, addresses, mask],
        );
    }

    pub fn emit_prefetch(&mut self, prefetch: &Prefetch) {
        if self.buffers.contains_key(&prefetch.buffer) && !self.is_lane_varying(&prefetch.offset) {
            let address = self.emit_address(&prefetch.buffer, &prefetch.offset);
            let [read, l2_locality, data] = [0, 2, 1].map(|flag| self.builder.get_int_constant(DType::I32, flag));
            self.builder.build_intrinsic_call(
                "llvm.prefetch",
                &[address.get_type()],
                &[address, read, l2_locality, data],
            );
        }
    }

    /// Emits, without a branch, a load that is valid only if `cond`, a scalar, is true.
    pub fn try_emit_guarded_load(&mut self, cond: Value<'c>, load: &Expr, otherwise: &Expr) -> Option<Value<'c>> {
        let ((buffer, indices), fill) = (load.as_load()?, otherwise.as_const()?);
        if self.is_on_stack(buffer) || self.is_gpu() {
            return None;
        }
        let value = self.emit_load(buffer, &indices[0], Some(cond));
        Some(if fill.bits() == 0 {
            value
        } else {
            self.builder.build_select(cond, value, self.builder.get_constant(fill))
        })
    }
}
