//! The command line's grammar and help.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use tilery_runtime::Target;

use crate::{Device, Options, Precision};

const EXAMPLES: &str = "\
Examples:
  tilery info model.onnx
  tilery run model.onnx --input x=image.npy -o outputs.npz
  tilery bench model.onnx --shape x=1x3x224x224 --profile
  tilery compile model.onnx -o model.tilery --target aarch64
  tilery compile model.onnx --emit asm -o kernels/
  tilery tune model.onnx --seconds 60
  tilery check model.onnx --input inputs.npz
  tilery explain model.onnx -o report.html

Exit status:
  0  success
  1  the run failed, or `check` found a difference
  2  the arguments or inputs are wrong
  3  the model is invalid
  4  the model or the processor is not supported
  5  a file cannot be read or written
  70 an internal error in Tilery";

/// Compiles ONNX models to native code, and runs them.
#[derive(Parser)]
#[command(name = "tilery", bin_name = "tilery", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print results and errors as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show a model's inputs, outputs, opsets, parameter count and unsupported operators, without compiling it
    #[command(after_help = "Example:\n  tilery info model.onnx")]
    Info {
        /// An ONNX file, or a saved program if the name ends in .tilery
        #[arg(value_name = "MODEL")]
        path: PathBuf,
    },
    /// Run a model on inputs from files
    #[command(after_help = "Example:\n  tilery run model.onnx --input x=image.npy -o outputs.npz")]
    Run {
        #[command(flatten)]
        model: ModelArguments,
        #[command(flatten)]
        inputs: Inputs,
        /// Write the outputs to this .npz file
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Measure a model's latency, generating the inputs that are not given
    #[command(after_help = "Example:\n  tilery bench model.onnx --shape input_ids=1x128 --threads 2 --profile")]
    Bench {
        #[command(flatten)]
        measured: MeasurementArguments,
        /// Compile without the cache, and time each kernel and each compilation phase
        #[arg(long)]
        profile: bool,
    },
    /// Write an HTML page of a model's kernels: their times, roofline, memory plan and code
    #[command(after_help = "Example:\n  tilery explain model.onnx --shape input_ids=1x128 -o report.html")]
    Explain {
        #[command(flatten)]
        measured: MeasurementArguments,
        /// The page's file
        #[arg(short, long, value_name = "FILE", default_value = "report.html")]
        output: PathBuf,
    },
    /// Compare the optimized model with an unoptimized one, and name the first node that differs
    #[command(after_help = "Example:\n  tilery check model.onnx --input inputs.npz")]
    Check {
        #[command(flatten)]
        model: ModelArguments,
        #[command(flatten)]
        inputs: Inputs,
        /// The maximum relative L2 error that counts as agreement [default: 1e-4, or more at a lower precision]
        #[arg(long)]
        tolerance: Option<f64>,
    },
    /// Search for faster kernels on this machine, and write tuning records that later compilations use
    #[command(after_help = "Example:\n  tilery tune model.onnx --shape x=1x3x224x224 --seconds 60")]
    Tune {
        #[command(flatten)]
        model: ModelArguments,
        #[command(flatten)]
        inputs: Inputs,
        /// The inputs of one call among several to tune for, as FILE.npz; repeat it for each
        #[arg(long = "call", value_name = "FILE", conflicts_with = "files")]
        calls: Vec<PathBuf>,
        /// How long to search for
        #[arg(long, default_value = "60", value_parser = parse_seconds)]
        seconds: Duration,
    },
    /// Save a model as a program that runs without the compiler, or write out its kernels
    #[command(after_help = "Examples:\n  tilery compile model.onnx -o model.tilery\n  \
                            tilery compile model.onnx --emit ir -o kernels/")]
    Compile {
        #[command(flatten)]
        model: ModelArguments,
        /// The program's file; with --emit, a directory
        #[arg(short, long, value_name = "PATH")]
        output: PathBuf,
        /// Write a file for each kernel instead
        #[arg(long, value_delimiter = ',', value_name = "FORM")]
        emit: Vec<EmitFormat>,
    },
}

#[derive(Args)]
pub struct ModelArguments {
    /// An ONNX file, or a saved program (native code) if the name ends in .tilery
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// Give an input a static shape, as in x=1x3x224x224
    #[arg(long = "shape", value_name = "NAME=SHAPE", value_parser = parse_named_shape)]
    pub shapes: Vec<(String, Vec<usize>)>,
    /// [default: as many as the process may use]
    #[arg(long)]
    pub threads: Option<usize>,
    /// cpu, cuda or cuda:N [default: cpu, or the first GPU for a GPU's target or program]
    #[arg(long)]
    pub device: Option<Device>,
    /// What a GPU rounds the operands of float32 matmuls and convolutions to: fp32, tf32, fp16 or bf16
    #[arg(long, default_value = "fp32")]
    pub precision: Precision,
    /// native, x86-64-v3, x86-64-v4, aarch64, sm_80 or sm_90 [default: native]
    #[arg(long)]
    pub target: Option<Target>,
    /// Neither read nor write the compile cache
    #[arg(long)]
    pub no_cache: bool,
    /// The file of tuning records [default: MODEL with the extension .tuning.jsonl]
    #[arg(long, value_name = "FILE")]
    pub records: Option<PathBuf>,
}

#[derive(Args)]
pub struct MeasurementArguments {
    #[command(flatten)]
    pub model: ModelArguments,
    #[command(flatten)]
    pub inputs: Inputs,
    /// How long to measure for
    #[arg(long, default_value = "1", value_parser = parse_seconds)]
    pub seconds: std::time::Duration,
}

#[derive(Args)]
pub struct Inputs {
    /// One input as NAME=FILE.npy, or several as FILE.npz
    #[arg(short = 'i', long = "input", value_name = "INPUT")]
    pub files: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum EmitFormat {
    /// The scheduled function, as TensorIR script
    Ir,
    Llvm,
    Asm,
}

pub fn is_program_path(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "tilery")
}

impl ModelArguments {
    pub fn is_saved_program(&self) -> bool {
        is_program_path(&self.path)
    }

    pub fn get_records_path(&self) -> Option<PathBuf> {
        self.records.clone().or_else(|| crate::tune::get_default_records_path(&(&self.path).into()))
    }

    pub fn to_options(&self) -> Options {
        Options {
            shapes: self.shapes.iter().cloned().collect(),
            threads: self.threads,
            target: self.target.clone(),
            device: self.device.unwrap_or_default(),
            precision: self.precision,
            cache: Options::default().cache.filter(|_| !self.no_cache),
            records: self.records.clone(),
        }
    }
}

/// Nothing after the `=` is a scalar's shape.
fn parse_named_shape(text: &str) -> Result<(String, Vec<usize>), String> {
    let parse = || {
        let (name, shape) = text.rsplit_once('=')?;
        let extents = shape.split('x').filter(|_| !shape.is_empty()).map(|extent| extent.parse().ok());
        Some((name.into(), extents.collect::<Option<_>>()?))
    };
    parse().ok_or_else(|| "expected a name and a shape, as in x=1x3x224x224".into())
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| "expected a number of seconds".into())
}
