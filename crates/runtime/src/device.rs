use std::fmt;
use std::str::FromStr;

use tilery_base::Target;

use crate::{DeviceMemory, Error, ErrorKind, Result, RunOptions, Value};

/// Where kernels run, or where a tensor's elements are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Device {
    #[default]
    Cpu,
    /// An NVIDIA GPU, by its device ordinal.
    Cuda(u32),
}

impl Device {
    /// The first device of the kind that `target` describes.
    pub fn from_target(target: &Target) -> Device {
        if target.as_gpu().is_some() { Device::Cuda(0) } else { Device::Cpu }
    }

    /// Rejects inputs that are neither on the host nor on this device.
    pub fn check_inputs(self, inputs: &[(&str, Value)]) -> Result<()> {
        for (name, value) in inputs {
            for tensor in value.as_tensors() {
                self.check_accessible(tensor.device())
                    .map_err(|error| error.with_context(format!("input {name:?}")))?;
            }
        }
        Ok(())
    }

    /// Rejects output locations other than the host and this device.
    pub fn check_outputs(self, options: &RunOptions) -> Result<()> {
        let mut devices =
            options.device_destinations.iter().flatten().map(DeviceMemory::device).chain(options.output_device);
        devices.try_for_each(|device| self.check_accessible(device).map_err(|error| error.with_context("an output")))
    }

    /// Rejects memory on `location` unless that is the host or this device.
    pub fn check_accessible(self, location: Device) -> Result<()> {
        if location == Device::Cpu || location == self {
            return Ok(());
        }
        let error = Error::new_invalid_argument(format!("it is on {location}, but the code runs on {self}"));
        Err(error.with_help(format!("move it, or compile for the device \"{location}\"")))
    }

    pub(crate) fn make_target_mismatch_error(self, target: &Target) -> Error {
        let kind = if target.as_gpu().is_some() { "a GPU" } else { "a CPU" };
        Error::new_invalid_argument(format!("the program was compiled for {kind}, and cannot run on {self}"))
            .with_help("compile the model for this device")
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Device> {
        let device = match name {
            "cpu" => Some(Device::Cpu),
            "cuda" => Some(Device::Cuda(0)),
            _ => name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Device::Cuda),
        };
        let message = || format!("device {name:?} is not supported; use \"cpu\", \"cuda\" or \"cuda:N\"");
        device.ok_or_else(|| Error::new(ErrorKind::Unsupported, message()))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.write_str("cpu"),
            Device::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}
