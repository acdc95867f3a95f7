//! Simulated memory, which tracks each byte's initialization state and access history.

use std::ops::Range;

use tilery_base::gpu::WARP_SIZE;

use crate::error::{ExecutionResult, LaneTrap, TrapKind};
use crate::races::{AccessHistory, Clock, ClockView, OrderingRequirement, PriorAccess};
use crate::registers::{LaneMask, build_array, iter_lanes};

/// The upper bits of a generic address select a memory, so an out-of-bounds index cannot reach another.
pub const SLOT_SHIFT: u32 = 36;
pub const SHARED_WINDOW: u64 = 1 << SLOT_SHIFT;
pub const LOCAL_WINDOW: u64 = 2 << SLOT_SHIFT;
pub const FIRST_GLOBAL_SLOT: u64 = 3;

/// Where shared and local memory start in their own spaces: not at zero, and not at the same address.
pub const SHARED_BASE: u64 = 1 << 10;
pub const LOCAL_BASE: u64 = 1 << 24;

/// The value of an uninitialized byte, where reading one is allowed: a NaN as any float.
const UNINITIALIZED_BYTE: u8 = 0xff;

const UNINITIALIZED: u8 = 0;
const INITIALIZED: u8 = 1;
/// The destination of an asynchronous copy holds the data already, but cannot be read.
const IN_FLIGHT: u8 = 2;

/// For each lane, the bytes of one access.
pub type LaneData = [[u8; 16]; WARP_SIZE];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccessKind {
    Read,
    Write,
    /// Volatile or relaxed. Two strong accesses do not race.
    StrongRead,
    StrongWrite,
    NonCoherentRead,
}

impl AccessKind {
    /// The kinds of earlier access that can conflict with this one.
    fn get_conflicting_kinds(self) -> &'static [(AccessKind, OrderingRequirement)] {
        use AccessKind::*;
        use OrderingRequirement::*;
        match self {
            Read => &[(Write, OneOrdered), (StrongWrite, AllOrdered)],
            StrongRead => &[(Write, OneOrdered)],
            NonCoherentRead => &[(Write, NoAccess), (StrongWrite, NoAccess)],
            StrongWrite => &[(NonCoherentRead, NoAccess), (Read, AllOrdered), (Write, AllOrdered)],
            Write => &[
                (NonCoherentRead, NoAccess),
                (Read, AllOrdered),
                (Write, AllOrdered),
                (StrongRead, AllOrdered),
                (StrongWrite, AllOrdered),
            ],
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryKind {
    Global,
    Constant,
    Shared,
    /// The local memory of all the threads of a block, concatenated.
    Local {
        bytes_per_thread: usize,
    },
}

/// One instruction's access to one memory.
pub struct MemoryRequest<'a> {
    pub offsets: &'a [u64; WARP_SIZE],
    pub lanes: LaneMask,
    pub bytes: usize,
    pub access: AccessKind,
    pub warp: usize,
    /// `None` if race detection is disabled.
    pub clock: Option<&'a Clock>,
}

pub struct Memory {
    pub kind: MemoryKind,
    bytes: Vec<u8>,
    states: Vec<u8>,
    histories: [AccessHistory; 5],
}

impl Memory {
    pub fn new(kind: MemoryKind, size: usize) -> Memory {
        Memory { kind, bytes: vec![0; size], states: vec![UNINITIALIZED; size], histories: Default::default() }
    }

    pub fn get_size(&self) -> usize {
        self.bytes.len()
    }

    pub fn mark_uninitialized(&mut self) {
        self.states.fill(UNINITIALIZED);
    }

    pub fn clear_access_history(&mut self) {
        self.histories = Default::default();
    }

    pub fn find_first_uninitialized(&self) -> Option<usize> {
        self.states.iter().position(|&state| state != INITIALIZED)
    }

