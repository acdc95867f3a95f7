//! An interpreter of PTX, which lets tests run GPU kernels without a GPU.
//!
//! It follows NVIDIA's PTX ISA for what LLVM emits under the convention of [`tilery_base::gpu`], and stops with a
//! [`Trap`] on undefined behavior. Blocks run sequentially, and so do the warps of a block between two barriers. Races
//! are detected from the happens-before order of barriers, whether or not they change a result.
//!
//! ```
//! use tilery_simulator::{Device, Module};
//!
//! let module = Module::parse(
//!     ".entry count(.param .u64 out) {
//!         .reg .b32 %thread;
//!         .reg .b64 %address;
//!         mov.u32 %thread, %tid.x;
//!         ld.param.b64 %address, [out];
//!         mad.wide.u32 %address, %thread, 1, %address;
//!         st.global.b8 [%address], %thread;
//!     }",
//! )?;
//! let mut device = Device::default();
//! let out = device.allocate(3);
//! device.launch_kernel(&module, "count", 1, 3, 0, &[out])?;
//! let mut bytes = [0; 3];
//! device.read_memory(out, &mut bytes)?;
//! assert_eq!(bytes, [0, 1, 2]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod counters;
mod decode;
mod device;
mod error;
mod execute;
mod flow;
mod memory;
mod module;
mod races;
mod registers;
mod steps;
mod syntax;
mod types;

pub use counters::{InstructionClass, PerformanceCounters};
pub use device::{Device, Options};
pub use error::{ParseError, Trap, TrapKind, TrapSite};
pub use module::Module;
pub use steps::{Buffer, RunResult};
