//! Schedules: steps that transform a function's loops and storage, each proved correct or rejected with a reason.
//!
//! A loop's handle is its [`Var`](tilery_ir::Var), and a block's is its [`BlockId`](tilery_ir::BlockId). A primitive
//! edits a candidate function and has `legality` prove what the edit relies on. Only then is the candidate committed.

mod candidate;
mod error;
mod intrinsic;
mod legality;
mod merge_funcs;
mod primitives;
mod query;
mod schedule;
mod trace;
mod tree;

pub use error::{ErrorKind, Result, ScheduleError};
pub use intrinsic::Intrinsic;
pub use merge_funcs::merge_funcs;
pub use primitives::{BufferIndex, IndexMap};
pub use schedule::{Handle, Schedule};
pub use trace::Trace;
