//! The functions of `dnnl.h` that are used.

use std::ffi::{c_int, c_void};

use crate::Result;
use crate::imports::Library;

pub type Handle = *mut c_void;
pub type Status = c_int;
pub type Dims = [i64; 12];
pub type Destroy = unsafe extern "C" fn(Handle) -> Status;
type HandleOut = *mut Handle;

#[repr(C)]
pub struct Argument {
    pub role: c_int,
    pub memory: Handle,
}

pub struct Api {
    pub common: Common,
    pub versioned: VersionedApi,
}

/// The versions differ in how memory and operations are described.
pub enum VersionedApi {
    Version2(Version2),
    Version3(Version3),
}

impl Api {
    pub fn from_library(library: &Library) -> Result<Api> {
        let common = Common::bind(library)?;
        // SAFETY: it returns the address of a static struct, whose first field is the major version.
        let versioned = match unsafe { *(common.get_version)() } {
            ..=2 => VersionedApi::Version2(Version2::bind(library)?),
            _ => VersionedApi::Version3(Version3::bind(library)?),
        };
        Ok(Api { common, versioned })
    }
}

/// Defines a struct of function pointers, and `bind`, which resolves them in a library.
macro_rules! functions {
    ($name:ident { $($field:ident = $symbol:ident($($parameter:ty),*) -> $result:ty;)* }) => {
        pub struct $name {
            $(pub $field: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $name {
            fn bind(library: &Library) -> Result<$name> {
                // SAFETY: the signatures are those of the header.
                unsafe { Ok($name { $($field: library.get_function(stringify!($symbol))?,)* }) }
            }
        }
    };
}

functions!(Common {
    get_version = dnnl_version() -> *const c_int;
    create_engine = dnnl_engine_create(HandleOut, c_int, usize) -> Status;
    create_stream = dnnl_stream_create(HandleOut, Handle, u32) -> Status;
    create_memory = dnnl_memory_create(HandleOut, Handle, Handle, *mut c_void) -> Status;
    create_reorder_desc = dnnl_reorder_primitive_desc_create(HandleOut, Handle, Handle, Handle, Handle, Handle) -> Status;
    create_primitive = dnnl_primitive_create(HandleOut, Handle) -> Status;
    query_memory_desc = dnnl_primitive_desc_query_md(Handle, c_int, c_int) -> Handle;
    are_memory_descs_equal = dnnl_memory_desc_equal(Handle, Handle) -> c_int;
    execute = dnnl_primitive_execute(Handle, Handle, c_int, *const Argument) -> Status;
    wait = dnnl_stream_wait(Handle) -> Status;
    destroy_engine = dnnl_engine_destroy(Handle) -> Status;
    destroy_stream = dnnl_stream_destroy(Handle) -> Status;
    destroy_memory = dnnl_memory_destroy(Handle) -> Status;
    destroy_primitive_desc = dnnl_primitive_desc_destroy(Handle) -> Status;
    destroy_primitive = dnnl_primitive_destroy(Handle) -> Status;
});

functions!(Version2 {
    init_strided_desc = dnnl_memory_desc_init_by_strides(Handle, c_int, &Dims, c_int, &Dims) -> Status;
    init_tagged_desc = dnnl_memory_desc_init_by_tag(Handle, c_int, &Dims, c_int, c_int) -> Status;
    init_convolution_desc = dnnl_dilated_convolution_forward_desc_init(
        Handle, c_int, c_int, Handle, Handle, Handle, Handle, &Dims, &Dims, &Dims, &Dims
    ) -> Status;
    init_softmax_desc = dnnl_softmax_forward_desc_init(Handle, c_int, Handle, c_int) -> Status;
    create_primitive_desc = dnnl_primitive_desc_create(HandleOut, Handle, Handle, Handle, Handle) -> Status;
});

functions!(Version3 {
    create_strided_desc = dnnl_memory_desc_create_with_strides(HandleOut, c_int, &Dims, c_int, &Dims) -> Status;
    create_tagged_desc = dnnl_memory_desc_create_with_tag(HandleOut, c_int, &Dims, c_int, c_int) -> Status;
    destroy_memory_desc = dnnl_memory_desc_destroy(Handle) -> Status;
    create_convolution_desc = dnnl_convolution_forward_primitive_desc_create(
        HandleOut, Handle, c_int, c_int, Handle, Handle, Handle, Handle, &Dims, &Dims, &Dims, &Dims, Handle
    ) -> Status;
    create_softmax_desc = dnnl_softmax_forward_primitive_desc_create(
        HandleOut, Handle, c_int, c_int, Handle, Handle, c_int, Handle
    ) -> Status;
});
