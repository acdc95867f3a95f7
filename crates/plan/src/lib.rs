//! Turns a graph into kernels and the program that calls them.

mod partition;
mod program;

pub use partition::{
    Kernel, Partition, Segment, StageKnobs, auto_schedule, auto_schedule_with, partition_graph, partition_unoptimized,
    partition_with_knobs,
};
pub use program::{CompiledLaunch, Plan, PrepackContext, PrepackPlan};
