//! Executes warp collectives, once all member lanes have arrived.

use tilery_base::gpu::WARP_SIZE;

use super::{BlockExecutor, Warp, matrix};
use crate::error::{ExecutionResult, LaneTrap, TrapKind};
use crate::module::{Collective, Shuffle, Vote};
use crate::registers::{LaneMask, POISON, Row, build_array, iter_lanes};

/// The lane that `lane` reads, if that is in range.
fn compute_shuffle_source(mode: Shuffle, lane: usize, operand: u32, bounds: u32) -> Option<usize> {
    let (lane, operand, clamp, segment) =
        (lane as i32, operand as i32 & 31, bounds as i32 & 31, bounds as i32 >> 8 & 31);
    let (min_lane, limit) = (lane & segment, lane & segment | clamp & !segment);
    let source = match mode {
        Shuffle::Up => lane - operand,
        Shuffle::Down => lane + operand,
        Shuffle::Butterfly => lane ^ operand,
        Shuffle::Index => min_lane | operand & !segment,
    };
    let in_range = if matches!(mode, Shuffle::Up) { source >= limit } else { source <= limit };
    in_range.then_some(source as usize)
}

fn check_members(lanes: LaneMask, members: &Row) -> ExecutionResult {
    if lanes == LaneMask::MAX && *members == [LaneMask::MAX; WARP_SIZE] {
        return Ok(());
    }
    for lane in iter_lanes(lanes) {
        let mask = members[lane];
        if mask >> lane & 1 == 0 {
            return Err(LaneTrap::new(TrapKind::Divergence, lane, format!("is not in its own member mask, {mask:#x}")));
        }
        if let Some(other) = iter_lanes(mask).find(|&other| members[other] != mask) {
            let message = format!("has the mask {mask:#x}, but lane {other} has {:#x}", members[other]);
            return Err(LaneTrap::new(TrapKind::Divergence, lane, message));
        }
    }
    Ok(())
}

impl BlockExecutor<'_> {
    pub(super) fn execute_collective(
        &mut self,
        warp: &mut Warp,
        op: &Collective,
        lanes: LaneMask,
        members: &Row,
    ) -> ExecutionResult {
        check_members(lanes, members)?;
        match *op {
            Collective::Sync => self.clock.record_warp_sync(lanes, members),
            Collective::Shuffle { mode, destination: to, in_range, value, lane, bounds } => {
                let [values, operands, bounds] = [value, lane, bounds].map(|register| *warp.registers.get(register));
                let sources: [_; WARP_SIZE] =
                    build_array(|lane| compute_shuffle_source(mode, lane, operands[lane], bounds[lane]));
                // A kernel may read a non-member lane, as long as it discards the value.
                let read = |lane: usize| match sources[lane].unwrap_or(lane) {
                    source if members[lane] >> source & 1 != 0 => values[source],
                    _ => POISON,
                };
                warp.registers.set(to, &build_array(read), lanes);
                if let Some(in_range) = in_range {
                    warp.registers.set(in_range, &sources.map(|source| source.is_some().into()), lanes);
                }
            }
            Collective::Vote { mode, destination: to, predicate } => {
                let true_lanes = warp.evaluate_predicate(predicate);
                let result = |member_lanes: LaneMask| match (mode, true_lanes & member_lanes) {
                    (Vote::All, true_lanes) => (true_lanes == member_lanes).into(),
                    (Vote::Any, true_lanes) => (true_lanes != 0).into(),
                    (Vote::Uniform, true_lanes) => (true_lanes == 0 || true_lanes == member_lanes).into(),
                    (Vote::Ballot, true_lanes) => true_lanes,
                };
                warp.registers.set(to, &members.map(result), lanes);
            }
            Collective::LoadMatrix { source: from, transposed, destinations: ref to } => {
                self.load_matrices(&mut warp.registers, from, transposed, to)?;
            }
            Collective::Mma(ref multiply) => matrix::execute_mma(&mut warp.registers, multiply),
        }
        Ok(())
    }
}