    pub fn write_from_host(&mut self, range: Range<usize>, bytes: &[u8]) {
        self.bytes[range.clone()].copy_from_slice(bytes);
        self.states[range].fill(INITIALIZED);
    }

    pub fn read_to_host(&self, range: Range<usize>, bytes: &mut [u8]) {
        for ((destination, &byte), &state) in bytes.iter_mut().zip(&self.bytes[range.clone()]).zip(&self.states[range])
        {
            *destination = if state == INITIALIZED { byte } else { UNINITIALIZED_BYTE };
        }
    }

    /// Copies `range`, with its initialization state.
    pub fn snapshot_range(&self, range: Range<usize>) -> Memory {
        let (bytes, states) = (self.bytes[range.clone()].to_vec(), self.states[range].to_vec());
        Memory { kind: self.kind, bytes, states, histories: Default::default() }
    }

    pub fn write_snapshot(&mut self, range: Range<usize>, snapshot: &Memory) {
        self.bytes[range.clone()].copy_from_slice(&snapshot.bytes);
        self.states[range].copy_from_slice(&snapshot.states);
    }

    /// The bytes that one thread can address.
    fn get_addressable_bytes(&self) -> usize {
        if let MemoryKind::Local { bytes_per_thread } = self.kind { bytes_per_thread } else { self.get_size() }
    }

    #[cold]
    fn make_trap(&self, kind: TrapKind, request: &MemoryRequest, lane: usize, cause: &str) -> Box<LaneTrap> {
        let verb = if matches!(request.access, AccessKind::Write | AccessKind::StrongWrite) { "write" } else { "read" };
        let name = match self.kind {
            MemoryKind::Global => "a global buffer",
            MemoryKind::Constant => "a constant array",
            MemoryKind::Shared => "shared memory",
            MemoryKind::Local { .. } => "local memory",
        };
        let (bytes, offset, extent) = (request.bytes, request.offsets[lane] as i64, self.get_addressable_bytes());
        LaneTrap::new(
            kind,
            lane,
            format!("a {verb} of {bytes} bytes at offset {offset} of {name} ({extent} bytes) {cause}"),
        )
    }

    #[cold]
    fn make_race_trap(
        &self,
        request: &MemoryRequest,
        clock: &Clock,
        lane: usize,
        earlier: AccessKind,
        prior_access: PriorAccess,
    ) -> Box<LaneTrap> {
        let prior_access = clock.describe_access(prior_access);
        let (kind, cause) = match (request.access, earlier) {
            (AccessKind::NonCoherentRead, _) => {
                (TrapKind::ReadOnly, format!("is non-coherent, but {prior_access} wrote there"))
            }
            (_, AccessKind::NonCoherentRead) => {
                (TrapKind::ReadOnly, format!("follows a non-coherent read by {prior_access}"))
            }
            (_, AccessKind::Read | AccessKind::StrongRead) => {
                (TrapKind::Race, format!("races with a read by {prior_access}"))
            }
            (_, AccessKind::Write | AccessKind::StrongWrite) => {
                (TrapKind::Race, format!("races with a write by {prior_access}"))
            }
        };
        self.make_trap(kind, request, lane, &cause)
    }

    /// Checks bounds and alignment, and returns each lane's start offset.
    #[inline(always)]
    fn resolve_offsets(&self, request: &MemoryRequest) -> ExecutionResult<[usize; WARP_SIZE]> {
        let end = (self.get_addressable_bytes() + 1).saturating_sub(request.bytes) as u64;
        let misalignment = request.bytes.next_power_of_two() as u64 - 1;
        // Branch-free fast path: usually all lanes are valid, even the inactive ones.
        let (mut bits, mut headroom) = (0, 0);
        for offset in request.offsets {
            (bits, headroom) = (bits | offset, headroom | end.wrapping_sub(1).wrapping_sub(*offset));
        }
        let lanes_to_check = if (bits | headroom) >> 63 == 0 && bits & misalignment == 0 { 0 } else { request.lanes };
        for lane in iter_lanes(lanes_to_check) {
            if request.offsets[lane] >= end {
                return Err(self.make_trap(TrapKind::OutOfBounds, request, lane, "is out of bounds"));
            }
            if request.offsets[lane] & misalignment != 0 {
                return Err(self.make_trap(TrapKind::Misaligned, request, lane, "is misaligned"));
            }
        }
        let mut starts: [usize; WARP_SIZE] = build_array(|lane| request.offsets[lane] as usize);
        if let MemoryKind::Local { bytes_per_thread } = self.kind {
            iter_lanes(request.lanes)
                .for_each(|lane| starts[lane] += (request.warp * WARP_SIZE + lane) * bytes_per_thread);
        }
        Ok(starts)
    }

