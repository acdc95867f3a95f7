//! Times each kernel and host step inside whole runs of a model, and compares kernels with the machine's roofline.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::Serialize;
use tilery_ir::{Buffer, ExprKind, Func, Index, Stmt, Var};
use tilery_runtime::program::{Action, Operation};
use tilery_runtime::{
    Device, HostStepRecord, LaunchRecord, Model, Program, Result, RunOptions, Target, Value, check_thread_count, cuda,
    roofline,
};

use crate::compiler::Compilation;

#[derive(Serialize)]
pub struct Profile {
    pub peak_gflops: f64,
    pub peak_gigabytes_per_second: f64,
    /// All times are means over the same runs: the middle half by duration. The next three fields add up to this one.
    pub run_microseconds: f64,
    pub launches: Vec<LaunchProfile>,
    pub host_steps: Vec<HostStepProfile>,
    /// Checking inputs, evaluating sizes, allocating and delivering outputs.
    pub overhead_microseconds: f64,
    pub compile_milliseconds: Vec<(&'static str, f64)>,
    pub distinct_kernels: usize,
    /// Summed over the distinct kernels, which are compiled in parallel.
    pub schedule_milliseconds: f64,
    pub codegen_milliseconds: f64,
    pub weight_bytes: usize,
}

/// One launch, summed over the times that a run makes it.
#[derive(Serialize)]
pub struct LaunchProfile {
    /// Its index among the distinct kernels.
    pub kernel: usize,
    /// The stem of the kernel's file under `--emit`.
    pub file: String,
    pub name: String,
    /// What scheduled the kernel.
    pub rule: String,
    /// Why its own rule was refused, if it was.
    pub fallback: Option<String>,
    pub calls: usize,
    pub microseconds: f64,
    /// Floating-point operations, as the kernel's function counts them before it is scheduled.
    pub operations: f64,
    /// The size of its parameters.
    pub bytes: f64,
    pub output_shape: Vec<i64>,
    pub origins: Vec<String>,
    pub compile_milliseconds: f64,
    #[serde(skip)]
    pub first_call: LaunchRecord,
}

/// One host step, summed over its executions in a run. A branch or a loop excludes the steps inside it.
#[derive(Serialize)]
pub struct HostStepProfile {
    pub name: String,
    pub origin: String,
    pub calls: usize,
    pub microseconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RowId {
    Launch(usize),
    HostStep { block: usize, step: usize },
}

struct RunTimes {
    total: Duration,
    rows: BTreeMap<RowId, Duration>,
}

/// The float32 operations per second that this machine reaches on so many threads, counting a multiply-add as two.
pub fn measure_peak(threads: usize) -> Result<f64> {
    roofline::measure_peak_flops(&Target::detect_native().with_threads(check_thread_count(threads)?))
}

pub fn format_file_stem(kernel: usize) -> String {
    format!("kernel_{kernel:03}")
}

/// `model` runs the compilation's program.
pub fn profile_model(
    compilation: &Compilation,
    model: &Model,
    inputs: &[(&str, Value)],
    duration: Duration,
) -> Result<Profile> {
    let (mut runs, mut records, mut host_records, start) = (Vec::new(), Vec::new(), Vec::new(), Instant::now());
    while runs.len() < 3 || start.elapsed() < duration {
        records.clear();
        host_records.clear();
        let mut options =
            RunOptions { profile: Some(&mut records), host_profile: Some(&mut host_records), ..RunOptions::default() };
        let run_start = Instant::now();
        model.run_with(inputs, &mut options)?;
        let mut run = RunTimes { total: run_start.elapsed(), rows: BTreeMap::new() };
        let launch_times = records.iter().map(|record| (RowId::Launch(record.launch), record.time));
        for (row, time) in launch_times.chain(host_records.iter().map(|record| (get_row_id(record), record.time))) {
            *run.rows.entry(row).or_default() += time;
        }
        runs.push(run);
    }
    runs.sort_by_key(|run| run.total);
    let outlier_count = runs.len().div_ceil(4);
    let runs = &runs[outlier_count..runs.len() - outlier_count];
    let get_mean = |get_time: &dyn Fn(&RunTimes) -> Duration| {
        to_milliseconds(runs.iter().map(get_time).sum()) * 1e3 / runs.len() as f64
    };
    let get_row_mean = |row: RowId| get_mean(&|run| run.rows.get(&row).copied().unwrap_or_default());

    records.sort_by_key(|record| record.launch);
    host_records.sort_by_key(get_row_id);
    let launches: Vec<LaunchProfile> = records
        .chunk_by(|a, b| a.launch == b.launch)
        .map(|calls| build_launch_profile(compilation, calls, get_row_mean(RowId::Launch(calls[0].launch))))
        .collect();
    let host_steps: Vec<HostStepProfile> = host_records
        .chunk_by(|a, b| get_row_id(a) == get_row_id(b))
        .filter_map(|calls| describe_host_step(model.program(), calls, get_row_mean(get_row_id(&calls[0]))))
        .collect();
    let run_microseconds = get_mean(&|run| run.total);
    let row_times = launches.iter().map(|row| row.microseconds).chain(host_steps.iter().map(|row| row.microseconds));
    let overhead_microseconds = run_microseconds - row_times.sum::<f64>();
    let kernels = &compilation.record.kernels.distinct;
    let (arithmetic_rate, memory_rate) = match model.device() {
        Device::Cpu => (measure_peak(model.threads())?, roofline::measure_memory_bandwidth(model.threads())?),
        Device::Cuda(number) => (cuda::compute_peak_flops(number)?, cuda::measure_memory_bandwidth(number)?),
    };
    Ok(Profile {
        peak_gflops: arithmetic_rate / 1e9,
        peak_gigabytes_per_second: memory_rate / 1e9,
        run_microseconds,
        launches,
        host_steps,
        overhead_microseconds,
        compile_milliseconds: compilation
            .record
            .phases
            .times
            .iter()
            .map(|&(phase, time)| (phase, to_milliseconds(time)))
            .collect(),
        distinct_kernels: kernels.len(),
        schedule_milliseconds: to_milliseconds(kernels.iter().map(|kernel| kernel.schedule_time).sum()),
        codegen_milliseconds: to_milliseconds(kernels.iter().map(|kernel| kernel.codegen_time).sum()),
        weight_bytes: compilation.program.weights.len(),
    })
}

pub fn to_milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn get_row_id(record: &HostStepRecord) -> RowId {
    RowId::HostStep { block: record.block, step: record.step }
}

fn describe_host_step(program: &Program, calls: &[HostStepRecord], microseconds: f64) -> Option<HostStepProfile> {
    let Action::Node { origin, operation, .. } = &program.blocks[calls[0].block].steps[calls[0].step].action else {
        return None;
    };
    let name = match operation {
        Operation::ReadSizes(_) => "ReadSizes".into(),
        Operation::Host(op) => op.get_name(),
        Operation::If { .. } => "If".into(),
        Operation::Loop { .. } => "Loop".into(),
    };
    Some(HostStepProfile { name, origin: origin.clone(), calls: calls.len(), microseconds })
}

fn build_launch_profile(compilation: &Compilation, calls: &[LaunchRecord], microseconds: f64) -> LaunchProfile {
    let source = &compilation.record.launches[calls[0].launch];
    let kernel = compilation.record.kernels.distinct_indices[calls[0].launch];
    let (func, built) = (&source.func, &compilation.record.kernels.distinct[kernel]);
    let total = |amount: &dyn Fn(&ExtentEvaluator) -> f64| {
        calls.iter().map(|call| amount(&ExtentEvaluator { func, call })).sum()
    };
    let first = ExtentEvaluator { func, call: &calls[0] };
    LaunchProfile {
        kernel,
        file: format_file_stem(kernel),
        name: func.name.clone(),
        rule: built.rule.to_string(),
        fallback: built.fallback.clone(),
        calls: calls.len(),
        microseconds,
        operations: total(&|extents| func.body.iter().map(|stmt| count_operations(stmt, extents)).sum()),
        bytes: total(&|extents| func.params.iter().map(|param| extents.compute_byte_count(param) as f64).sum()),
        output_shape: func
            .params
            .last()
            .map_or(Vec::new(), |last| last.shape().iter().map(|x| first.evaluate_extent(x)).collect()),
        origins: source.origins.iter().map(ToString::to_string).collect(),
        compile_milliseconds: to_milliseconds(built.schedule_time + built.codegen_time),
        first_call: calls[0].clone(),
    }
}

/// The values that a function's extents have in one call.
pub struct ExtentEvaluator<'a> {
    pub func: &'a Func,
    pub call: &'a LaunchRecord,
}

impl ExtentEvaluator<'_> {
    /// An extent that depends on an outer loop is taken at that loop's start.
    pub fn evaluate_extent(&self, extent: &Index) -> i64 {
        let size = |var: &Var| self.func.sizes.iter().position(|size| size == var).map(|index| self.call.sizes[index]);
        extent.evaluate(&|var| size(var).or(Some(0))).unwrap_or_default()
    }

    pub fn compute_byte_count(&self, buffer: &Buffer) -> i64 {
        self.evaluate_extent(&(buffer.count_elements() * buffer.dtype().byte_width()))
    }
}

fn count_operations(stmt: &Stmt, extents: &ExtentEvaluator) -> f64 {
    let mut operation_count = 0.0;
    stmt.get_expr().into_iter().for_each(|expr| {
        expr.walk(&mut |node| match node.kind() {
            _ if let Some((dot, _)) = node.as_packed_dot() => {
                operation_count += (2 * dot.get_element_count() - 1) as f64
            }
            ExprKind::Unary(..) | ExprKind::Binary(..) => operation_count += 1.0,
            ExprKind::MulAdd(_) => operation_count += 2.0,
            _ => {}
        })
    });
    let count_in_body = |body: &[Stmt]| body.iter().map(|child| count_operations(child, extents)).sum::<f64>();
    match stmt {
        Stmt::Loop(repeat) => extents.evaluate_extent(&repeat.extent) as f64 * count_in_body(&repeat.body),
        Stmt::Block(block) => count_in_body(&block.body),
        _ => operation_count + stmt.iter_children().map(|child| count_operations(child, extents)).sum::<f64>(),
    }
}
