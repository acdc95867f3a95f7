//! Compiles the model with the `tilery` command, which `pip install` provides, so that building needs no LLVM either.

use std::env;
use std::error::Error;
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=model.onnx");
    // Not "native": the service may run on another machine than the one that builds it.
    let target = if env::var("CARGO_CFG_TARGET_ARCH")? == "aarch64" { "aarch64" } else { "x86-64-v3" };
    let program = Path::new(&env::var("OUT_DIR")?).join("model.tilery");
    let status = Command::new("tilery").args(["compile", "model.onnx", "--target", target, "-o"]).arg(program).status();
    match status.map_err(|cause| format!("cannot run `tilery`; is it installed and on the PATH? {cause}"))?.success() {
        true => Ok(()),
        false => Err("the model did not compile".into()),
    }
}
