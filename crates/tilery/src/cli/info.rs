//! `tilery info`.

use std::path::Path;

use rustc_hash::FxHashSet;
use serde_json::json;
use tilery_onnx::{Summary, ValueSummary};
use tilery_runtime::program::{ExtentPattern, SizeId};
use tilery_runtime::signature::{Declaration, Dimension};
use tilery_runtime::{Program, Result};

use super::Report;
use super::arguments::is_program_path;
use crate::background;
use crate::source::OpenSource;

pub fn describe_model(path: &Path) -> Result<Report> {
    if is_program_path(path) {
        return Ok(describe_program(&Program::load(path)?));
    }
    let source = OpenSource::new(path.into())?;
    Ok(describe_onnx(background::run_on_compiler_pool(None, move |_| source.summarize())?))
}

fn describe_onnx(summary: Summary) -> Report {
    let Summary { producer, opsets, node_count, parameter_count, inputs, outputs, unsupported } = summary;
    let mut text = format_values("inputs", &inputs) + &format_values("outputs", &outputs);
    let opset_names: Vec<String> =
        opsets.iter().map(|(domain, version)| format!("{} {version}", domain.escape_debug())).collect();
    text += &format!("opsets: {}\nproducer: {producer:?}\n", opset_names.join(", "));
    text += &format!("nodes: {node_count}\nparameters: {parameter_count}\n");
    text += if unsupported.is_empty() { "unsupported: none\n" } else { "unsupported:\n" };
    for (cause, locations) in &unsupported {
        let others = if locations.len() > 1 { format!(" and {} more", locations.len() - 1) } else { String::new() };
        text += &format!("  {cause}: {}{others}\n", locations[0]);
    }
    let unsupported: Vec<_> =
        unsupported.iter().map(|(cause, locations)| json!({ "cause": cause, "locations": locations })).collect();
    let json = json!({
        "format": "onnx", "inputs": encode_values(&inputs), "outputs": encode_values(&outputs), "opsets": opsets,
        "producer": producer, "node_count": node_count, "parameter_count": parameter_count, "unsupported": unsupported,
    });
    Report::new(text, json)
}

/// A program stores neither opsets nor the parameter count, and its weights are prepacked.
fn describe_program(program: &Program) -> Report {
    let inputs: Vec<_> = list_program_inputs(program).into_iter().map(ValueSummary::from).collect();
    let outputs: Vec<_> = program.signature.outputs.iter().cloned().map(ValueSummary::from).collect();
    let (target, kernel_count, weight_bytes) = (&program.target, program.kernels.len(), program.weights.len());
    let mut text = format_values("inputs", &inputs) + &format_values("outputs", &outputs);
    text += &format!("target: {}\nkernels: {kernel_count}\nprepacked weights: {weight_bytes} bytes\n", json!(target));
    let json = json!({
        "format": "program", "inputs": encode_values(&inputs), "outputs": encode_values(&outputs), "target": target,
        "kernels": kernel_count, "weight_bytes": weight_bytes,
    });
    Report::new(text, json)
}

/// The declared inputs, with the dimensions that `--shape` made static.
fn list_program_inputs(program: &Program) -> Vec<Declaration> {
    let mut inputs = program.signature.inputs.clone();
    let Some(binding) = program.blocks.last().map(|main| &main.parameters) else { return inputs };
    let bound_sizes = binding.patterns.iter().flat_map(|pattern| &pattern.extents).filter_map(|extent| match extent {
        ExtentPattern::Binds(size) => Some(*size),
        ExtentPattern::Equals(_) => None,
    });
    let dynamic_sizes: FxHashSet<SizeId> =
        bound_sizes.chain(binding.size_instructions.iter().map(|x| x.result)).collect();
    for (input, pattern) in inputs.iter_mut().zip(&binding.patterns).filter(|(_, x)| !x.extents.is_empty()) {
        let shape = input.shape.get_or_insert_with(|| vec![Dimension::Unknown; pattern.extents.len()]);
        for (dimension, extent) in shape.iter_mut().zip(&pattern.extents) {
            if let ExtentPattern::Equals(size) = extent
                && !dynamic_sizes.contains(size)
            {
                *dimension = Dimension::Fixed(program.sizes[size.0 as usize] as usize);
            }
        }
    }
    inputs
}

fn format_values(heading: &str, values: &[ValueSummary]) -> String {
    let format_value = |ValueSummary { name, type_name, shape }: &ValueSummary| {
        let dimensions = |shape: &Vec<Dimension>| shape.iter().map(Dimension::to_string).collect::<Vec<_>>().join(", ");
        let shape = shape.as_ref().map_or(" of unknown rank".into(), |shape| format!("[{}]", dimensions(shape)));
        format!("  {}: {type_name}{}\n", name.escape_debug(), shape.escape_debug())
    };
    format!("{heading}:\n{}", values.iter().map(format_value).collect::<String>())
}

fn encode_values(values: &[ValueSummary]) -> serde_json::Value {
    let encode_dimension = |dimension: &Dimension| match dimension {
        Dimension::Fixed(extent) => json!(extent),
        Dimension::Named(symbol) => json!(symbol),
        Dimension::Unknown => json!(null),
    };
    let encode_value = |ValueSummary { name, type_name, shape }: &ValueSummary| {
        let shape: Option<Vec<_>> = shape.as_ref().map(|shape| shape.iter().map(encode_dimension).collect());
        json!({ "name": name, "type": type_name, "shape": shape })
    };
    values.iter().map(encode_value).collect()
}
