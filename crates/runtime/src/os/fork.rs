//! Synchronization that stays valid in the child of a `fork`, where only the forking thread exists.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::threads::{wait_while_equal, wake_all};

static GENERATION: AtomicU32 = AtomicU32::new(1);
/// The number of threads that hold a [`ForkGuard`], plus [`PENDING_FORK`] for each thread that is forking.
static GATE: AtomicU32 = AtomicU32::new(0);
const PENDING_FORK: u32 = 1 << 20;

thread_local!(static GUARD_DEPTH: Cell<u32> = const { Cell::new(0) });

/// Runs when the library is loaded: a `fork` that is in progress would skip handlers registered on first use.
#[used]
#[unsafe(link_section = ".init_array")]
static REGISTER_HANDLERS: extern "C" fn() = register_handlers;

extern "C" fn register_handlers() {
    // SAFETY: only registers safe functions.
    unsafe { libc::pthread_atfork(Some(prepare_fork), Some(resume_parent), Some(resume_child)) };
}

/// This thread's contribution to [`GATE`].
fn count_own_guards() -> u32 {
    GUARD_DEPTH.get().min(1)
}

extern "C" fn prepare_fork() {
    let mut state = GATE.fetch_add(PENDING_FORK, AcqRel) + PENDING_FORK;
    while state % PENDING_FORK > count_own_guards() {
        wait_while_equal(&GATE, state);
        state = GATE.load(Acquire);
    }
}

extern "C" fn resume_parent() {
    GATE.fetch_sub(PENDING_FORK, Release);
    wake_all(&GATE);
}

extern "C" fn resume_child() {
    GATE.store(count_own_guards(), Relaxed);
    GENERATION.fetch_add(1, Relaxed);
}

/// A nonzero number that is greater in a child process than in its parent.
pub(crate) fn get_generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Delays `fork` in other threads, so that no child inherits a lock or a half-initialized static of this thread.
///
/// Its holder must not wait for a thread that may be forking, which rules out taking Python's GIL.
pub struct ForkGuard(PhantomData<*const ()>);

impl ForkGuard {
    /// Waits for pending forks first, so that consecutive guards cannot starve them.
    pub fn acquire() -> ForkGuard {
        if GUARD_DEPTH.get() == 0 {
            while let Err(state) = GATE.try_update(AcqRel, Acquire, |state| (state < PENDING_FORK).then_some(state + 1))
            {
                wait_while_equal(&GATE, state);
            }
        }
        GUARD_DEPTH.set(GUARD_DEPTH.get() + 1);
        ForkGuard(PhantomData)
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        GUARD_DEPTH.set(GUARD_DEPTH.get() - 1);
        if GUARD_DEPTH.get() == 0 && GATE.fetch_sub(1, Release) >= PENDING_FORK {
            wake_all(&GATE);
        }
    }
}

/// A lock that is unlocked in a child process, whichever thread of the parent held it.
#[derive(Default)]
pub struct ForkSafeLock {
    /// Zero, or the generation of the process that locked it.
    owner: AtomicU32,
}

pub struct ForkSafeLockGuard<'a>(&'a ForkSafeLock);

impl ForkSafeLock {
    pub fn lock(&self) -> ForkSafeLockGuard<'_> {
        let generation = get_generation();
        while self.owner.swap(generation, Acquire) == generation {
            wait_while_equal(&self.owner, generation);
        }
        ForkSafeLockGuard(self)
    }
}

impl Drop for ForkSafeLockGuard<'_> {
    fn drop(&mut self) {
        self.0.owner.store(0, Release);
        wake_all(&self.0.owner);
    }
}
