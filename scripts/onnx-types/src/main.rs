//! Generates `prost` types from ONNX's schema. The result is committed, so only this program needs `protoc`.

use std::io;
use std::path::PathBuf;

/// Decoding these would only take time, and would refuse a model whose annotations are not UTF-8.
fn is_unused(message: &str, field: &str) -> bool {
    match field {
        "doc_string" => !matches!(message, "ModelProto" | "GraphProto"),
        "metadata_props" => message != "ModelProto",
        "training_info" | "value_info" => true,
        _ => false,
    }
}

fn main() -> io::Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [schema_directory, output_directory] = &arguments[..] else {
        return Err(io::Error::other("usage: onnx-types SCHEMA_DIRECTORY OUTPUT_DIRECTORY"));
    };
    let mut config = prost_build::Config::new();
    config.out_dir(output_directory).bytes(["."]).disable_comments(["."]);
    for field in ["t", "g", "tp", "sparse_tensor"] {
        config.boxed(format!(".onnx.AttributeProto.{field}"));
    }
    let mut descriptors = config.load_fds(&[schema_directory.join("onnx.proto")], &[schema_directory])?;
    for file in &mut descriptors.file {
        // As in ONNX's own onnx.proto3, an absent scalar reads as its default value.
        file.syntax = Some("proto3".into());
        for message in &mut file.message_type {
            let name = message.name().to_owned();
            message.field.retain(|field| !is_unused(&name, field.name()));
        }
    }
    config.compile_fds(descriptors)
}
