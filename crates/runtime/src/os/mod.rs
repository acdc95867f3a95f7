//! Everything that depends on the operating system: pages, files and threads.

mod files;
mod footprint;
pub(crate) mod fork;
pub(crate) mod threads;

use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

pub(crate) use files::read_to_pages;
pub use files::{is_same_file, make_private, write_atomically};
pub use footprint::shrink_footprint;
pub use fork::{ForkGuard, ForkSafeLock, ForkSafeLockGuard};
use memmap2::{Advice, Mmap, MmapMut, UncheckedAdvice};

use crate::{Error, Result};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A zeroed anonymous mapping, on huge pages if it is large enough to benefit.
pub struct Pages {
    mapping: MmapMut,
    start: usize,
    len: usize,
}

impl Pages {
    pub fn new(len: usize) -> Result<Pages> {
        let is_large = len >= HUGE_PAGE_BYTES / 8;
        let alignment_padding = if is_large { 2 * HUGE_PAGE_BYTES } else { 0 };
        let mapping =
            MmapMut::map_anon(len.saturating_add(alignment_padding)).map_err(|_| make_out_of_memory_error(len))?;
        let mut start = 0;
        if is_large {
            start = mapping.as_ptr().align_offset(HUGE_PAGE_BYTES);
            // Only a hint: it fails where the system has no huge pages.
            let _ = mapping.advise(Advice::HugePage);
        }
        Ok(Pages { mapping, start, len })
    }
}

impl Deref for Pages {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.mapping[self.start..][..self.len]
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.mapping[self.start..][..self.len]
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

pub(crate) fn make_out_of_memory_error(bytes: usize) -> Error {
    Error::new_failed(format!("out of memory: cannot allocate {bytes} bytes")).with_help("try smaller inputs")
}

/// A file's contents, read on demand. The file may be replaced or deleted meanwhile, but not rewritten in place.
pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn new(file: &File) -> io::Result<MappedFile> {
        // SAFETY: the mapping is read-only, and the type's contract rules out writes to the file.
        unsafe { Mmap::map(file) }.map(MappedFile)
    }

    /// Evicts `part` from this process's resident set. It is reloaded on the next access.
    pub fn evict_pages(&self, part: &[u8]) {
        if self.0.as_ptr_range().contains(&part.as_ptr()) {
            let offset = part.as_ptr().addr() - self.0.as_ptr().addr();
            // SAFETY: pages of a read-only file mapping are reloaded with the same contents.
            let _ = unsafe { self.0.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, part.len()) };
        }
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Flushes the instruction cache where necessary, and remaps `code` as executable.
pub(crate) fn make_executable(code: MmapMut) -> io::Result<Mmap> {
    #[cfg(target_arch = "aarch64")]
    {
        unsafe extern "C" {
            fn __clear_cache(start: *const u8, end: *const u8);
        }
        let range = code.as_ptr_range();
        // SAFETY: the range is mapped.
        unsafe { __clear_cache(range.start, range.end) };
    }
    code.make_exec()
}

/// Creates `directory` and its missing parents, accessible only to this user.
pub fn create_private_directory(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// Whether the file or directory belongs to this user, and no other user can read or write it.
pub fn is_private(metadata: &Metadata) -> bool {
    // SAFETY: the call has no preconditions.
    metadata.uid() == unsafe { libc::geteuid() } && metadata.mode() & 0o077 == 0
}
