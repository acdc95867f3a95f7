//! `tilery explain`.

use std::io::Write;
use std::path::Path;

use serde_json::json;
use tilery_runtime::{Error, Result, os};

use super::arguments::MeasurementArguments;
use super::{Report, bench, with_progress};
use crate::{background, explain};

pub fn explain_model(measured: &MeasurementArguments, file: &Path) -> Result<Report> {
    let (inputs, compilation, profile) = bench::compile_and_profile(measured)?;
    let launches = profile.launches.len();
    let title = measured.model.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let write = move |_: &_| explain::render_page(&title, &inputs, &compilation, &profile);
    let page = with_progress("listing kernels", || background::run_on_compiler_pool(None, write))?;
    os::write_atomically(file, |output| output.write_all(page.as_bytes()))
        .map_err(|cause| Error::new_io("write", file, cause))?;
    Ok(Report::new(
        format!("wrote {}: {launches} launches", file.display()),
        json!({ "path": file.to_string_lossy(), "launches": launches }),
    ))
}
