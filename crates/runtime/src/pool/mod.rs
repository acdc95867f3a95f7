//! The process-wide thread pool, which all models share.
//!
//! A run forms a [`ThreadTeam`]: its own thread, and idle workers up to its fair share of the cores. Each member starts
//! a parallel loop on its own contiguous range of iterations, so that the rows it wrote in the previous kernel are in
//! its cache, and then steals from the end of the other members' ranges. A submitted job can be cancelled, so a
//! sleeping or preempted worker that has not started it blocks no other thread.

mod slot;
mod worker;

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use slot::{Job, WorkerSlot};
use smallvec::SmallVec;
use tilery_base::abi::TaskFn;
use worker::Worker;

use crate::os::fork;
use crate::os::threads::{self, CoreId};
use crate::{Error, Result};

/// The maximum thread count of one run.
pub const MAX_THREADS: usize = 1024;

/// The number of threads that this process can run concurrently, given its affinity and its cgroup's quota.
pub fn count_available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

/// Rejects a thread count outside `1..=MAX_THREADS`.
pub fn check_thread_count(threads: usize) -> Result<usize> {
    let make_error =
        || Error::new_invalid_argument(format!("threads is {threads}, but must be from 1 to {MAX_THREADS}"));
    (1..=MAX_THREADS).contains(&threads).then_some(threads).ok_or_else(make_error)
}

struct ThreadPool {
    /// A child process has none of its parent's threads, and so needs a new pool.
    generation: u32,
    core_count: usize,
    /// The sum of the thread counts that active runs request.
    requested_thread_count: AtomicUsize,
    /// The number of workers assigned to a run.
    acquired_worker_count: AtomicUsize,
    /// Most recently used last.
    idle_workers: Mutex<Vec<&'static Worker>>,
}

static POOL: AtomicPtr<ThreadPool> = AtomicPtr::new(ptr::null_mut());

