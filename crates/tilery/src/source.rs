//! Reading ONNX models without keeping them in memory.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use rayon::prelude::*;
use tilery_runtime::os::MappedFile;
use tilery_runtime::{Error, ErrorKind, Program, Result, open_model_file};

/// Contents are hashed in chunks of this size, in parallel.
const HASH_CHUNK_BYTES: usize = 4 << 20;

/// Where an ONNX model is.
#[derive(Clone, Debug)]
pub enum Source {
    Path(PathBuf),
    Bytes(Bytes),
}

macro_rules! impl_source_from {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl From<$type> for Source {
            fn from(source: $type) -> Source {
                Source::$variant(source.into())
            }
        }
    )*)*};
}

impl_source_from! {
    Path: &str, String, &Path, &PathBuf, PathBuf;
    Bytes: Vec<u8>, &'static [u8], Bytes;
}

/// A source that can be read again later, even if its file is moved or deleted.
pub(crate) enum OpenSource {
    File { path: PathBuf, file: File },
    Bytes(Bytes),
}

/// A parsed model, whose constants are still in its files.
pub(crate) struct ParsedModel {
    pub model: tilery_onnx::Model,
    pub bytes: Bytes,
    pub mappings: Mappings,
}

impl OpenSource {
    pub fn new(source: Source) -> Result<OpenSource> {
        match source {
            Source::Bytes(bytes) => Ok(OpenSource::Bytes(bytes)),
            Source::Path(given) => {
                let file = open_model_file(&given)?;
                let path = std::path::absolute(&given).map_err(|cause| Error::new_io("read", &given, cause))?;
                Ok(OpenSource::File { path, file })
            }
        }
    }

    pub fn parse_model(&self) -> Result<ParsedModel> {
        let mappings = Mappings::default();
        let (bytes, external) = self.map_contents(&mappings)?;
        let model = tilery_onnx::Model::parse(bytes.clone(), external)
            .map_err(|error| self.add_path_context(convert_onnx_error(error)))?;
        Ok(ParsedModel { model, bytes, mappings })
    }

    /// Describes the model, even if it cannot be compiled.
    pub fn summarize(&self) -> Result<tilery_onnx::Summary> {
        let (bytes, _) = self.map_contents(&Mappings::default())?;
        tilery_onnx::Summary::from_bytes(bytes).map_err(|error| self.add_path_context(convert_onnx_error(error)))
    }

    fn map_contents(&self, mappings: &Mappings) -> Result<(Bytes, Option<tilery_onnx::ExternalFiles>)> {
        let (bytes, external) = match self {
            OpenSource::Bytes(bytes) => (bytes.clone(), None),
            OpenSource::File { path, file } => {
                let shared = mappings.clone();
                let read = Box::new(move |path: &Path| shared.map_file(&File::open(path)?));
                let external = tilery_onnx::ExternalFiles { model_path: path.clone(), read };
                (mappings.map_file(file).map_err(|cause| Error::new_io("read", path, cause))?, Some(external))
            }
        };
        if Program::has_magic_number(&bytes) {
            let error = Error::new(ErrorKind::InvalidModel, "this is a saved Tilery program, not an ONNX model");
            return Err(self
                .add_path_context(error)
                .with_help("it holds native code; if you trust it, open it with `load`"));
        }
        Ok((bytes, external))
    }

    /// The error, with the file's name in front.
    pub fn add_path_context(&self, error: Error) -> Error {
        match self {
            OpenSource::File { path, .. } => error.with_context(path.display()),
            OpenSource::Bytes(_) => error,
        }
    }
}

impl ParsedModel {
    /// The model's own bytes, then those of each file of external data.
    pub fn collect_files(&self) -> Vec<Bytes> {
        [&self.bytes].into_iter().chain(self.model.external_data().iter().map(|(_, data)| data)).cloned().collect()
    }

    pub fn list_external_paths(&self) -> Vec<PathBuf> {
        self.model.external_data().iter().map(|(path, _)| path.clone()).collect()
    }

    /// Covers the model's external data too.
    pub fn compute_content_hash(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for contents in self.collect_files() {
            let hash_chunk = |chunk: &[u8]| {
                let hash = blake3::hash(chunk);
                self.mappings.evict_pages(chunk);
                *hash.as_bytes()
            };
            let chunk_hashes: Vec<[u8; 32]> = contents.par_chunks(HASH_CHUNK_BYTES).map(hash_chunk).collect();
            hasher.update(&contents.len().to_le_bytes()).update(chunk_hashes.as_flattened());
        }
        hasher.finalize()
    }
}

pub(crate) fn convert_onnx_error(error: tilery_onnx::Error) -> Error {
    let kind = match error.kind {
        tilery_onnx::ErrorKind::NeedsCall { .. } => ErrorKind::NeedsCompiler,
        tilery_onnx::ErrorKind::Argument => ErrorKind::InvalidArgument,
        tilery_onnx::ErrorKind::Unsupported => ErrorKind::Unsupported,
        tilery_onnx::ErrorKind::Model | tilery_onnx::ErrorKind::Operands => ErrorKind::InvalidModel,
    };
    Error::new(kind, error.to_string())
}

/// The files that a model's bytes are mapped from.
#[derive(Clone, Default)]
pub(crate) struct Mappings(Arc<Mutex<Vec<Mapping>>>);

#[derive(Clone)]
struct Mapping(Arc<MappedFile>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl Mappings {
    fn map_file(&self, file: &File) -> io::Result<Bytes> {
        let mapping = Mapping(Arc::new(MappedFile::new(file)?));
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(mapping.clone());
        Ok(Bytes::from_owner(mapping))
    }

    /// Evicts the pages of `part`, if it lies in one of the files.
    pub fn evict_pages(&self, part: &[u8]) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(|mapping| mapping.0.evict_pages(part));
    }
}
