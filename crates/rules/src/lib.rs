//! The default rules: the algorithm and layout of each stage, and the schedule of each kernel.
//!
//! `analysis` matches the structure of a stage, once. `algorithm` replaces the stage by others that carry
//! [descriptors](tilery_ir::te::descriptor). `schedule` reads those descriptors. [`compute_elimination_cost`] holds every number that
//! these decisions depend on. Rules look at expressions, sizes and the target, never at names.

mod algorithm;
mod analysis;
pub mod cost;
mod knobs;
mod schedule;

pub use algorithm::{LoweredStage, lower_stage};
pub use analysis::{Stage, count_shared_axes, describe_statements, is_contraction, is_reduction, list_load_indices};
pub use knobs::{Knob, Knobs};
pub use schedule::{DescribedFunc, Refusal, Rule, ScheduledKernel, apply_rule, schedule_fallback, schedule_kernel};
