//! Compiles ONNX models and tensor expressions to native code.
//!
//! ```no_run
//! use tilery::{Options, Tensor};
//!
//! let model = tilery::compile("resnet18.onnx", &Options::default())?;
//! let pixels = vec![0.5f32; 3 * 224 * 224];
//! let outputs = model.run(&[("x", Tensor::from_slice(&[1, 3, 224, 224], &pixels)?.into())])?;
//! let scores: &[f32] = outputs[0].tensor()?.as_slice()?;
//! model.save("resnet18.tilery")?;
//! # Ok::<(), tilery::Error>(())
//! ```

mod author;
mod background;
mod cache;
mod check;
pub mod cli;
mod compiler;
mod explain;
mod input_files;
mod kernels;
mod logging;
mod model;
mod options;
mod pipeline;
mod profile;
mod samples;
mod source;
pub mod tune;
mod verification;
mod weights;

pub use author::{
    Argument, Kernel, Parameters, auto_schedule, auto_schedule_with_warnings, build, compile_tensors, interpret,
    interpret_until, listing,
};
pub use logging::init_logging;
pub use model::{Model, compile, load};
pub use options::{Options, check_device};
pub use profile::measure_peak;
pub use source::Source;
pub use tilery_base::gpu::Precision;
pub use tilery_codegen::ListingFormat;
pub use tilery_ir::{self as ir, Func, ScriptError, parse, structural_equal, te};
pub use tilery_ops as ops;
pub use tilery_runtime::{
    Buffer, DType, Device, DeviceMemory, Element, Error, ErrorKind, Program, Result, RunOptions, Scalar, StridedView,
    Target, Tensor, Value, compute_byte_count, signature,
};
#[doc(hidden)]
pub use tilery_schedule::with_steps;
pub use tilery_schedule::{
    BufferIndex, ErrorKind as ScheduleErrorKind, Handle, IndexMap, Intrinsic, Schedule, ScheduleError, Trace,
    merge_funcs,
};

/// Tilery's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
