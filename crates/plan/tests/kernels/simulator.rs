//! Runs GPU kernels in the interpreter of PTX.

use std::cell::RefCell;

use tilery_base::gpu::Module;
use tilery_ir::{Index, Var};
use tilery_runtime::{Buffer, program};
use tilery_simulator::{self as simulator, Device, PerformanceCounters};

thread_local!(static COUNTS: RefCell<PerformanceCounters> = RefCell::default());

/// The result of `run`, and the total performance counters of the kernels that it simulates.
pub fn collect_counters<T>(run: impl FnOnce() -> T) -> (T, PerformanceCounters) {
    COUNTS.take();
    (run(), COUNTS.take())
}

pub struct SimulatedKernel {
    module: Module,
    check_messages: Vec<String>,
    counts: Vec<Index>,
}

impl SimulatedKernel {
    pub fn load(kernel: program::Kernel, counts: Vec<Index>) -> SimulatedKernel {
        SimulatedKernel {
            module: postcard::from_bytes(&kernel.object).unwrap(),
            check_messages: kernel.check_messages,
            counts,
        }
    }

    pub fn call(
        &self,
        buffers: &mut [Buffer],
        sizes: &[i64],
        get_size: &impl Fn(&Var) -> Option<i64>,
        workspace_bytes: usize,
    ) -> Result<(), String> {
        let counts = self.counts.iter().map(|count| count.evaluate(get_size).unwrap());
        let sizes: Vec<i64> = sizes.iter().copied().chain(counts).collect();
        let mut buffers: Vec<_> = buffers
            .iter_mut()
            .map(|buffer| match buffer {
                Buffer::Read(bytes) => simulator::Buffer::Input(bytes),
                Buffer::Write(bytes) => simulator::Buffer::Output(bytes),
                Buffer::Device { .. } => unreachable!("these tests keep their data on the host"),
            })
            .collect();
        let outcome = Device::default().run_module(&self.module, &mut buffers, &sizes, workspace_bytes);
        let outcome = outcome.unwrap_or_else(|trap| panic!("{trap}"));
        COUNTS.with_borrow_mut(|counts| *counts += &outcome.counters);
        outcome
            .status
            .checked_sub(1)
            .map_or(Ok(()), |check_index| Err(self.check_messages[check_index as usize].clone()))
    }
}
