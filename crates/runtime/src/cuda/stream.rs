//! The CUDA stream of one call, and staged copies to and from the host.

use std::ffi::c_uint;
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
use cudarc::driver::sys::{CUevent, CUstream};

use super::context::{Context, ContextGuard, lock_ignoring_poison};
use super::driver::call_driver;
use super::memory::{DeviceMemory, PinnedMemory};
use crate::Result;

/// `CU_STREAM_LEGACY`, a macro that `cudarc` has no binding for.
const LEGACY_STREAM: CUstream = ptr::without_provenance_mut(1);

/// Every copy to or from the host passes through this much pinned memory.
const STAGING_BYTES: usize = 8 << 20;
/// The device copies one chunk while the host stages the next.
const UPLOAD_CHUNK_BYTES: usize = 256 << 10;
/// How many recent allocations are searched for a reusable block.
const MAX_REUSE_CANDIDATES: usize = 64;

/// The driver resources of a stream. The context caches them for reuse.
pub struct StreamResources {
    stream: CUstream,
    event: CUevent,
    staging: PinnedMemory,
}

// SAFETY: the driver accepts its handles from any thread.
unsafe impl Send for StreamResources {}

impl StreamResources {
    fn new(current: &ContextGuard) -> Result<StreamResources> {
        let staging = PinnedMemory::new(current, STAGING_BYTES)?;
        let mut resources = StreamResources { stream: ptr::null_mut(), event: ptr::null_mut(), staging };
        // SAFETY: the context is current.
        unsafe {
            call_driver!(cuStreamCreate(&mut resources.stream, CU_STREAM_NON_BLOCKING as c_uint))?;
            call_driver!(cuEventCreate(&mut resources.event, CU_EVENT_DISABLE_TIMING as c_uint))?;
        }
        Ok(resources)
    }
}

/// A CUDA stream. Dropping it synchronizes it.
pub struct Stream {
    /// `None` only during `drop`.
    resources: Option<StreamResources>,
    staged_bytes: usize,
    has_pending_work: bool,
    /// Memory that queued work may use. It must not return to the pool before that work completes.
    retained_memory: Vec<DeviceMemory>,
    pub(super) context_guard: ContextGuard,
}

impl Stream {
    pub fn new(context: &'static Context) -> Result<Stream> {
        let current = context.make_current()?;
        let idle = lock_ignoring_poison(&context.idle_streams).pop();
        let resources = Some(idle.map_or_else(|| StreamResources::new(&current), Ok)?);
        Ok(Stream {
            resources,
            staged_bytes: 0,
            has_pending_work: false,
            retained_memory: Vec::new(),
            context_guard: current,
        })
    }

    /// Creates a stream ordered after the legacy default stream, for device memory that the caller provides.
    pub fn new_after_default_stream(context: &'static Context) -> Result<Stream> {
        let mut stream = Stream::new(context)?;
        let event = stream.get_resources().event;
        // SAFETY: the event and both streams belong to the current context.
        unsafe {
            call_driver!(cuEventRecord(event, LEGACY_STREAM))?;
            call_driver!(cuStreamWaitEvent(stream.begin_submission(), event, 0))?;
        }
        Ok(stream)
    }

    fn get_resources(&self) -> &StreamResources {
        self.resources.as_ref().expect("the stream is alive")
    }

    pub(super) fn begin_submission(&mut self) -> CUstream {
        self.has_pending_work = true;
        self.get_resources().stream
    }

    pub fn synchronize(&mut self) -> Result<()> {
        if self.has_pending_work {
            // SAFETY: the stream belongs to the current context.
            unsafe { call_driver!(cuStreamSynchronize(self.get_resources().stream))? };
        }
        (self.has_pending_work, self.staged_bytes) = (false, 0);
        self.retained_memory.retain(|memory| !memory.is_exclusive());
        Ok(())
    }

    /// Allocates memory that may be dropped while this stream still has work queued on it.
    pub fn allocate(&mut self, len: usize) -> Result<DeviceMemory> {
        if let Some(memory) =
            self.retained_memory.iter().rev().take(MAX_REUSE_CANDIDATES).find_map(|memory| memory.try_reuse(len))
        {
            return Ok(memory);
        }
        let memory = DeviceMemory::allocate_pooled(&self.context_guard, len).or_else(|_| {
            self.synchronize()?;
            DeviceMemory::allocate_pooled(&self.context_guard, len)
        })?;
        self.retained_memory.push(memory.clone());
        Ok(memory)
    }

    pub fn upload(&mut self, bytes: &[u8]) -> Result<DeviceMemory> {
        let memory = self.allocate(bytes.len())?;
        self.copy_host_to_device(&memory, bytes).map(|()| memory)
    }

    /// Uploads weights, which would only waste pool capacity.
    pub fn upload_unpooled(mut self, bytes: &[u8]) -> Result<DeviceMemory> {
        let memory = DeviceMemory::allocate_unpooled(&self.context_guard, bytes.len())?;
        self.retained_memory.push(memory.clone());
        self.copy_host_to_device(&memory, bytes)?;
        self.synchronize().map(|()| memory)
    }

