//! Futexes, fork handlers and thread affinity.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

pub type CoreId = u32;

pub fn get_current_core() -> Option<CoreId> {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sched_getcpu() }.try_into().ok()
}

/// Blocks until `word` no longer holds `value`. The thread that changes it must call [`wake_waiter`].
pub fn wait_while_equal(word: &AtomicU32, value: u32) {
    while word.load(Ordering::Acquire) == value {
        call_futex(word, libc::FUTEX_WAIT, value);
    }
}

/// Wakes the thread that waits on `word`.
pub fn wake_waiter(word: &AtomicU32) {
    call_futex(word, libc::FUTEX_WAKE, 1);
}

pub fn wake_all(word: &AtomicU32) {
    call_futex(word, libc::FUTEX_WAKE, i32::MAX as u32);
}

fn call_futex(word: &AtomicU32, operation: i32, value: u32) {
    let no_timeout = ptr::null::<libc::timespec>();
    // SAFETY: waiting and waking only read the word.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG, value, no_timeout) };
}

#[derive(Clone, Copy)]
pub struct ThreadId(libc::pid_t);

impl ThreadId {
    pub fn get_current() -> ThreadId {
        // SAFETY: the call has no preconditions.
        ThreadId(unsafe { libc::syscall(libc::SYS_gettid) } as libc::pid_t)
    }

    /// Removes `core` from the thread's affinity mask, unless it is absent or the only core. Returns whether it did.
    pub fn exclude_core(self, core: CoreId) -> bool {
        self.set_core_affinity(core, false)
    }

    pub fn allow_core(self, core: CoreId) {
        self.set_core_affinity(core, true);
    }

    fn set_core_affinity(self, core: CoreId, is_allowed: bool) -> bool {
        let mut mask = [0u64; size_of::<libc::cpu_set_t>() / 8];
        let (word, bit, bytes) = (core as usize / 64, 1 << (core % 64), size_of_val(&mask));
        // SAFETY: the mask has the layout of a `cpu_set_t`.
        let is_mask_valid =
            word < mask.len() && unsafe { libc::sched_getaffinity(self.0, bytes, mask.as_mut_ptr().cast()) } == 0;
        if !is_mask_valid || (mask[word] & bit != 0) == is_allowed {
            return false;
        }
        mask[word] ^= bit;
        // SAFETY: as above. The system rejects an empty mask.
        unsafe { libc::sched_setaffinity(self.0, bytes, mask.as_ptr().cast()) == 0 }
    }
}
