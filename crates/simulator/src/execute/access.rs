//! Loads, stores and asynchronous copies.

use tilery_base::gpu::WARP_SIZE;

use super::{BlockExecutor, Warp};
use crate::counters::are_lanes_paired;
use crate::error::{ExecutionResult, LaneTrap, TrapKind};
use crate::memory::{
    AccessKind, LOCAL_BASE, LOCAL_WINDOW, LaneData, Memory, MemoryKind, MemoryRequest, SHARED_BASE, SHARED_WINDOW,
    SLOT_SHIFT, split_address,
};
use crate::module::{Address, MemoryOp, StateSpace};
use crate::registers::{LaneMask, Register, RegisterFile, build_array, build_lane_mask, get_first_lane, iter_lanes};
use crate::types::Type;

/// The asynchronous copies that a warp's threads have not waited for.
#[derive(Default)]
pub struct AsyncCopyQueue {
    /// How many groups each lane has committed.
    committed: [u32; WARP_SIZE],
    pending: Vec<PendingCopy>,
}

struct PendingCopy {
    lanes: LaneMask,
    offsets: [u64; WARP_SIZE],
    bytes: usize,
    groups: [u32; WARP_SIZE],
}

#[inline(always)]
pub fn compute_addresses(registers: &RegisterFile, address: Address) -> [u64; WARP_SIZE] {
    let mask = if address.base.is_wide() { u64::MAX } else { u32::MAX.into() };
    let bases = registers.get_wide(address.base);
    build_array(|lane| bases[lane].wrapping_add_signed(address.offset) & mask)
}

/// Checks the alignment of an access of which only a part is performed.
fn check_alignment(addresses: &[u64; WARP_SIZE], lanes: LaneMask, bytes: usize) -> ExecutionResult {
    match iter_lanes(lanes).find(|&lane| addresses[lane] & (bytes as u64 - 1) != 0) {
        Some(lane) => Err(LaneTrap::new(TrapKind::Misaligned, lane, format!("a read of {bytes} bytes is misaligned"))),
        None => Ok(()),
    }
}

/// A warp's access, before it is split by the memory that each lane addresses.
#[derive(Clone, Copy)]
pub struct WarpAccess<'a> {
    pub space: StateSpace,
    pub addresses: &'a [u64; WARP_SIZE],
    pub lanes: LaneMask,
    pub bytes: usize,
    pub access: AccessKind,
    /// Whether one read of shared memory can serve two lanes.
    pub can_pair_lanes: bool,
}

