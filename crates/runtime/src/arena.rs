//! The arena: the temporary memory of a run's kernels, reused across runs.

use tilery_base::abi::ALIGNMENT;

use crate::os::Pages;
use crate::pool::Scratch;
use crate::{Error, MAX_TENSOR_BYTES, Result};

/// An arena of at most this size is never released.
const MAX_ALWAYS_RETAINED_BYTES: usize = 8 << 20;
/// A larger arena is retained only if consecutive runs use it.
const LARGE_ARENA_BYTES: usize = 128 << 20;
/// The arena is released after this many consecutive runs that use less than a quarter of it.
const MAX_UNDERUSED_RUNS: u32 = 8;

#[derive(Default)]
pub(crate) struct Arena {
    pages: Option<Pages>,
    usage: ArenaUsage,
}

/// The arena bytes that recent runs required.
#[derive(Default)]
pub(crate) struct ArenaUsage {
    required_bytes: usize,
    previous_required_bytes: usize,
    underused_run_count: u32,
}

pub(crate) fn check_temporary_bytes(bytes: usize) -> Result<()> {
    if bytes > MAX_TENSOR_BYTES {
        let limit = MAX_TENSOR_BYTES >> 30;
        let message =
            format!("the run needs {bytes} bytes of temporary memory, which exceeds the limit of {limit} GiB");
        return Err(Error::new_failed(message).with_help("try smaller inputs"));
    }
    Ok(())
}

impl Arena {
    fn get_capacity(&self) -> usize {
        self.pages.as_deref().map_or(0, <[u8]>::len)
    }

    /// Reserves `shared_bytes`, plus `scratch_bytes` per thread. Invalidates the arena's previous contents.
    pub fn reserve(
        &mut self,
        shared_bytes: usize,
        scratch_bytes: usize,
        thread_count: usize,
    ) -> Result<(*mut u8, Scratch)> {
        check_temporary_bytes(shared_bytes.max(scratch_bytes))?;
        // The adjacent-line prefetcher fetches cache lines in pairs, so padding prevents false sharing.
        let add_padding = |bytes: usize| bytes.next_multiple_of(2 * ALIGNMENT) + 2 * ALIGNMENT;
        let (shared_bytes, stride) = (add_padding(shared_bytes), add_padding(scratch_bytes));
        let total_bytes = shared_bytes + stride * thread_count;
        self.usage.record_request(total_bytes);
        let pages = match self.pages.take().filter(|pages| pages.len() >= total_bytes) {
            Some(pages) => pages,
            // Untouched pages are not resident, and the extra capacity avoids reallocating as a sequence grows.
            None => Pages::new(total_bytes + total_bytes / 4)?,
        };
        let start = self.pages.insert(pages).as_mut_ptr();
        Ok((start.wrapping_add(stride * thread_count), Scratch { start, stride }))
    }

    /// Releases the arena if it is oversized for recent runs.
    pub fn end_run(&mut self) {
        if self.usage.end_run(self.get_capacity()) {
            self.pages = None;
        }
    }
}

impl ArenaUsage {
    pub fn record_request(&mut self, bytes: usize) {
        self.required_bytes = self.required_bytes.max(bytes);
    }

    /// Returns whether an arena of `capacity` bytes should now be released.
    pub fn end_run(&mut self, capacity: usize) -> bool {
        let is_underused = capacity > MAX_ALWAYS_RETAINED_BYTES && self.required_bytes < capacity / 4;
        self.underused_run_count = if is_underused { self.underused_run_count + 1 } else { 0 };
        let is_outlier =
            capacity > LARGE_ARENA_BYTES && self.required_bytes.min(self.previous_required_bytes) < capacity / 4;
        self.previous_required_bytes = std::mem::take(&mut self.required_bytes);
        is_outlier || self.underused_run_count >= MAX_UNDERUSED_RUNS
    }
}
