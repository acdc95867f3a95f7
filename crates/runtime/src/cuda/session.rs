//! One call on a GPU: its arena, its batches of launches and their checks.

use super::graphs::GraphCache;
use super::kernel::{Kernel, KernelArguments, LaunchCommand};
use super::memory::{DeviceMemory, PinnedMemory, round_to_size_class};
use super::stream::Stream;
use crate::arena::{ArenaUsage, check_temporary_bytes};
use crate::{Error, Result};

/// A longer batch is launched in chunks, and can be cancelled between them.
const MAX_BATCH_LAUNCHES: usize = 4096;

/// The resources that are reused across calls.
#[derive(Default)]
pub struct SessionCache {
    graphs: GraphCache,
    arena: Option<DeviceMemory>,
    usage: ArenaUsage,
    /// A status word per kernel call, in pinned host memory so that reading it needs no copy.
    statuses: Option<PinnedMemory>,
    graph_key: Vec<i64>,
    batch: Vec<LaunchCommand>,
}

pub struct Session<'k> {
    pub stream: Stream,
    cache: &'k mut SessionCache,
    status_count: usize,
    is_batch_unflushed: bool,
}

impl<'k> Session<'k> {
    /// `status_count` must be the same each time that `cache` is used.
    pub fn new(stream: Stream, cache: &'k mut SessionCache, status_count: usize) -> Result<Session<'k>> {
        if status_count > 0 {
            let statuses =
                cache.statuses.take().map_or_else(|| PinnedMemory::new(&stream.context_guard, 4 * status_count), Ok)?;
            // SAFETY: it has that many words, and the previous call has synchronized its stream.
            unsafe { cache.statuses.insert(statuses).host_pointer.write_bytes(0, 4 * status_count) };
        }
        Ok(Session { stream, cache, status_count, is_batch_unflushed: true })
    }

    /// Reserves `bytes` in the arena and returns its address. Invalidates the arena's previous contents.
    pub fn reserve_arena(&mut self, bytes: usize) -> Result<u64> {
        check_temporary_bytes(bytes)?;
        self.cache.usage.record_request(bytes);
        if self.cache.arena.as_ref().map_or(0, DeviceMemory::len) < bytes {
            self.stream.synchronize()?;
            self.cache.arena = None;
            self.cache.arena =
                Some(DeviceMemory::allocate_pooled(&self.stream.context_guard, round_to_size_class(bytes))?);
        }
        Ok(self.cache.arena.as_ref().map_or(0, DeviceMemory::address))
    }

    pub fn get_status_address(&self, launch_index: usize) -> u64 {
        self.cache.statuses.as_ref().map_or(0, |statuses| statuses.device_address + 4 * launch_index as u64)
    }

    /// Starts a batch. Batches with the same `batch_id` call the same kernels.
    pub fn begin_batch(&mut self, batch_id: usize) {
        self.cache.batch.clear();
        self.cache.graph_key.clear();
        self.cache.graph_key.push(batch_id as i64);
        self.is_batch_unflushed = true;
    }

    /// # Safety
    /// The kernel, and buffers of the sizes that it requires, stay alive until the stream is synchronized.
    pub unsafe fn enqueue_kernel(
        &mut self,
        kernel: &Kernel,
        arguments: &KernelArguments,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<()> {
        self.cache.graph_key.extend(arguments.sizes);
        kernel.for_each_launch(arguments, &mut |command| {
            if self.cache.batch.len() == MAX_BATCH_LAUNCHES {
                self.flush_batch()?;
                if should_stop() {
                    return Err(Error::new_cancelled());
                }
            }
            self.cache.batch.push(command);
            Ok(())
        })
    }

    /// Launches the enqueued commands individually, without a graph.
    pub fn flush_batch(&mut self) -> Result<()> {
        self.is_batch_unflushed = false;
        // SAFETY: guaranteed by the callers of `enqueue_kernel`.
        self.cache.batch.drain(..).try_for_each(|command| unsafe { command.launch(&mut self.stream) })
    }

    /// Launches the rest of the batch.
    pub fn end_batch(&mut self) -> Result<()> {
        if !self.is_batch_unflushed {
            return self.flush_batch();
        }
        // SAFETY: guaranteed by the callers of `enqueue_kernel`.
        unsafe { self.cache.graphs.launch_commands(&self.cache.graph_key, &self.cache.batch, &mut self.stream) }
    }

    /// Synchronizes, and returns the launch index and check index of the first failed runtime check.
    pub fn find_failed_check(&mut self) -> Result<Option<(usize, usize)>> {
        self.stream.synchronize()?;
        let Some(statuses) = &self.cache.statuses else { return Ok(None) };
        // SAFETY: it has that many words, and no kernel is running.
        let words = unsafe { std::slice::from_raw_parts(statuses.host_pointer.cast::<u32>(), self.status_count) };
        Ok(words.iter().position(|word| *word != 0).map(|index| (index, words[index] as usize - 1)))
    }
}

impl SessionCache {
    /// Releases the arena if it is oversized for recent runs. The session must have been dropped.
    pub fn end_run(&mut self) {
        if self.usage.end_run(self.arena.as_ref().map_or(0, DeviceMemory::len)) {
            self.arena = None;
        }
    }
}
