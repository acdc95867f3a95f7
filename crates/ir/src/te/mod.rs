//! Tensor expressions: each tensor is defined by an expression for its elements, with no loops and no storage.

mod create_func;
pub mod descriptor;
mod evaluate;
mod external;
mod reducer;
mod scan;
mod tensor;

pub use create_func::{UnlistedInput, create_described_func, create_func};
pub use descriptor::Descriptor;
pub use evaluate::{evaluate_f64, evaluate_tensors};
pub use external::external;
pub use reducer::Reducer;
pub use scan::{InvalidScan, scan};
pub(crate) use tensor::Definition;
pub use tensor::{Compute, Range, Reduction, Source, Tensor, Update, sort_topologically};
