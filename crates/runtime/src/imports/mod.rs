//! Resolves the functions that kernels call in shared libraries.

mod cblas;
mod dnnl;
mod library;

use std::ffi::c_void;
use std::ptr;

use tilery_base::abi::{ResolvedImport, RoutineFn};
use tilery_base::{Import, Routine};

use crate::Result;
pub use library::Library;

/// A [`Routine`], bound to a library.
trait Adapter: Send + Sync {
    /// Returns `None` if the library rejects the call.
    ///
    /// # Safety
    /// `arguments` match the routine's signature, and their addresses point to tensors of the stated sizes.
    unsafe fn call_routine(&self, arguments: &[i64]) -> Option<()>;
}

/// What one kernel imports.
pub struct Imports {
    table: Vec<ResolvedImport>,
    /// The table's states point into this.
    _adapters: Vec<Option<Box<dyn Adapter>>>,
}

// SAFETY: the table points only to code and to the adapters, which any thread may use.
unsafe impl Send for Imports {}
// SAFETY: as above.
unsafe impl Sync for Imports {}

impl Imports {
    pub fn resolve(imports: &[Import]) -> Result<Imports> {
        let libraries = imports.iter().map(|import| Library::open(&import.library)).collect::<Result<Vec<_>>>()?;
        let bind = |(import, library): (&Import, &Library)| {
            import.as_routine().map(|routine| create_adapter(routine, library)).transpose()
        };
        let adapters = imports.iter().zip(&libraries).map(bind).collect::<Result<Vec<_>>>()?;
        let entry = |((import, library), adapter): ((&Import, &Library), &Option<Box<dyn Adapter>>)| match adapter {
            Some(adapter) => {
                Ok(ResolvedImport { function: run_adapter as RoutineFn as _, state: ptr::from_ref(adapter).cast() })
            }
            None => Ok(ResolvedImport { function: library.get_symbol(&import.symbol)?, state: ptr::null() }),
        };
        let table = imports.iter().zip(&libraries).zip(&adapters).map(entry).collect::<Result<_>>()?;
        Ok(Imports { table, _adapters: adapters })
    }

    pub fn get_table(&self) -> &[ResolvedImport] {
        &self.table
    }
}

fn create_adapter(routine: Routine, library: &Library) -> Result<Box<dyn Adapter>> {
    Ok(match routine {
        Routine::CblasGemm => Box::new(cblas::Gemm::from_library(library)?),
        Routine::DnnlConvolution => Box::new(dnnl::Convolution(dnnl::Api::from_library(library)?)),
        Routine::DnnlSoftmax => Box::new(dnnl::Softmax(dnnl::Api::from_library(library)?)),
    })
}

unsafe extern "C" fn run_adapter(state: *const c_void, arguments: *const i64, count: usize) -> i32 {
    // SAFETY: a kernel passes the state of its own table's entry, and the routine's arguments.
    let outcome =
        unsafe { (*state.cast::<Box<dyn Adapter>>()).call_routine(std::slice::from_raw_parts(arguments, count)) };
    outcome.is_none().into()
}

/// Converts an address that a kernel passed to a tensor pointer.
fn to_f32_pointer(address: i64) -> *mut f32 {
    ptr::with_exposed_provenance_mut(address as usize)
}
