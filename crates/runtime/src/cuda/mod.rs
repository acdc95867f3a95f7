//! Runs kernels on NVIDIA GPUs, through the driver alone.
//!
//! Each call uses its own stream, and synchronizes it before returning. A call that receives device memory is ordered
//! after the work then queued on the legacy default stream.

mod context;
mod driver;
mod graphs;
mod kernel;
mod memory;
mod roofline;
mod session;
mod stream;

pub(crate) use context::Context;
pub use context::query_gpu_target;
pub(crate) use kernel::{Kernel, KernelArguments};
pub use memory::DeviceMemory;
pub use roofline::{compute_peak_flops, measure_memory_bandwidth};
pub(crate) use session::{Session, SessionCache};
pub(crate) use stream::Stream;
