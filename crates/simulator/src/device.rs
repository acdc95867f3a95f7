use std::ops::Range;

use tilery_base::gpu::{Gpu, MAX_BLOCK_THREADS};

use crate::counters::PerformanceCounters;
use crate::error::{Trap, TrapKind};
use crate::execute::{self, Launch};
use crate::memory::{Heap, Memory, MemoryKind, split_address};
use crate::module::{Kernel, Module};

/// The checks and counters of the simulator. All are enabled by default.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Covers `ld.global.nc` too.
    pub check_races: bool,
    /// If disabled, uninitialized bytes read as 0xff.
    pub check_uninitialized: bool,
    /// Whether to count sectors and wavefronts.
    pub count_traffic: bool,
}

impl Options {
    /// For whole models.
    pub const FAST: Options = Options { check_races: false, check_uninitialized: true, count_traffic: false };
}

impl Default for Options {
    fn default() -> Options {
        Options { check_races: true, check_uninitialized: true, count_traffic: true }
    }
}

/// A simulated GPU.
#[derive(Default)]
pub struct Device {
    pub options: Options,
    pub(crate) heap: Heap,
}

impl Device {
    pub fn new(options: Options) -> Device {
        Device { options, heap: Heap::default() }
    }

    /// Allocates uninitialized global memory and returns its address.
    pub fn allocate(&mut self, bytes: usize) -> u64 {
        self.heap.insert(Memory::new(MemoryKind::Global, bytes))
    }

    /// Copies `bytes` to a new allocation and returns its address.
    pub fn upload(&mut self, bytes: &[u8]) -> u64 {
        self.upload_to_memory_kind(MemoryKind::Global, bytes)
    }

    fn upload_to_memory_kind(&mut self, kind: MemoryKind, bytes: &[u8]) -> u64 {
        let mut memory = Memory::new(kind, bytes.len());
        memory.write_from_host(0..bytes.len(), bytes);
        self.heap.insert(memory)
    }

    pub fn free(&mut self, address: u64) -> Result<(), Trap> {
        let unknown = || Trap::from_host(TrapKind::OutOfBounds, format!("no allocation starts at {address:#x}"));
        self.heap.remove(address).map(drop).ok_or_else(unknown)
    }

    pub fn write_memory(&mut self, address: u64, bytes: &[u8]) -> Result<(), Trap> {
        let (memory, range) = resolve_range(self.heap.get_mut(split_address(address).0), address, bytes.len())?;
        memory.write_from_host(range, bytes);
        Ok(())
    }

    /// Uninitialized bytes read as 0xff.
    pub fn read_memory(&self, address: u64, bytes: &mut [u8]) -> Result<(), Trap> {
        let (memory, range) = resolve_range(self.heap.get(split_address(address).0), address, bytes.len())?;
        memory.read_to_host(range, bytes);
        Ok(())
    }

    pub fn copy_memory(&mut self, destination_address: u64, source_address: u64, bytes: usize) -> Result<(), Trap> {
        let (source, range) = resolve_range(self.heap.get(split_address(source_address).0), source_address, bytes)?;
        let snapshot = source.snapshot_range(range);
        let (destination, range) =
            resolve_range(self.heap.get_mut(split_address(destination_address).0), destination_address, bytes)?;
        destination.write_snapshot(range, &snapshot);
        Ok(())
    }

    pub fn launch_kernel(
        &mut self,
        module: &Module,
        entry: &str,
        blocks: u32,
        threads: u32,
        shared_bytes: u32,
        parameters: &[u64],
    ) -> Result<PerformanceCounters, Trap> {
        let make_error = |cause| Trap::from_host(TrapKind::Launch, format!("cannot launch `{entry}`: {cause}"));
        let kernel = module.kernels.get(entry).ok_or_else(|| make_error("the module has no such entry".into()))?;
        check_launch(kernel, blocks, threads, shared_bytes, parameters.len()).map_err(make_error)?;
        let arrays: Vec<u64> =
            module.arrays.iter().map(|bytes| self.upload_to_memory_kind(MemoryKind::Constant, bytes)).collect();
        let launch = Launch { module, entry, kernel, blocks, threads, shared_bytes, parameters, arrays: &arrays };
        let counters = execute::execute_launch(&launch, &mut self.heap, self.options);
        self.heap.clear_access_history();
        arrays.into_iter().try_for_each(|array| self.free(array))?;
        counters
    }
}

fn resolve_range<M: std::ops::Deref<Target = Memory>>(
    memory: Option<M>,
    address: u64,
    bytes: usize,
) -> Result<(M, Range<usize>), Trap> {
    let start = split_address(address).1 as usize;
    match (memory, start.checked_add(bytes)) {
        (Some(memory), Some(end)) if end <= memory.get_size() => Ok((memory, start..end)),
        _ => Err(Trap::from_host(TrapKind::OutOfBounds, format!("no allocation holds {bytes} bytes at {address:#x}"))),
    }
}

fn check_launch(kernel: &Kernel, blocks: u32, threads: u32, shared: u32, parameters: usize) -> Result<(), String> {
    let max_threads = kernel.max_threads.unwrap_or(u64::MAX).min(MAX_BLOCK_THREADS as u64);
    if !(1..=max_threads).contains(&threads.into()) {
        Err(format!("a block has 1 to {max_threads} threads, not {threads}"))
    } else if let Some(required) = kernel.required_threads.filter(|&required| required != threads.into()) {
        Err(format!("it requires {required} threads, not {threads}"))
    } else if !(1..1 << 31).contains(&blocks) {
        Err(format!("a grid has 1 to 2^31 - 1 blocks, not {blocks}"))
    } else if shared as usize > Gpu::SM_90.shared_bytes {
        Err(format!("a block has at most {} bytes of shared memory, not {shared}", Gpu::SM_90.shared_bytes))
    } else if parameters != kernel.parameter_count {
        Err(format!("it takes {} parameters, not {parameters}", kernel.parameter_count))
    } else {
        Ok(())
    }
}
