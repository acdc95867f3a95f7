//! Releases memory that the compiler has touched and running a model will not.

/// Returns freed heap memory to the system.
pub fn shrink_footprint() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
