//! What functions read and write, shared by schedules and lowering.
//!
//! Every result is conservative: accesses may overlap unless proved disjoint, and an element is written only if that is
//! proved.

mod access;
mod allocation;
mod bounds;
mod concurrency;
mod context;
mod delinearization;
mod dependence;
mod privatization;
mod uninitialized;
mod write_set;

pub use access::{Access, AccessKind, Accumulation, collect_accesses, collect_read_buffers, collect_written_buffers};
pub use allocation::{Allocation, plan_allocations};
pub use bounds::{BoundingInterval, build_min, decompose_min, find_constant_bound, has_positive_divisors};
pub use concurrency::{Race, RaceChecker, check_concurrency};
pub use context::{IterVar, StatementContext, get_stmt_at_path};
pub use delinearization::has_remainder;
pub use dependence::{Overlap, find_conflicting_pairs, is_loop_carried, may_precede};
pub use privatization::{are_reads_covered, compute_privatization_depth};
pub(crate) use uninitialized::find_uninitialized_read;
pub use write_set::MustWriteSet;
