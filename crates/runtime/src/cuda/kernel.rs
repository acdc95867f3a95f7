//! Kernels loaded by the driver, and the expansion of a kernel call into launches.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction, CUmodule, CUresult};
use smallvec::SmallVec;
use tilery_base::gpu::{self, Module, Parameter};

use super::context::{Context, ContextGuard};
use super::driver::call_driver;
use super::stream::Stream;
use crate::{Error, ErrorKind, Result, count_available_threads};

/// A launch may use this much shared memory without opting in.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

pub struct Kernel {
    context: &'static Context,
    module: CUmodule,
    steps: Vec<Step>,
}

// SAFETY: the driver accepts its handles from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

enum Step {
    Launch(CUfunction, gpu::Launch),
    Repeat { count: u32, body: Vec<Step> },
}

/// The arguments of one kernel call.
pub struct KernelArguments<'a> {
    pub buffers: &'a [u64],
    pub sizes: &'a [i64],
    pub workspace: u64,
    pub status: u64,
}

/// One launch, with all parameters resolved.
#[derive(Clone, PartialEq, Eq)]
pub struct LaunchCommand {
    function: CUfunction,
    block_count: u32,
    threads_per_block: u32,
    shared_bytes: u32,
    parameters: SmallVec<u64, 12>,
}

// SAFETY: the driver accepts its handles from any thread.
unsafe impl Send for LaunchCommand {}

impl Kernel {
    /// Loads `objects` on several threads, since the driver's JIT compilation of PTX is slow.
    pub fn load_kernels(context: &'static Context, objects: &[&[u8]]) -> Result<Vec<Kernel>> {
        let loaded: Vec<OnceLock<Result<Kernel>>> = objects.iter().map(|_| OnceLock::new()).collect();
        let next_index = AtomicUsize::new(0);
        let load_remaining = || {
            while let index = next_index.fetch_add(1, Ordering::Relaxed)
                && index < objects.len()
            {
                loaded[index].get_or_init(|| Kernel::load(context, objects[index]));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..count_available_threads().min(objects.len()) {
                // If a thread fails to spawn, the remaining threads load its kernels.
                _ = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, load_remaining);
            }
            load_remaining();
        });
        loaded.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    pub fn load(context: &'static Context, object: &[u8]) -> Result<Kernel> {
        let Module { ptx, steps } = postcard::from_bytes(object).map_err(make_load_error)?;
        let current = context.make_current()?;
        let module = compile_ptx(&current, &CString::new(ptx).map_err(make_load_error)?)?;
        let mut kernel = Kernel { context, module, steps: Vec::new() };
        kernel.steps = kernel.resolve_steps(steps, &mut Vec::new())?;
        Ok(kernel)
    }

    /// `shared_limits` lists the dynamic shared memory limits that have been set on functions so far.
    fn resolve_steps(&self, steps: Vec<gpu::Step>, shared_limits: &mut Vec<(CUfunction, u32)>) -> Result<Vec<Step>> {
        let resolve = |step| match step {
            gpu::Step::Repeat { count, body } => {
                Ok(Step::Repeat { count, body: self.resolve_steps(body, shared_limits)? })
            }
            gpu::Step::Launch(launch) => Ok(Step::Launch(self.resolve_function(&launch, shared_limits)?, launch)),
        };
        steps.into_iter().map(resolve).collect()
    }

    fn resolve_function(&self, launch: &gpu::Launch, shared_limits: &mut Vec<(CUfunction, u32)>) -> Result<CUfunction> {
        let device = self.context.device();
        let (required_bytes, limit) = (launch.shared_bytes, self.context.properties.gpu.shared_bytes);
        if required_bytes as usize > limit {
            let message =
                format!("a kernel needs {required_bytes} bytes of shared memory, but {device} has {limit} per block");
            return Err(Error::new(ErrorKind::Unsupported, message).with_help("compile the model for this device"));
        }
        let (name, mut function) = (CString::new(&*launch.entry).map_err(make_load_error)?, ptr::null_mut());
        // SAFETY: the module is loaded in the current context.
        unsafe { call_driver!(cuModuleGetFunction(&mut function, self.module, name.as_ptr()))? };
        if required_bytes > DEFAULT_SHARED_BYTES
            && !shared_limits.iter().any(|&(other, bytes)| other == function && bytes >= required_bytes)
        {
            // SAFETY: the function is alive, and the amount is within the device's limit.
            unsafe {
                call_driver!(cuFuncSetAttribute(
                    function,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    required_bytes as c_int
                ))?
            };
            shared_limits.push((function, required_bytes));
        }
        Ok(function)
    }

