//! Compiles a scheduled function to machine code. Vectorization, unrolling and tail handling happen here; LLVM
//! assembles.

mod call_layout;
mod gpu;
mod llvm;
mod lower;

use tilery_base::Target;
use tilery_ir::{Func, Index};

/// A kernel that follows `tilery_base::abi`, or `tilery_base::gpu`.
#[derive(Clone)]
pub struct CompiledKernel {
    pub object: Vec<u8>,
    /// In terms of the function's sizes.
    pub workspace_bytes: Index,
    /// For each thread, in terms of the function's sizes.
    pub scratch_bytes: Index,
    /// For a GPU, the grid sizes and repeat counts that a call passes after the function's sizes, in terms of them.
    pub launch_counts: Vec<Index>,
    /// The error message of each runtime check. Status `n` refers to index `n - 1`.
    pub check_messages: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListingFormat {
    Llvm,
    Asm,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is unbound where the kernel uses it")]
    Unbound(String),
    #[error("LLVM failed: {0}")]
    Llvm(String),
    /// The function is valid, but as scheduled it cannot run on a GPU.
    #[error("{0}")]
    Schedule(String),
}

/// Assumes that `func` is valid: its accesses are in bounds, and its concurrent loops are race-free.
pub fn compile_kernel(func: &Func, target: &Target) -> Result<CompiledKernel, Error> {
    if let Some(gpu) = target.as_gpu() {
        let lowered = gpu::lower_for_gpu(func, gpu)?;
        let (ptx, launches) = llvm::assemble_ptx(&lowered, &func.sizes, target, ListingFormat::Asm)?;
        let module = tilery_base::gpu::Module { ptx, steps: launches.steps };
        let object = postcard::to_vec(&module).expect("a module is serializable");
        let (workspace_bytes, scratch_bytes) = (lowered.workspace_bytes, Index::ZERO);
        return Ok(CompiledKernel {
            object,
            workspace_bytes,
            scratch_bytes,
            launch_counts: launches.launch_counts,
            check_messages: launches.check_messages,
        });
    }
    let lowered = lower::lower_for_cpu(func, target);
    let (object, check_messages) = llvm::assemble_cpu_kernel(&lowered, target, None)?;
    Ok(CompiledKernel {
        object,
        check_messages,
        launch_counts: Vec::new(),
        workspace_bytes: lowered.workspace_bytes,
        scratch_bytes: lowered.scratch_bytes,
    })
}

/// Returns the code that [`compile_kernel`] generates, as text.
pub fn generate_listing(func: &Func, target: &Target, format: ListingFormat) -> Result<String, Error> {
    if let Some(gpu) = target.as_gpu() {
        return Ok(llvm::assemble_ptx(&gpu::lower_for_gpu(func, gpu)?, &func.sizes, target, format)?.0);
    }
    let (text, _) = llvm::assemble_cpu_kernel(&lower::lower_for_cpu(func, target), target, Some(format))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
