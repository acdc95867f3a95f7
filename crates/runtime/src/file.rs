//! The file format of a saved program.
//!
//! | bytes | contents |
//! |---|---|
//! | 8 | [`MAGIC`] |
//! | 8 each, little-endian | the format version, the checksum, and the lengths of the metadata and the weights |
//! | | the metadata: the program without its weights, in the `postcard` format |
//! | | zeros, up to a multiple of [`WEIGHTS_ALIGNMENT`] |
//! | | the weights |
//!
//! The checksum is the XXH3 hash of everything after it.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tilery_base::ForeignFormat;
use tilery_base::abi::ALIGNMENT;
use tilery_base::{Target, TargetV1};
use twox_hash::XxHash3_64;

use crate::os::{self, MappedFile, Pages};
use crate::{Error, ErrorKind, Program, Result};

const MAGIC: &[u8; 8] = b"\x89TILERY\n";
const VERSION: u64 = 2;
const CHECKSUMMED_START: usize = 24;
const HEADER_BYTES: usize = 40;
const WEIGHTS_ALIGNMENT: usize = 4096;

impl Program {
    /// Whether `bytes` start with the magic number of a saved program.
    pub fn has_magic_number(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC)
    }

    /// Replaces the file at `path` atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        os::write_atomically(path, |file| self.write_to(file)).map_err(|cause| Error::new_io("write", path, cause))
    }

    pub fn write_to(&self, output: &mut impl Write) -> io::Result<()> {
        let metadata = postcard::to_vec(self).map_err(io::Error::other)?;
        let lengths = [metadata.len(), self.weights.len()].map(|len| (len as u64).to_le_bytes());
        let end = HEADER_BYTES + metadata.len();
        let padding = vec![0; end.next_multiple_of(WEIGHTS_ALIGNMENT) - end];
        let checksummed_parts: [&[u8]; _] = [lengths.as_flattened(), &metadata, &padding, &self.weights];
        let mut hasher = XxHash3_64::new();
        checksummed_parts.iter().for_each(|part| hasher.write(part));
        output.write_all([*MAGIC, VERSION.to_le_bytes(), hasher.finish().to_le_bytes()].as_flattened())?;
        checksummed_parts.iter().try_for_each(|part| output.write_all(part))
    }

    /// Copies the file into memory, so that later writes to it cannot affect the program.
    pub fn load(path: impl AsRef<Path>) -> Result<Program> {
        Program::load_with(path.as_ref(), |file| os::read_to_pages(file).map(Bytes::from_owner))
    }

    /// Maps the file, so that processes that load the same one share its weights.
    ///
    /// # Safety
    /// Nothing writes to the file or truncates it while the program exists. It may be deleted, or replaced by renaming.
    pub unsafe fn load_mapped(path: impl AsRef<Path>) -> Result<Program> {
        Program::load_with(path.as_ref(), |file| MappedFile::new(file).map(Bytes::from_owner))
    }

    fn load_with(path: &Path, read_contents: impl FnOnce(&File) -> io::Result<Bytes>) -> Result<Program> {
        let (file, mut prefix) = (open_model_file(path)?, Vec::new());
        let contents = (&file).take(ForeignFormat::PREFIX_BYTES as u64).read_to_end(&mut prefix).and_then(|_| {
            // A file of another format, however large, is refused by its prefix.
            if Program::has_magic_number(&prefix) { read_contents(&file) } else { Ok(prefix.into()) }
        });
        let contents = contents.map_err(|cause| Error::new_io("read", path, cause))?;
        Program::from_bytes(contents).map_err(|error| error.with_context(path.display()))
    }

    /// Deserializes a program. The weights are copied only if they are misaligned.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Program> {
        let bytes: Bytes = bytes.into();
        let make_invalid_error = |message: String| Error::new(ErrorKind::InvalidModel, message);
        let make_corrupt_error = |reason: &str| {
            make_invalid_error(format!("the program is corrupt: {reason}")).with_help("copy or save it again")
        };
        if !Program::has_magic_number(&bytes) {
            return Err(describe_wrong_format(&bytes));
        }
        let fields =
            bytes.get(MAGIC.len()..HEADER_BYTES).ok_or_else(|| make_corrupt_error("the header is truncated"))?;
        let [version, checksum, metadata_len, weights_len] =
            bytemuck::pod_read_unaligned::<[u64; 4]>(fields).map(u64::from_le);
        if !(1..=VERSION).contains(&version) {
            let message = format!("the program has format version {version}, and this Tilery reads 1 to {VERSION}");
            return Err(Error::new(ErrorKind::Unsupported, message).with_help("compile it again with this Tilery"));
        }
        let metadata = bytes[HEADER_BYTES..].get(..metadata_len as usize);
        let metadata = metadata.ok_or_else(|| make_corrupt_error("the metadata is truncated"))?;
        let weights_start = (HEADER_BYTES + metadata.len()).next_multiple_of(WEIGHTS_ALIGNMENT);
        if bytes.len().checked_sub(weights_start) != Some(weights_len as usize) {
            return Err(make_corrupt_error("the file length does not match the header"));
        }
        // A fuzzer cannot produce a valid checksum.
        if XxHash3_64::oneshot(&bytes[CHECKSUMMED_START..]) != checksum && !cfg!(fuzzing) {
            return Err(make_corrupt_error("the checksum does not match"));
        }
        let program = decode_description(version, metadata).map_err(|cause| make_corrupt_error(&cause.to_string()))?;
        Ok(Program { weights: align_weights(bytes.slice(weights_start..))?, ..program })
    }
}

/// Opens an ONNX model or a saved program for reading.
pub fn open_model_file(path: &Path) -> Result<File> {
    let Ok(entries) = path.read_dir() else {
        return File::open(path).map_err(|cause| Error::new_io("read", path, cause));
    };
    let is_model =
        |path: &PathBuf| path.extension().is_some_and(|extension| extension == "onnx" || extension == "tilery");
    let help = match entries.flatten().map(|entry| entry.path()).filter(is_model).min() {
        Some(model) => format!("give the path of a model file, such as {}", model.display()),
        None => "give the path of a .onnx or .tilery file; the directory has none at its top level".into(),
    };
    Err(Error::new_io("read", path, "it is a directory, not a model file").with_help(help))
}

fn describe_wrong_format(bytes: &[u8]) -> Error {
    let (message, help) = match ForeignFormat::detect(bytes) {
        Some(format) => (format!("this is {}, not a saved Tilery program", format.description), format.help),
        None => ("not a saved Tilery program".into(), "make one with `tilery compile -o`"),
    };
    Error::new(ErrorKind::InvalidModel, message).with_help(help)
}

fn decode_description(version: u64, description: &[u8]) -> Result<Program, Box<dyn std::error::Error>> {
    if version == VERSION {
        return Ok(postcard::from_bytes(description)?);
    }
    // Version 1 differs only in the encoding of the target, which is the first field.
    let (target, other_fields) = postcard::take_from_bytes::<TargetV1>(description)?;
    Ok(postcard::from_bytes(&[&postcard::to_vec(&Target::from(target))?, other_fields].concat())?)
}

fn align_weights(weights: Bytes) -> Result<Bytes> {
    if weights.as_ptr().addr().is_multiple_of(ALIGNMENT) {
        return Ok(weights);
    }
    let mut pages = Pages::new(weights.len())?;
    pages.copy_from_slice(&weights);
    Ok(Bytes::from_owner(pages))
}
