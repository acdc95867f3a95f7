//! `tilery run`.

use std::path::Path;

use serde_json::json;
use tilery_runtime::{Result, Tensor, Value};

use super::arguments::{Inputs, ModelArguments};
use super::feeds::Feeds;
use super::{Report, npy, open_model, with_progress};

/// How many of each output's elements are shown.
const PREVIEW_ELEMENT_COUNT: usize = 8;

pub fn run_model(arguments: &ModelArguments, inputs: &Inputs, file: Option<&Path>) -> Result<Report> {
    let feeds = Feeds::from_files(inputs)?;
    let model = open_model(arguments)?;
    let outputs = with_progress("running", || model.run(&feeds.to_borrowed()))?;
    let mut arrays: Vec<(String, &Tensor)> = Vec::new();
    for (declared, output) in model.signature().outputs.iter().zip(&outputs) {
        match output {
            Value::Tensor(tensor) => arrays.push((declared.name.clone(), tensor)),
            _ => arrays
                .extend(output.as_tensors().iter().enumerate().map(|(i, x)| (format!("{}.{i}", declared.name), x))),
        }
    }
    if let Some(file) = file {
        // A model may list one output twice, and an archive cannot.
        let mut seen = rustc_hash::FxHashSet::default();
        arrays.retain(|(name, _)| seen.insert(name.clone()));
        npy::write_npz(file, &arrays)?;
    }
    let line = |(name, tensor): &(String, &Tensor)| format!("{name}: {tensor:?} {}\n", format_preview(tensor));
    let entry =
        |(name, x): &(String, &Tensor)| json!({ "name": name, "dtype": x.dtype().as_str(), "shape": x.shape() });
    let described: Vec<_> = arrays.iter().map(entry).collect();
    Ok(Report::new(arrays.iter().map(line).collect(), json!({ "outputs": described })))
}

fn format_preview(tensor: &Tensor) -> String {
    let text = |element: tilery_runtime::Scalar| match element.dtype().is_float() {
        true => format!("{:?}", element.to_f64() as f32),
        false => element.to_int().to_string(),
    };
    let rest = (tensor.count_elements() > PREVIEW_ELEMENT_COUNT).then(|| "...".into());
    format!(
        "[{}]",
        tensor.iter_elements().take(PREVIEW_ELEMENT_COUNT).map(text).chain(rest).collect::<Vec<_>>().join(", ")
    )
}