impl ThreadPool {
    fn get_global() -> &'static ThreadPool {
        let published = POOL.load(Acquire);
        // SAFETY: a pool, once published, is never freed.
        let pool = unsafe { published.as_ref() };
        pool.filter(|pool| pool.generation == fork::get_generation())
            .unwrap_or_else(|| ThreadPool::initialize_global(published))
    }

    #[cold]
    fn initialize_global(previous: *mut ThreadPool) -> &'static ThreadPool {
        let (generation, cores) = (fork::get_generation(), count_available_threads());
        let pool = ThreadPool {
            generation,
            core_count: cores,
            requested_thread_count: 0.into(),
            acquired_worker_count: 0.into(),
            idle_workers: Mutex::default(),
        };
        // Of threads that race here, one wins, and the others leak a few words.
        let _ = POOL.compare_exchange(previous, Box::leak(Box::new(pool)), AcqRel, Acquire);
        ThreadPool::get_global()
    }

    fn lock_idle_workers(&self) -> MutexGuard<'_, Vec<&'static Worker>> {
        self.idle_workers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each thread's scratch memory: `stride` bytes, one after another from `start`.
#[derive(Clone, Copy)]
pub(crate) struct Scratch {
    pub start: *mut u8,
    pub stride: usize,
}

/// The threads of one run.
pub(crate) struct ThreadTeam {
    pool: &'static ThreadPool,
    thread_count: usize,
    workers: SmallVec<&'static Worker, 8>,
}

impl ThreadTeam {
    pub fn new(threads: usize) -> ThreadTeam {
        let pool = ThreadPool::get_global();
        pool.requested_thread_count.fetch_add(threads, Relaxed);
        ThreadTeam { pool, thread_count: threads, workers: SmallVec::new() }
    }

    pub fn has_workers(&self) -> bool {
        !self.workers.is_empty()
    }

    /// Acquires or releases workers, so that concurrent runs divide the cores in proportion to their thread counts.
    pub fn rebalance_workers(&mut self) {
        let capacity = self.pool.core_count.max(self.thread_count);
        let requested_thread_count = self.pool.requested_thread_count.load(Relaxed);
        let fair_share = if requested_thread_count <= capacity {
            self.thread_count
        } else {
            (self.thread_count * capacity / requested_thread_count).max(1)
        };
        self.release_workers(fair_share - 1);
        while self.workers.len() + 1 < fair_share && self.pool.acquired_worker_count.load(Relaxed) + 1 < capacity {
            let idle = self.pool.lock_idle_workers().pop();
            // If no thread can be spawned, the run continues with its current workers.
            let Some(worker) = idle.or_else(Worker::spawn) else { return };
            self.pool.acquired_worker_count.fetch_add(1, Relaxed);
            worker.acquire(self.get_caller_core());
            self.workers.push(worker);
        }
    }

    /// The core that workers must avoid, or `None` if the team has more threads than there are cores.
    fn get_caller_core(&self) -> Option<CoreId> {
        threads::get_current_core().filter(|_| self.thread_count <= self.pool.core_count)
    }

    fn release_workers(&mut self, retained_count: usize) {
        if self.workers.len() > retained_count {
            self.pool.acquired_worker_count.fetch_sub(self.workers.len() - retained_count, Relaxed);
            // Reversed, so that the next run acquires them at the same member indices.
            self.pool
                .lock_idle_workers()
                .extend(self.workers.drain(retained_count..).rev().inspect(|worker| worker.release()));
        }
    }

    /// Calls `task` on ranges that partition `0..count`.
    ///
    /// # Safety
    /// The calls must be sound on several threads at once, and `scratch` must cover the team's maximum thread count.
    pub unsafe fn parallel_for(&mut self, task: TaskFn, captures: *const c_void, count: i64, scratch: Scratch) {
        if count > 1 {
            self.rebalance_workers();
        }
        let active_workers = &self.workers[..self.workers.len().min((count.max(1) - 1) as usize)];
        if active_workers.is_empty() {
            if count > 0 {
                // SAFETY: guaranteed by the caller.
                unsafe { task(captures, 0, count, scratch.start) };
            }
            return;
        }
        let caller_slot = WorkerSlot::default();
        let mut slots = SmallVec::<&WorkerSlot, 32>::new();
        slots.push(&caller_slot);
        slots.extend(active_workers.iter().map(|worker| &worker.slot));
        let job = Job::new(task, captures, count, &slots, scratch.start);
        let caller_core = self.get_caller_core();
        // Assign every range before any worker can steal.
        job.partition_iterations();
        for (worker_index, worker) in active_workers.iter().enumerate() {
            // SAFETY: this team owns the worker exclusively, and the job is joined below while `slots` is alive.
            unsafe { worker.submit_job(job.with_member_index(worker_index + 1, scratch), caller_core) };
        }
        // SAFETY: guaranteed by the caller.
        unsafe { job.run_iterations() };
        active_workers.iter().for_each(|worker| worker.slot.join_job());
    }
}

impl Drop for ThreadTeam {
    fn drop(&mut self) {
        self.release_workers(0);
        self.pool.requested_thread_count.fetch_sub(self.thread_count, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU32};

    use super::*;

    unsafe extern "C" fn count_visits(captures: *const c_void, begin: i64, end: i64, scratch: *mut u8) {
        // SAFETY: the test passes its list of counters, and a byte of scratch for each thread.
        let (visits, in_use) = unsafe { (&*captures.cast::<Vec<AtomicU32>>(), AtomicBool::from_ptr(scratch.cast())) };
        assert!(begin < end && !in_use.swap(true, Relaxed));
        visits[begin as usize..end as usize].iter().for_each(|visit| _ = visit.fetch_add(1, Relaxed));
        in_use.store(false, Relaxed);
    }

    #[test]
    fn parallel_for_runs_each_iteration_once_under_contention() {
        let run = |threads: usize| {
            for count in (0..200).cycle().take(3000) {
                let mut team = ThreadTeam::new(threads);
                let visits: Vec<AtomicU32> = (0..count).map(|_| 0.into()).collect();
                let mut flags = vec![0; threads];
                let scratch = Scratch { start: flags.as_mut_ptr(), stride: 1 };
                let captures = (&raw const visits).cast();
                for _ in 0..3 {
                    // SAFETY: the task touches only atomics.
                    unsafe { team.parallel_for(count_visits, captures, count, scratch) };
                }
                assert!(visits.iter().all(|visit| visit.load(Relaxed) == 3));
            }
        };
        run(2);
        std::thread::scope(|scope| [1, 2, 5, 9].map(|threads| scope.spawn(move || run(threads))).map(drop));
    }
}
