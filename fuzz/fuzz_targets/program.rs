//! Any bytes load or give an error. The program is native code, and so is never run.

#![no_main]

use tilery_runtime::{Model, Program};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = Program::from_bytes(bytes.to_vec()).and_then(Model::new);
});
