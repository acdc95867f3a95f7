//! Schedules a kernel with the public primitives, by the descriptors of its stages.

mod cpu;
mod gpu;
mod group;
mod loops;

use std::fmt;

use group::{FusionGroup, StageBlock, group_stages};
use tilery_base::Target;
use tilery_ir::Func;
use tilery_ir::te::Descriptor;
use tilery_ir::te::descriptor::{Gemm, WeightFormat};
use tilery_schedule::{Schedule, ScheduleError};

use crate::{Knobs, Stage};

/// An unscheduled kernel. Both fields together determine its code.
#[derive(Clone, Copy)]
pub struct DescribedFunc<'a> {
    pub func: &'a Func,
    /// One for each statement of the function's body.
    pub descriptors: &'a [Descriptor],
}

pub struct ScheduledKernel {
    pub schedule: Schedule,
    pub rule: Rule,
    /// Why the kernel's own rule was refused, if it was. It then has the naive schedule.
    pub fallback: Option<String>,
}

/// What scheduled a kernel. A kernel with several kinds of stage has the last of these that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// Vectorizes and parallelizes each loop nest on its own. It is the rule for scans, scatters, external calls and
    /// empty tensors, and the fallback for the others.
    Naive,
    Elementwise,
    Reduction,
    Transform,
    Gemm,
    LowBitGemm,
    Winograd,
    Attention,
    /// The trace of a tuning record.
    Trace,
    /// Nothing, in an unoptimized program.
    Unscheduled,
}

/// Why a rule cannot schedule a kernel. The first line is the reason, and any others show the function.
#[derive(Debug)]
pub struct Refusal(pub String);

/// Applies the kernel's rule, or else falls back to the naive schedule and reports why.
pub fn schedule_kernel(kernel: DescribedFunc, target: &Target, knobs: &Knobs) -> ScheduledKernel {
    apply_rule(kernel, target, knobs).unwrap_or_else(|refusal| schedule_fallback(kernel.func, target, &refusal))
}

pub fn apply_rule(kernel: DescribedFunc, target: &Target, knobs: &Knobs) -> Result<ScheduledKernel, Refusal> {
    let DescribedFunc { func, descriptors } = kernel;
    let read_stage = |(stmt, descriptor): (_, &Descriptor)| {
        let (block, stage) = Stage::from_statement(stmt)?;
        let is_empty = stage.spatial_axes.iter().any(|axis| axis.extent.is_const(0));
        (!is_empty).then(|| StageBlock { block, stage, descriptor: descriptor.clone() })
    };
    let stages: Option<Vec<StageBlock>> = func.body.iter().zip(descriptors).map(read_stage).collect();
    let groups = group_stages(stages.unwrap_or_default())?;
    let rule = Rule::from_groups(&groups);
    let schedule = match target.as_gpu() {
        _ if rule == Rule::Naive => build_naive_schedule(func, target),
        Some(gpu) => gpu::schedule_groups(func, &groups, gpu)?,
        None => cpu::schedule_groups(func, groups, target, knobs)?,
    };
    tracing::debug!(kernel = %func.name, %rule, "scheduled");
    Ok(ScheduledKernel { schedule, rule, fallback: None })
}

/// The naive schedule for a kernel whose rule was refused. It is slow, but applies to any function.
pub fn schedule_fallback(func: &Func, target: &Target, refusal: &Refusal) -> ScheduledKernel {
    let reason = refusal.0.lines().next().unwrap_or_default();
    tracing::warn!(kernel = %func.name, reason, "the rule was refused, so the kernel has a naive, slow schedule");
    tracing::debug!("{}", refusal.0);
    ScheduledKernel { schedule: build_naive_schedule(func, target), rule: Rule::Naive, fallback: Some(reason.into()) }
}

fn build_naive_schedule(func: &Func, target: &Target) -> Schedule {
    if target.as_gpu().is_some() { gpu::build_naive_schedule(func) } else { cpu::build_naive_schedule(func, target) }
}

impl Rule {
    fn from_groups(groups: &[FusionGroup]) -> Rule {
        let rules: Vec<Rule> = groups.iter().map(|group| Rule::from_descriptor(group.get_descriptor())).collect();
        match rules.iter().copied().max().unwrap_or(Rule::Naive) {
            _ if groups.iter().filter(|group| group.get_descriptor().is_attention_candidate()).count() > 1 => {
                Rule::Attention
            }
            Rule::Gemm if rules.last() == Some(&Rule::Transform) => Rule::Winograd,
            rule => rule,
        }
    }

    fn from_descriptor(descriptor: &Descriptor) -> Rule {
        match descriptor {
            Descriptor::Generic | Descriptor::SharedTile { .. } | Descriptor::Fragment => Rule::Elementwise,
            Descriptor::Reduction(_) => Rule::Reduction,
            Descriptor::Transform(_) => Rule::Transform,
            Descriptor::Gemm(Gemm { weight_format: WeightFormat::LowBit | WeightFormat::Dequantized, .. }) => {
                Rule::LowBitGemm
            }
            Descriptor::Gemm(_) | Descriptor::BlockGemm(_) => Rule::Gemm,
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Rule::Naive => "naive",
            Rule::Elementwise => "elementwise",
            Rule::Reduction => "reduction",
            Rule::Transform => "transform",
            Rule::Gemm => "gemm",
            Rule::LowBitGemm => "low-bit-gemm",
            Rule::Winograd => "winograd",
            Rule::Attention => "attention",
            Rule::Trace => "trace",
            Rule::Unscheduled => "unscheduled",
        })
    }
}

impl From<ScheduleError> for Refusal {
    fn from(error: ScheduleError) -> Refusal {
        Refusal(error.to_string())
    }
}
