//! Device memory, its caching allocator, and pinned host memory.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CUresult};

use super::context::{Context, ContextGuard, lock_ignoring_poison};
use super::driver::call_driver;
use super::stream::Stream;
use crate::{Device, Error, Result};

/// The pool caches at most this many blocks, and at most `1 / POOL_MEMORY_DIVISOR` of the device's memory.
const MAX_POOL_BLOCKS: usize = 1024;
const POOL_MEMORY_DIVISOR: usize = 16;
/// Reusing exported blocks requires synchronizing the device, so they first accumulate to this count or size.
const MAX_EXPORTED_BLOCKS: usize = 16;
const MAX_EXPORTED_BYTES: usize = 64 << 20;

/// A reference-counted range of device memory.
#[derive(Clone)]
pub struct DeviceMemory {
    block: Arc<Block>,
    address: u64,
    len: usize,
}

struct Block {
    context: &'static Context,
    address: u64,
    capacity: usize,
    owner: Owner,
    is_exported: AtomicBool,
}

enum Owner {
    Pool,
    Driver,
    External { _keeps_alive: Box<dyn Send + Sync> },
}

impl DeviceMemory {
    /// Wraps memory that another library allocated in the primary context of GPU `ordinal`. A call that receives it is
    /// ordered after the work queued on the legacy default stream.
    ///
    /// # Safety
    /// There are `len` bytes at `address` for as long as `owner` lives.
    pub unsafe fn foreign(ordinal: u32, address: u64, len: usize, owner: impl Send + Sync + 'static) -> Result<Self> {
        let owner = Owner::External { _keeps_alive: Box::new(owner) };
        Ok(DeviceMemory::from_allocation(Context::get_or_create(ordinal)?, address, len, owner))
    }

    /// Checks with the driver that the address belongs to this device.
    pub fn check_address(&self) -> Result<()> {
        let (current, mut ordinal) = (self.get_context().make_current()?, -1 as c_int);
        let value = (&raw mut ordinal).cast();
        // SAFETY: this attribute is an `int`, and any address may be queried.
        let result =
            unsafe { call_driver!(cuPointerGetAttribute(value, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, self.address)) };
        if self.is_empty() || (result.is_ok() && ordinal as u32 == current.context.ordinal) {
            return Ok(());
        }
        Err(Error::new_invalid_argument(format!("{:#x} is not a valid address on {}", self.address, self.device())))
    }

    fn from_allocation(context: &'static Context, address: u64, capacity: usize, owner: Owner) -> DeviceMemory {
        let block = Arc::new(Block { context, address, capacity, owner, is_exported: false.into() });
        DeviceMemory { block, address, len: capacity }
    }

    /// Allocates memory that is freed to the driver when dropped.
    pub(super) fn allocate_unpooled(current: &ContextGuard, len: usize) -> Result<DeviceMemory> {
        let address = lock_ignoring_poison(&current.context.memory_pool).allocate_from_driver(current, len.max(1))?;
        Ok(DeviceMemory::from_allocation(current.context, address, len, Owner::Driver))
    }

    /// Allocates memory that returns to the pool when dropped. By then no stream may have work queued on it, unless it
    /// was exported.
    pub(super) fn allocate_pooled(current: &ContextGuard, len: usize) -> Result<DeviceMemory> {
        let capacity = round_to_size_class(len);
        let address = lock_ignoring_poison(&current.context.memory_pool).acquire_block(current, capacity)?;
        Ok(DeviceMemory { len, ..DeviceMemory::from_allocation(current.context, address, capacity, Owner::Pool) })
    }

    /// Returns the same block as `len` bytes, if it has no other reference and its size class matches.
    pub(super) fn try_reuse(&self, len: usize) -> Option<DeviceMemory> {
        (self.is_exclusive() && self.block.capacity == round_to_size_class(len))
            .then(|| DeviceMemory { len, ..self.clone() })
    }

    pub(crate) fn is_exclusive(&self) -> bool {
        Arc::strong_count(&self.block) == 1 && matches!(self.block.owner, Owner::Pool)
    }

