//! A whole model: tensor expressions on symbolic shapes, and the host steps between them.

mod builder;
mod call;
mod error;
mod graph;
pub mod passes;
mod value;

pub use builder::{Builder, Depth, InputSizes, Iteration, MAX_RANK, MAX_TENSOR_BYTES};
pub use call::{Argument, Call, Specialization};
pub use error::{Error, ErrorKind, Result};
pub use graph::{Action, Assumption, Graph, HostStep, Input, Intermediate, Output};
pub use value::{Container, Type, Value};
