//! `tilery bench`.

use std::time::Instant;

use serde_json::json;
use tilery_runtime::{Device, Result, Value};

use super::arguments::MeasurementArguments;
use super::feeds::Feeds;
use super::{Report, compile_for_call, open_compiler, open_model, with_progress};
use crate::compiler::Compilation;
use crate::profile::{self, HostStepProfile, LaunchProfile, Profile, to_milliseconds};

/// How many of a kernel's nodes the table names.
const MAX_LISTED_ORIGINS: usize = 4;

pub fn report_latency(
    MeasurementArguments { model: arguments, inputs, seconds }: &MeasurementArguments,
) -> Result<Report> {
    let feeds = Feeds::from_files(inputs)?;
    let start = Instant::now();
    let model = open_model(arguments)?;
    let load_time = start.elapsed();
    let (feeds, advice) = feeds.with_generated_inputs(model.signature(), arguments)?;
    let feeds = feeds.to_borrowed();
    let timed_run = || {
        let start = Instant::now();
        model.run(&feeds).map(|_| start.elapsed())
    };
    let first_time = with_progress("running", timed_run).map_err(|error| advice.annotate_error(error))?;
    let (mut times, start) = (Vec::new(), Instant::now());
    while times.len() < 3 || start.elapsed() < *seconds {
        times.push(timed_run()?);
    }
    times.sort();
    let [min, median, p90, p99] = [0, 50, 90, 99].map(|percent| to_milliseconds(times[times.len() * percent / 100]));
    let (load, first, runs, threads) =
        (to_milliseconds(load_time), to_milliseconds(first_time), times.len(), model.threads());
    let device = model.device();
    let placement =
        if device == Device::Cpu { format!("{threads} threads") } else { format!("{device}, copies included") };
    let load_method = if model.compilations() > 0 { "compiled" } else { "loaded" };
    let text = format!(
        "{}{load_method} in {load:.0} ms, first run {first:.3} ms\n\
         median {median:.3} ms, min {min:.3}, p90 {p90:.3}, p99 {p99:.3} ({runs} runs, {placement})",
        describe_inputs(&feeds),
    );
    let json = json!({
        "compiled": model.compilations() > 0, "load_ms": load, "first_run_ms": first, "runs": runs, "threads": threads,
        "device": device.to_string(), "least_ms": min, "median_ms": median, "p90_ms": p90, "p99_ms": p99,
    });
    Ok(Report::new(text, json))
}

pub fn report_profile(measured: &MeasurementArguments) -> Result<Report> {
    let (inputs, _, profile) = compile_and_profile(measured)?;
    Ok(Report::new(inputs + &format_profile_table(&profile), json!(profile)))
}

/// Compiles without the cache and profiles. The returned text describes the inputs.
pub fn compile_and_profile(
    MeasurementArguments { model: arguments, inputs, seconds }: &MeasurementArguments,
) -> Result<(String, Compilation, Profile)> {
    let feeds = Feeds::from_files(inputs)?;
    let start = Instant::now();
    let (compiler, parsed) = open_compiler(arguments)?;
    let read_time = start.elapsed();
    let (feeds, advice) = feeds.with_generated_inputs(&compiler.signature, arguments)?;
    let feeds = feeds.to_borrowed();
    let (mut compilation, model, _) =
        compile_for_call(&compiler, parsed, &feeds).map_err(|error| advice.annotate_error(error))?;
    compilation.record.phases.times.insert(0, ("read and hash", read_time));
    let profile = profile::profile_model(&compilation, &model, &feeds, *seconds)?;
    Ok((describe_inputs(&feeds), compilation, profile))
}

fn describe_inputs(feeds: &[(&str, Value)]) -> String {
    feeds.iter().flat_map(|(name, value)| value.as_tensors().iter().map(move |x| format!("{name}: {x:?}\n"))).collect()
}

