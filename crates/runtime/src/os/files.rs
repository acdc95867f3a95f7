//! Reading and replacing whole files.

use std::ffi::CString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use twox_hash::XxHash3_64;

use super::{HUGE_PAGE_BYTES, Pages};
use crate::count_available_threads;

/// The unit of work of [`read_to_pages`].
const READ_CHUNK_BYTES: usize = 4 * HUGE_PAGE_BYTES;
/// This many threads saturate the memory bandwidth of most machines.
const MAX_READ_THREADS: usize = 8;
const DESCRIPTOR_DIRECTORY: &str = "/proc/self/fd";

/// Copies the file into private memory, on several threads if it is large.
pub(crate) fn read_to_pages(file: &File) -> io::Result<Pages> {
    let byte_count = file.metadata()?.len() as usize;
    let mut pages = Pages::new(byte_count).map_err(|error| io::Error::other(error.message))?;
    let thread_count = byte_count.div_ceil(READ_CHUNK_BYTES).min(count_available_threads()).min(MAX_READ_THREADS);
    let chunks = Mutex::new(pages.chunks_mut(READ_CHUNK_BYTES).enumerate());
    let read_chunks = || {
        let mut remaining = std::iter::from_fn(|| chunks.lock().ok()?.next());
        remaining.try_for_each(|(index, chunk)| file.read_exact_at(chunk, (index * READ_CHUNK_BYTES) as u64))
    };
    thread::scope(|scope| {
        // If a thread cannot start, the others read its chunks.
        let workers: Vec<_> =
            (1..thread_count).filter_map(|_| thread::Builder::new().spawn_scoped(scope, read_chunks).ok()).collect();
        read_chunks()?;
        workers.into_iter().try_for_each(|worker| worker.join().expect("reading does not panic"))
    })?;
    Ok(pages)
}

/// Whether both are the same regular file, under any of its hard or symbolic links.
pub fn is_same_file(first: &Metadata, second: &Metadata) -> bool {
    first.is_file() && (first.dev(), first.ino()) == (second.dev(), second.ino())
}

/// As in Linux.
const MAX_LINK_DEPTH: usize = 40;

/// Replaces the file at `path` with what `write` produces, in one step, and keeps its permissions.
///
/// The new file has no name until it is complete, so a killed process leaves no partial file. On a file system without
/// `O_TMPFILE`, such as NFS, it is named `*.partial` meanwhile. A symbolic link is followed; a device or a pipe is
/// written directly.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let existing = path.metadata().ok();
    if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
        return write(&mut File::create(path)?);
    }
    // `canonicalize` would fail on a link to a file that does not exist yet.
    let follow_link = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let targets = std::iter::successors(Some(std::path::absolute(path)?), follow_link);
    let path = targets.take(MAX_LINK_DEPTH).last().ok_or(ErrorKind::InvalidFilename)?;
    let (directory, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidFilename)?;
    let fill = |file: &mut File| {
        existing.map_or(Ok(()), |metadata| file.set_permissions(metadata.permissions()))?;
        write(file)
    };
    match File::options().write(true).custom_flags(libc::O_TMPFILE).open(directory) {
        Ok(mut file) if Path::new(DESCRIPTOR_DIRECTORY).exists() => {
            fill(&mut file)?;
            let staged_path = directory.join(format!(".{:016x}.staged", XxHash3_64::oneshot(name.as_bytes())));
            publish_file(&file, &staged_path, &path)
        }
        _ => {
            let mut builder = tempfile::Builder::new();
            builder.suffix(".partial").permissions(Permissions::from_mode(0o666));
            let mut partial = builder.tempfile_in(directory)?;
            fill(partial.as_file_mut())?;
            Ok(partial.persist(&path).map(drop)?)
        }
    }
}

/// Gives the unnamed `file` the name `path`. A link cannot replace a file, so it goes through `staged_path`.
///
/// A file that is already staged is the complete output of a concurrent or killed writer of the same `path`. It is
/// published first, so no writer waits for another and nothing stays behind.
fn publish_file(file: &File, staged_path: &Path, path: &Path) -> io::Result<()> {
    let rename_staged = || match fs::rename(staged_path, path) {
        Err(error) if error.kind() == ErrorKind::NotFound && path.exists() => Ok(()),
        result => result,
    };
    let owner = file.metadata()?.uid();
    let is_foreign = || staged_path.symlink_metadata().is_ok_and(|staged| staged.uid() != owner);
    loop {
        match link_file(file, staged_path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && is_foreign() => {
                return Err(io::Error::other(format!("{} belongs to another user", staged_path.display())));
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => rename_staged()?,
            linked => return linked.and_then(|()| rename_staged()),
        }
    }
}

fn link_file(file: &File, path: &Path) -> io::Result<()> {
    let source = CString::new(format!("{DESCRIPTOR_DIRECTORY}/{}", file.as_raw_fd()))?;
    let destination = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: both paths are C strings.
    let status = unsafe {
        libc::linkat(libc::AT_FDCWD, source.as_ptr(), libc::AT_FDCWD, destination.as_ptr(), libc::AT_SYMLINK_FOLLOW)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Restricts `file` to its owner.
pub fn make_private(file: &File) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o600))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn reads_a_file_of_several_chunks() {
        let contents: Vec<u8> = (0..2 * READ_CHUNK_BYTES + 77).map(|index| (index % 251) as u8).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&contents).unwrap();
        assert!(*read_to_pages(&file).unwrap() == contents);
    }

    #[test]
    fn concurrent_writers_leave_one_complete_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = &directory.path().join("output");
        thread::scope(|scope| {
            for value in 0..4 {
                scope.spawn(move || {
                    for _ in 0..50 {
                        write_atomically(path, |file| file.write_all(&[value; 1000])).unwrap();
                        let contents = fs::read(path).unwrap();
                        assert_eq!(contents, [contents[0]; 1000]);
                    }
                });
            }
        });
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn removes_the_staged_file_of_a_killed_writer() {
        let directory = tempfile::tempdir().unwrap();
        let [staged_path, path] = ["staged", "output"].map(|name| directory.path().join(name));
        fs::write(&staged_path, "old").unwrap();
        let mut file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(&directory).unwrap();
        file.write_all(b"new").unwrap();
        publish_file(&file, &staged_path, &path).unwrap();
        assert_eq!((fs::read_to_string(path).unwrap(), staged_path.exists()), ("new".into(), false));
    }
}
