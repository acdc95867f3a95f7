//! Statically links the LLVM components that Tilery uses, or reports what to install.

use std::path::Path;
use std::process::Command;

const PREFIX_VARIABLE: &str = "LLVM_SYS_221_PREFIX";
const COMPONENTS: [&str; 5] = ["x86", "aarch64", "nvptx", "passes", "executionengine"];

fn main() {
    println!("cargo::rerun-if-env-changed={PREFIX_VARIABLE}");
    if emit_link_directives().is_none() {
        println!("cargo::error=Tilery needs LLVM 22 and its static libraries, which were not found.");
        println!("cargo::error=On Debian: apt install llvm-22-dev libzstd-dev zlib1g-dev");
        println!("cargo::error=Elsewhere, set {PREFIX_VARIABLE} to the directory that contains bin/llvm-config.");
    }
}

fn emit_link_directives() -> Option<()> {
    let prefix = std::env::var_os(PREFIX_VARIABLE);
    let program = prefix.map_or("llvm-config-22".into(), |prefix| Path::new(&prefix).join("bin/llvm-config"));
    let query_config = |arguments: &[&str]| {
        let output = Command::new(&program).args(arguments).output().ok().filter(|output| output.status.success())?;
        String::from_utf8(output.stdout).ok()
    };
    query_config(&["--version"]).filter(|version| version.starts_with("22."))?;
    println!("cargo::rustc-link-search=native={}", query_config(&["--libdir"])?.trim());
    let archives = query_config(&[&["--link-static", "--libs"][..], &COMPONENTS].concat())?;
    // Not marked `static`, so that they come after inkwell on the linker's command line, as GNU ld needs.
    for flag in archives.split_whitespace().chain(["-lstdc++", "-lz", "-lzstd"]) {
        println!("cargo::rustc-link-lib={}", flag.strip_prefix("-l")?);
    }
    Some(())
}