fn format_profile_table(profile: &Profile) -> String {
    let Profile { peak_gflops, peak_gigabytes_per_second: peak_bandwidth, run_microseconds, launches, .. } = profile;
    let sum = |amount: fn(&LaunchProfile) -> f64| launches.iter().map(amount).sum::<f64>();
    let kernel_microseconds = sum(|launch| launch.microseconds);
    let rates = |microseconds: f64, operations: f64, bytes: f64| {
        let [gflops, bandwidth] = [operations, bytes].map(|amount| amount / microseconds.max(1e-3) / 1e3);
        let [share, of_peak, of_bandwidth] =
            [microseconds / run_microseconds, gflops / peak_gflops, bandwidth / peak_bandwidth].map(|x| x * 100.0);
        format!("{microseconds:9.1} {share:5.1}% {gflops:7.1} {of_peak:4.0}% {bandwidth:6.1} {of_bandwidth:4.0}%")
    };
    let names = launches.iter().map(|launch| &launch.name).chain(profile.host_steps.iter().map(|step| &step.name));
    let name_width = names.map(String::len).max().unwrap_or(0).clamp(4, 32);
    let mut lines = vec![format!(
        "       us  share GFLOP/s  peak   GB/s  peak build ms  file        {:name_width$}  {:12}  {:22}  nodes",
        "name", "rule", "output"
    )];
    for launch in launches {
        let LaunchProfile { file, name, rule, origins, compile_milliseconds: build, .. } = launch;
        let mut nodes: Vec<String> = origins.iter().take(MAX_LISTED_ORIGINS).cloned().collect();
        nodes.extend(
            (origins.len() > MAX_LISTED_ORIGINS).then(|| format!("and {} more", origins.len() - MAX_LISTED_ORIGINS)),
        );
        nodes.extend((launch.calls > 1).then(|| format!("({} calls)", launch.calls)));
        nodes.extend(launch.fallback.as_ref().map(|reason| format!("(fallback: {reason})")));
        let shape = launch.output_shape.iter().map(i64::to_string).collect::<Vec<_>>().join("x");
        let rates = rates(launch.microseconds, launch.operations, launch.bytes);
        lines.push(format!(
            "{rates} {build:8.1}  {file}  {name:name_width$}  {rule:12}  {shape:22}  {}",
            nodes.join(", ")
        ));
    }
    let format_time =
        |microseconds: f64| format!("{microseconds:9.1} {:5.1}%{:36}", microseconds / run_microseconds * 100.0, "");
    for HostStepProfile { name, origin, calls, microseconds } in &profile.host_steps {
        let calls = if *calls > 1 { format!(", ({calls} calls)") } else { String::new() };
        lines.push(format!("{}host        {name:name_width$}  {:22}  {origin}{calls}", format_time(*microseconds), ""));
    }
    lines.push(format!("{}runtime overhead\n", format_time(profile.overhead_microseconds)));
    let total = rates(kernel_microseconds, sum(|launch| launch.operations), sum(|launch| launch.bytes));
    lines.push(format!("{total}           all {} launches", launches.len()));
    let host_microseconds = profile.host_steps.iter().map(|step| step.microseconds).sum();
    lines.push(format!("{}all {} host steps\n", format_time(host_microseconds), profile.host_steps.len()));
    lines.push(format!(
        "whole run: {run_microseconds:.1} us, with {:.1} MB of weights",
        profile.weight_bytes as f64 / 1e6
    ));
    lines.push(format!("peaks: {peak_gflops:.1} GFLOP/s, {peak_bandwidth:.1} GB/s from main memory"));
    let phases: Vec<String> =
        profile.compile_milliseconds.iter().map(|(phase, ms)| format!("{phase} {ms:.0}")).collect();
    let total_milliseconds: f64 = profile.compile_milliseconds.iter().map(|(_, time)| time).sum();
    lines.push(format!("compiling: {total_milliseconds:.0} ms ({})", phases.join(", ")));
    lines.push(format!(
        "{} distinct kernels, summed over threads: scheduling {:.0} ms, code generation {:.0} ms",
        profile.distinct_kernels, profile.schedule_milliseconds, profile.codegen_milliseconds
    ));
    lines.join("\n")
}