    /// Passes the launches of one call to `visit`, in order.
    pub fn for_each_launch(
        &self,
        arguments: &KernelArguments,
        visit: &mut dyn FnMut(LaunchCommand) -> Result<()>,
    ) -> Result<()> {
        visit_launches(&self.steps, arguments, &mut Vec::new(), visit)
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.make_current() {
            // SAFETY: every call that used the module has waited for its stream.
            _ = unsafe { call_driver!(cuModuleUnload(self.module)) };
        }
    }
}

fn make_load_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidModel, format!("cannot load a GPU kernel: {cause}"))
}

fn compile_ptx(_current: &ContextGuard, ptx: &CStr) -> Result<CUmodule> {
    let (mut module, mut log) = (ptr::null_mut(), [0u8; 4096]);
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
    let image = ptx.as_ptr().cast();
    // SAFETY: the context is current, `ptx` is NUL-terminated, and the log has the length passed to the driver.
    match unsafe { call_driver!(cuModuleLoadDataEx(&mut module, image, 2, options.as_mut_ptr(), values.as_mut_ptr())) }
    {
        Err(failure) if failure.code == CUresult::CUDA_ERROR_INVALID_PTX => {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            Err(Error::new_internal(format!("the NVIDIA driver rejected a kernel's PTX: {}", log.trim_end())))
        }
        result => Ok(result.map(|()| module)?),
    }
}

fn visit_launches(
    steps: &[Step],
    arguments: &KernelArguments,
    counters: &mut Vec<i64>,
    visit: &mut dyn FnMut(LaunchCommand) -> Result<()>,
) -> Result<()> {
    for step in steps {
        match step {
            Step::Repeat { count, body } => {
                for counter in 0..arguments.sizes[*count as usize] {
                    counters.push(counter);
                    visit_launches(body, arguments, counters, visit)?;
                    counters.pop();
                }
            }
            Step::Launch(function, launch) => {
                let blocks = match arguments.sizes[launch.block_count_index as usize] {
                    ..=0 => continue,
                    blocks @ 1..=0x7fff_ffff => blocks as u32,
                    blocks => {
                        let message =
                            format!("a launch needs {blocks} blocks, which exceeds a GPU's limit of {}", i32::MAX);
                        return Err(Error::new_failed(message).with_help("try smaller inputs"));
                    }
                };
                let resolve_parameter = |parameter: &Parameter| match *parameter {
                    Parameter::Buffer(index) => arguments.buffers[index as usize],
                    Parameter::Size(index) => arguments.sizes[index as usize] as u64,
                    Parameter::Workspace => arguments.workspace,
                    Parameter::Status => arguments.status,
                    Parameter::LoopCounter(depth) => counters[depth as usize] as u64,
                };
                let (threads, shared_bytes) = (launch.threads_per_block, launch.shared_bytes);
                let parameters = launch.parameters.iter().map(resolve_parameter).collect();
                visit(LaunchCommand {
                    function: *function,
                    block_count: blocks,
                    threads_per_block: threads,
                    shared_bytes,
                    parameters,
                })?;
            }
        }
    }
    Ok(())
}

impl LaunchCommand {
    /// Calls `call` with the command as the driver's kernel node parameters.
    pub fn with_node_params<T>(&self, call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let mut pointers: SmallVec<*const u64, 12> = self.parameters.iter().map(ptr::from_ref).collect();
        call(&CUDA_KERNEL_NODE_PARAMS {
            func: self.function,
            gridDimX: self.block_count,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads_per_block,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: pointers.as_mut_ptr().cast(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        })
    }

    /// # Safety
    /// The kernel, and buffers of the sizes that it requires, stay alive until the stream is synchronized.
    pub unsafe fn launch(&self, stream: &mut Stream) -> Result<()> {
        let LaunchCommand { function, block_count: blocks, threads_per_block: threads, shared_bytes, .. } = *self;
        let stream = stream.begin_submission();
        // SAFETY: guaranteed by the caller. The driver copies the parameters before it returns.
        Ok(self.with_node_params(|&CUDA_KERNEL_NODE_PARAMS { kernelParams: parameters, extra, .. }| unsafe {
            call_driver!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, extra))
        })?)
    }
}
