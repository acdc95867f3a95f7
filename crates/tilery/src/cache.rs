//! The on-disk cache of compiled programs. A failure here costs a compilation, and is never an error.
//!
//! An entry holds no packed weights, only the prepacking code and the locations of the source weights in the model's
//! files. Prepacking again takes about as long as reading and verifying them would, and entries stay small and quick to
//! write. An entry is a BLAKE3 hash of the rest, a description in the `postcard` format, and the constants that no file
//! holds.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tilery_runtime::os;

use crate::weights::UnpackedProgram;

const DEFAULT_LIMIT_BYTES: u64 = 1 << 30;
/// A partial or staged file this old belongs to a writer that was killed.
const PARTIAL_FILE_TIMEOUT: Duration = Duration::from_secs(600);

/// A constant's file index and its byte range there. The index after the model's files denotes the end of the entry.
type Location = (usize, Range<usize>);

/// An empty `TILERY_CACHE` turns the cache off.
pub fn get_default_directory() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let xdg_directory = || variable("XDG_CACHE_HOME").filter(|path| path.is_absolute());
    let home_directory = || Some(std::env::home_dir()?.join(".cache"));
    let directory =
        variable("TILERY_CACHE").or_else(|| Some(xdg_directory().or_else(home_directory)?.join("tilery")))?;
    std::path::absolute(directory).ok()
}

/// The variants of one model under one set of options.
pub struct Cache {
    directory: PathBuf,
    key: blake3::Hash,
}

impl Cache {
    /// `None` unless there is a directory that only this user can write to.
    pub fn open(root: &Path, key: blake3::Hash) -> Option<Cache> {
        let directory = root.join("programs");
        os::create_private_directory(&directory).ok()?;
        os::is_private(&directory.metadata().ok()?).then_some(Cache { directory, key })
    }

    fn get_entry_path(&self, variant: usize) -> PathBuf {
        self.directory.join(format!("{}-{variant}.entry", self.key))
    }

    /// `files` are the model's.
    pub fn load_entry(&self, variant: usize, mut files: Vec<Bytes>) -> Option<UnpackedProgram> {
        let (mut file, mut entry) = (File::open(self.get_entry_path(variant)).ok()?, Vec::new());
        file.metadata().ok().filter(os::is_private)?;
        file.read_to_end(&mut entry).ok()?;
        let entry = Bytes::from(entry);
        let (_, rest) = entry.split_first_chunk().filter(|(hash, rest)| blake3::hash(rest) == **hash)?;
        let ((unpacked, locations), inline_constants) =
            postcard::take_from_bytes::<(UnpackedProgram, Vec<Location>)>(rest).ok()?;
        files.push(entry.slice_ref(inline_constants));
        // Eviction is least recently used first.
        _ = file.set_modified(SystemTime::now());
        Some(UnpackedProgram {
            source_weights: locations.into_iter().map(|(file, range)| files[file].slice(range)).collect(),
            ..unpacked
        })
    }

    pub fn store_entry(&self, variant: usize, unpacked: &UnpackedProgram, files: &[Bytes]) {
        let (mut inline_constants, mut inline_bytes) = (Vec::new(), 0);
        let locate = |source_weight| {
            find_location(files, source_weight).unwrap_or_else(|| {
                inline_constants.push(&source_weight[..]);
                inline_bytes += source_weight.len();
                (files.len(), inline_bytes - source_weight.len()..inline_bytes)
            })
        };
        let locations: Vec<Location> = unpacked.source_weights.iter().map(locate).collect();
        if let Ok(description) = postcard::to_vec(&(unpacked, locations)) {
            _ = self.write_entry(variant, &[&[&description[..]], &inline_constants[..]].concat());
        }
    }

    fn write_entry(&self, variant: usize, parts: &[&[u8]]) -> io::Result<()> {
        let limit = std::env::var("TILERY_CACHE_BYTES").ok().and_then(|text| text.parse().ok());
        let bytes = blake3::OUT_LEN + parts.iter().map(|part| part.len()).sum::<usize>();
        let Some(remaining_capacity) = limit.unwrap_or(DEFAULT_LIMIT_BYTES).checked_sub(bytes as u64) else {
            return Ok(());
        };
        evict_entries(&self.directory, remaining_capacity)?;
        let mut hasher = blake3::Hasher::new();
        parts.iter().for_each(|part| _ = hasher.update(part));
        os::write_atomically(&self.get_entry_path(variant), |file| {
            os::make_private(file)?;
            file.write_all(hasher.finalize().as_bytes())?;
            parts.iter().try_for_each(|part| file.write_all(part))
        })
    }
}

fn find_location(files: &[Bytes], part: &Bytes) -> Option<Location> {
    files.iter().enumerate().find_map(|(file_index, file)| {
        let start = part.as_ptr().addr().checked_sub(file.as_ptr().addr())?;
        (start + part.len() <= file.len()).then_some((file_index, start..start + part.len()))
    })
}

/// Deletes abandoned files, and the oldest programs beyond `limit` bytes.
fn evict_entries(directory: &Path, limit: u64) -> io::Result<()> {
    let describe = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?.elapsed().unwrap_or_default(), metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = directory.read_dir()?.flatten().filter_map(describe).collect();
    files.sort();
    let mut total = 0;
    for (age, bytes, path) in files {
        total += bytes;
        let should_delete = match path.extension().and_then(|extension| extension.to_str()) {
            Some("entry") => total > limit,
            Some("partial" | "staged") => total > limit || age > PARTIAL_FILE_TIMEOUT,
            _ => false,
        };
        if should_delete {
            // Another process may have removed it already.
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}
