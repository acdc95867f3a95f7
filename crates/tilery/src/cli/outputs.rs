//! Refuses a command whose output is one of its inputs.

use std::path::PathBuf;

use tilery_runtime::Result;

use super::arguments::{Command, MeasurementArguments, ModelArguments};
use super::feeds::parse_input;
use crate::background;
use crate::input_files::InputFiles;
use crate::source::OpenSource;

/// Runs before any work is done. The files of `--emit` are checked later, once their names are known.
pub fn check_output(command: &Command) -> Result<()> {
    let (model, inputs, calls, output_path) = match command {
        Command::Run { model, inputs, output } => (model, &inputs.files[..], &[][..], output.clone()),
        Command::Explain { measured: MeasurementArguments { model, inputs, .. }, output } => {
            (model, &inputs.files[..], &[][..], Some(output.clone()))
        }
        Command::Compile { model, output, .. } => (model, &[][..], &[][..], Some(output.clone())),
        Command::Tune { model, inputs, calls, .. } => (model, &inputs.files[..], &calls[..], model.get_records_path()),
        Command::Bench { .. } | Command::Check { .. } | Command::Info { .. } => return Ok(()),
    };
    let Some(output_path) = output_path.filter(|path| path.is_file()) else { return Ok(()) };
    let mut files = InputFiles::default();
    files.add_model(&model.path, &list_external_paths(model)?);
    if !matches!(command, Command::Tune { .. }) {
        files.add_records(model.get_records_path().as_deref());
    }
    for text in inputs {
        files.add_arrays(parse_input(text)?.1);
    }
    calls.iter().for_each(|path| files.add_arrays(path));
    files.check_output(&output_path)
}

fn list_external_paths(model: &ModelArguments) -> Result<Vec<PathBuf>> {
    if model.is_saved_program() {
        return Ok(Vec::new());
    }
    let source = OpenSource::new((&model.path).into())?;
    background::run_on_compiler_pool(None, move |_| Ok(source.parse_model()?.list_external_paths()))
}
