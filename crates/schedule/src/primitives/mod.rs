//! The steps of a schedule, as methods of [`Schedule`](crate::Schedule).

mod blockize;
mod cache;
mod inline;
mod kinds;
mod layout;
mod loops;
mod placement;
mod reduction;
mod region;
mod reorder;
mod sampling;
mod tensorize;

pub use layout::{BufferIndex, IndexMap};
