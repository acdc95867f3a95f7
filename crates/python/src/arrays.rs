//! NumPy arrays to tensors and back, without copying.

use std::ptr::{self, NonNull};

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;
use tilery::{DType, StridedView, Tensor, Value};

use crate::device::DeviceArray;
use crate::errors::{self, make_argument_error};

/// A dense, row-major array in this machine's byte order.
pub struct Array<'py> {
    array: Bound<'py, PyUntypedArray>,
    pub dtype: DType,
}

impl<'py> Array<'py> {
    /// The object itself, if it is such an array.
    pub fn try_from_dense(object: &Bound<'py, PyAny>) -> Option<Array<'py>> {
        let array = object.cast::<PyUntypedArray>().ok().filter(|array| array.is_c_contiguous())?;
        Some(Array { dtype: descriptor_to_dtype(&array.dtype())?, array: array.clone() })
    }

    /// The object or a copy. Lists and Python numbers, which have no dtype of their own, take `default_dtype`.
    pub fn from_object(object: &Bound<'py, PyAny>, name: &str, default_dtype: Option<DType>) -> PyResult<Array<'py>> {
        if let Some(array) = Array::try_from_dense(object) {
            return Ok(array);
        }
        let py = object.py();
        let default_dtype = default_dtype.map(|dtype| get_descriptor(py, dtype)).transpose()?;
        let dense = py.import("tilery._arrays")?.call_method1("to_dense_array", (object, name, default_dtype))?;
        let dtype = dense.getattr("dtype")?;
        Array::try_from_dense(&dense)
            .ok_or_else(|| make_argument_error(format!("input {name:?} has the unsupported type {dtype}")))
    }

    pub fn copy_array(&self) -> PyResult<Array<'py>> {
        Ok(Array { array: self.array.call_method0("copy")?.cast_into()?, dtype: self.dtype })
    }

    pub fn shape(&self) -> &[usize] {
        self.array.shape()
    }

    pub fn as_object(&self) -> &Bound<'py, PyAny> {
        self.array.as_any()
    }

    fn get_memory(&self) -> NonNull<[u8]> {
        // SAFETY: the object is a live array.
        let start =
            NonNull::new(unsafe { (*self.array.as_array_ptr()).fields.data }.cast()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.array.len() * self.dtype.byte_width())
    }

    pub fn is_writeable(&self) -> bool {
        // SAFETY: the object is a live array.
        unsafe { (*self.array.as_array_ptr()).fields.flags & NPY_ARRAY_WRITEABLE != 0 }
    }

    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: `self` keeps the array alive. As with NumPy's own functions, Python code must not write to an array
        // while another thread's call reads it.
        unsafe { self.get_memory().as_ref() }
    }

    pub fn to_tensor(&self) -> PyResult<Tensor<'_>> {
        let borrowed = || Tensor::from_bytes(self.dtype, self.shape(), self.as_bytes()).map_err(errors::to_python);
        find_backing_tensor(self.as_object()).map_or_else(borrowed, Ok)
    }

    /// # Safety
    /// The array is writeable, and overlaps no other whose memory is borrowed meanwhile.
    pub unsafe fn as_bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_bytes`, and as the caller promises.
        unsafe { self.get_memory().as_mut() }
    }
}

pub fn descriptor_to_dtype(descriptor: &Bound<PyArrayDescr>) -> Option<DType> {
    use DType::*;
    let candidates: &[DType] = match descriptor.kind() {
        _ if descriptor.is_native_byteorder() == Some(false) => &[],
        b'f' => &[F32, F64, F16],
        b'i' => &[I64, I32, I16, I8],
        b'u' => &[U8, U16, U32, U64],
        b'b' => &[Bool],
        b'V' if descriptor.to_string() == BF16.as_str() => &[BF16],
        _ => &[],
    };
    candidates.iter().copied().find(|dtype| dtype.byte_width() == descriptor.itemsize())
}

pub fn get_descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] = [const { PyOnceLock::new() }; _];
    let look_up = || {
        if dtype == DType::BF16 {
            // Importing it registers the dtype's name with NumPy.
            py.import("ml_dtypes")?;
        }
        PyArrayDescr::new(py, dtype.as_str()).map(Bound::unbind)
    };
    Ok(KNOWN[dtype as usize].get_or_try_init(py, look_up)?.bind(py).clone())
}

/// Holds the memory of an array that a model made.
#[pyclass(frozen, module = "tilery")]
struct Memory {
    tensor: Tensor<'static>,
}

/// The model output that backs exactly this array. A KV cache that is fed back as one can grow in place.
pub fn find_backing_tensor(object: &Bound<PyAny>) -> Option<Tensor<'static>> {
    let array = object.cast::<PyUntypedArray>().ok()?;
    // SAFETY: the object is a live array, which holds its base, if it has one.
    let base = unsafe { Borrowed::from_ptr_or_opt(object.py(), (*array.as_array_ptr()).fields.base) }?;
    let tensor = &base.cast_exact::<Memory>().ok()?.get().tensor;
    // An array's shape, type and strides can be assigned to.
    let has_strides = match tensor.as_strided() {
        Some(strided) => array.strides().iter().map(|&stride| stride as usize).eq(strided.strides),
        None => array.is_c_contiguous(),
    };
    let is_whole = array.shape() == tensor.shape() && descriptor_to_dtype(&array.dtype()) == Some(tensor.dtype());
    (is_whole && has_strides).then(|| tensor.clone())
}

/// An array, a list of arrays, or `None`.
pub fn to_python<'py>(py: Python<'py>, value: Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Tensor(tensor) => to_array(py, tensor),
        Value::Sequence(items) => {
            let arrays = items.into_iter().map(|item| to_array(py, item)).collect::<PyResult<Vec<_>>>()?;
            Ok(PyList::new(py, arrays)?.into_any())
        }
        Value::Absent => Ok(py.None().into_bound(py)),
    }
}

pub fn to_array<'py>(py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
    let mut tensor = tensor.into_owned().map_err(errors::to_python)?;
    if tensor.as_device_memory().is_some() {
        return Ok(Bound::new(py, DeviceArray(tensor))?.into_any());
    }
    // The views of a KV cache share their memory, so a write to one would change the others.
    let (data, strides, flags) = match tensor.as_strided() {
        Some(StridedView { start, strides }) => (start.cast_mut(), Some(strides), 0),
        None => (tensor.bytes_mut().expect("it is owned").as_mut_ptr(), None, NPY_ARRAY_WRITEABLE),
    };
    let (descriptor, shape) = (get_descriptor(py, tensor.dtype())?, tensor.shape());
    // SAFETY: NumPy takes over the references to the descriptor and the base, and only reads the extents and strides,
    // which fit its integers. `data` holds the elements for as long as the base lives.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as i32,
            shape.as_ptr().cast::<npy_intp>().cast_mut(),
            strides.as_ref().map_or(ptr::null_mut(), |strides| strides.as_ptr().cast::<npy_intp>().cast_mut()),
            data.cast(),
            flags,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        let base = Bound::new(py, Memory { tensor })?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), base.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
