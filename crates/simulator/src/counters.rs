//! Performance counters, as a profiler would report them.

use std::fmt;
use std::ops::AddAssign;

use tilery_base::gpu::WARP_SIZE;

use crate::registers::{LaneMask, iter_lanes};

const SECTOR_BYTES: u64 = 32;
const BANK_COUNT: usize = 32;
const BANK_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionClass {
    /// Includes logic and selection.
    Integer,
    Float,
    Conversion,
    /// Includes parameter loads. An assembler removes most of these.
    Move,
    /// Includes constant loads, and loads through generic addresses.
    GlobalLoad,
    GlobalStore,
    /// Includes `ldmatrix`.
    SharedLoad,
    SharedStore,
    Local,
    AsyncCopy,
    Matrix,
    /// Includes votes.
    Shuffle,
    /// Branches, barriers and waits.
    Control,
}

impl InstructionClass {
    pub const ALL: [InstructionClass; 13] = {
        use InstructionClass::*;
        [
            Integer,
            Float,
            Conversion,
            Move,
            GlobalLoad,
            GlobalStore,
            SharedLoad,
            SharedStore,
            Local,
            AsyncCopy,
            Matrix,
            Shuffle,
            Control,
        ]
    };
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PerformanceCounters {
    pub(crate) by_class: [u64; InstructionClass::ALL.len()],
    pub launches: u64,
    /// The 32-byte sectors that each access of a warp touched, summed.
    pub global_sectors: u64,
    /// The bytes that the threads requested.
    pub global_bytes: u64,
    /// Shared memory wavefronts: passes through the banks.
    pub shared_wavefronts: u64,
    /// The wavefront count without bank conflicts.
    pub ideal_shared_wavefronts: u64,
    /// Counted once per block that passes a barrier.
    pub barriers: u64,
}

impl PerformanceCounters {
    /// PTX instructions, once for each warp, or part of a diverged warp, that ran them.
    pub fn get_instruction_count(&self, class: InstructionClass) -> u64 {
        self.by_class[class as usize]
    }

    pub fn get_total_instruction_count(&self) -> u64 {
        self.by_class.iter().sum()
    }

    pub(crate) fn record_global_access(&mut self, offsets: &[u64; WARP_SIZE], lanes: LaneMask, bytes: usize) {
        let (mut sectors, mut count, mut max_sector) = ([0; WARP_SIZE], 0, 0);
        for lane in iter_lanes(lanes) {
            let sector = offsets[lane] / SECTOR_BYTES;
            if count == 0 || sector > max_sector || (sector != max_sector && !sectors[..count].contains(&sector)) {
                sectors[count] = sector;
                count += 1;
                max_sector = max_sector.max(sector);
            }
        }
        self.global_sectors += count as u64;
        self.global_bytes += u64::from(lanes.count_ones()) * bytes as u64;
    }

    /// Wide accesses are served for half or a quarter of a warp at a time, or for twice that if `is_paired`.
    pub(crate) fn record_shared_access(
        &mut self,
        offsets: &[u64; WARP_SIZE],
        lanes: LaneMask,
        bytes: usize,
        is_paired: bool,
    ) {
        let word_shift = bytes.max(BANK_BYTES).ilog2();
        let slots = (BANK_COUNT * BANK_BYTES) >> word_shift;
        let width = (slots << u32::from(is_paired)).min(WARP_SIZE);
        for first in (0..WARP_SIZE).step_by(width) {
            let phase = lanes & (LaneMask::MAX >> (WARP_SIZE - width) << first);
            let (mut conflict_counts, mut last, mut max_conflicts) = ([0u8; BANK_COUNT], [u32::MAX; BANK_COUNT], 0);
            for lane in iter_lanes(phase) {
                let word = (offsets[lane] >> word_shift) as u32;
                let slot = word as usize & (slots - 1);
                let is_duplicate =
                    || iter_lanes(phase & ((1 << lane) - 1)).any(|other| (offsets[other] >> word_shift) as u32 == word);
                if last[slot] != word && (conflict_counts[slot] < 2 || !is_duplicate()) {
                    last[slot] = word;
                    conflict_counts[slot] += 1;
                    max_conflicts = max_conflicts.max(conflict_counts[slot]);
                }
            }
            self.shared_wavefronts += u64::from(max_conflicts);
            self.ideal_shared_wavefronts += u64::from(phase != 0);
        }
    }
}

/// Whether pairs of lanes request the same address, so that one read serves both.
pub fn are_lanes_paired(offsets: &[u64; WARP_SIZE], lanes: LaneMask) -> bool {
    let has_same_address = |lane: usize, other: usize| lanes >> other & 1 == 0 || offsets[lane] == offsets[other];
    [1, 2].into_iter().any(|distance| iter_lanes(lanes).all(|lane| has_same_address(lane, lane ^ distance)))
}

impl AddAssign<&PerformanceCounters> for PerformanceCounters {
    fn add_assign(&mut self, other: &PerformanceCounters) {
        self.by_class.iter_mut().zip(other.by_class).for_each(|(sum, count)| *sum += count);
        self.launches += other.launches;
        self.global_sectors += other.global_sectors;
        self.global_bytes += other.global_bytes;
        self.shared_wavefronts += other.shared_wavefronts;
        self.ideal_shared_wavefronts += other.ideal_shared_wavefronts;
        self.barriers += other.barriers;
    }
}

impl fmt::Display for PerformanceCounters {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let used = InstructionClass::ALL.into_iter().filter(|&class| self.get_instruction_count(class) > 0);
        let classes: Vec<_> = used.map(|class| format!("{class:?} {}", self.get_instruction_count(class))).collect();
        writeln!(f, "{} launches, {} barriers", self.launches, self.barriers)?;
        writeln!(f, "{} warp instructions: {}", self.get_total_instruction_count(), classes.join(", "))?;
        writeln!(
            f,
            "global: {} bytes transferred for {} requested",
            self.global_sectors * SECTOR_BYTES,
            self.global_bytes
        )?;
        write!(
            f,
            "shared: {} wavefronts, {} without bank conflicts",
            self.shared_wavefronts, self.ideal_shared_wavefronts
        )
    }
}
