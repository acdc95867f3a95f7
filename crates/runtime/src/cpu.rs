//! CPU feature detection and the floating-point denormal mode.

use tilery_base::{Feature, Isa, Target};

use crate::{Error, ErrorKind, Result};

/// Returns an error if this CPU lacks a feature that `target` requires.
pub fn check_target(target: &Target) -> Result<()> {
    let missing = find_missing_features(target);
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("the program needs {}, which this processor does not support", missing.join(", "));
    Err(Error::new(ErrorKind::Unsupported, message).with_help("compile the model on this machine, or for its target"))
}

fn find_missing_features(target: &Target) -> Vec<&'static str> {
    match target.isa {
        Isa::Cuda(_) => vec!["a GPU's instructions"],
        Isa::Neon if !cfg!(target_arch = "aarch64") => vec!["AArch64 instructions"],
        Isa::Avx2 | Isa::Avx512 if !cfg!(target_arch = "x86_64") => vec!["x86-64 instructions"],
        _ => target.get_enabled_features().into_iter().filter(|x| !x.is_detected()).map(Feature::as_str).collect(),
    }
}

/// Runs generated code with IEEE denormals and rounding, whatever mode another library left the thread in.
#[cfg(target_arch = "x86_64")]
pub(crate) fn run_in_ieee_mode(generated_code: impl FnOnce()) {
    use std::arch::asm;
    const EXCEPTIONS_MASKED: u32 = 0x1f80;
    const STICKY_FLAGS: u32 = 0x3f;
    let mut saved = 0u32;
    // SAFETY: writes four bytes to `saved_mode`.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut saved, options(nostack)) };
    if saved & !STICKY_FLAGS == EXCEPTIONS_MASKED {
        return generated_code();
    }
    // SAFETY: the value is a valid mode, and no Rust code does float arithmetic before it is restored.
    let set_mode = |mode: u32| unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    set_mode(EXCEPTIONS_MASKED | saved & STICKY_FLAGS);
    generated_code();
    set_mode(saved);
}

/// Runs generated code with IEEE denormals and rounding, whatever mode another library left the thread in.
#[cfg(target_arch = "aarch64")]
pub(crate) fn run_in_ieee_mode(generated_code: impl FnOnce()) {
    use std::arch::asm;
    let saved: u64;
    // SAFETY: only reads the control register.
    unsafe { asm!("mrs {}, fpcr", out(reg) saved, options(nomem, nostack)) };
    if saved == 0 {
        return generated_code();
    }
    // SAFETY: the value is a valid mode, and no Rust code does float arithmetic before it is restored.
    let set_mode = |mode: u64| unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    set_mode(0);
    generated_code();
    set_mode(saved);
}
