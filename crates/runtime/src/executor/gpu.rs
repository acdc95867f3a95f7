//! Runs a segment's kernels on a GPU. Values are transferred between host and device only on demand.

use smallvec::SmallVec;

use super::{Destination, Executor, Values};
use crate::cuda::{DeviceMemory, Kernel, KernelArguments, Session};
use crate::program::{OutputAllocation, Segment, StorageLocation};
use crate::{Error, Program, Result, Tensor, Value, compute_byte_count};

/// How many device copies a run caches, so that a loop does not upload its operands on every iteration.
const MAX_CACHED_COPIES: usize = 32;

pub(super) struct GpuExecutor<'v, 'r> {
    session: Session<'r>,
    program: &'v Program,
    kernels: &'v [Kernel],
    weights: &'v DeviceMemory,
    /// Host or misaligned tensors with their device copies, most recently used last.
    cached_copies: Vec<(Tensor<'v>, DeviceMemory)>,
}

impl<'v, 'r> GpuExecutor<'v, 'r> {
    pub fn new(session: Session<'r>, program: &'v Program, kernels: &'v [Kernel], weights: &'v DeviceMemory) -> Self {
        GpuExecutor { session, program, kernels, weights, cached_copies: Vec::new() }
    }

    /// Returns the tensor's elements in aligned device memory, copying them if necessary.
    fn make_resident(&mut self, tensor: &Tensor<'v>) -> Result<DeviceMemory> {
        let existing = tensor.as_device_memory().cloned().or_else(|| {
            let start = tensor.try_bytes().ok()?.as_ptr().addr().checked_sub(self.program.weights.as_ptr().addr())?;
            self.weights.slice(start..start + tensor.byte_len())
        });
        if let Some(memory) = existing.filter(DeviceMemory::is_aligned) {
            return Ok(memory);
        }
        self.cached_copies.retain(|(source, _)| !source.is_exclusive());
        let cached_index = self.cached_copies.iter().position(|(source, _)| source.has_same_memory(tensor));
        let copy = match (cached_index, tensor.as_device_memory()) {
            (Some(index), _) => self.cached_copies.remove(index).1,
            (None, Some(misaligned)) => self.session.stream.clone_memory(misaligned)?,
            (None, None) => self.session.stream.upload(tensor.try_bytes()?)?,
        };
        self.cached_copies.drain(..self.cached_copies.len().saturating_sub(MAX_CACHED_COPIES));
        self.cached_copies.push((tensor.clone(), copy.clone()));
        Ok(copy)
    }

    /// Synchronizes, and returns an error for the first kernel that failed a runtime check.
    pub fn check_kernel_status(&mut self) -> Result<()> {
        let Some((launch, check_index)) = self.session.find_failed_check()? else { return Ok(()) };
        let launch = &self.program.launches[launch];
        Err(self.program.kernels[launch.kernel as usize].make_check_error(check_index).with_context(&launch.origin))
    }

    /// Copies `values` to the host with one synchronization.
    fn download_values<'x>(&mut self, values: impl IntoIterator<Item = &'x mut Value<'v>>) -> Result<()>
    where
        'v: 'x,
    {
        let mut downloads = Vec::new();
        for tensor in values.into_iter().flat_map(Value::as_tensors_mut) {
            if let Some(memory) = tensor.as_device_memory().cloned() {
                *tensor = Tensor::from_initializer(tensor.dtype(), tensor.shape(), |_| ())?;
                downloads.push((tensor.bytes_mut().expect("it is new"), memory));
            }
        }
        if downloads.is_empty() {
            return Ok(());
        }
        self.session
            .stream
            .copy_device_to_host(downloads.iter_mut().map(|(bytes, memory)| (&mut **bytes, &*memory)))?;
        self.check_kernel_status()
    }

    /// Moves each result to its device destination, or else to the device if `on_device` and the host if not.
    pub fn transfer_outputs(
        &mut self,
        mut results: Values<'v>,
        destinations: &[Destination],
        on_device: bool,
    ) -> Result<Values<'v>> {
        let mut host_results = Vec::new();
        for (index, result) in results.iter_mut().enumerate() {
            match destinations.get(index).unwrap_or(&Destination::Unspecified) {
                Destination::Device(destination) => {
                    let output_label = || format!("output {:?}", self.program.signature.outputs[index].name);
                    let tensor = result.tensor().map_err(|error| error.with_context(output_label()))?;
                    let too_small =
                        || format!("{} is {tensor:?}, too large for its {} bytes", output_label(), destination.len());
                    let memory =
                        destination.slice(0..tensor.byte_len()).ok_or_else(|| Error::new_failed(too_small()))?;
                    match tensor.as_device_memory() {
                        Some(source) => self.session.stream.copy_device_to_device(&memory, source)?,
                        None => self.session.stream.copy_host_to_device(&memory, tensor.try_bytes()?)?,
                    }
                    *result = Tensor::from_device_memory(tensor.dtype(), tensor.shape(), memory)?.into();
                }
                Destination::Unspecified if on_device => {
                    for tensor in
                        result.as_tensors_mut().iter_mut().filter(|tensor| tensor.as_device_memory().is_none())
                    {
                        let memory = self.session.stream.upload(tensor.try_bytes()?)?;
                        *tensor = Tensor::from_device_memory(tensor.dtype(), tensor.shape(), memory)?;
                    }
                }
                _ => host_results.push(result),
            }
        }
        self.download_values(host_results)?;
        Ok(results)
    }
}

