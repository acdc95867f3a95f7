//! Shared libraries.

use std::error::Error as _;
use std::ffi::c_void;
use std::mem::ManuallyDrop;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, ErrorKind, Result};

pub struct Library {
    name: String,
    /// It is never closed, since a library's own threads may outlive our use of it.
    handle: ManuallyDrop<unix::Library>,
}

impl Library {
    pub fn open(name: &str) -> Result<Library> {
        // SAFETY: a program is trusted as an executable is, and so are its libraries.
        let handle = unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
            let cause = error.source().unwrap_or(&error);
            Error::new(ErrorKind::Io, format!("cannot load the library {name:?}: {cause}"))
                .with_help("install it, give its full path, or add its directory to LD_LIBRARY_PATH")
        })?;
        Ok(Library { name: name.into(), handle: ManuallyDrop::new(handle) })
    }

    pub fn get_symbol(&self, symbol: &str) -> Result<*const c_void> {
        // SAFETY: any symbol's address is a valid raw pointer.
        unsafe { self.get_function(symbol) }
    }

    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn get_function<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: guaranteed by the caller.
        let found = unsafe { self.handle.get::<F>(symbol) }.ok();
        found.filter(|function| !function.clone().into_raw().is_null()).map(|function| *function).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("the library {:?} has no {symbol:?}", self.name))
                .with_help("check the name, and that the library exports it with C linkage")
        })
    }
}
