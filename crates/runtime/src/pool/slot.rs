//! The partitioning, work stealing and joining of one parallel loop.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use tilery_base::abi::TaskFn;

use super::Scratch;
use crate::cpu::run_in_ieee_mode;
use crate::os::threads;

/// A parallel loop, as seen by one member of the thread team.
#[derive(Clone, Copy)]
pub struct Job {
    task: TaskFn,
    captures: *const c_void,
    iteration_count: i64,
    slots: *const &'static WorkerSlot,
    scratch: *mut u8,
    member_count: u16,
    member_index: u16,
    /// Ranges count in chunks of `1 << chunk_shift` iterations, so that their bounds fit 32 bits.
    chunk_shift: u8,
}

impl Job {
    /// Creates the job of member 0. It must not outlive `slots`.
    pub fn new(
        task: TaskFn,
        captures: *const c_void,
        iteration_count: i64,
        slots: &[&WorkerSlot],
        scratch: *mut u8,
    ) -> Job {
        let chunk_shift = iteration_count.ilog2().saturating_sub(30) as u8;
        let member_count = slots.len() as u16;
        Job {
            task,
            captures,
            iteration_count,
            slots: slots.as_ptr().cast(),
            scratch,
            member_count,
            member_index: 0,
            chunk_shift,
        }
    }

    pub fn with_member_index(&self, member_index: usize, scratch: Scratch) -> Job {
        Job {
            member_index: member_index as u16,
            scratch: scratch.start.wrapping_add(member_index * scratch.stride),
            ..*self
        }
    }

    fn get_slots(&self) -> &[&WorkerSlot] {
        // SAFETY: the slots outlive every use of the job.
        unsafe { std::slice::from_raw_parts(self.slots, self.member_count.into()) }
    }

    pub fn partition_iterations(&self) {
        let chunk_count = ((self.iteration_count as u64 - 1) >> self.chunk_shift) + 1;
        let boundary = |member_index: usize| (chunk_count * member_index as u64).div_ceil(self.member_count.into());
        for (member_index, slot) in self.get_slots().iter().enumerate() {
            slot.pending_range.store(pack_range(boundary(member_index)..boundary(member_index + 1)), Relaxed);
        }
    }

    /// Runs iterations until none is left to start.
    ///
    /// # Safety
    /// As for `ThreadTeam::parallel_for`.
    pub unsafe fn run_iterations(&self) {
        let run = |chunks: Range<u64>| {
            let [begin, end] =
                [chunks.start, chunks.end].map(|chunk| (chunk << self.chunk_shift).min(self.iteration_count as u64));
            // SAFETY: guaranteed by the caller.
            unsafe { (self.task)(self.captures, begin as i64, end as i64, self.scratch) }
        };
        let (before, rest) = self.get_slots().split_at(self.member_index.into());
        std::iter::from_fn(|| rest[0].take_front()).for_each(run);
        for victim in rest[1..].iter().chain(before) {
            std::iter::from_fn(|| victim.steal_back()).for_each(run);
        }
    }
}

const IDLE: u32 = 0;
const SUBMITTED: u32 = 1;
const RUNNING: u32 = 2;
/// Running, while the caller is blocked on the futex.
const RUNNING_WITH_WAITER: u32 = 3;

/// After this timeout the worker may have been preempted, so the caller blocks and frees its core.
const JOIN_SPIN_TIMEOUT: Duration = Duration::from_micros(200);

/// One team member's state in a parallel loop. Adjacent cache lines are fetched in pairs, hence the alignment.
#[repr(C, align(128))]
pub struct WorkerSlot {
    state: AtomicU32,
    /// The packed range of chunks that no thread has started.
    pending_range: AtomicU64,
    job: UnsafeCell<MaybeUninit<Job>>,
}

