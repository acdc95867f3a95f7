//! The block IR, and the tensor expressions that it is made from.

pub mod analysis;
mod buffer;
mod call;
mod construct;
mod expr;
mod func;
mod instruction;
mod interpreter;
pub mod math;
mod operators;
mod packed;
mod rewrite;
pub mod script;
mod stmt;
pub mod te;
pub mod tree;
mod verify;

pub use buffer::{Buffer, Scope, StrideAlignment};
pub use call::{Call, CallArgument};
pub use construct::Operand;
pub use expr::{CheckedIndex, Expr, ExprKind, Local};
pub use func::Func;
pub use instruction::{Instruction, InstructionEmitter, InstructionOperation};
pub use interpreter::{Trap, interpret, interpret_until};
pub use operators::{BinaryOp, CompareOp, UnaryOp};
pub use packed::PackedDot;
pub use script::{
    MAX_STATEMENT_DEPTH, ScriptError, check_limits, parse, quote_string, structural_equal, to_identifier,
};
pub use stmt::{
    Annotation, Annotations, Axis, AxisKind, Block, BlockId, Checked, Dimension, If, Let, Loop, LoopKind, Prefetch,
    Region, Span, Stmt, Store, Thread,
};
pub use tilery_arith::{Cond, Constraints, Index, Var};
pub use tilery_base::{DType, Import, Routine, Scalar};
pub use verify::{InvalidFunc, verify_func};
