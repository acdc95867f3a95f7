//! Runs a segment's kernels on the CPU.

use std::ptr::NonNull;
use std::time::Instant;

use smallvec::SmallVec;

use super::{Destination, Executor};
use crate::function::KernelCall;
use crate::loader::LoadedCode;
use crate::program::{OutputAllocation, Segment, StorageLocation};
use crate::{Result, Tensor, compute_byte_count};

/// A tensor that the segment's kernels are about to write.
enum PendingOutput {
    Owned(Tensor<'static>),
    InDestination(NonNull<[u8]>),
}

impl Executor<'_, '_> {
    pub(super) fn run_cpu_segment(&mut self, segment: &Segment, code: &LoadedCode) -> Result<()> {
        let program = &self.model.program;
        let (arena_bytes, scratch_bytes) = (segment.arena_bytes, segment.scratch_bytes);
        let (arena, scratch) = self.arena.reserve(
            self.sizes.get_unsigned(arena_bytes),
            self.sizes.get_unsigned(scratch_bytes),
            self.model.threads,
        )?;
        let mut allocations = SmallVec::<(PendingOutput, *mut u8), 4>::new();
        for tensor in &segment.output_allocations {
            allocations.push(self.allocate_output(tensor)?);
        }
        let (mut buffers, mut sizes) = (SmallVec::<*mut u8, 32>::new(), SmallVec::<i64, 16>::new());
        for index in segment.launches.clone() {
            self.check_not_cancelled()?;
            let launch = &program.launches[index];
            buffers.clear();
            for location in &launch.buffers {
                buffers.push(match location {
                    StorageLocation::Weights(range) => program.weights.as_ptr().cast_mut().wrapping_add(range.start),
                    StorageLocation::Value(id) => self.get_value(*id).tensor()?.get_host_pointer()?.cast_mut(),
                    StorageLocation::Arena(offset) => arena.wrapping_add(self.sizes.get_unsigned(*offset)),
                    StorageLocation::OutputAllocation(allocation_index) => allocations[*allocation_index as usize].1,
                });
            }
            sizes.clear();
            sizes.extend(launch.sizes.iter().map(|&size| self.sizes[size]));
            let call = KernelCall {
                entry: code.get_entry_point(launch.kernel as usize),
                imports: code.get_imports(launch.kernel as usize),
                kernel: &program.kernels[launch.kernel as usize],
                buffers: &buffers,
                sizes: &sizes,
                workspace: arena.wrapping_add(self.sizes.get_unsigned(launch.workspace)),
                scratch,
            };
            let start = self.profile.is_some().then(Instant::now);
            // SAFETY: the program has checked its values' shapes, and has planned the rest of the memory for these
            // sizes. Kernels write only the arena and the segment's output allocations.
            unsafe { call.invoke_kernel(&mut self.team) }.map_err(|error| error.with_context(&launch.origin))?;
            if let (Some(profile), Some(start)) = (&mut self.profile, start) {
                profile.push(self.sizes.build_launch_record(program, segment, index, start.elapsed()));
            }
        }
        for (OutputAllocation { tensor, .. }, (pending, _)) in segment.output_allocations.iter().zip(allocations) {
            let written = match pending {
                PendingOutput::Owned(owned) => owned,
                PendingOutput::InDestination(memory) => {
                    // SAFETY: the destination outlives the run, and its only other reference was replaced by this one.
                    Tensor::from_bytes(tensor.dtype, &self.sizes.resolve_shape(&tensor.shape), unsafe {
                        memory.as_ref()
                    })?
                }
            };
            self.set_value(tensor.value, written.into());
        }
        Ok(())
    }

    fn allocate_output(
        &mut self,
        OutputAllocation { tensor, output_index: output }: &OutputAllocation,
    ) -> Result<(PendingOutput, *mut u8)> {
        let shape = self.sizes.resolve_shape(&tensor.shape);
        if let Some(destination) = output.and_then(|output| self.destinations.get_mut(output as usize))
            && let Destination::Unwritten(memory) = destination
            && let Some(memory) = memory.get_mut(..compute_byte_count(tensor.dtype, &shape)?)
        {
            let memory = NonNull::from(memory);
            *destination = Destination::Written;
            return Ok((PendingOutput::InDestination(memory), memory.as_ptr().cast()));
        }
        // SAFETY: a kernel writes all of its outputs, and if one fails, the tensor is dropped unread.
        let (owned, start) = unsafe { Tensor::new_uninitialized(tensor.dtype, shape)? };
        Ok((PendingOutput::Owned(owned), start))
    }
}
