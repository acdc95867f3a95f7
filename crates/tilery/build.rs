//! Fingerprints the compiler's sources for the cache's key, since two builds may share a version number.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fs, io};

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for sources in
        list_sorted_entries(Path::new(".."))?.iter().map(|member| member.join("src")).filter(|src| src.is_dir())
    {
        println!("cargo::rerun-if-changed={}", sources.display());
        hash_tree(&sources, &mut hasher)?;
    }
    println!("cargo::rustc-env=TILERY_SOURCES_HASH={:016x}", hasher.finish());
    Ok(())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_dir() {
        return list_sorted_entries(path)?.iter().try_for_each(|entry| hash_tree(entry, hasher));
    }
    (path, fs::read(path)?).hash(hasher);
    Ok(())
}

fn list_sorted_entries(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = directory.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    Ok(entries)
}