impl BlockExecutor<'_> {
    pub(super) fn execute_memory_op(&mut self, warp: &mut Warp, op: &MemoryOp, lanes: LaneMask) -> ExecutionResult {
        let mut data = [[0; 16]; WARP_SIZE];
        match *op {
            MemoryOp::Load { source: from, access, ty, destinations: ref to, used_elements: ref only } => {
                let (addresses, bytes) = (&compute_addresses(&warp.registers, from), to.len() * ty.get_byte_width());
                let warp_access =
                    WarpAccess { space: from.space, addresses, lanes, bytes, access, can_pair_lanes: true };
                match only {
                    None => self.read_memory(warp_access, &mut data)?,
                    Some(elements) => self.read_elements(warp_access, elements, ty.get_byte_width(), &mut data)?,
                }
                for (element, &register) in to.iter().enumerate() {
                    unpack_element(&data, element, ty, &mut warp.registers, register, lanes);
                }
            }
            MemoryOp::Store { destination: to, access, ty, sources: ref from } => {
                for (element, &register) in from.iter().enumerate() {
                    pack_element(&mut data, element, ty, &warp.registers, register);
                }
                let (addresses, bytes) = (&compute_addresses(&warp.registers, to), from.len() * ty.get_byte_width());
                let warp_access =
                    WarpAccess { space: to.space, addresses, lanes, bytes, access, can_pair_lanes: false };
                self.dispatch_access(warp_access, &mut |memory, request| memory.write(request, &data))?;
            }
            MemoryOp::CopyAsync { destination: to, source: from, bytes, source_bytes } => {
                self.read_copy_source(&warp.registers, from, bytes, source_bytes, lanes, &mut data)?;
                let (addresses, copies) = (&compute_addresses(&warp.registers, to), &mut warp.async_copies);
                let warp_access = WarpAccess {
                    space: to.space,
                    addresses,
                    lanes,
                    bytes,
                    access: AccessKind::Write,
                    can_pair_lanes: false,
                };
                self.dispatch_access(warp_access, &mut |memory, request| {
                    copies.pending.push(PendingCopy {
                        lanes,
                        offsets: *request.offsets,
                        bytes,
                        groups: copies.committed,
                    });
                    memory.start_copy(request, &data)
                })?;
            }
            MemoryOp::Commit => iter_lanes(lanes).for_each(|lane| warp.async_copies.committed[lane] += 1),
            MemoryOp::Wait(groups) => self.wait_for_copies(&mut warp.async_copies, lanes, groups),
            MemoryOp::WaitAll => {
                self.execute_memory_op(warp, &MemoryOp::Commit, lanes)?;
                self.wait_for_copies(&mut warp.async_copies, lanes, 0);
            }
        }
        Ok(())
    }

    fn read_copy_source(
        &mut self,
        registers: &RegisterFile,
        source: Address,
        copy_bytes: usize,
        source_bytes: Register,
        mut remaining: LaneMask,
        data: &mut LaneData,
    ) -> ExecutionResult {
        let (addresses, sizes) = (&compute_addresses(registers, source), registers.get(source_bytes));
        while remaining != 0 {
            let bytes = sizes[get_first_lane(remaining)] as usize;
            let lanes = remaining & build_lane_mask(|lane| sizes[lane] as usize == bytes);
            remaining &= !lanes;
            if bytes > copy_bytes {
                let message = format!("a copy of {copy_bytes} bytes cannot read {bytes}");
                return Err(LaneTrap::new(TrapKind::Illegal, get_first_lane(lanes), message));
            }
            if bytes == 0 {
                continue;
            }
            check_alignment(addresses, lanes, copy_bytes)?;
            self.read_memory(
                WarpAccess {
                    space: source.space,
                    addresses,
                    lanes,
                    bytes,
                    access: AccessKind::Read,
                    can_pair_lanes: false,
                },
                data,
            )?;
        }
        Ok(())
    }

    fn wait_for_copies(
        &mut self,
        AsyncCopyQueue { committed, pending }: &mut AsyncCopyQueue,
        lanes: LaneMask,
        max_pending_groups: u32,
    ) {
        let (clock, warp) = (self.options.check_races.then_some(&self.clock), self.clock.warp);
        pending.retain_mut(|copy| {
            let completed_lanes =
                build_lane_mask(|lane| committed[lane].wrapping_sub(copy.groups[lane]) > max_pending_groups);
            let (offsets, lanes) = (&copy.offsets, copy.lanes & lanes & completed_lanes);
            self.shared.finish_copy(&MemoryRequest {
                offsets,
                lanes,
                bytes: copy.bytes,
                access: AccessKind::Write,
                warp,
                clock,
            });
            copy.lanes &= !lanes;
            copy.lanes != 0
        });
    }

    pub(super) fn read_memory(&mut self, warp_access: WarpAccess, data: &mut LaneData) -> ExecutionResult {
        let must_be_initialized = self.options.check_uninitialized;
        self.dispatch_access(warp_access, &mut |memory, request| memory.read(request, must_be_initialized, data))
    }

    fn read_elements(
        &mut self,
        warp_access: WarpAccess,
        elements: &[usize],
        bytes: usize,
        data: &mut LaneData,
    ) -> ExecutionResult {
        check_alignment(warp_access.addresses, warp_access.lanes, warp_access.bytes)?;
        let (must_be_initialized, mut part) = (self.options.check_uninitialized, [[0; 16]; WARP_SIZE]);
        self.dispatch_access(warp_access, &mut |memory, request| {
            for start in elements.iter().map(|element| element * bytes) {
                let offsets = &build_array(|lane| request.offsets[lane].wrapping_add(start as u64));
                memory.read(&MemoryRequest { offsets, bytes, ..*request }, must_be_initialized, &mut part)?;
                iter_lanes(request.lanes)
                    .for_each(|lane| data[lane][start..][..bytes].copy_from_slice(&part[lane][..bytes]));
            }
            Ok(())
        })
    }

    /// Calls `perform` for each memory that some lanes address.
    fn dispatch_access(
        &mut self,
        warp_access: WarpAccess,
        perform: &mut dyn FnMut(&mut Memory, &MemoryRequest) -> ExecutionResult,
    ) -> ExecutionResult {
        let WarpAccess { space, addresses, lanes: mut remaining, bytes, access, can_pair_lanes } = warp_access;
        let (clock, warp) = (self.options.check_races.then_some(&self.clock), self.clock.warp);
        while remaining != 0 {
            let address = addresses[get_first_lane(remaining)];
            let slot = split_address(address).0;
            let (memory, base) = match (space, slot << SLOT_SHIFT) {
                (StateSpace::Shared, _) => (Some(&mut self.shared), SHARED_BASE),
                (StateSpace::Local, _) => (Some(&mut self.local), LOCAL_BASE),
                (StateSpace::Generic, SHARED_WINDOW) => (Some(&mut self.shared), SHARED_WINDOW + SHARED_BASE),
                (StateSpace::Generic, LOCAL_WINDOW) => (Some(&mut self.local), LOCAL_WINDOW + LOCAL_BASE),
                (_, start) => (self.heap.get_mut(slot), start),
            };
            let Some(memory) = memory else {
                let message = format!("the address {address:#x} is in no allocation");
                return Err(LaneTrap::new(TrapKind::OutOfBounds, get_first_lane(remaining), message));
            };
            let offsets = &build_array(|lane| addresses[lane].wrapping_sub(base));
            let lanes = match addresses.iter().fold(0, |differences, other| differences | other ^ address) >> 32 {
                0 => remaining,
                _ => iter_lanes(remaining)
                    .filter(|&lane| split_address(addresses[lane]).0 == slot)
                    .map(|lane| 1 << lane)
                    .sum(),
            };
            perform(memory, &MemoryRequest { offsets, lanes, bytes, access, warp, clock })?;
            match memory.kind {
                _ if !self.options.count_traffic => {}
                MemoryKind::Global => self.counters.record_global_access(offsets, lanes, bytes),
                MemoryKind::Shared => self.counters.record_shared_access(
                    offsets,
                    lanes,
                    bytes,
                    can_pair_lanes && bytes > 4 && are_lanes_paired(offsets, lanes),
                ),
                MemoryKind::Constant | MemoryKind::Local { .. } => {}
            }
            remaining &= !lanes;
        }
        Ok(())
    }
}