impl<'v> Executor<'v, '_> {
    /// Makes `values` readable by the host.
    pub(super) fn move_to_host<'x>(&mut self, values: impl IntoIterator<Item = &'x mut Value<'v>>) -> Result<()>
    where
        'v: 'x,
    {
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.download_values(values))
    }

    pub(super) fn run_gpu_segment(&mut self, segment: &Segment) -> Result<()> {
        self.check_not_cancelled()?;
        let Executor { gpu: Some(gpu), sizes: table, values, destinations, .. } = self else {
            return Err(Error::new_internal("a GPU program runs without its device"));
        };
        let arena = gpu.session.reserve_arena(table.get_unsigned(segment.arena_bytes))?;
        let mut allocations = SmallVec::<DeviceMemory, 4>::new();
        for OutputAllocation { tensor, output_index: output } in &segment.output_allocations {
            let len = compute_byte_count(tensor.dtype, &table.resolve_shape(&tensor.shape))?;
            let provided = match output.and_then(|output| destinations.get(output as usize)) {
                Some(Destination::Device(destination)) => destination.slice(0..len).filter(DeviceMemory::is_aligned),
                _ => None,
            };
            allocations.push(provided.map_or_else(|| gpu.session.stream.allocate(len), Ok)?);
        }
        let (mut buffers, mut sizes) = (SmallVec::<u64, 32>::new(), SmallVec::<i64, 16>::new());
        // A copy's block must not be reused before the batch that reads it is queued.
        let (mut operands, mut timing_events) = (SmallVec::<DeviceMemory, 8>::new(), Vec::new());
        gpu.session.begin_batch(segment.launches.start);
        for index in segment.launches.clone() {
            let launch = &gpu.program.launches[index];
            buffers.clear();
            for location in &launch.buffers {
                buffers.push(match location {
                    StorageLocation::Weights(range) => gpu.weights.address() + range.start as u64,
                    StorageLocation::Value(id) => {
                        operands.push(gpu.make_resident(values[id.0 as usize].tensor()?)?);
                        operands[operands.len() - 1].address()
                    }
                    StorageLocation::Arena(offset) => arena + table[*offset] as u64,
                    StorageLocation::OutputAllocation(allocation_index) => {
                        allocations[*allocation_index as usize].address()
                    }
                });
            }
            sizes.clear();
            sizes.extend(launch.sizes.iter().map(|&size| table[size]));
            let (workspace, status) = (arena + table[launch.workspace] as u64, gpu.session.get_status_address(index));
            let arguments = KernelArguments { buffers: &buffers, sizes: &sizes, workspace, status };
            let start = self.profile.is_some().then(|| gpu.session.stream.record_event()).transpose()?;
            let (kernel, should_stop) = (&gpu.kernels[launch.kernel as usize], self.should_stop.unwrap_or(&|| false));
            // SAFETY: the program has checked its values' shapes, and has planned the rest of the memory for these
            // sizes. The stream retains its allocations, and the inputs and the model outlive it.
            unsafe { gpu.session.enqueue_kernel(kernel, &arguments, should_stop) }?;
            if let Some(start) = start {
                gpu.session.flush_batch()?;
                timing_events.push((index, start, gpu.session.stream.record_event()?));
            }
        }
        gpu.session.end_batch()?;
        if let Some(profile) = &mut self.profile {
            gpu.session.stream.synchronize()?;
            for (index, start, end) in timing_events {
                profile.push(table.build_launch_record(gpu.program, segment, index, end.duration_since(&start)?));
            }
        }
        for (OutputAllocation { tensor, .. }, memory) in segment.output_allocations.iter().zip(allocations) {
            let written = Tensor::from_device_memory(tensor.dtype, &self.sizes.resolve_shape(&tensor.shape), memory)?;
            self.set_value(tensor.value, written.into());
        }
        Ok(())
    }
}
