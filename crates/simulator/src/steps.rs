//! Runs all the steps of a compiled kernel on host buffers.

use tilery_base::gpu::{self, Parameter, Step};

use crate::counters::PerformanceCounters;
use crate::device::Device;
use crate::error::{Trap, TrapKind};
use crate::memory::split_address;
use crate::module::Module;

pub enum Buffer<'a> {
    Input(&'a [u8]),
    /// Starts uninitialized, and must be fully written unless a runtime check fails.
    Output(&'a mut [u8]),
    InOut(&'a mut [u8]),
}

#[derive(Clone, Debug)]
pub struct RunResult {
    /// Zero, or one plus the index of the runtime check that failed.
    pub status: u32,
    pub counters: PerformanceCounters,
}

struct KernelCall<'a> {
    module: Module,
    buffers: Vec<u64>,
    sizes: &'a [i64],
    workspace: u64,
    status: u64,
    loop_counters: Vec<i64>,
    performance_counters: PerformanceCounters,
}

fn make_launch_trap(message: String) -> Trap {
    Trap::from_host(TrapKind::Launch, message)
}

fn get_argument<T: Copy>(items: &[T], index: u32, name: &str) -> Result<T, Trap> {
    let missing = || make_launch_trap(format!("a step needs {name} {index}, but there are {}", items.len()));
    items.get(index as usize).copied().ok_or_else(missing)
}

impl Device {
    /// `sizes` are the function's own, followed by the counts that the steps refer to.
    pub fn run_module(
        &mut self,
        kernel: &gpu::Module,
        buffers: &mut [Buffer],
        sizes: &[i64],
        workspace_bytes: usize,
    ) -> Result<RunResult, Trap> {
        let module = Module::parse(&kernel.ptx).map_err(|error| make_launch_trap(error.to_string()))?;
        let addresses = buffers.iter().map(|buffer| match buffer {
            Buffer::Input(bytes) => self.upload(bytes),
            Buffer::InOut(bytes) => self.upload(bytes),
            Buffer::Output(bytes) => self.allocate(bytes.len()),
        });
        let mut call = KernelCall {
            module,
            buffers: addresses.collect(),
            sizes,
            workspace: self.allocate(workspace_bytes),
            status: self.upload(&[0; 4]),
            loop_counters: Vec::new(),
            performance_counters: PerformanceCounters::default(),
        };
        let status = call.run_steps(self, &kernel.steps).and_then(|()| call.read_results(self, buffers));
        call.buffers.iter().chain([&call.workspace, &call.status]).try_for_each(|&address| self.free(address))?;
        Ok(RunResult { status: status?, counters: call.performance_counters })
    }
}

impl KernelCall<'_> {
    fn run_steps(&mut self, device: &mut Device, steps: &[Step]) -> Result<(), Trap> {
        for step in steps {
            match step {
                Step::Launch(launch) => self.run_launch(device, launch)?,
                Step::Repeat { count, body } => {
                    for iteration in 0..get_argument(self.sizes, *count, "size")? {
                        self.loop_counters.push(iteration);
                        self.run_steps(device, body)?;
                        self.loop_counters.pop();
                    }
                }
            }
        }
        Ok(())
    }

    fn run_launch(&mut self, device: &mut Device, launch: &gpu::Launch) -> Result<(), Trap> {
        let blocks = get_argument(self.sizes, launch.block_count_index, "size")?.clamp(0, u32::MAX.into()) as u32;
        if blocks > 0 {
            let values = launch.parameters.iter().map(|&parameter| self.resolve_parameter(parameter));
            let values = values.collect::<Result<Vec<_>, _>>()?;
            self.performance_counters += &device.launch_kernel(
                &self.module,
                &launch.entry,
                blocks,
                launch.threads_per_block,
                launch.shared_bytes,
                &values,
            )?;
        }
        Ok(())
    }

    fn resolve_parameter(&self, parameter: Parameter) -> Result<u64, Trap> {
        Ok(match parameter {
            Parameter::Buffer(index) => get_argument(&self.buffers, index, "buffer")?,
            Parameter::Size(index) => get_argument(self.sizes, index, "size")? as u64,
            Parameter::LoopCounter(depth) => get_argument(&self.loop_counters, depth, "counter")? as u64,
            Parameter::Workspace => self.workspace,
            Parameter::Status => self.status,
        })
    }

    /// Copies the buffers back, and returns the status.
    fn read_results(&self, device: &Device, buffers: &mut [Buffer]) -> Result<u32, Trap> {
        let mut status = [0; 4];
        device.read_memory(self.status, &mut status)?;
        for (index, (buffer, &address)) in buffers.iter_mut().zip(&self.buffers).enumerate() {
            if let Buffer::Output(bytes) | Buffer::InOut(bytes) = buffer {
                device.read_memory(address, bytes)?;
            }
            if device.options.check_uninitialized
                && status == [0; 4]
                && let Some(offset) =
                    device.heap.get(split_address(address).0).and_then(|memory| memory.find_first_uninitialized())
            {
                let message = format!("offset {offset} of buffer {index}, an output, was never written");
                return Err(Trap::from_host(TrapKind::Uninitialized, message));
            }
        }
        Ok(u32::from_le_bytes(status))
    }
}