/// The `element`th group of `N` bytes.
#[inline(always)]
pub fn get_element_bytes<const N: usize>(bytes: &[u8; 16], element: usize) -> [u8; N] {
    bytes.as_chunks().0[element]
}

fn unpack_element(
    data: &LaneData,
    element: usize,
    ty: Type,
    registers: &mut RegisterFile,
    destination: Register,
    lanes: LaneMask,
) {
    let word = |lane: usize| u32::from_le_bytes(get_element_bytes(&data[lane], element));
    let values: [u64; WARP_SIZE] = match ty.get_bit_width() {
        32 if !destination.is_wide() => return registers.set(destination, &build_array(word), lanes),
        8 => build_array(|lane| data[lane][element].into()),
        16 => build_array(|lane| u16::from_le_bytes(get_element_bytes(&data[lane], element)).into()),
        32 => build_array(|lane| word(lane).into()),
        _ => build_array(|lane| u64::from_le_bytes(get_element_bytes(&data[lane], element))),
    };
    let integer = ty.as_integer();
    registers.set_wide(destination, &build_array(|lane| integer.extend_to_u64(values[lane])), lanes);
}

fn pack_element(data: &mut LaneData, element: usize, ty: Type, registers: &RegisterFile, source: Register) {
    fn write_element<const N: usize>(data: &mut LaneData, element: usize, value: impl Fn(usize) -> [u8; N]) {
        data.iter_mut().enumerate().for_each(|(lane, bytes)| bytes.as_chunks_mut().0[element] = value(lane));
    }
    let words = registers.get(source);
    match ty.get_bit_width() {
        8 => write_element(data, element, |lane| [words[lane] as u8]),
        16 => write_element(data, element, |lane| (words[lane] as u16).to_le_bytes()),
        32 => write_element(data, element, |lane| words[lane].to_le_bytes()),
        _ => {
            let values = registers.get_wide(source);
            write_element(data, element, |lane| values[lane].to_le_bytes());
        }
    }
}
