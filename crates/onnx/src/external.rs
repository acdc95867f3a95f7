//! Tensor data in files beside the model.

use std::io;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tilery_base::ForeignFormat;
use tilery_graph::{Error, Result};

use crate::proto::StringStringEntryProto;

/// Reads a whole file, preferably by mapping it.
pub type FileReader = Box<dyn Fn(&Path) -> io::Result<Bytes> + Send + Sync>;

/// A model's path, and how to read the files that it names. Only files in its directory are ever read.
pub struct ExternalFiles {
    pub model_path: PathBuf,
    pub read: FileReader,
}

pub(crate) struct ExternalData {
    source: Option<ExternalFiles>,
    by_location: FxHashMap<String, Bytes>,
    pub files: Vec<(PathBuf, Bytes)>,
}

impl ExternalFiles {
    /// The canonical path of a regular file in the model's directory.
    ///
    /// In a Hugging Face cache the model and its data are both symlinks into one directory of blobs, so the directory
    /// of the model's canonical path is allowed too.
    fn resolve_path(&self, location: &str) -> io::Result<PathBuf> {
        let outside = || io::Error::other("it is not a file within the model's directory; move it there");
        if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let get_directory = |path: PathBuf| path.parent().map(Path::to_path_buf).ok_or_else(outside);
        let named_directory = get_directory(std::path::absolute(&self.model_path)?)?.canonicalize()?;
        let real_directory = get_directory(self.model_path.canonicalize()?)?;
        let path = named_directory.join(location).canonicalize()?;
        let is_inside = path.starts_with(&named_directory) || path.parent() == Some(&real_directory);
        if is_inside && path.is_file() { Ok(path) } else { Err(outside()) }
    }
}

impl ExternalData {
    pub fn new(source: Option<ExternalFiles>) -> ExternalData {
        ExternalData { source, by_location: FxHashMap::default(), files: Vec::new() }
    }

    /// The data that `entries` locate, which is `length` bytes unless they say otherwise.
    pub fn read_slice(&mut self, entries: &[StringStringEntryProto], length: usize) -> Result<Bytes> {
        let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number = |key: &str, default: usize| {
            let parse = |text: &str| {
                text.parse().map_err(|_| Error::new_invalid_model(format!("the external {key} {text:?} is not a size")))
            };
            entry(key).map_or(Ok(default), parse)
        };
        let location =
            entry("location").ok_or_else(|| Error::new_invalid_model("the external data has no location"))?;
        let (offset, length) = (number("offset", 0)?, number("length", length)?);
        let file = self
            .read_file(location)
            .map_err(|error| Error::new_invalid_model(format!("cannot read external data {location:?}: {error}")))?;
        match offset.checked_add(length).filter(|end| *end <= file.len()) {
            Some(end) => Ok(file.slice(offset..end)),
            None => Err(Error::new_invalid_model(format!(
                "{location:?} has {} bytes, too few for {length} at offset {offset}",
                file.len()
            ))),
        }
    }

    fn read_file(&mut self, location: &str) -> io::Result<Bytes> {
        if let Some(cached) = self.by_location.get(location) {
            return Ok(cached.clone());
        }
        let source = self
            .source
            .as_ref()
            .ok_or_else(|| io::Error::other("the model was given as bytes; give its path instead"))?;
        let path = source.resolve_path(location)?;
        let contents = (source.read)(&path)?;
        if let Some(format @ ForeignFormat::LFS_POINTER) = ForeignFormat::detect(&contents) {
            return Err(io::Error::other(format!("it is {}\nhelp: {}", format.description, format.help)));
        }
        self.by_location.insert(location.into(), contents.clone());
        self.files.push((path, contents.clone()));
        Ok(contents)
    }
}
