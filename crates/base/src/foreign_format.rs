//! Recognizes files that are often mistaken for a model.

/// A file format that is neither ONNX nor a saved program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForeignFormat {
    /// Completes "this is ...".
    pub description: &'static str,
    pub help: &'static str,
}

const EXPORT_HELP: &str = "export the model to ONNX, with torch.onnx.export or `optimum-cli export onnx`";

impl ForeignFormat {
    pub const LFS_POINTER: ForeignFormat = ForeignFormat {
        description: "a Git LFS pointer",
        help: "run `git lfs pull` in its repository to download the contents",
    };

    /// How many leading bytes [`ForeignFormat::detect`] needs.
    pub const PREFIX_BYTES: usize = 64;

    pub fn detect(prefix: &[u8]) -> Option<ForeignFormat> {
        let (description, help) = match prefix {
            _ if prefix.starts_with(b"version https://git-lfs.github.com/spec/") => return Some(Self::LFS_POINTER),
            // A 64-bit little-endian header length below 4 GiB, then the JSON header.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => ("a safetensors file (weights without a graph)", EXPORT_HELP),
            [b'G', b'G', b'U', b'F', ..] => ("a GGUF file", EXPORT_HELP),
            [b'P', b'K', 3, 4, ..] => ("a ZIP archive (such as a PyTorch checkpoint)", EXPORT_HELP),
            _ if prefix.get(..14).is_some_and(|start| start.eq_ignore_ascii_case(b"<!doctype html")) => {
                ("an HTML page", "download the file itself, not the web page that shows it")
            }
            [] => ("an empty file", "download or export the model again"),
            _ => return None,
        };
        Some(ForeignFormat { description, help })
    }
}
