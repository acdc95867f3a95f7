//! Emits a lowered function as LLVM IR, and has LLVM assemble it.

mod arithmetic;
mod builder;
mod call;
mod dot;
mod emitter;
mod entry;
mod expr;
mod gpu;
mod index;
mod memory;
mod stmt;

use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{self, CodeModel, FileType, InitializationConfig, RelocMode, TargetMachine, TargetTriple};
use tilery_base::{Feature, Isa, Target};
use tilery_ir::Var;

use self::gpu::LaunchMetadata;

use crate::lower::LoweredFunc;
use crate::{Error, ListingFormat};

/// Register promotion and redundancy elimination. All other optimization happens before LLVM.
const CPU_PASSES: &str = "function(sroa,early-cse<memssa>,loop-mssa(licm),adce)";

/// As `CPU_PASSES`, plus the passes that cancel the packing and unpacking of fragments.
const GPU_PASSES: &str = "function(sroa,early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),early-cse<memssa>,adce)";

/// Returns the object file, or a listing, and the messages of the kernel's runtime checks.
pub fn assemble_cpu_kernel(
    lowered: &LoweredFunc,
    target: &Target,
    listing: Option<ListingFormat>,
) -> Result<(Vec<u8>, Vec<String>), Error> {
    run_llvm_pipeline(target, CPU_PASSES, listing, |context, module| {
        entry::emit_kernel(context, module, lowered, target)
    })
}

/// Returns the PTX, or another listing, and its launch metadata.
pub fn assemble_ptx(
    lowered: &crate::gpu::LoweredGpuFunc,
    sizes: &[Var],
    target: &Target,
    format: ListingFormat,
) -> Result<(String, LaunchMetadata), Error> {
    let (text, launches) = run_llvm_pipeline(target, GPU_PASSES, Some(format), |context, module| {
        gpu::emit_launches(context, module, lowered, sizes, target)
    })?;
    Ok((String::from_utf8_lossy(&text).trim_end_matches('\0').into(), launches))
}

fn run_llvm_pipeline<T>(
    target: &Target,
    passes: &str,
    listing: Option<ListingFormat>,
    emit: impl for<'c> FnOnce(&'c Context, &Module<'c>) -> Result<T, Error>,
) -> Result<(Vec<u8>, T), Error> {
    let to_error = |message: inkwell::support::LLVMString| Error::Llvm(message.to_string());
    let (context, machine) = (Context::create(), create_target_machine(target)?);
    let module = context.create_module("tilery");
    module.set_triple(&machine.get_triple());
    module.set_data_layout(&machine.get_target_data().get_data_layout());
    let emitted = emit(&context, &module)?;
    if cfg!(debug_assertions) {
        module.verify().map_err(to_error)?;
    }
    module.run_passes(passes, &machine, PassBuilderOptions::create()).map_err(to_error)?;
    let file_type = match listing {
        Some(ListingFormat::Llvm) => return Ok((module.print_to_string().to_bytes().to_vec(), emitted)),
        Some(ListingFormat::Asm) => FileType::Assembly,
        None => FileType::Object,
    };
    Ok((machine.write_to_memory_buffer(&module, file_type).map_err(to_error)?.as_slice().to_vec(), emitted))
}

fn create_target_machine(target: &Target) -> Result<TargetMachine, Error> {
    static INITIALIZE: Once = Once::new();
    INITIALIZE.call_once(|| {
        let config = InitializationConfig { asm_parser: false, disassembler: false, ..Default::default() };
        targets::Target::initialize_x86(&config);
        targets::Target::initialize_aarch64(&config);
        targets::Target::initialize_nvptx(&config);
    });
    let (triple, cpu) = match target.isa {
        Isa::Avx2 => ("x86_64-unknown-linux-gnu", "x86-64-v3"),
        Isa::Avx512 => ("x86_64-unknown-linux-gnu", "x86-64-v4"),
        Isa::Neon => ("aarch64-unknown-linux-gnu", "generic"),
        Isa::Cuda(_) => ("nvptx64-nvidia-cuda", if target.is_enabled(Feature::Sm90) { "sm_90" } else { "sm_80" }),
    };
    let features = match target.isa {
        // The oldest PTX version that has sm_90, so that drivers since CUDA 11.8 accept it.
        Isa::Cuda(_) => "+ptx78".into(),
        _ => target.get_enabled_extensions().map(|x| format!("+{}", x.as_str())).collect::<Vec<_>>().join(","),
    };
    let triple = TargetTriple::create(triple);
    targets::Target::from_triple(&triple)
        .map_err(|message| Error::Llvm(message.to_string()))?
        .create_target_machine(&triple, cpu, &features, OptimizationLevel::Default, RelocMode::PIC, CodeModel::Small)
        .ok_or_else(|| Error::Llvm(format!("no code generator for {cpu}")))
}
