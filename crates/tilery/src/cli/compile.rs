//! `tilery compile`.

use std::fs;
use std::io::Write;
use std::path::Path;

use rayon::prelude::*;
use serde_json::json;
use tilery_codegen::{ListingFormat, generate_listing};
use tilery_runtime::{Error, ErrorKind, Result, os};

use super::arguments::{EmitFormat, ModelArguments};
use super::feeds::Feeds;
use super::{Report, open_compiler, open_model, with_progress};
use crate::background;
use crate::compiler::VariantRequest;
use crate::pipeline::Record;
use crate::profile::format_file_stem;

pub fn save_program(arguments: &ModelArguments, file: &Path) -> Result<Report> {
    let model = open_model(arguments)?;
    let program = with_progress("compiling", || model.program())?;
    program.save(file)?;
    let (kernels, weight_bytes) = (program.kernels.len(), program.weights.len());
    Ok(Report::new(
        format!("wrote {}: {kernels} kernels, {:.1} MB of weights", file.display(), weight_bytes as f64 / 1e6),
        json!({ "path": file.to_string_lossy(), "kernels": kernels, "weight_bytes": weight_bytes }),
    ))
}

pub fn emit_kernels(arguments: &ModelArguments, output_directory: &Path, forms: &[EmitFormat]) -> Result<Report> {
    let (compiler, parsed) = open_compiler(arguments)?;
    let compile = || match compiler.compile_variant(Some(parsed), VariantRequest::default(), None) {
        // The kernels are then those for generated inputs.
        Err(error) if error.kind == ErrorKind::NeedsCompiler => {
            let (feeds, advice) = Feeds(Vec::new()).with_generated_inputs(&compiler.signature, arguments)?;
            compiler
                .compile_variant(None, VariantRequest::from_call(&feeds.to_borrowed(), false)?, None)
                .map_err(|error| advice.annotate_error(error))
        }
        compiled => compiled,
    };
    let Record { kernels, fallbacks, .. } = with_progress("compiling", compile)?.record;
    let rules: Vec<String> = kernels.distinct.iter().map(|kernel| kernel.rule.to_string()).collect();
    fs::create_dir_all(output_directory).map_err(|cause| Error::new_io("create", output_directory, cause))?;
    let input_files = compiler.list_input_files();
    let (owned_directory, forms) = (output_directory.to_owned(), forms.to_vec());
    let write_all = move |_: &_| {
        let write = |(kernel, form): (usize, EmitFormat)| {
            let func = &kernels.distinct[kernel].func;
            let (extension, text) = match form {
                EmitFormat::Ir => ("py", Ok(func.to_string())),
                EmitFormat::Llvm => ("ll", generate_listing(func, &compiler.target, ListingFormat::Llvm)),
                EmitFormat::Asm => (
                    if compiler.target.as_gpu().is_some() { "ptx" } else { "s" },
                    generate_listing(func, &compiler.target, ListingFormat::Asm),
                ),
            };
            let text = text.map_err(|cause| crate::kernels::convert_codegen_error(func, &cause))?;
            let path = owned_directory.join(format_file_stem(kernel)).with_extension(extension);
            input_files.check_output(&path)?;
            os::write_atomically(&path, |file| file.write_all(text.as_bytes()))
                .map_err(|cause| Error::new_io("write", &path, cause))?;
            Ok(path.display().to_string())
        };
        let files = (0..kernels.distinct.len()).flat_map(|kernel| forms.iter().map(move |&form| (kernel, form)));
        files.collect::<Vec<_>>().into_par_iter().map(write).collect::<Result<Vec<_>>>()
    };
    let files = with_progress("writing kernels", || background::run_on_compiler_pool(None, write_all))?;
    Ok(Report::new(
        format!("wrote {} files to {}", files.len(), output_directory.display()),
        json!({ "files": files, "rules": rules, "fallbacks": fallbacks }),
    ))
}
