//! An array that a call reads or writes, on the host or on a GPU.

use std::ops::Range;

use pyo3::prelude::*;
use tilery::{Buffer, DType, Device, DeviceMemory, Tensor};

use crate::arrays::Array;
use crate::dlpack::{self, Imported};
use crate::errors::to_python;

pub enum Operand<'py> {
    Host(Array<'py>),
    Device(Bound<'py, PyAny>, Tensor<'static>),
}

impl<'py> Operand<'py> {
    /// The object, or a dense copy on the same device. See [`Array::from_object`].
    pub fn from_object(object: &Bound<'py, PyAny>, name: &str, default_dtype: Option<DType>) -> PyResult<Operand<'py>> {
        if let Some(array) = Array::try_from_dense(object) {
            return Ok(Operand::Host(array));
        }
        match dlpack::import_tensor(object, name)? {
            Some(Imported { tensor, .. }) => Ok(Operand::Device(object.clone(), tensor)),
            None => Array::from_object(object, name, default_dtype).map(Operand::Host),
        }
    }

    /// The object, if it can be written where it is.
    pub fn try_from_writeable(object: &Bound<'py, PyAny>, name: &str) -> PyResult<Option<Operand<'py>>> {
        if let Some(array) = Array::try_from_dense(object) {
            return Ok(array.is_writeable().then_some(Operand::Host(array)));
        }
        let imported = dlpack::import_tensor(object, name)?.filter(|imported| imported.is_writeable);
        Ok(imported.map(|imported| Operand::Device(object.clone(), imported.tensor)))
    }

    pub fn copy_operand(&self) -> PyResult<Operand<'py>> {
        match self {
            Operand::Host(array) => array.copy_array().map(Operand::Host),
            Operand::Device(object, tensor) => {
                let copy = object.py().detach(|| tensor.clone().into_owned()).map_err(to_python)?;
                Ok(Operand::Device(object.clone(), copy))
            }
        }
    }

    pub fn as_object(&self) -> &Bound<'py, PyAny> {
        match self {
            Operand::Host(array) => array.as_object(),
            Operand::Device(object, _) => object,
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Operand::Host(array) => array.dtype,
            Operand::Device(_, tensor) => tensor.dtype(),
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Operand::Host(array) => array.shape(),
            Operand::Device(_, tensor) => tensor.shape(),
        }
    }

    pub fn to_tensor(&self) -> PyResult<Tensor<'_>> {
        match self {
            Operand::Host(array) => array.to_tensor(),
            Operand::Device(_, tensor) => Ok(tensor.clone()),
        }
    }

    pub fn as_device_memory(&self) -> Option<&DeviceMemory> {
        if let Operand::Device(_, tensor) = self { tensor.as_device_memory() } else { None }
    }

    pub fn overlaps(&self, other: &Operand) -> bool {
        let [(device, a), (other_device, b)] = [self.get_address_range(), other.get_address_range()];
        device == other_device && a.start < b.end && b.start < a.end
    }

    fn get_address_range(&self) -> (Device, Range<u64>) {
        let (device, start, len) = match self {
            Operand::Host(array) => (Device::Cpu, array.as_bytes().as_ptr() as u64, array.as_bytes().len()),
            Operand::Device(_, x) => (x.device(), x.as_device_memory().map_or(0, DeviceMemory::address), x.byte_len()),
        };
        (device, start..start + len as u64)
    }

    /// # Safety
    /// As for [`Array::as_bytes_mut`].
    pub unsafe fn as_host_bytes_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as the caller promises.
        if let Operand::Host(array) = self { Some(unsafe { array.as_bytes_mut() }) } else { None }
    }

    /// # Safety
    /// If it is written, as for [`Array::as_bytes_mut`].
    pub unsafe fn as_buffer(&mut self, is_written: bool) -> Buffer<'_> {
        match self {
            Operand::Host(array) => match is_written {
                // SAFETY: as the caller promises.
                true => Buffer::Write(unsafe { array.as_bytes_mut() }),
                false => Buffer::Read(array.as_bytes()),
            },
            Operand::Device(_, tensor) => {
                Buffer::Device { memory: tensor.as_device_memory().expect("it is on a GPU").clone(), is_written }
            }
        }
    }
}
