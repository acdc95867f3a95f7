//! Long tasks without the GIL, which Ctrl-C can still stop.

use std::cell::{Cell, OnceCell};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors;

/// Looking for signals takes the GIL, which another thread may hold for milliseconds.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// Stops the runs that it is given to, from any thread.
#[pyclass(frozen, module = "tilery")]
#[derive(Default)]
pub struct Cancellation(AtomicBool);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Cancellation {
        Cancellation::default()
    }

    /// While this is true, runs stop before their next kernel.
    #[getter]
    fn cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    #[setter]
    fn set_cancelled(&self, cancelled: bool) {
        self.0.store(cancelled, Ordering::Relaxed);
    }
}

/// Runs `task` with the GIL released. It is given a function that returns whether to stop.
pub fn run_interruptibly<T: Send>(
    py: Python,
    cancellation: Option<&Cancellation>,
    task: impl FnOnce(&dyn Fn() -> bool) -> tilery::Result<T> + Send,
) -> PyResult<T> {
    let (result, raised) = py.detach(|| {
        let (last_check, raised) = (Cell::new(Instant::now()), OnceCell::new());
        let should_stop = || {
            if last_check.get().elapsed() > SIGNAL_INTERVAL {
                last_check.set(Instant::now());
                if is_main_thread()
                    && let Err(exception) = Python::attach(|py| py.check_signals())
                {
                    raised.get_or_init(|| exception);
                }
            }
            raised.get().is_some() || cancellation.is_some_and(Cancellation::cancelled)
        };
        (task(&should_stop), raised.into_inner())
    });
    raised.map_or_else(|| result.map_err(errors::to_python), Err)
}

/// Python handles signals on no other.
fn is_main_thread() -> bool {
    // SAFETY: the call has no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) == i64::from(std::process::id()) }
}
