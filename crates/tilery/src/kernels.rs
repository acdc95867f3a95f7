//! Schedules functions and compiles them to machine code.

use std::time::{Duration, Instant};

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tilery_codegen::CompiledKernel;
use tilery_ir::Func;
use tilery_rules::{DescribedFunc, Refusal, Rule, ScheduledKernel};
use tilery_runtime::{Device, Error, ErrorKind, Function, Result, Target, program};
use tilery_schedule::Trace;

use crate::background::Cancellation;

/// Kernels that differ only in their names, compiled once.
pub struct KernelSet {
    pub distinct: Vec<BuiltKernel>,
    /// For each input function, its index in `distinct`.
    pub distinct_indices: Vec<usize>,
}

#[derive(Clone)]
pub struct BuiltKernel {
    /// As scheduled.
    pub func: Func,
    pub trace: Trace,
    pub rule: Rule,
    /// Why its own rule was refused, if it was.
    pub fallback: Option<String>,
    pub compiled: CompiledKernel,
    pub schedule_time: Duration,
    pub codegen_time: Duration,
}

impl KernelSet {
    pub fn build<'a>(
        kernels: &[DescribedFunc<'a>],
        build: impl Fn(DescribedFunc) -> Result<BuiltKernel> + Sync,
        cancellation: &Cancellation,
    ) -> Result<KernelSet> {
        let fingerprints: Vec<String> = kernels.par_iter().map(|kernel| kernel.func.compute_fingerprint()).collect();
        let (mut indices, mut distinct) = (FxHashMap::default(), Vec::new());
        let find_distinct_index = |(fingerprint, kernel): (String, &DescribedFunc<'a>)| {
            *indices.entry((fingerprint, kernel.descriptors)).or_insert_with(|| {
                distinct.push(*kernel);
                distinct.len() - 1
            })
        };
        let distinct_indices = fingerprints.into_iter().zip(kernels).map(find_distinct_index).collect();
        let build = |kernel| cancellation.check_cancelled().and_then(|()| build(kernel));
        Ok(KernelSet {
            distinct: distinct.into_par_iter().with_max_len(1).map(build).collect::<Result<_>>()?,
            distinct_indices,
        })
    }

    /// The name and the reason of each kernel that fell back to the naive schedule.
    pub fn list_fallbacks(&self) -> impl Iterator<Item = String> {
        self.distinct.iter().filter_map(|kernel| Some(format!("{}: {}", kernel.func.name, kernel.fallback.as_ref()?)))
    }
}

impl BuiltKernel {
    pub fn new(func: &Func, schedule: impl FnOnce() -> ScheduledKernel, target: &Target) -> Result<BuiltKernel> {
        let start = Instant::now();
        let mut scheduled = schedule();
        let schedule_time = start.elapsed();
        let compiled = match tilery_codegen::compile_kernel(scheduled.schedule.func(), target) {
            // GPU lowering has its own legality checks. A schedule that fails them falls back instead of failing the
            // model.
            Err(cause @ tilery_codegen::Error::Schedule(_)) => {
                scheduled = tilery_rules::schedule_fallback(func, target, &Refusal(format!("lowering: {cause}")));
                generate_code(scheduled.schedule.func(), target)?
            }
            compiled => compiled.map_err(|cause| convert_codegen_error(func, &cause))?,
        };
        let ScheduledKernel { schedule, rule, fallback } = scheduled;
        let (trace, func) = (schedule.trace(), schedule.into_func());
        let codegen_time = start.elapsed() - schedule_time;
        Ok(BuiltKernel { func, trace, rule, fallback, compiled, schedule_time, codegen_time })
    }
}

pub fn generate_code(func: &Func, target: &Target) -> Result<CompiledKernel> {
    tilery_codegen::compile_kernel(func, target).map_err(|cause| convert_codegen_error(func, &cause))
}

pub fn convert_codegen_error(func: &Func, cause: &tilery_codegen::Error) -> Error {
    let message = format!("kernel {}: {cause}", func.name);
    match cause {
        tilery_codegen::Error::Schedule(_) => Error::new(ErrorKind::InvalidModel, message),
        _ => Error::new_internal(message),
    }
}

pub fn to_runtime_kernel(compiled: &CompiledKernel) -> program::Kernel {
    program::Kernel::new(compiled.object.clone(), compiled.check_messages.clone())
}

/// Loads `compiled`, the code of `func`, as a function that this process can call directly.
pub fn load_function(func: &Func, compiled: &CompiledKernel, target: &Target, device: Device) -> Result<Function> {
    Function::on_device(to_runtime_kernel(compiled), compiled.make_layout_fn(func), target, device)
}