// SAFETY: `job` is written only while the slot is idle, and read only by the worker that set it to running.
unsafe impl Sync for WorkerSlot {}
// SAFETY: the job's pointers are made to be used on other threads.
unsafe impl Send for WorkerSlot {}

impl Default for WorkerSlot {
    fn default() -> WorkerSlot {
        WorkerSlot { state: IDLE.into(), pending_range: 0.into(), job: MaybeUninit::uninit().into() }
    }
}

impl WorkerSlot {
    /// # Safety
    /// The slot is idle, no other thread submits to it, and `job` stays valid until [`WorkerSlot::join_job`] returns.
    pub unsafe fn submit_job(&self, job: Job) {
        // SAFETY: no worker reads the job of an idle slot.
        unsafe { self.job.get().write(MaybeUninit::new(job)) };
        self.state.store(SUBMITTED, Release);
    }

    /// Runs the submitted job, if any, and returns whether there was one.
    pub fn try_run_job(&self) -> bool {
        let is_claimed =
            self.has_submitted_job() && self.state.compare_exchange(SUBMITTED, RUNNING, Acquire, Relaxed).is_ok();
        if is_claimed {
            // SAFETY: `submit_job` wrote the job, and the submitter waits for the slot to become idle.
            let job = unsafe { self.job.get().read().assume_init() };
            // SAFETY: guaranteed by the submitter.
            run_in_ieee_mode(|| unsafe { job.run_iterations() });
            if self.state.swap(IDLE, Release) == RUNNING_WITH_WAITER {
                threads::wake_waiter(&self.state);
            }
        }
        is_claimed
    }

    fn has_submitted_job(&self) -> bool {
        self.state.load(Relaxed) == SUBMITTED
    }

    /// Cancels the job if it has not started, or waits for the worker that runs it.
    pub fn join_job(&self) {
        if self.has_submitted_job() && self.state.compare_exchange(SUBMITTED, IDLE, Relaxed, Relaxed).is_ok() {
            return;
        }
        if !spin_until(|| self.state.load(Acquire) == IDLE, |elapsed| elapsed < JOIN_SPIN_TIMEOUT)
            && self.state.compare_exchange(RUNNING, RUNNING_WITH_WAITER, Acquire, Acquire).is_ok()
        {
            threads::wait_while_equal(&self.state, RUNNING_WITH_WAITER);
        }
    }

    /// Takes half of the pending range: few calls in total, and small ones at the end, when other threads steal.
    fn take_front(&self) -> Option<Range<u64>> {
        self.take_range(|remaining, half| {
            (remaining.start..remaining.start + half, remaining.start + half..remaining.end)
        })
    }

    fn steal_back(&self) -> Option<Range<u64>> {
        self.take_range(|remaining, half| (remaining.end - half..remaining.end, remaining.start..remaining.end - half))
    }

    /// `split` returns the range to take and the range that remains.
    fn take_range(&self, split: impl Fn(Range<u64>, u64) -> (Range<u64>, Range<u64>)) -> Option<Range<u64>> {
        let halves = |packed: u64| {
            let remaining = packed >> 32..packed & u64::from(u32::MAX);
            (!remaining.is_empty()).then(|| split(remaining.clone(), ((remaining.end - remaining.start) / 2).max(1)))
        };
        let previous =
            self.pending_range.try_update(Relaxed, Relaxed, |packed| Some(pack_range(halves(packed)?.1))).ok()?;
        Some(halves(previous)?.0)
    }
}

fn pack_range(chunks: Range<u64>) -> u64 {
    chunks.start << 32 | chunks.end
}

/// Spins until `is_done`, while `should_spin` accepts the elapsed time. Returns false on timeout.
pub fn spin_until(mut is_done: impl FnMut() -> bool, should_spin: impl Fn(Duration) -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if is_done() {
                return true;
            }
            std::hint::spin_loop();
        }
        if !should_spin(start.get_or_insert_with(Instant::now).elapsed()) {
            return false;
        }
    }
}
