//! Choosing a device, and `tilery.DeviceArray`.

use numpy::PyArrayDescr;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tilery::{Device, DeviceMemory, Error, ErrorKind, Options, Tensor};

use crate::errors::{make_argument_error, to_python};
use crate::operand::Operand;
use crate::{arrays, dlpack};

pub fn register_items(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<DeviceArray>()?;
    module.add_function(wrap_pyfunction!(check_device, module)?)?;
    module.add_function(wrap_pyfunction!(device_array_at, module)?)?;
    module.add_function(wrap_pyfunction!(to_device, module)?)
}

pub fn parse_device(name: &str) -> PyResult<Device> {
    name.parse().map_err(to_python)
}

pub fn parse_target_options(device: &str, precision: &str, target: Option<&str>) -> PyResult<Options> {
    Ok(Options {
        device: parse_device(device)?,
        precision: precision
            .parse()
            .map_err(|message: String| to_python(Error::new(ErrorKind::Unsupported, message)))?,
        target: target.map(str::parse).transpose().map_err(make_argument_error)?,
        ..Options::default()
    })
}

/// Raises `UnsupportedError`, with the reason, unless models can run on `device`.
#[pyfunction]
fn check_device(py: Python, device: &str) -> PyResult<()> {
    let device = parse_device(device)?;
    py.detach(|| tilery::check_device(device)).map_err(to_python)
}

/// A copy of the array: NumPy's for "cpu", and otherwise a `DeviceArray`.
#[pyfunction]
fn to_device<'py>(array: &Bound<'py, PyAny>, device: &str) -> PyResult<Bound<'py, PyAny>> {
    let (py, device, operand) = (array.py(), parse_device(device)?, Operand::from_object(array, "array", None)?);
    let tensor = operand.to_tensor()?;
    arrays::to_array(py, py.detach(|| tensor.to_device(device)?.into_owned()).map_err(to_python)?)
}

/// Memory that the caller keeps alive.
#[pyfunction]
fn device_array_at(
    address: u64,
    dtype: &Bound<PyArrayDescr>,
    shape: Vec<usize>,
    device: &str,
) -> PyResult<DeviceArray> {
    let (Device::Cuda(number), Some(dtype)) = (parse_device(device)?, arrays::descriptor_to_dtype(dtype)) else {
        return Err(make_argument_error(format!("there are no arrays of {dtype} at an address on {device}")));
    };
    let borrow = || {
        // SAFETY: the Python caller is responsible for the address, as under ONNX Runtime.
        let memory = unsafe { DeviceMemory::foreign(number, address, tilery::compute_byte_count(dtype, &shape)?, ()) }?;
        memory.check_address().and_then(|()| Tensor::from_device_memory(dtype, &shape, memory))
    };
    borrow().map(DeviceArray).map_err(to_python)
}

/// A dense array on a GPU. `torch.from_dlpack` and its like share the memory.
#[pyclass(frozen, module = "tilery")]
pub struct DeviceArray(pub Tensor<'static>);

impl DeviceArray {
    fn get_memory(&self) -> &DeviceMemory {
        self.0.as_device_memory().expect("it is on a GPU")
    }
}

#[pymethods]
impl DeviceArray {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        arrays::get_descriptor(py, self.0.dtype())
    }

    /// "cuda:N".
    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    fn data_ptr(&self) -> u64 {
        self.get_memory().export_address()
    }

    /// A copy on the host.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arrays::to_array(py, py.detach(|| self.0.to_device(Device::Cpu)).map_err(to_python)?)
    }

    /// Overwrites the elements with those of an array of the same type and shape.
    fn copy_from(&self, array: &Bound<PyAny>) -> PyResult<()> {
        let operand = Operand::from_object(array, "array", Some(self.0.dtype()))?;
        let source = operand.to_tensor()?;
        if (source.dtype(), source.shape()) != (self.0.dtype(), self.0.shape()) {
            return Err(make_argument_error(format!("cannot copy {source:?} into {:?}", self.0)));
        }
        array
            .py()
            .detach(|| self.get_memory().copy_from_host(source.to_device(Device::Cpu)?.try_bytes()?))
            .map_err(to_python)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(PyValueError::new_err("an array on a GPU reaches NumPy only as a copy"));
        }
        py.import("numpy")?.call_method1("asarray", (self.numpy(py)?, dtype))
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("typestr", self.dtype(py)?.getattr("str")?)?;
        interface.set_item("data", (if self.get_memory().is_empty() { 0 } else { self.data_ptr() }, false))?;
        Ok(interface)
    }

    fn __dlpack_device__(&self) -> (i32, u32) {
        match self.0.device() {
            Device::Cpu => (dlpack::CPU, 0),
            Device::Cuda(number) => (dlpack::CUDA, number),
        }
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__(
        &self,
        py: Python,
        stream: Option<i128>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, u32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        // No stream has anything to wait for.
        _ = stream;
        match dl_device.filter(|expected| *expected != self.__dlpack_device__()) {
            None => {}
            Some((dlpack::CPU, _)) if copy != Some(false) => {
                let keywords = PyDict::new(py);
                max_version.map(|version| keywords.set_item("max_version", version)).transpose()?;
                return Ok(self.numpy(py)?.call_method("__dlpack__", (), Some(&keywords))?.unbind());
            }
            Some(other) => return Err(PyBufferError::new_err(format!("it is on {}, not {other:?}", self.device()))),
        }
        let (mut tensor, is_copy) = (self.0.clone(), copy == Some(true));
        if is_copy {
            tensor = py.detach(|| tensor.into_owned()).map_err(to_python)?;
        }
        dlpack::export_tensor(py, tensor, max_version.is_some_and(|(major, _)| major >= 1), is_copy)
    }

    fn __repr__(&self) -> String {
        format!("<tilery.DeviceArray {:?} on {}>", self.0, self.0.device())
    }
}
