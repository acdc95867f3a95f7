//! TensorIR script, the text form of functions.

mod builtins;
mod keywords;
mod names;
mod parse;
mod print_expr;
mod print_stmt;
mod value;

pub use builtins::{call_builtin, get_numeric_limit};
pub use names::{quote_string, to_identifier};
pub use parse::{MAX_STATEMENT_DEPTH, ScriptError, parse, parse_with_constants};
pub use print_stmt::structural_equal;
pub use value::{Subscript, Value, check_limits, check_shape};
