//! A model's inputs, read from files or generated.

use std::path::Path;

use tilery_runtime::signature::Signature;
use tilery_runtime::{Error, Result, Value};

use super::arguments::{Inputs, ModelArguments};
use super::npy;
use crate::samples::{self, ShapeAdvice};

pub struct Feeds(pub Vec<(String, Value<'static>)>);

/// Splits an `--input` argument into the input's name, which an `.npz` file does not have, and the file's path.
pub fn parse_input(text: &str) -> Result<(Option<&str>, &Path)> {
    match text.split_once('=') {
        _ if text.ends_with(".npz") => Ok((None, Path::new(text))),
        Some((name, path)) => Ok((Some(name), Path::new(path))),
        None => {
            let error = Error::new_invalid_argument(format!("--input {text} does not name an input"));
            Err(error.with_help(format!("write --input NAME={text}, or give an .npz file")))
        }
    }
}

impl Feeds {
    pub fn from_files(inputs: &Inputs) -> Result<Feeds> {
        let mut feeds: Vec<(String, Value)> = Vec::new();
        for text in &inputs.files {
            let arrays = match parse_input(text)? {
                (None, path) => npy::read_npz(path)?,
                (Some(name), path) => vec![(name.into(), npy::read_npy(path)?)],
            };
            for (name, tensor) in arrays {
                if feeds.iter().any(|(other, _)| *other == name) {
                    return Err(Error::new_invalid_argument(format!("input {name:?} is given twice")));
                }
                feeds.push((name, tensor.into()));
            }
        }
        Ok(Feeds(feeds))
    }

    /// Generates each input that is missing.
    pub fn with_generated_inputs(
        mut self,
        signature: &Signature,
        model: &ModelArguments,
    ) -> Result<(Feeds, ShapeAdvice)> {
        let advice = samples::generate_missing_inputs(&mut self.0, signature, &model.shapes.iter().cloned().collect())?;
        Ok((self, advice))
    }

    pub fn to_borrowed(&self) -> Vec<(&str, Value<'_>)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.clone())).collect()
    }
}