    fn get_clock_view<'a>(&self, request: &MemoryRequest<'a>) -> Option<ClockView<'a>> {
        let clock = request.clock.filter(|_| matches!(self.kind, MemoryKind::Global | MemoryKind::Shared))?;
        Some(ClockView { clock, outlives_blocks: self.kind == MemoryKind::Global })
    }

    pub fn read(&mut self, request: &MemoryRequest, must_be_initialized: bool, data: &mut LaneData) -> ExecutionResult {
        // With the size a constant, each copy is one move.
        match request.bytes {
            2 => self.read_with_size(request, 2, must_be_initialized, data),
            4 => self.read_with_size(request, 4, must_be_initialized, data),
            8 => self.read_with_size(request, 8, must_be_initialized, data),
            16 => self.read_with_size(request, 16, must_be_initialized, data),
            bytes => self.read_with_size(request, bytes, must_be_initialized, data),
        }
    }

    #[inline(always)]
    fn read_with_size(
        &mut self,
        request: &MemoryRequest,
        size: usize,
        must_be_initialized: bool,
        data: &mut LaneData,
    ) -> ExecutionResult {
        let starts = self.resolve_offsets(request)?;
        let range = |lane: usize| starts[lane]..starts[lane] + size;
        if let Some(view) = self.get_clock_view(request) {
            for &(earlier, requirement) in request.access.get_conflicting_kinds() {
                let history = &self.histories[earlier as usize];
                for lane in iter_lanes(if history.may_conflict(view) { request.lanes } else { 0 }) {
                    if let Some(prior_access) = history.find_conflict(view, lane, range(lane), requirement, |_| true) {
                        return Err(self.make_race_trap(request, view.clock, lane, earlier, prior_access));
                    }
                }
            }
            let history = &mut self.histories[request.access as usize];
            for lane in iter_lanes(request.lanes) {
                history.record_access(view, lane, range(lane));
            }
        }
        for lane in iter_lanes(request.lanes) {
            let states = &self.states[range(lane)];
            if *states == [INITIALIZED; 16][..size] {
                data[lane][..size].copy_from_slice(&self.bytes[range(lane)]);
            } else if states.contains(&IN_FLIGHT) {
                return Err(self.make_trap(
                    TrapKind::InFlight,
                    request,
                    lane,
                    "precedes the wait for its asynchronous copy",
                ));
            } else if must_be_initialized {
                let cause = "reads memory that is uninitialized, or was not written before a barrier";
                return Err(self.make_trap(TrapKind::Uninitialized, request, lane, cause));
            } else {
                self.read_to_host(range(lane), &mut data[lane]);
            }
        }
        Ok(())
    }

    pub fn write(&mut self, request: &MemoryRequest, data: &LaneData) -> ExecutionResult {
        self.write_with_state(request, INITIALIZED, data)
    }

    pub fn start_copy(&mut self, request: &MemoryRequest, data: &LaneData) -> ExecutionResult {
        self.write_with_state(request, IN_FLIGHT, data)
    }

    /// The write takes effect now, so other threads need a barrier after the wait.
    pub fn finish_copy(&mut self, request: &MemoryRequest) {
        let view = self.get_clock_view(request);
        for lane in iter_lanes(request.lanes) {
            let start = request.offsets[lane] as usize;
            self.states[start..start + request.bytes].fill(INITIALIZED);
            if let Some(view) = view {
                self.histories[AccessKind::Write as usize].record_access(view, lane, start..start + request.bytes);
            }
        }
    }

    fn write_with_state(&mut self, request: &MemoryRequest, state: u8, data: &LaneData) -> ExecutionResult {
        match request.bytes {
            4 => self.write_with_size(request, 4, state, data),
            16 => self.write_with_size(request, 16, state, data),
            bytes => self.write_with_size(request, bytes, state, data),
        }
    }

    #[inline(always)]
    fn write_with_size(&mut self, request: &MemoryRequest, size: usize, state: u8, data: &LaneData) -> ExecutionResult {
        let (starts, view) = (self.resolve_offsets(request)?, self.get_clock_view(request));
        for lane in iter_lanes(request.lanes) {
            let (range, data) = (starts[lane]..starts[lane] + size, &data[lane][..size]);
            let is_changed = |offset: usize| {
                self.states[offset] == UNINITIALIZED || self.bytes[offset] != data[offset - range.start]
            };
            if self.kind == MemoryKind::Constant {
                return Err(self.make_trap(TrapKind::ReadOnly, request, lane, "is not allowed"));
            }
            if self.states[range.clone()].iter().fold(0, |all, state| all | state) & IN_FLIGHT != 0
                && range.clone().any(|offset| self.states[offset] == IN_FLIGHT && is_changed(offset))
            {
                return Err(self.make_trap(
                    TrapKind::InFlight,
                    request,
                    lane,
                    "precedes the wait for an asynchronous copy to the same bytes",
                ));
            }
            if let Some(view) = view {
                for &(earlier, requirement) in request.access.get_conflicting_kinds() {
                    let history = &self.histories[earlier as usize];
                    let is_relevant =
                        |mut part: Range<usize>| earlier == AccessKind::NonCoherentRead || part.any(is_changed);
                    if history.may_conflict(view)
                        && let Some(prior_access) =
                            history.find_conflict(view, lane, range.clone(), requirement, is_relevant)
                    {
                        return Err(self.make_race_trap(request, view.clock, lane, earlier, prior_access));
                    }
                }
                self.histories[request.access as usize].record_access(view, lane, range.clone());
            }
            self.bytes[range.clone()].copy_from_slice(data);
            self.states[range].fill(state);
        }
        Ok(())
    }
}

