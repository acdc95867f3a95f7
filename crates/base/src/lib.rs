//! Definitions shared by the compiler and the runtime.

pub mod abi;
mod dtype;
mod feature;
mod foreign_format;
pub mod gpu;
pub mod host;
mod import;
mod native;
mod scalar;
pub mod signature;
mod target;
mod target_v1;

pub use dtype::DType;
pub use feature::{Feature, FeatureSet};
pub use foreign_format::ForeignFormat;
pub use import::{Import, Routine};
pub use scalar::Scalar;
pub use target::{Isa, Pipes, Target};
pub use target_v1::TargetV1;

/// The limit on one tensor, on a model's weights, and on the temporary tensors of one run together.
pub const MAX_TENSOR_BYTES: usize = 64 << 30;