    pub fn clone_memory(&mut self, memory: &DeviceMemory) -> Result<DeviceMemory> {
        let copy = self.allocate(memory.len())?;
        self.copy_device_to_device(&copy, memory).map(|()| copy)
    }

    pub fn copy_device_to_device(&mut self, destination: &DeviceMemory, source: &DeviceMemory) -> Result<()> {
        assert_eq!(destination.len(), source.len());
        if !destination.is_empty() && destination.address() != source.address() {
            // SAFETY: both ranges are on the device, and their owners keep them alive until the stream completes.
            unsafe {
                call_driver!(cuMemcpyDtoDAsync_v2(
                    destination.address(),
                    source.address(),
                    destination.len(),
                    self.begin_submission()
                ))?
            };
        }
        Ok(())
    }

    /// `bytes` have been read by the time this returns.
    pub fn copy_host_to_device(&mut self, destination: &DeviceMemory, bytes: &[u8]) -> Result<()> {
        assert_eq!(destination.len(), bytes.len());
        for (address, chunk) in
            (destination.address()..).step_by(UPLOAD_CHUNK_BYTES).zip(bytes.chunks(UPLOAD_CHUNK_BYTES))
        {
            if !self.has_staging_capacity(chunk.len()) {
                self.synchronize()?;
            }
            let staged = self.reserve_staging(chunk.len());
            // SAFETY: nothing else uses this part of the staging memory until the next synchronization.
            unsafe {
                ptr::copy_nonoverlapping(chunk.as_ptr(), staged, chunk.len());
                call_driver!(cuMemcpyHtoDAsync_v2(address, staged.cast(), chunk.len(), self.begin_submission()))?;
            }
        }
        Ok(())
    }

    /// Performs `copies` after all earlier work, and synchronizes.
    pub fn copy_device_to_host<'a>(
        &mut self,
        copies: impl IntoIterator<Item = (&'a mut [u8], &'a DeviceMemory)>,
    ) -> Result<()> {
        let mut pending = Vec::new();
        for (bytes, source) in copies {
            assert_eq!(bytes.len(), source.len());
            for (address, chunk) in (source.address()..).step_by(STAGING_BYTES).zip(bytes.chunks_mut(STAGING_BYTES)) {
                if !self.has_staging_capacity(chunk.len()) {
                    self.finish_downloads(&mut pending)?;
                }
                let staged = self.reserve_staging(chunk.len());
                // SAFETY: nothing else uses this part of the staging memory until `finish_downloads`.
                unsafe {
                    call_driver!(cuMemcpyDtoHAsync_v2(staged.cast(), address, chunk.len(), self.begin_submission()))?
                };
                pending.push((chunk, staged));
            }
        }
        self.finish_downloads(&mut pending)
    }

    fn finish_downloads(&mut self, pending: &mut Vec<(&mut [u8], *mut u8)>) -> Result<()> {
        self.synchronize()?;
        for (chunk, staged) in pending.drain(..) {
            // SAFETY: the device has finished writing these bytes.
            unsafe { ptr::copy_nonoverlapping(staged, chunk.as_mut_ptr(), chunk.len()) };
        }
        Ok(())
    }

    fn has_staging_capacity(&self, len: usize) -> bool {
        self.staged_bytes + len <= STAGING_BYTES
    }

    fn reserve_staging(&mut self, len: usize) -> *mut u8 {
        let start = self.get_resources().staging.host_pointer.wrapping_add(self.staged_bytes);
        self.staged_bytes += len.next_multiple_of(256);
        start
    }

    /// Records an event that completes with all the work queued so far.
    pub fn record_event(&mut self) -> Result<TimingEvent> {
        let mut event = ptr::null_mut();
        // SAFETY: the context is current.
        unsafe { call_driver!(cuEventCreate(&mut event, 0))? };
        let timing_event = TimingEvent { event };
        // SAFETY: the event and the stream belong to the current context.
        unsafe { call_driver!(cuEventRecord(event, self.begin_submission()))? };
        Ok(timing_event)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // A failure here is one that every later call reports too.
        _ = self.synchronize();
        lock_ignoring_poison(&self.context_guard.context.idle_streams).extend(self.resources.take());
    }
}

/// It must not outlive its stream.
pub struct TimingEvent {
    event: CUevent,
}

impl TimingEvent {
    /// The stream must have been synchronized since both events were recorded.
    pub fn duration_since(&self, earlier: &TimingEvent) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive.
        unsafe { call_driver!(cuEventElapsedTime(&mut milliseconds, earlier.event, self.event))? };
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

impl Drop for TimingEvent {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and may be destroyed before it is reached.
        _ = unsafe { call_driver!(cuEventDestroy_v2(self.event)) };
    }
}
