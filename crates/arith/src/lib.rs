//! Index algebra: floor arithmetic on mathematical integers.
//!
//! An [`Index`] is always in normal form. [`Constraints`] holds what is known where an index is used, and simplifies,
//! bounds and proves with it. A proof that fails means "unknown", never "false".

mod cache;
mod cond;
mod constraints;
mod display;
mod division;
mod index;
mod interval;
mod linear;
mod range;
mod related;
mod simplify;
mod solver;
mod var;

pub use cond::Cond;
pub use constraints::Constraints;
pub use index::{Atom, Index, Op, Term};
pub use interval::Interval;
pub use var::Var;
