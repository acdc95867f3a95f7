//! One self-contained HTML page about a profiled model. Its script draws everything from the data embedded here.

mod memory;

use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;
use tilery_codegen::{ListingFormat, generate_listing};
use tilery_runtime::{Error, Result, Target};

use crate::compiler::Compilation;
use crate::kernels::BuiltKernel;
use crate::profile::Profile;

#[derive(Serialize)]
struct KernelText {
    trace: String,
    loops: String,
    assembly: String,
}

/// `inputs` describes what the model was run on.
pub fn render_page(title: &str, inputs: &str, compilation: &Compilation, profile: &Profile) -> Result<String> {
    let (target, kernels) = (&compilation.program.target, &compilation.record.kernels.distinct);
    let data = json!({
        "title": title,
        "inputs": inputs,
        "threads": target.threads,
        "profile": profile,
        "memory": memory::build_memory_plan(compilation, profile),
        "kernels": kernels.par_iter().map(|kernel| render_kernel_text(kernel, target)).collect::<Result<Vec<_>>>()?,
    });
    // With no `<` in the data, no name from the model can end the element that holds it.
    let data = data.to_string().replace('<', "\\u003c");
    let (style, script) = (include_str!("page.css"), include_str!("page.js"));
    Ok(format!(include_str!("page.html"), style = style, data = data, script = script))
}

fn render_kernel_text(kernel: &BuiltKernel, target: &Target) -> Result<KernelText> {
    let assembly = generate_listing(&kernel.func, target, ListingFormat::Asm)
        .map_err(|cause| Error::new_internal(cause.to_string()))?;
    Ok(KernelText { trace: kernel.trace.to_string(), loops: kernel.func.to_string(), assembly })
}
