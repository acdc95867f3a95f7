//! Detects data races: unordered accesses to the same memory.
//!
//! A logical clock advances at each block start and barrier, and memory records the time and thread of its last
//! accesses.

use std::ops::Range;

use tilery_base::gpu::WARP_SIZE;

use crate::registers::{LaneMask, get_first_lane, iter_lanes};

type Time = u32;

const PAGE_BYTES: usize = 4096;

#[derive(Clone)]
struct WarpSyncs {
    /// The last time that all lanes synchronized.
    full_warp: Time,
    /// The last time that each pair of lanes synchronized in a partial warp.
    pairs: [[Time; WARP_SIZE]; WARP_SIZE],
}

pub struct Clock {
    now: Time,
    block_starts: Vec<Time>,
    block_start: Time,
    last_barrier: Time,
    syncs: Vec<WarpSyncs>,
    /// The index of the running warp.
    pub warp: usize,
}

impl Clock {
    pub fn new(warps: usize) -> Clock {
        let syncs = vec![WarpSyncs { full_warp: 0, pairs: [[0; WARP_SIZE]; WARP_SIZE] }; warps];
        Clock { now: 0, block_starts: Vec::new(), block_start: 0, last_barrier: 0, syncs, warp: 0 }
    }

    pub fn start_block(&mut self) {
        self.record_barrier();
        self.block_start = self.now;
        self.block_starts.push(self.now);
    }

    pub fn record_barrier(&mut self) {
        self.now += 1;
        self.last_barrier = self.now;
    }

    /// `members` holds, for each of the `lanes`, the lanes that it synchronizes with.
    pub fn record_warp_sync(&mut self, lanes: LaneMask, members: &[LaneMask; WARP_SIZE]) {
        self.now += 1;
        let syncs = &mut self.syncs[self.warp];
        if members[get_first_lane(lanes)] == LaneMask::MAX {
            syncs.full_warp = self.now;
        } else {
            iter_lanes(lanes)
                .for_each(|lane| iter_lanes(members[lane]).for_each(|other| syncs.pairs[lane][other] = self.now));
        }
    }

    pub fn describe_access(&self, prior_access: PriorAccess) -> String {
        let block = self.block_starts.partition_point(|&start| start <= prior_access.time) - 1;
        format!("thread {} of block {block}", prior_access.thread)
    }
}

/// A thread's earlier access.
#[derive(Clone, Copy)]
pub struct PriorAccess {
    time: Time,
    thread: u16,
}

/// The accesses to one cell that may still conflict: those of the last warp, and one earlier access.
#[derive(Clone, Copy, Default)]
struct ShadowCell {
    /// Zero if the cell was never accessed.
    time: Time,
    lanes: LaneMask,
    earlier_time: Time,
    earlier_thread: u16,
    warp: u16,
}

impl ShadowCell {
    fn get_prior_access(&self, lanes: LaneMask) -> PriorAccess {
        PriorAccess { time: self.time, thread: self.warp * WARP_SIZE as u16 + get_first_lane(lanes) as u16 }
    }
}

/// The clock, with the lifetime of one memory.
#[derive(Clone, Copy)]
pub struct ClockView<'a> {
    pub clock: &'a Clock,
    pub outlives_blocks: bool,
}

impl ClockView<'_> {
    #[inline(always)]
    fn is_other_block(self, time: Time) -> bool {
        self.outlives_blocks && (1..self.clock.block_start).contains(&time)
    }

    #[inline(always)]
    fn is_unsynchronized(self, time: Time) -> bool {
        time >= self.clock.last_barrier || self.is_other_block(time)
    }

    #[inline(always)]
    fn is_current_warp(self, cell: &ShadowCell) -> bool {
        cell.time >= self.clock.last_barrier && usize::from(cell.warp) == self.clock.warp
    }

    /// The lanes of the cell's last warp whose accesses are not known to happen before the current access of `lane`.
    #[inline(always)]
    fn find_unordered_lanes(self, cell: &ShadowCell, lane: usize) -> LaneMask {
        if !self.is_current_warp(cell) {
            return if self.is_unsynchronized(cell.time) { cell.lanes } else { 0 };
        }
        let others = cell.lanes & !(1 << lane);
        if cell.time == self.clock.now {
            return others;
        }
        let syncs = &self.clock.syncs[self.clock.warp];
        let unsynchronized =
            iter_lanes(others).filter(|&other| syncs.full_warp.max(syncs.pairs[lane][other]) <= cell.time);
        unsynchronized.fold(0, |lanes, other| lanes | 1 << other)
    }
}

