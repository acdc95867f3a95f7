//! Matches the caller's inputs to the program's parameters, and returns its outputs.

use tilery_base::DType;

use super::{Operands, Values};
use crate::program::Block;
use crate::tensor::Shape;
use crate::value::Operand;
use crate::{Device, DeviceMemory, Error, ErrorKind, Program, Result, RunOptions, Tensor, Value};

pub fn order_inputs<'v>(program: &Program, inputs: &[(&str, Value<'v>)]) -> Result<Operands<'v>> {
    let expected = || program.inputs.iter().map(|input| format!("{:?}", input.name)).collect::<Vec<_>>().join(", ");
    let make_error =
        |message: String| Error::new_invalid_argument(message).with_help(format!("the model takes {}", expected()));
    let mut ordered = Operands::new();
    for (index, input) in program.inputs.iter().enumerate() {
        // Callers usually pass inputs in the model's order.
        let found = inputs.get(index).into_iter().chain(inputs).find(|(name, _)| *name == input.name);
        ordered.push(found.ok_or_else(|| make_error(format!("input {:?} is missing", input.name)))?.1.clone().into());
    }
    if inputs.len() > ordered.len() {
        let unknown = inputs.iter().find(|(name, _)| program.inputs.iter().all(|input| input.name != *name));
        return Err(make_error(unknown.map_or("an input is given twice".into(), |input_entry| {
            format!("no input is named {:?}", input_entry.0)
        })));
    }
    Ok(ordered)
}

pub fn check_specialized_inputs(program: &Program, main: &Block, values: &[Operand]) -> Result<()> {
    for (input, pattern) in program.inputs.iter().zip(&main.parameters.patterns) {
        if let Some(specialized_value) = &input.specialized_value
            && values[pattern.value.0 as usize].tensor()?.to_device(Device::Cpu)?.try_bytes()? != specialized_value
        {
            let message = format!("the program was compiled for another value of input {:?}", input.name);
            return Err(make_recompile_error(ErrorKind::NeedsCompiler, &message));
        }
    }
    Ok(())
}

pub fn make_recompile_error(kind: ErrorKind, message: &str) -> Error {
    Error::new(kind, message).with_help("compile the model again with these inputs' shapes given")
}

pub struct Placement {
    pub has_device_arguments: bool,
    /// The device of the outputs that have no destination.
    pub output_device: Device,
}

/// Rejects memory that code on `device` cannot access.
pub fn resolve_placement(device: Device, inputs: &[(&str, Value)], options: &RunOptions) -> Result<Placement> {
    device.check_inputs(inputs)?;
    device.check_outputs(options)?;
    let has_device_inputs =
        inputs.iter().flat_map(|(_, value)| value.as_tensors()).any(|tensor| tensor.device() != Device::Cpu);
    Ok(Placement {
        has_device_arguments: has_device_inputs || options.device_destinations.iter().any(Option::is_some),
        output_device: options.output_device.unwrap_or(if has_device_inputs { device } else { Device::Cpu }),
    })
}

/// A result that borrows nothing from the run.
pub enum Output {
    Owned(Value<'static>),
    InDestination(DType, Shape, usize),
}

/// The caller-provided buffer for an output.
pub enum Destination<'v> {
    Unspecified,
    Unwritten(&'v mut [u8]),
    /// A kernel has written the output to the buffer.
    Written,
    Device(DeviceMemory),
}

pub fn collect_destinations<'v>(
    host: &'v mut [Option<&mut [u8]>],
    device: &[Option<DeviceMemory>],
) -> Vec<Destination<'v>> {
    let count = host.len().max(device.len());
    let mut host = host.iter_mut();
    let destination = |index| match (host.next(), device.get(index)) {
        (Some(Some(memory)), _) => Destination::Unwritten(memory),
        (_, Some(Some(memory))) => Destination::Device(DeviceMemory::clone(memory)),
        _ => Destination::Unspecified,
    };
    (0..count).map(destination).collect()
}

pub fn write_outputs(program: &Program, results: Values, destinations: &mut [Destination]) -> Result<Vec<Output>> {
    if destinations.len() > results.len() {
        return Err(Error::new_failed(format!("{} destinations for {} outputs", destinations.len(), results.len())));
    }
    let write_output = |(index, result): (usize, Value)| {
        let destination = match destinations.get_mut(index) {
            None | Some(Destination::Unspecified) => return Ok(Output::Owned(result.into_owned()?)),
            Some(destination) => destination,
        };
        let output_label = || format!("output {:?}", program.signature.outputs[index].name);
        let tensor = result.tensor().map_err(|error| error.with_context(output_label()))?;
        if let Some(memory) = tensor.as_device_memory() {
            return Ok(Output::Owned(
                Tensor::from_device_memory(tensor.dtype(), tensor.shape(), memory.clone())?.into(),
            ));
        }
        let len = tensor.try_bytes()?.len();
        if let Destination::Unwritten(memory) = destination {
            let capacity = memory.len();
            let too_small =
                || Error::new_failed(format!("{} is {tensor:?}, too large for its {capacity} bytes", output_label()));
            memory.get_mut(..len).ok_or_else(too_small)?.copy_from_slice(tensor.bytes());
        }
        Ok(Output::InDestination(tensor.dtype(), tensor.shape().into(), len))
    };
    results.into_iter().enumerate().map(write_output).collect()
}

pub fn borrow_outputs<'a>(outputs: Vec<Output>, mut destinations: Vec<Option<&'a mut [u8]>>) -> Result<Vec<Value<'a>>> {
    let borrow_output = |(index, output)| match output {
        Output::Owned(value) => Ok(value),
        Output::InDestination(dtype, shape, len) => {
            let destination: &mut Option<&'a mut [u8]> = &mut destinations[index];
            Tensor::from_bytes(dtype, &shape, &destination.take().unwrap_or_default()[..len]).map(Value::Tensor)
        }
    };
    outputs.into_iter().enumerate().map(borrow_output).collect()
}
