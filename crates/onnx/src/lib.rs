//! Reads ONNX models and turns them into graphs.
//!
//! [`Model::parse`] does all that needs no shapes. [`Model::import`] then makes a variant, as often as one is needed.

mod external;
mod import;
mod inputs;
mod model;
mod node;
mod operators;
pub mod proto;
mod summary;
mod tensor;
mod types;
mod validate;

pub use external::{ExternalFiles, FileReader};
pub use model::Model;
pub use operators::format_operator_table;
pub use summary::{Summary, ValueSummary};
pub use tilery_graph::{Error, ErrorKind, Result};
