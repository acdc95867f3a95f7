//! A worker thread, which spins for a timeout after each job and then sleeps.
//!
//! The scheduler often wakes a thread on the waker's core, and leaves it there while another core idles. So the
//! caller's core is excluded from a worker's affinity until the worker runs, and a worker on that core migrates.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use super::slot::{Job, WorkerSlot, spin_until};
use crate::os::threads::{self, CoreId, ThreadId};

/// Long enough to outlast a serial kernel or a host step.
const ACQUIRED_SPIN_TIMEOUT: Duration = Duration::from_millis(2);
/// Long enough that calls made back to back need no wake-up.
const IDLE_SPIN_TIMEOUT: Duration = Duration::from_micros(300);
/// After this long without a job, the worker yields its core while it spins.
const YIELD_AFTER: Duration = Duration::from_micros(30);

const NO_CORE: CoreId = CoreId::MAX;
const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;

pub struct Worker {
    pub slot: WorkerSlot,
    is_acquired: AtomicBool,
    sleep_state: AtomicU32,
    /// The core to avoid.
    caller_core: AtomicU32,
    /// A core that was removed from the thread's affinity mask, and must be restored.
    excluded_core: AtomicU32,
    thread: OnceLock<ThreadId>,
}

impl Worker {
    /// A worker lives as long as the process.
    pub fn spawn() -> Option<&'static Worker> {
        let worker = Arc::new(Worker {
            slot: WorkerSlot::default(),
            is_acquired: false.into(),
            sleep_state: AWAKE.into(),
            caller_core: NO_CORE.into(),
            excluded_core: NO_CORE.into(),
            thread: OnceLock::new(),
        });
        let thread_worker = Arc::clone(&worker);
        thread::Builder::new().name("tilery-worker".into()).spawn(move || thread_worker.run_worker_loop()).ok()?;
        Some(Box::leak(Box::new(worker)))
    }

    pub fn acquire(&self, caller_core: Option<CoreId>) {
        self.is_acquired.store(true, Relaxed);
        self.wake(caller_core);
    }

    pub fn release(&self) {
        self.is_acquired.store(false, Relaxed);
    }

    /// # Safety
    /// As for [`WorkerSlot::submit_job`].
    pub unsafe fn submit_job(&self, job: Job, caller_core: Option<CoreId>) {
        // SAFETY: guaranteed by the caller.
        unsafe { self.slot.submit_job(job) };
        self.wake(caller_core);
    }

    /// May miss a worker that is about to sleep. Then other threads steal its range, and the next job wakes it.
    fn wake(&self, caller_core: Option<CoreId>) {
        let core = caller_core.unwrap_or(NO_CORE);
        if self.caller_core.load(Relaxed) != core {
            self.caller_core.store(core, Relaxed);
        }
        if self.sleep_state.load(Acquire) == ASLEEP {
            if self.thread.get().is_some_and(|thread| thread.exclude_core(core)) {
                self.excluded_core.store(core, Relaxed);
            }
            self.sleep_state.store(AWAKE, Release);
            threads::wake_waiter(&self.sleep_state);
        }
    }

    fn run_worker_loop(&self) {
        let thread = *self.thread.get_or_init(ThreadId::get_current);
        let poll_job = || {
            let core = self.caller_core.load(Relaxed);
            if threads::get_current_core() == Some(core) && thread.exclude_core(core) {
                thread.allow_core(core);
            }
            self.slot.try_run_job()
        };
        let should_spin = |elapsed| {
            if elapsed > YIELD_AFTER {
                thread::yield_now();
            }
            elapsed < IDLE_SPIN_TIMEOUT || (elapsed < ACQUIRED_SPIN_TIMEOUT && self.is_acquired.load(Relaxed))
        };
        loop {
            while spin_until(poll_job, should_spin) {}
            self.sleep_state.store(ASLEEP, Release);
            threads::wait_while_equal(&self.sleep_state, ASLEEP);
            thread.allow_core(self.excluded_core.swap(NO_CORE, Relaxed));
        }
    }
}