    pub(crate) fn get_context(&self) -> &'static Context {
        self.block.context
    }

    pub fn device(&self) -> Device {
        self.get_context().device()
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Returns the address for another library, whose work on it may still be queued when the memory is dropped.
    pub fn export_address(&self) -> u64 {
        self.block.is_exported.store(true, Ordering::Relaxed);
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn slice(&self, range: Range<usize>) -> Option<DeviceMemory> {
        let (address, len) = (self.address + range.start as u64, range.len());
        (range.end <= self.len).then(|| DeviceMemory { block: Arc::clone(&self.block), address, len })
    }

    /// Overwrites the whole range, after the work queued on the legacy default stream.
    pub fn copy_from_host(&self, bytes: &[u8]) -> Result<()> {
        if bytes.len() != self.len {
            return Err(Error::new_invalid_argument(format!(
                "cannot copy {} bytes to {} bytes of device memory",
                bytes.len(),
                self.len
            )));
        }
        let mut stream = Stream::new_after_default_stream(self.get_context())?;
        stream.copy_host_to_device(self, bytes).and_then(|()| stream.synchronize())
    }

    pub(crate) fn is_aligned(&self) -> bool {
        self.address.is_multiple_of(tilery_base::gpu::ALIGNMENT as u64)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A forked child does not own the memory.
        let Ok(current) = self.context.make_current() else { return };
        match self.owner {
            Owner::Pool => {
                let free_block = FreeBlock {
                    address: self.address,
                    capacity: self.capacity,
                    is_exported: *self.is_exported.get_mut(),
                };
                _ = lock_ignoring_poison(&self.context.memory_pool).release_block(&current, free_block);
            }
            // SAFETY: the driver allocated it, and every call that used it has synchronized its stream.
            Owner::Driver => _ = unsafe { call_driver!(cuMemFree_v2(self.address)) },
            Owner::External { .. } => {}
        }
    }
}

/// Rounds up by an eighth at most, so that similar sizes share blocks.
pub fn round_to_size_class(len: usize) -> usize {
    len.max(1).next_multiple_of((len.next_power_of_two() / 16).max(256))
}

/// Freed blocks, oldest first. The driver takes far longer to allocate and free than a small model takes to run.
#[derive(Default)]
pub struct MemoryPool {
    free_blocks: Vec<FreeBlock>,
    cached_bytes: usize,
}

struct FreeBlock {
    address: u64,
    capacity: usize,
    /// Another library's stream may still be using it.
    is_exported: bool,
}

impl MemoryPool {
    fn acquire_block(&mut self, current: &ContextGuard, capacity: usize) -> Result<u64> {
        let find_latest = |pool: &MemoryPool, is_exported| {
            pool.free_blocks.iter().rposition(|block| block.capacity == capacity && block.is_exported == is_exported)
        };
        let mut found = find_latest(self, false);
        if found.is_none() && find_latest(self, true).is_some() {
            let exported_sizes =
                || self.free_blocks.iter().filter(|block| block.is_exported).map(|block| block.capacity);
            if exported_sizes().count() >= MAX_EXPORTED_BLOCKS || exported_sizes().sum::<usize>() >= MAX_EXPORTED_BYTES
            {
                self.reclaim_exported_blocks(current)?;
                found = find_latest(self, false);
            }
        }
        let Some(index) = found else { return self.allocate_from_driver(current, capacity) };
        self.cached_bytes -= capacity;
        Ok(self.free_blocks.remove(index).address)
    }

    fn release_block(&mut self, current: &ContextGuard, block: FreeBlock) -> Result<()> {
        self.cached_bytes += block.capacity;
        self.free_blocks.push(block);
        self.shrink_to(current, current.context.properties.total_bytes / POOL_MEMORY_DIVISOR)
    }

    fn reclaim_exported_blocks(&mut self, _current: &ContextGuard) -> Result<()> {
        // SAFETY: the context is current.
        unsafe { call_driver!(cuCtxSynchronize())? };
        self.free_blocks.iter_mut().for_each(|block| block.is_exported = false);
        Ok(())
    }

    fn shrink_to(&mut self, current: &ContextGuard, max_bytes: usize) -> Result<()> {
        while self.cached_bytes > max_bytes || self.free_blocks.len() > MAX_POOL_BLOCKS {
            if self.free_blocks[0].is_exported {
                self.reclaim_exported_blocks(current)?;
            }
            let oldest = self.free_blocks.remove(0);
            self.cached_bytes -= oldest.capacity;
            // SAFETY: the driver allocated it, and nothing uses it.
            unsafe { call_driver!(cuMemFree_v2(oldest.address))? };
        }
        Ok(())
    }

    fn allocate_from_driver(&mut self, current: &ContextGuard, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the context is current, and the size is not zero.
        match unsafe { call_driver!(cuMemAlloc_v2(&mut address, bytes)) } {
            Err(failure) if failure.code == CUresult::CUDA_ERROR_OUT_OF_MEMORY && self.cached_bytes > 0 => {
                self.shrink_to(current, 0)?;
                self.allocate_from_driver(current, bytes)
            }
            Err(failure) if failure.code == CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                let (mut free, mut total) = (0, 0);
                // SAFETY: the context is current.
                unsafe { call_driver!(cuMemGetInfo_v2(&mut free, &mut total))? };
                let device = current.context.device();
                let message = format!(
                    "out of GPU memory: cannot allocate {bytes} bytes on {device}, with {free} of {total} free"
                );
                Err(Error::new_failed(message).with_help("try smaller inputs, or free what else uses the GPU"))
            }
            result => Ok(result.map(|()| address)?),
        }
    }
}

/// Page-locked host memory, which copies and kernels access directly.
pub struct PinnedMemory {
    context: &'static Context,
    pub host_pointer: *mut u8,
    /// The same memory in the device's address space.
    pub device_address: u64,
}

// SAFETY: it owns its memory, and the driver accepts calls from any thread.
unsafe impl Send for PinnedMemory {}

impl PinnedMemory {
    /// The contents are unspecified.
    pub fn new(current: &ContextGuard, len: usize) -> Result<PinnedMemory> {
        let (context, mut start) = (current.context, ptr::null_mut());
        // SAFETY: the context is current.
        unsafe { call_driver!(cuMemHostAlloc(&mut start, len, CU_MEMHOSTALLOC_DEVICEMAP))? };
        let mut pinned = PinnedMemory { context, host_pointer: start.cast(), device_address: 0 };
        // SAFETY: the memory was allocated as mapped, and the flags must be zero.
        unsafe { call_driver!(cuMemHostGetDevicePointer_v2(&mut pinned.device_address, start, 0))? };
        Ok(pinned)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.make_current() {
            // SAFETY: the driver allocated it, and every call that used it has synchronized its stream.
            _ = unsafe { call_driver!(cuMemFreeHost(self.host_pointer.cast())) };
        }
    }
}
