//! Runs the tasks of a host operator on the run's threads.

use std::ffi::c_void;
use std::sync::Mutex;

use smallvec::SmallVec;

use crate::pool::{Scratch, ThreadTeam};

/// A task with fewer simple operations than this costs more to distribute than to run.
const MIN_TASK_COST: usize = 1 << 14;
const MAX_TASK_COUNT: usize = 64;

/// How many of `item_count` items, of `item_cost` simple operations each, one task should process. Never zero.
pub fn get_items_per_task(item_count: usize, item_cost: usize) -> usize {
    MIN_TASK_COST.div_ceil(item_cost.max(1)).max(item_count.div_ceil(MAX_TASK_COUNT))
}

/// Calls `body` once on each of `tasks`, in any order.
pub fn run_tasks<T: Send>(team: &mut ThreadTeam, tasks: impl IntoIterator<Item = T>, body: impl Fn(T) + Sync) {
    type RunTask<'a> = &'a (dyn Fn(usize) + Sync);

    unsafe extern "C" fn run_range(captures: *const c_void, begin: i64, end: i64, _: *mut u8) {
        // SAFETY: `captures` points to the `RunTask` below, which outlives the parallel loop.
        (begin as usize..end as usize).for_each(unsafe { *captures.cast::<RunTask>() });
    }

    let tasks: SmallVec<Mutex<Option<T>>, 2> = tasks.into_iter().map(|task| Mutex::new(Some(task))).collect();
    let run_task: RunTask = &|index| tasks[index].lock().into_iter().filter_map(|mut task| task.take()).for_each(&body);
    let scratch = Scratch { start: std::ptr::null_mut(), stride: 0 };
    // SAFETY: the closure is `Sync`, and uses no scratch memory.
    unsafe { team.parallel_for(run_range, (&raw const run_task).cast(), tasks.len() as i64, scratch) };
}
