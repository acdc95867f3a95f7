//! The `tilery` command.

mod arguments;
mod bench;
mod check;
mod compile;
mod explain;
mod feeds;
mod info;
mod npy;
mod outputs;
mod run;
mod tune;

use std::ffi::OsString;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use arguments::{Arguments, Command, ModelArguments};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tilery_runtime::{Error, ErrorKind, Program, Result, Value};

use crate::compiler::{Compilation, Compiler, VariantRequest};
use crate::source::ParsedModel;
use crate::{Device, Model, Precision};

/// A command's result, as text and as JSON.
struct Report {
    text: String,
    json: serde_json::Value,
    succeeded: bool,
}

impl Report {
    fn new(text: String, json: serde_json::Value) -> Report {
        Report { text, json, succeeded: true }
    }
}

/// Runs the command with these arguments, of which the first is its own name. Returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(usage) => {
            _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    crate::init_logging();
    let outcome = outputs::check_output(&arguments.command).and_then(|()| match &arguments.command {
        Command::Info { path } => info::describe_model(path),
        Command::Run { model, inputs, output } => run::run_model(model, inputs, output.as_deref()),
        Command::Bench { measured, profile: false } => bench::report_latency(measured),
        Command::Bench { measured, profile: true } => bench::report_profile(measured),
        Command::Explain { measured, output } => explain::explain_model(measured, output),
        Command::Check { model, inputs, tolerance } => check::check_model(model, inputs, *tolerance),
        Command::Tune { model, inputs, calls, seconds } => tune::tune_model(model, inputs, calls, *seconds),
        Command::Compile { model, output, emit } if emit.is_empty() => compile::save_program(model, output),
        Command::Compile { model, output, emit } => compile::emit_kernels(model, output, emit),
    });
    // The reader may have closed the pipe, which is no reason to fail.
    let print = |text: &str| _ = writeln!(std::io::stdout(), "{}", text.trim_end());
    match outcome {
        Ok(report) => {
            print(&if arguments.json { report.json.to_string() } else { report.text });
            u8::from(!report.succeeded)
        }
        Err(error) => {
            eprintln!("error: {error}");
            if arguments.json {
                let Error { kind, message, help } = &error;
                print(
                    &json!({ "error": { "kind": format!("{kind:?}"), "message": message, "help": help } }).to_string(),
                );
            }
            get_exit_status(error.kind)
        }
    }
}

fn get_exit_status(kind: ErrorKind) -> u8 {
    match kind {
        ErrorKind::Failed | ErrorKind::Cancelled => 1,
        ErrorKind::InvalidArgument | ErrorKind::NeedsCompiler | ErrorKind::WrongGuess => 2,
        ErrorKind::InvalidModel => 3,
        ErrorKind::Unsupported => 4,
        ErrorKind::Io => 5,
        ErrorKind::Internal => 70,
    }
}

/// Shows a spinner on a terminal while `task` runs.
fn with_progress<T>(activity: &'static str, task: impl FnOnce() -> T) -> T {
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})").expect("the template is valid");
    let spinner = ProgressBar::new_spinner().with_style(style).with_message(activity);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(100));
    }
    let result = task();
    spinner.finish_and_clear();
    result
}

fn print_warnings(warnings: &[String]) {
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
}

fn open_model(arguments: &ModelArguments) -> Result<Model> {
    if !arguments.is_saved_program() {
        let model = with_progress("compiling", || crate::compile(&arguments.path, &arguments.to_options()));
        return model.inspect(|model| print_warnings(model.warnings()));
    }
    if arguments.target.is_some() || arguments.precision != Precision::default() {
        let error = Error::new_invalid_argument("a saved program's target cannot be changed, nor can its precision");
        return Err(error.with_help("compile the ONNX model"));
    }
    let program = Program::load(&arguments.path)?;
    let device = arguments.device.unwrap_or(Device::from_target(&program.target));
    Model::on_device(program, device, arguments.threads)
}

/// For the commands that inspect the compiler, and so bypass the cache.
fn open_compiler(arguments: &ModelArguments) -> Result<(Arc<Compiler>, ParsedModel)> {
    Compiler::open((&arguments.path).into(), &arguments.to_options(), None)
        .inspect(|(compiler, _)| print_warnings(&compiler.warnings))
}

/// The variant that a model would serve this call with, and the request that makes it.
fn compile_for_call(
    compiler: &Arc<Compiler>,
    parsed: ParsedModel,
    inputs: &[(&str, Value)],
) -> Result<(Compilation, tilery_runtime::Model, VariantRequest)> {
    let mut parsed = Some(parsed);
    VariantRequest::try_until_accepted(inputs, |request| {
        let compilation =
            with_progress("compiling", || compiler.compile_variant(parsed.take(), request.clone(), None))?;
        let model = compiler.load_program(compilation.program.clone())?;
        model.run(inputs)?;
        Ok((compilation, model, request))
    })
}