/// The allocations of a device. Addresses are never reused.
#[derive(Default)]
pub struct Heap {
    slots: rustc_hash::FxHashMap<u64, Memory>,
    allocation_count: u64,
}

/// Returns the slot nearest to `address`, and the offset from its start, which wraps if it is negative.
#[inline(always)]
pub fn split_address(address: u64) -> (u64, u64) {
    let slot = address.wrapping_add(1 << (SLOT_SHIFT - 1)) >> SLOT_SHIFT;
    (slot, address.wrapping_sub(slot << SLOT_SHIFT))
}

impl Heap {
    pub fn insert(&mut self, memory: Memory) -> u64 {
        let slot = FIRST_GLOBAL_SLOT + self.allocation_count;
        self.allocation_count += 1;
        self.slots.insert(slot, memory);
        slot << SLOT_SHIFT
    }

    pub fn remove(&mut self, address: u64) -> Option<Memory> {
        let (slot, 0) = split_address(address) else { return None };
        self.slots.remove(&slot)
    }

    pub fn get(&self, slot: u64) -> Option<&Memory> {
        self.slots.get(&slot)
    }

    pub fn get_mut(&mut self, slot: u64) -> Option<&mut Memory> {
        self.slots.get_mut(&slot)
    }

    pub fn clear_access_history(&mut self) {
        self.slots.values_mut().for_each(Memory::clear_access_history);
    }
}
