//! Times the steps that no kernel performs.

use std::time::{Duration, Instant};

use crate::program::Action;

/// One execution of an [`Action::Node`].
#[derive(Clone, Debug)]
pub struct HostStepRecord {
    /// An index into [`Program::blocks`](crate::Program::blocks).
    pub block: usize,
    /// An index into that block's steps.
    pub step: usize,
    /// Excludes the steps inside a branch or a loop body.
    pub time: Duration,
}

pub struct HostProfiler<'r> {
    records: &'r mut Vec<HostStepRecord>,
    /// The sum of the exclusive times of all finished steps.
    finished_time: Duration,
}

pub struct StepTimer {
    start: Instant,
    finished_time: Duration,
}

impl HostProfiler<'_> {
    pub fn new(records: &mut Vec<HostStepRecord>) -> HostProfiler<'_> {
        HostProfiler { records, finished_time: Duration::ZERO }
    }

    pub fn start_step(&self) -> StepTimer {
        StepTimer { start: Instant::now(), finished_time: self.finished_time }
    }

    pub fn finish_step(&mut self, timer: StepTimer, block: usize, step: usize, action: &Action) {
        let time = timer.start.elapsed().saturating_sub(self.finished_time - timer.finished_time);
        self.finished_time += time;
        if matches!(action, Action::Node { .. }) {
            self.records.push(HostStepRecord { block, step, time });
        }
    }
}
