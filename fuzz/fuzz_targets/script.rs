//! Any text gives a function that can be printed and verified, or an error.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = tilery_ir::parse(text).map(|func| (func.to_string(), tilery_ir::verify_func(&func))).map_err(|e| e.to_string());
});
