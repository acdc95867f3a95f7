//! Planned and scheduled kernels, as native code, against the interpreter on the unscheduled expressions.
//!
//! No tile extent divides the sizes. Every case runs with the vector width and register count of each target.

mod convolutions;
mod cross_targets;
mod descriptors;
mod emulator;
mod gpu;
mod harness;
mod matmuls;
mod reductions;
mod simulator;