/// The ordering that an access requires of earlier accesses of one kind.
#[derive(Clone, Copy)]
pub enum OrderingRequirement {
    AllOrdered,
    /// Unordered writes all stored the same value, so a read need only follow one of them.
    OneOrdered,
    NoAccess,
}

/// A page of shadow cells, each as large as the smallest access to the page.
#[derive(Default)]
struct ShadowPage {
    cell_shift: u32,
    cells: Vec<ShadowCell>,
}

impl ShadowPage {
    #[inline(always)]
    fn get_cell_range(&self, bytes: &Range<usize>) -> Range<usize> {
        (bytes.start % PAGE_BYTES) >> self.cell_shift..(((bytes.end - 1) % PAGE_BYTES) >> self.cell_shift) + 1
    }

    #[cold]
    fn split_cells(&mut self, cell_shift: u32) {
        let get_coarse_cell = |cell_index: usize| {
            self.cells.get(cell_index << cell_shift >> self.cell_shift).copied().unwrap_or_default()
        };
        *self = ShadowPage { cell_shift, cells: (0..PAGE_BYTES >> cell_shift).map(get_coarse_cell).collect() };
    }
}

/// The accesses of one kind to one memory. Each is aligned, so it lies within a page.
#[derive(Default)]
pub struct AccessHistory {
    latest: Time,
    pages: Vec<ShadowPage>,
}

impl AccessHistory {
    /// Whether any access could conflict with one made now.
    #[inline]
    pub fn may_conflict(&self, view: ClockView) -> bool {
        self.latest >= if view.outlives_blocks { 1 } else { view.clock.last_barrier }
    }

    /// Finds an access that violates `requirement`, in a part of `bytes` for which `is_relevant` is true.
    #[inline(always)]
    pub fn find_conflict(
        &self,
        view: ClockView,
        lane: usize,
        bytes: Range<usize>,
        requirement: OrderingRequirement,
        is_relevant: impl Fn(Range<usize>) -> bool,
    ) -> Option<PriorAccess> {
        let page = self.pages.get(bytes.start / PAGE_BYTES).filter(|page| !page.cells.is_empty())?;
        for cell_index in page.get_cell_range(&bytes) {
            let cell = &page.cells[cell_index];
            let unordered = view.find_unordered_lanes(cell, lane);
            let prior_access = match requirement {
                OrderingRequirement::AllOrdered if unordered != 0 => cell.get_prior_access(unordered),
                OrderingRequirement::AllOrdered if view.is_unsynchronized(cell.earlier_time) => {
                    PriorAccess { time: cell.earlier_time, thread: cell.earlier_thread }
                }
                OrderingRequirement::OneOrdered if unordered != 0 && unordered == cell.lanes => {
                    cell.get_prior_access(unordered)
                }
                OrderingRequirement::NoAccess if cell.time != 0 => cell.get_prior_access(cell.lanes),
                _ => continue,
            };
            let start = bytes.start / PAGE_BYTES * PAGE_BYTES + (cell_index << page.cell_shift);
            if is_relevant(start.max(bytes.start)..(start + (1 << page.cell_shift)).min(bytes.end)) {
                return Some(prior_access);
            }
        }
        None
    }

    #[inline(always)]
    pub fn record_access(&mut self, view: ClockView, lane: usize, bytes: Range<usize>) {
        self.latest = view.clock.now;
        if bytes.start / PAGE_BYTES >= self.pages.len() {
            self.pages.resize_with(bytes.start / PAGE_BYTES + 1, ShadowPage::default);
        }
        let (page, cell_shift) = (&mut self.pages[bytes.start / PAGE_BYTES], bytes.len().trailing_zeros());
        if page.cells.is_empty() || cell_shift < page.cell_shift {
            page.split_cells(cell_shift);
        }
        let span = page.get_cell_range(&bytes);
        for cell in &mut page.cells[span] {
            let mut unordered = view.find_unordered_lanes(cell, lane);
            if unordered != 0 && !view.is_current_warp(cell) {
                // No barrier will ever order an access of another block, so that one is kept.
                if !view.is_other_block(cell.earlier_time) {
                    PriorAccess { time: cell.earlier_time, thread: cell.earlier_thread } =
                        cell.get_prior_access(unordered);
                }
                unordered = 0;
            }
            (cell.time, cell.warp, cell.lanes) = (view.clock.now, view.clock.warp as u16, unordered | 1 << lane);
        }
    }
}
