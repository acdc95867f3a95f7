use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use tilery_base::signature::Signature;

use crate::cuda::{self, Context, DeviceMemory, Stream};
use crate::executor::{self, HostStepRecord, RunState};
use crate::loader::LoadedCode;
use crate::{Device, Program, Result, Value, check_target, check_thread_count, count_available_threads};

/// A program that is ready to run. Any number of threads may run it at once.
pub struct Model {
    pub(crate) program: Program,
    pub(crate) threads: usize,
    /// A run locks the first free state. No thread blocks on one, so a lock left held by `fork` is harmless.
    states: Box<[Mutex<RunState>]>,
    /// Dropped after the states, whose CUDA graphs refer to it.
    pub(crate) backend: Backend,
}

pub(crate) enum Backend {
    Cpu(LoadedCode),
    Gpu { kernels: Vec<cuda::Kernel>, weights: DeviceMemory },
}

#[derive(Default)]
pub struct RunOptions<'a, 'r> {
    /// Memory to write outputs in, in the outputs' order. Each must be at least as large as its output.
    pub destinations: Vec<Option<&'a mut [u8]>>,
    /// The same on the model's GPU, for outputs that have no other. None may overlap an input or another.
    pub device_destinations: Vec<Option<DeviceMemory>>,
    /// Where the other outputs go: the host, or the model's GPU. By default that GPU if any input is on it.
    pub output_device: Option<Device>,
    /// Polled before each kernel, batch of GPU kernels and loop iteration. The run is cancelled once it returns true.
    pub should_stop: Option<&'r dyn Fn() -> bool>,
    /// Receives a record of each kernel that runs.
    pub profile: Option<&'r mut Vec<LaunchRecord>>,
    /// Receives a record of each host step that runs.
    pub host_profile: Option<&'r mut Vec<HostStepRecord>>,
}

#[derive(Clone, Debug)]
pub struct LaunchRecord {
    /// An index into [`Program::launches`].
    pub launch: usize,
    pub sizes: Vec<i64>,
    pub time: Duration,
    /// The arena offset of each of the launch's buffers, or `None` if it is outside the arena.
    pub arena_offsets: Vec<Option<usize>>,
    pub workspace_offset: usize,
    pub arena_bytes: usize,
}

impl Model {
    /// Uses the thread count that the program was compiled for, limited to the available threads, or the first GPU.
    pub fn new(program: Program) -> Result<Model> {
        let device = Device::from_target(&program.target);
        Model::on_device(program, device)
    }

    /// As [`Model::new`], on a device of the kind that the program was compiled for.
    pub fn on_device(program: Program, device: Device) -> Result<Model> {
        let objects: Vec<&[u8]> = program.kernels.iter().map(|kernel| &kernel.object[..]).collect();
        let backend = match (device, program.target.as_gpu()) {
            (Device::Cpu, None) => {
                Backend::Cpu(check_target(&program.target).and_then(|()| LoadedCode::load(objects))?)
            }
            (Device::Cuda(ordinal), Some(gpu)) => {
                let context = Context::get_for_target(ordinal, gpu)?;
                let weights = Stream::new(context)?.upload_unpooled(&program.weights)?;
                Backend::Gpu { kernels: cuda::Kernel::load_kernels(context, &objects)?, weights }
            }
            _ => return Err(device.make_target_mismatch_error(&program.target)),
        };
        let core_count = count_available_threads();
        let states = (0..(4 * core_count).max(16)).map(|_| Mutex::default()).collect();
        Ok(Model { threads: program.target.threads.clamp(1, core_count), program, states, backend })
    }

    /// Loads a saved program. It holds native code: load only what you would run as an executable.
    pub fn load(path: impl AsRef<Path>) -> Result<Model> {
        Model::new(Program::load(path)?)
    }

    pub fn with_threads(self, threads: usize) -> Result<Model> {
        Ok(Model { threads: check_thread_count(threads)?, ..self })
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn signature(&self) -> &Signature {
        &self.program.signature
    }

    pub fn device(&self) -> Device {
        match &self.backend {
            Backend::Cpu(_) => Device::Cpu,
            Backend::Gpu { weights, .. } => weights.device(),
        }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The outputs, in the order of the signature. They share memory with nothing.
    pub fn run(&self, inputs: &[(&str, Value)]) -> Result<Vec<Value<'static>>> {
        self.run_with(inputs, &mut RunOptions::default())
    }

    /// As [`Model::run`]. An output that was given a destination borrows it, and after success `options` has none left.
    pub fn run_with<'a>(&self, inputs: &[(&str, Value)], options: &mut RunOptions<'a, '_>) -> Result<Vec<Value<'a>>> {
        match self.states.iter().find_map(|state| state.try_lock().ok()) {
            Some(mut state) => executor::run_program(self, &mut state, inputs, options),
            None => executor::run_program(self, &mut RunState::default(), inputs, options),
        }
    }
}
