//! `tilery check`.

use serde_json::json;
use tilery_runtime::Result;

use super::arguments::{Inputs, ModelArguments};
use super::feeds::Feeds;
use super::{Report, compile_for_call, open_compiler, with_progress};
use crate::Precision;
use crate::check::{Comparison, DifferentialCheck};

pub fn check_model(arguments: &ModelArguments, inputs: &Inputs, tolerance: Option<f64>) -> Result<Report> {
    // The reference is always in full precision.
    let tolerance = tolerance.unwrap_or(match arguments.precision {
        Precision::Fp32 => 1e-4,
        Precision::Tf32 | Precision::Fp16 => 1e-2,
        Precision::Bf16 => 5e-2,
    });
    let feeds = Feeds::from_files(inputs)?;
    let (compiler, parsed) = open_compiler(arguments)?;
    let (feeds, advice) = feeds.with_generated_inputs(&compiler.signature, arguments)?;
    let inputs = &feeds.to_borrowed();
    let (_, optimized, request) =
        compile_for_call(&compiler, parsed, inputs).map_err(|error| advice.annotate_error(error))?;
    let check = DifferentialCheck { compiler: &compiler, request, inputs };
    let (outputs, count) = with_progress("running without optimization", || check.compare_outputs(&optimized))?;
    drop(optimized);

    let agrees = outputs.iter().all(|output| output.error <= tolerance);
    let first = match agrees {
        true => None,
        false => with_progress("looking for the first difference", || check.find_first_difference(count, tolerance))?,
    };
    let mut lines: Vec<String> =
        outputs.iter().map(|x| format!("{}: relative error {:.1e}", x.tensor, x.error)).collect();
    lines.push(match &first {
        _ if agrees => format!("the optimized and unoptimized models agree within {tolerance:e}"),
        Some(Comparison { tensor, node: Some(node), error }) => {
            format!("the first node to differ is {node}: its result {tensor:?} has a relative error of {error:.1e}")
        }
        _ => format!("the optimized and unoptimized models differ by more than {tolerance:e}"),
    });
    let json = json!({ "agrees": agrees, "tolerance": tolerance, "outputs": outputs, "first_difference": first });
    Ok(Report { text: lines.join("\n"), json, succeeded: agrees })
}
