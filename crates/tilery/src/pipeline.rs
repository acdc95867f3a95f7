//! The compilation pipeline, from a graph to a program.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tilery_graph::Graph;
use tilery_graph::passes::{self, HalfStorage};
use tilery_ir::{Func, Index, Var, te};
use tilery_plan::{CompiledLaunch, Kernel, Partition, Plan};
use tilery_rules::{DescribedFunc, Rule, ScheduledKernel};
use tilery_runtime::signature::Signature;
use tilery_runtime::{Error, Result, Target};
use tilery_schedule::Schedule;

use crate::background::Cancellation;
use crate::kernels::{self, BuiltKernel, KernelSet};
use crate::tune::TuningConfig;
use crate::verification;
use crate::weights::{self, UnpackedProgram};

/// The decisions that affect a program's speed but not its semantics.
pub enum Strategy {
    Optimized(Arc<TuningConfig>),
    /// One kernel for each stage, with a naive schedule.
    Unoptimized,
}

impl Strategy {
    fn partition_graph(&self, roots_by_segment: &[Vec<te::Tensor>], target: &Target) -> Partition {
        match self {
            Strategy::Optimized(config) => config.partition_graph(roots_by_segment, target),
            Strategy::Unoptimized => tilery_plan::partition_unoptimized(roots_by_segment, target),
        }
    }

    fn build_kernel(&self, kernel: DescribedFunc, target: &Target) -> Result<BuiltKernel> {
        match self {
            Strategy::Optimized(config) => config.build_kernel(kernel, target),
            Strategy::Unoptimized => {
                let schedule = Schedule::new(kernel.func.clone());
                BuiltKernel::new(
                    kernel.func,
                    || ScheduledKernel { schedule, rule: Rule::Unscheduled, fallback: None },
                    target,
                )
            }
        }
    }
}

/// The kernels, launches and phase times of one compilation.
pub struct Record {
    pub kernels: KernelSet,
    /// In the order of the program's launches.
    pub launches: Vec<LaunchSource>,
    /// Each kernel that fell back to the naive schedule, those that prepack weights included, with the reason.
    pub fallbacks: Vec<String>,
    pub phases: Phases,
}

pub struct LaunchSource {
    /// Before scheduling.
    pub func: Func,
    pub origins: Vec<Arc<str>>,
}

/// Runs every phase except weight prepacking, which is [`UnpackedProgram::pack_weights`].
pub fn compile_graph(
    mut graph: Graph,
    signature: Signature,
    target: &Target,
    strategy: Strategy,
    cancellation: &Cancellation,
    mut phases: Phases,
) -> Result<(UnpackedProgram, Record)> {
    passes::fuse_qdq_contractions(&mut graph);
    if target.as_gpu().is_none() {
        passes::append_kv_caches_in_place(&mut graph);
    }
    // A cache keeps its type, so it is found first.
    let half_storage =
        if target.as_gpu().is_some() { HalfStorage::ContractionOperands } else { HalfStorage::Boundaries };
    passes::widen_half_intermediates(&mut graph, half_storage);
    if target.as_gpu().is_none() && matches!(strategy, Strategy::Optimized(_)) {
        passes::dispatch_dynamic_gemms(&mut graph);
    }
    let plan = Plan::new(graph, &|roots| strategy.partition_graph(roots, target));
    phases.end_phase("partition");

    let host_target = weights::get_host_target();
    let build = |kernels: &[Kernel], target| {
        let kernels: Vec<DescribedFunc> = kernels.iter().map(Kernel::as_described_func).collect();
        KernelSet::build(&kernels, |kernel| strategy.build_kernel(kernel, target), cancellation)
    };
    let (kernels, packers) = rayon::join(|| build(&plan.launches, target), || build(&plan.constants, &host_target));
    let (kernels, packers) = (kernels?, packers?);
    let fallbacks = kernels.list_fallbacks().chain(packers.list_fallbacks()).collect();
    phases.end_phase("schedule and generate code");
    verification::verify_static_kernels(kernels.distinct.iter().chain(&packers.distinct))?;

    let source = |kernel: &Kernel| LaunchSource { func: kernel.func.clone(), origins: kernel.origins.clone() };
    let launches: Vec<LaunchSource> = plan.launches.iter().map(source).collect();
    let code = kernels.distinct.iter().map(|built| kernels::to_runtime_kernel(&built.compiled)).collect();
    let (program, prepack_plan, source_weights) =
        plan.assemble_program(&build_compiled_launches(&launches, &kernels), code, signature, target)?;
    phases.end_phase("plan memory");

    let packer = |built: &BuiltKernel| {
        let layout = built.compiled.make_layout_fn(&built.func)(&[]);
        let layout = layout.ok_or_else(|| Error::new_failed("a temporary's size overflows 64 bits"))?;
        Ok((kernels::to_runtime_kernel(&built.compiled), layout))
    };
    let (packers, packer_indices) =
        (packers.distinct.iter().map(packer).collect::<Result<_>>()?, packers.distinct_indices);
    Ok((
        UnpackedProgram { program, prepack_plan, packers, packer_indices, source_weights },
        Record { kernels, launches, fallbacks, phases },
    ))
}

/// Expresses each shared kernel's memory sizes and launch counts in the size variables of the launch that uses it.
fn build_compiled_launches(launches: &[LaunchSource], kernels: &KernelSet) -> Vec<CompiledLaunch> {
    let build_launch = |(launch, &kernel): (&LaunchSource, &usize)| {
        let built = &kernels.distinct[kernel];
        let get_launch_size = |shared: &Var| {
            built
                .func
                .sizes
                .iter()
                .position(|size| size == shared)
                .map(|size_index| Index::from(&launch.func.sizes[size_index]))
        };
        CompiledLaunch {
            kernel,
            has_runtime_checks: !built.compiled.check_messages.is_empty(),
            workspace_bytes: built.compiled.workspace_bytes.substitute(&get_launch_size),
            scratch_bytes: built.compiled.scratch_bytes.substitute(&get_launch_size),
            launch_counts: built
                .compiled
                .launch_counts
                .iter()
                .map(|count| count.substitute(&get_launch_size))
                .collect(),
        }
    };
    launches.iter().zip(&kernels.distinct_indices).map(build_launch).collect()
}

/// The duration of each compilation phase.
pub struct Phases {
    pub times: Vec<(&'static str, Duration)>,
    start: Instant,
}

impl Phases {
    pub fn start_timer() -> Phases {
        Phases { times: Vec::new(), start: Instant::now() }
    }

    pub fn end_phase(&mut self, phase: &'static str) {
        self.times.push((phase, std::mem::replace(&mut self.start, Instant::now()).elapsed()));
    }
}
