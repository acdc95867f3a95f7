//! Initializes the CUDA driver, and calls it through `cudarc`'s bindings.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys::{self, CUresult};

use crate::imports::Library;
use crate::os::{ForkGuard, fork};
use crate::{Error, ErrorKind, Result};

const LIBRARY_NAME: &str = "libcuda.so.1";
/// CUDA 12.0, in the driver's encoding.
const MIN_DRIVER_VERSION: c_int = 12_000;

/// Sticky errors: after one, every driver call in the process fails.
const STICKY_ERROR_CODES: [CUresult; 9] = [
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
];

macro_rules! import_functions {
    ($($name:ident),* $(,)?) => {
        /// The only functions that [`call_driver`] can call. `cudarc` panics on a missing symbol, so each is probed first.
        pub mod functions {
            pub use cudarc::driver::sys::{$($name),*};
        }

        const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
    };
}

import_functions! {
    cuCtxPopCurrent_v2, cuCtxPushCurrent_v2, cuCtxSynchronize, cuDeviceGet, cuDeviceGetAttribute, cuDeviceGetCount,
    cuDevicePrimaryCtxRetain, cuDeviceTotalMem_v2, cuDriverGetVersion, cuEventCreate, cuEventDestroy_v2,
    cuEventElapsedTime, cuEventRecord, cuFuncSetAttribute, cuGetErrorString, cuGraphAddKernelNode_v2, cuGraphCreate,
    cuGraphDestroy, cuGraphExecDestroy, cuGraphExecKernelNodeSetParams_v2, cuGraphInstantiateWithFlags, cuGraphLaunch,
    cuInit, cuLaunchKernel, cuMemAlloc_v2, cuMemFreeHost, cuMemFree_v2, cuMemGetInfo_v2, cuMemHostAlloc,
    cuMemHostGetDevicePointer_v2, cuMemcpyDtoDAsync_v2, cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2, cuModuleGetFunction,
    cuModuleLoadDataEx, cuModuleUnload, cuPointerGetAttribute, cuStreamCreate, cuStreamSynchronize, cuStreamWaitEvent,
}

/// Calls a function of the driver API, and gives a `Result<(), DriverError>`. [`initialize_driver`] must have succeeded.
macro_rules! call_driver {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check_status(stringify!($name), $crate::cuda::driver::functions::$name($($argument),*))
    };
}
pub(super) use call_driver;

#[derive(Clone, Copy)]
pub struct DriverError {
    function_name: &'static str,
    pub code: CUresult,
}

pub fn check_status(call: &'static str, code: CUresult) -> Result<(), DriverError> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(DriverError { function_name: call, code }) }
}

/// The generation of the process that initialized the driver, or zero.
static DRIVER_GENERATION: AtomicU32 = AtomicU32::new(0);

pub fn initialize_driver() -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    check_not_forked()?;
    let initialize = || {
        let _guard = ForkGuard::acquire();
        OUTCOME.get_or_init(|| probe_driver().and_then(|()| start_driver()))
    };
    OUTCOME.get().unwrap_or_else(initialize).clone()
}

/// Reports as errors all that `cudarc` would panic on: a missing library, and a missing symbol.
fn probe_driver() -> Result<()> {
    let library = Library::open(LIBRARY_NAME).map_err(|error| make_no_driver_error(&error.message))?;
    // SAFETY: `cudarc` can load at least `LIBRARY_NAME`, and any symbol's address is a valid raw pointer.
    let bound_address = unsafe { sys::culib().get::<*const c_void>("cuDriverGetVersion") }.map(|symbol| *symbol);
    // `cudarc` tries libcuda.so first, which is normally a link to `LIBRARY_NAME`.
    if bound_address.ok() != Some(library.get_symbol("cuDriverGetVersion")?) {
        let message = format!("a libcuda.so on the library path hides the NVIDIA driver's {LIBRARY_NAME}");
        let help = "it is probably a toolkit's stub; remove its directory from LD_LIBRARY_PATH";
        return Err(Error::new(ErrorKind::Unsupported, message).with_help(help));
    }
    let mut version = 0;
    // SAFETY: the symbol exists, and the call needs no `cuInit`.
    if unsafe { call_driver!(cuDriverGetVersion(&mut version)) }.is_ok() && version < MIN_DRIVER_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let message = format!("the NVIDIA driver is too old: it has CUDA {major}.{minor}, and Tilery needs 12.0");
        return Err(Error::new(ErrorKind::Unsupported, message).with_help("update the driver"));
    }
    SYMBOLS.iter().try_for_each(|symbol| library.get_symbol(symbol).map(drop))
}

fn start_driver() -> Result<()> {
    // SAFETY: the flags must be zero.
    unsafe { call_driver!(cuInit(0)) }.map_err(|failure| match failure.code {
        CUresult::CUDA_ERROR_NO_DEVICE => make_no_device_error(),
        CUresult::CUDA_ERROR_STUB_LIBRARY => make_no_driver_error(&format!("{LIBRARY_NAME} is a toolkit's stub")),
        // Another library has used the driver in a parent process.
        CUresult::CUDA_ERROR_NOT_INITIALIZED => make_fork_error(),
        _ => Error { kind: ErrorKind::Unsupported, ..failure.into() }.with_context("the NVIDIA driver cannot start"),
    })?;
    DRIVER_GENERATION.store(fork::get_generation(), Ordering::Relaxed);
    Ok(())
}

pub fn check_not_forked() -> Result<()> {
    let generation = DRIVER_GENERATION.load(Ordering::Relaxed);
    if generation == 0 || generation == fork::get_generation() { Ok(()) } else { Err(make_fork_error()) }
}

fn make_fork_error() -> Error {
    Error::new(ErrorKind::Unsupported, "CUDA cannot be used after a fork from a process that had started it")
        .with_help("start workers with \"spawn\" or \"forkserver\", or fork before anything uses the GPU")
}

fn make_no_driver_error(cause: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("no NVIDIA driver was found, so no GPU can be used: {cause}"))
        .with_help("install the driver, or use the device \"cpu\"; compiling for the target sm_80 or sm_90 needs none")
}

pub fn make_no_device_error() -> Error {
    Error::new(ErrorKind::Unsupported, "the NVIDIA driver finds no CUDA device")
        .with_help("check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the device \"cpu\"")
}

impl From<DriverError> for Error {
    fn from(DriverError { function_name: call, code }: DriverError) -> Error {
        let mut text = ptr::null();
        // SAFETY: the driver stores null for an unknown code, and otherwise a static string.
        let text = unsafe {
            functions::cuGetErrorString(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let cause = format!("{call} returned CUDA error {}, {}", code as u32, text.to_string_lossy());
        match code {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Error::new_failed(format!("out of GPU memory: {cause}")).with_help("free what else uses the GPU")
            }
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                let message = format!("the NVIDIA driver is too old for this program: {cause}");
                Error::new(ErrorKind::Unsupported, message).with_help("update the driver")
            }
            _ if STICKY_ERROR_CODES.contains(&code) => {
                Error::new_failed(format!("a GPU kernel in this process has crashed: {cause}"))
                    .with_help("only a new process can use the GPU; compute-sanitizer names the kernel")
            }
            _ => Error::new_failed(cause),
        }
    }
}
