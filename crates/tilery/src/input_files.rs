//! Keeps an output from overwriting an input.

use std::path::{Path, PathBuf};

use tilery_runtime::os::is_same_file;
use tilery_runtime::{Error, Result};

/// The files that an operation reads, each with its role for error messages.
#[derive(Default)]
pub struct InputFiles(Vec<(&'static str, PathBuf)>);

impl InputFiles {
    pub fn add_model(&mut self, path: &Path, external_data_paths: &[PathBuf]) {
        self.0.push(("the model", path.into()));
        self.0.extend(external_data_paths.iter().map(|path| ("the model's external data", path.clone())));
    }

    pub fn add_records(&mut self, path: Option<&Path>) {
        self.0.extend(path.map(|path| ("the tuning records", path.into())));
    }

    pub fn add_arrays(&mut self, path: &Path) {
        self.0.push(("the input file", path.into()));
    }

    /// Fails if `output_path` is one of the files, under any name.
    pub fn check_output(&self, output_path: &Path) -> Result<()> {
        let Ok(output) = output_path.metadata() else { return Ok(()) };
        match self.0.iter().find(|(_, path)| path.metadata().is_ok_and(|input| is_same_file(&input, &output))) {
            None => Ok(()),
            Some((role, path)) => {
                let message = format!("writing {} would overwrite {role} {}", output_path.display(), path.display());
                Err(Error::new_invalid_argument(message).with_help("choose another output path"))
            }
        }
    }
}
