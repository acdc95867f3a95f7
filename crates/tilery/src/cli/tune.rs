//! `tilery tune`.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use tilery_runtime::{Error, Result};

use super::arguments::{Inputs, ModelArguments};
use super::feeds::Feeds;
use super::{Report, npy, print_warnings};
use crate::tune::{self, Change, Settings, Subject, Tuned};

pub fn tune_model(arguments: &ModelArguments, inputs: &Inputs, calls: &[PathBuf], time: Duration) -> Result<Report> {
    if arguments.is_saved_program() {
        return Err(Error::new_invalid_argument("a saved program cannot be tuned")
            .with_help("tune the ONNX model, then save it"));
    }
    let read = |path: &PathBuf| Ok(npy::read_npz(path)?.into_iter().map(|(name, x)| (name, x.into())).collect());
    let calls = if calls.is_empty() {
        vec![Feeds::from_files(inputs)?.0]
    } else {
        calls.iter().map(read).collect::<Result<_>>()?
    };
    let workload = Subject::Calls { source: (&arguments.path).into(), calls };
    let tuned =
        tune::tune(workload, &arguments.to_options(), &Settings { time, progress: true, ..Settings::default() })?;
    print_warnings(&tuned.warnings);
    let Tuned { before_ms, after_ms, seconds, candidates, changes, records, .. } = &tuned;
    let mut lines: Vec<String> = changes.iter().map(describe_change).collect();
    lines.push(format!("measured {candidates} candidates in {seconds:.1} s"));
    lines.push(match records.as_ref().filter(|_| !changes.is_empty()) {
        Some(path) => {
            let speedup = before_ms / after_ms;
            format!("{before_ms:.3} ms -> {after_ms:.3} ms ({speedup:.3}x); the records are in {}", path.display())
        }
        None => format!("none made the model faster than its {before_ms:.3} ms"),
    });
    Ok(Report::new(lines.join("\n"), json!(tuned)))
}

fn describe_change(Change { name, choices, defaults, speedup }: &Change) -> String {
    let choice = |(decision, knob_value)| format!("{decision} {} -> {knob_value}", defaults[decision]);
    let choices: Vec<String> = choices.iter().map(choice).collect();
    let choices = if choices.is_empty() { "back to the defaults".into() } else { choices.join(", ") };
    format!("{speedup:5.2}x  {}: {choices}", name.escape_debug())
}
