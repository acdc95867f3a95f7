//! Loads and runs compiled programs. It needs neither the compiler nor LLVM.
//!
//! ```no_run
//! use tilery_runtime::{Model, Tensor};
//!
//! let model = Model::load("resnet18.tilery")?;
//! let pixels = vec![0.5f32; 3 * 224 * 224];
//! let outputs = model.run(&[("x", Tensor::from_slice(&[1, 3, 224, 224], &pixels)?.into())])?;
//! let scores: &[f32] = outputs[0].tensor()?.as_slice()?;
//! # Ok::<(), tilery_runtime::Error>(())
//! ```
//!
//! A program holds native code: load only what you would run as an executable.

mod arena;
#[cfg(feature = "c-api")]
mod c_api;
mod cpu;
pub mod cuda;
mod device;
mod error;
mod executor;
mod file;
mod function;
mod host;
mod imports;
mod loader;
mod model;
pub mod os;
mod pool;
pub mod program;
pub mod roofline;
mod tensor;
mod value;

pub use cpu::check_target;
pub use cuda::DeviceMemory;
pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use executor::HostStepRecord;
#[doc(hidden)]
pub use file::open_model_file;
pub use function::{Buffer, Function};
pub use loader::Image;
pub use model::{LaunchRecord, Model, RunOptions};
pub use pool::{MAX_THREADS, check_thread_count, count_available_threads};
pub use program::Program;
pub use tensor::{Element, StridedView, Tensor, compute_byte_count};
pub use tilery_base::{DType, MAX_TENSOR_BYTES, Scalar, Target, signature};
pub use value::Value;
