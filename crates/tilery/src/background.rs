//! Runs the compiler on its own threads, so that it has large stacks and its caller can cancel.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tilery_runtime::os::ForkGuard;
use tilery_runtime::{Error, Result, count_available_threads};

/// The compiler recurses over expressions and nested graphs. Only the pages that it touches cost memory.
const STACK_BYTES: usize = 64 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Signals to a task that its caller has cancelled it.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub fn check_cancelled(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(Error::new_cancelled()) } else { Ok(()) }
    }
}

/// Waits for `task` until `should_stop`. Parallel iterators in it use all cores, and a panic in it becomes an error.
///
/// A `fork` waits for it, since LLVM and the compiler have locks and lazy statics. So `task` must not call this again.
pub fn run_on_compiler_pool<T: Send + 'static>(
    should_stop: Option<&dyn Fn() -> bool>,
    task: impl FnOnce(&Cancellation) -> Result<T> + Send + 'static,
) -> Result<T> {
    // A pool that outlived the task would have no threads in the child of a fork.
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(count_available_threads()).spawn_handler(spawn_worker).build();
    let pool = pool.map_err(|cause| Error::new_failed(format!("cannot start the compiler's threads: {cause}")))?;
    let (sender, receiver) = mpsc::channel();
    let cancellation = Cancellation::default();
    let task_cancellation = cancellation.clone();
    pool.spawn(move || {
        _ = sender.send(catch_unwind(AssertUnwindSafe(|| task(&task_cancellation))).unwrap_or_else(convert_panic))
    });
    // The workers must exit without this thread, whose `should_stop` may wait for a GIL that a forking thread holds.
    drop(pool);
    loop {
        match receiver.recv_timeout(POLL_INTERVAL) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Timeout) if !should_stop.is_some_and(|should_stop| should_stop()) => {}
            Err(_) => {
                cancellation.0.store(true, Ordering::Relaxed);
                return Err(Error::new_cancelled());
            }
        }
    }
}

fn spawn_worker(worker: rayon::ThreadBuilder) -> std::io::Result<()> {
    let run_worker = move || {
        let _guard = ForkGuard::acquire();
        worker.run();
    };
    std::thread::Builder::new().name("tilery-compiler".into()).stack_size(STACK_BYTES).spawn(run_worker).map(drop)
}

fn convert_panic<T>(payload: Box<dyn Any + Send>) -> Result<T> {
    let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    Err(Error::new_internal(format!("the compiler failed: {}", message.unwrap_or("no reason given"))))
}
