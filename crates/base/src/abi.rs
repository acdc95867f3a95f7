//! The calling convention of generated CPU kernels.
//!
//! A kernel is a relocatable ELF object that defines [`ENTRY_SYMBOL`] and refers to nothing outside itself.
//! Buffers are dense, row-major and need no alignment. A buffer that the kernel writes overlaps no other.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;

use serde::{Deserialize, Serialize};

/// The name of the [`KernelFn`] in a kernel's object file.
pub const ENTRY_SYMBOL: &str = "kernel";

/// The name of the constant that lists a kernel's [`Import`](crate::Import)s, if it has any.
pub const IMPORTS_SYMBOL: &str = "imports";

/// The alignment, in bytes, of the workspace and of each thread's scratch memory.
pub const ALIGNMENT: usize = 64;

/// `buffers` follows the function's parameters, and `sizes` its size symbols.
pub type KernelFn = unsafe extern "C" fn(context: *const Context, buffers: *const *mut u8, sizes: *const i64);

/// Runs iterations `begin..end` of a parallel loop. `scratch` belongs to the calling thread.
pub type TaskFn = unsafe extern "C" fn(captures: *const c_void, begin: i64, end: i64, scratch: *mut u8);

/// Calls `task` on non-empty ranges that partition `0..count`, and returns when all are done. Tasks never call it.
pub type ParallelForFn =
    unsafe extern "C" fn(context: *const Context, task: TaskFn, captures: *const c_void, count: i64);

/// Runs a [`Routine`](crate::Routine) on arguments of 64 bits each. Zero means success.
pub type RoutineFn = unsafe extern "C" fn(state: *const c_void, words: *const i64, count: usize) -> i32;

/// An import, resolved by the loader.
#[repr(C)]
pub struct ResolvedImport {
    /// The C function itself, or a [`RoutineFn`].
    pub function: *const c_void,
    /// The state passed to a [`RoutineFn`].
    pub state: *const c_void,
}

/// The runtime resources available to a kernel for one call.
#[repr(C)]
pub struct Context {
    pub parallel_for: ParallelForFn,
    /// Holds the buffers that are allocated outside parallel loops.
    pub workspace: *mut u8,
    /// Zero on entry. A failed runtime check stores one plus its index in the kernel's list of check failures.
    pub status: AtomicU32,
    /// In the order of the kernel's import list.
    pub imports: *const ResolvedImport,
}

/// The memory that a kernel accesses in one call, for given values of its size symbols.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallLayout {
    pub parameters: Vec<ParameterLayout>,
    /// What the kernel is passed: its size symbols, and on a GPU its launch counts after them.
    pub sizes: Vec<i64>,
    pub workspace_bytes: usize,
    /// For each thread.
    pub scratch_bytes: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ParameterLayout {
    pub byte_count: usize,
    pub is_written: bool,
}

/// The largest value of a size symbol in a direct call. An empty array may claim any extents, and this bound keeps the
/// arithmetic on them far from overflow.
pub const MAX_SIZE: i64 = 1 << 40;
