//! Tensors on a GPU to and from other libraries, by DLPack 1.x or its unversioned forerunner.

use std::ptr;

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION,
};
use dlpark::metadata::Dynamic;
use dlpark::python::from_dlpack;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::{PyBufferError, PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{IntoPyObjectExt, intern};
use tilery::{DType, Device, DeviceMemory, Error, Tensor};

use crate::arrays::{self, Array};
use crate::device::DeviceArray;
use crate::errors::{make_argument_error, to_python};

pub const CPU: i32 = DLDeviceType::CPU.0 as i32;
pub const CUDA: i32 = DLDeviceType::CUDA.0 as i32;
const CUDA_MANAGED: i32 = DLDeviceType::CUDAMANAGED.0 as i32;
/// The producer makes this stream wait for its work, and the runtime waits for this stream.
const LEGACY_DEFAULT_STREAM: i32 = 1;

fn convert_dtype(dtype: DType) -> DLDataType {
    let code = match dtype {
        DType::Bool => DLDataTypeCode::BOOL,
        DType::BF16 => DLDataTypeCode::BFLOAT,
        _ if dtype.is_float() => DLDataTypeCode::FLOAT,
        _ if dtype.is_unsigned() => DLDataTypeCode::UINT,
        _ => DLDataTypeCode::INT,
    };
    DLDataType::scalar(code, dtype.bit_width() as u8)
}

fn make_buffer_error(cause: impl ToString) -> PyErr {
    PyBufferError::new_err(cause.to_string())
}

pub struct Imported {
    pub tensor: Tensor<'static>,
    /// False for a copy too.
    pub is_writeable: bool,
}

/// `None` unless the object is an array on an NVIDIA GPU.
pub fn import_tensor(object: &Bound<PyAny>, name: &str) -> PyResult<Option<Imported>> {
    if let Ok(own) = object.cast::<DeviceArray>() {
        return Ok(Some(Imported { tensor: own.get().0.clone(), is_writeable: true }));
    }
    let py = object.py();
    let Some(locate) = object.getattr_opt(intern!(py, "__dlpack_device__"))? else { return Ok(None) };
    let attempt = || match locate.call0()?.extract::<(i32, i32)>()? {
        (CUDA | CUDA_MANAGED, _) => read_capsule(&request_capsule(object)?, name).map(Some),
        _ => Ok(None),
    };
    attempt().map_err(|cause| {
        let base = py.import("tilery.errors").and_then(|errors| errors.getattr("Error"));
        match cause.is_instance_of::<PyException>(py) && base.is_ok_and(|base| !cause.is_instance(py, &base)) {
            true => make_argument_error(format!("{name:?} cannot be read by DLPack: {}", cause.value(py))),
            false => cause,
        }
    })
}

fn request_capsule<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    let (method, version, keywords) = (intern!(py, "__dlpack__"), intern!(py, "max_version"), PyDict::new(py));
    keywords.set_item(intern!(py, "stream"), LEGACY_DEFAULT_STREAM)?;
    keywords.set_item(version, (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION))?;
    match object.call_method(method, (), Some(&keywords)) {
        // That is how the protocol has an older producer answer.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item(version)?;
            object.call_method(method, (), Some(&keywords))
        }
        capsule => capsule,
    }
}

/// The tensor calls the producer's deleter when it is dropped.
fn read_capsule(capsule: &Bound<PyAny>, name: &str) -> PyResult<Imported> {
    let managed = from_dlpack(capsule.as_borrowed(), None, None)?;
    let descriptor = managed.validate().map_err(make_buffer_error)?;
    let dtype = DType::ALL.into_iter().find(|&dtype| convert_dtype(dtype) == descriptor.dtype()).ok_or_else(|| {
        let DLDataType { code, bits, .. } = descriptor.dtype();
        make_buffer_error(format!("its type, of code {} and {bits} bits, is unsupported", code.0))
    })?;
    let shape: Vec<usize> = descriptor.shape().iter().map(|&extent| extent as usize).collect();
    let strides = descriptor.strides_or_compact().map_err(make_buffer_error)?.into_owned();
    let is_dense = descriptor.num_elements() == 0 || descriptor.is_compact().map_err(make_buffer_error)?;
    let start = (descriptor.data_ptr().addr() as u64).wrapping_add(descriptor.byte_offset());
    let (py, device_id, flags) = (capsule.py(), descriptor.device().device_id as u32, managed.flags());
    let borrow = |offset: i64, dtype: DType, shape: &[usize]| {
        let (address, len) = (start.wrapping_add_signed(offset), tilery::compute_byte_count(dtype, shape)?);
        // SAFETY: the producer keeps the memory that its descriptor spans until its deleter is called.
        let memory = unsafe { DeviceMemory::foreign(device_id, address, len, managed.into_deleter()) }?;
        Tensor::from_device_memory(dtype, shape, memory)
    };
    if is_dense {
        let is_writeable = !flags.intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
        return Ok(Imported { tensor: borrow(0, dtype, &shape).map_err(to_python)?, is_writeable });
    }

    let strides: Vec<i64> = strides.iter().map(|stride| stride * dtype.byte_width() as i64).collect();
    let reaches = || shape.iter().zip(&strides).map(|(extent, stride)| (*extent as i64 - 1) * stride);
    let (before, span) = (reaches().map(|x| -x.min(0)).sum::<i64>(), reaches().map(i64::abs).sum::<i64>());
    let spanned = borrow(-before, DType::U8, &[span as usize + dtype.byte_width()]).map_err(to_python)?;
    let on_host = arrays::to_array(py, py.detach(|| spanned.to_device(Device::Cpu)).map_err(to_python)?)?;
    let view = py
        .import("numpy")?
        .call_method1("ndarray", (&shape, arrays::get_descriptor(py, dtype)?, on_host, before, strides))?;
    let gathered = Array::from_object(&view, name, None)?;
    let tensor = gathered.to_tensor()?.to_device(spanned.device()).and_then(Tensor::into_owned).map_err(to_python)?;
    Ok(Imported { tensor, is_writeable: false })
}

/// A capsule that shares the tensor's memory. Its elements are complete, so the consumer's stream need not wait.
pub fn export_tensor(
    py: Python<'_>,
    tensor: Tensor<'static>,
    is_versioned: bool,
    is_copy: bool,
) -> PyResult<Py<PyAny>> {
    let flags = if is_copy { DlpackFlags::IS_COPIED } else { DlpackFlags::empty() };
    match is_versioned {
        true => make_managed_tensor::<DLManagedTensorVersioned>(tensor, flags)?.into_py_any(py),
        false => make_managed_tensor::<DLManagedTensor>(tensor, flags)?.into_py_any(py),
    }
}

fn make_managed_tensor<M: ManagedTensorBase>(tensor: Tensor<'static>, flags: DlpackFlags) -> PyResult<Managed<M>> {
    let (Device::Cuda(number), Some(memory)) = (tensor.device(), tensor.as_device_memory()) else {
        return Err(to_python(Error::new_internal("a device array is on the host")));
    };
    let (data, dtype) = (ptr::without_provenance_mut(memory.export_address() as usize), convert_dtype(tensor.dtype()));
    let mut managed =
        Dynamic::compact(tensor.shape().to_vec()).initialize_as(Box::new(tensor)).map_err(make_buffer_error)?;
    managed.set_data(data).set_dtype(dtype).set_device(DLDevice::cuda(number as i32));
    // SAFETY: the managed tensor owns the memory that it describes, and nothing else holds one that is flagged a copy.
    unsafe {
        managed.set_flags_unchecked(flags);
        Ok(managed.finish())
    }
}
