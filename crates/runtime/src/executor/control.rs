//! Executes host steps: branches, loops and host operators.

use tilery_base::host::HostOp;
use tilery_base::{DType, Scalar};

use super::{Executor, Operands};
use crate::os::make_out_of_memory_error;
use crate::program::{Operation, SizeId};
use crate::tensor::Shape;
use crate::value::Operand;
use crate::{Error, ErrorKind, Result, Tensor, Value, compute_byte_count, host};

impl<'v> Executor<'v, '_> {
    pub(super) fn run_operation(&mut self, operation: &Operation, mut inputs: Operands<'v>) -> Result<Operands<'v>> {
        let host_read_range = match operation {
            Operation::ReadSizes(_) | Operation::If { .. } => 0..1,
            Operation::Loop { .. } => 0..2,
            Operation::Host(op) => host::get_read_input_range(op, inputs.len()),
        };
        self.move_to_host(inputs[host_read_range.clone()].iter_mut().map(|x| &mut **x))?;
        if !matches!(operation, Operation::Host(HostOp::Append { .. })) {
            // The dense copy of a KV cache is made here, where running out of memory can be an error.
            inputs[host_read_range]
                .iter()
                .flat_map(|input| input.as_tensors())
                .try_for_each(|tensor| tensor.try_bytes().map(drop))?;
        }
        match operation {
            Operation::ReadSizes(sizes) => {
                for (&size, element) in sizes.iter().zip(inputs[0].tensor()?.iter_elements()) {
                    self.sizes[size] = element.to_int() as i64;
                    if self.sizes[size] < 0 {
                        return Err(Error::new_failed(format!(
                            "a size is {}, but cannot be negative",
                            self.sizes[size]
                        )));
                    }
                }
                Ok(Operands::new())
            }
            Operation::Host(op) => {
                let results = host::run_host_op(op, &mut inputs, &mut self.host, &mut self.team)?;
                Ok(results.into_iter().map(Operand::from).collect())
            }
            Operation::If { then, otherwise } => {
                let branch = if extract_scalar(&inputs.remove(0))?.is_true() { then } else { otherwise };
                self.call_block(*branch, inputs)
            }
            Operation::Loop { body, carried_count: carried, empty_scan_outputs: empty_stacks } => {
                self.run_loop(*body, *carried, empty_stacks, inputs)
            }
        }
    }

    fn call_block(&mut self, block: u32, arguments: Operands<'v>) -> Result<Operands<'v>> {
        self.bind_values(&self.model.program.blocks[block as usize].parameters, arguments, ErrorKind::Failed)?;
        self.run_block(block as usize)
    }

    /// `arguments` starts as the loop's inputs, and is updated to the body's arguments on each iteration.
    fn run_loop(
        &mut self,
        body: u32,
        carried_count: usize,
        empty_scan_outputs: &[(DType, Vec<SizeId>)],
        mut arguments: Operands<'v>,
    ) -> Result<Operands<'v>> {
        let mut scan_outputs: Vec<ScanOutput> = empty_scan_outputs.iter().map(|_| ScanOutput::default()).collect();
        for iteration in 0..extract_scalar(&arguments[0])?.to_int() {
            if !extract_scalar(&arguments[1])?.is_true() {
                break;
            }
            self.check_not_cancelled()?;
            arguments[0] = Tensor::from_scalar(Scalar::from_int(DType::I64, iteration)).into();
            // The body gets the only reference to each carried value.
            let pass = |(index, argument): (usize, &mut Operand<'v>)| {
                if (2..2 + carried_count).contains(&index) { std::mem::take(argument) } else { argument.clone() }
            };
            let mut results = self.call_block(body, arguments.iter_mut().enumerate().map(pass).collect())?;
            // The host reads the condition and the scan outputs.
            self.move_to_host(
                results
                    .iter_mut()
                    .enumerate()
                    .filter(|(index, _)| *index == 0 || *index > carried_count)
                    .map(|(_, value)| &mut **value),
            )?;
            let mut results = results.into_iter();
            arguments[1..2 + carried_count].iter_mut().zip(&mut results).for_each(|(argument, next)| *argument = next);
            scan_outputs
                .iter_mut()
                .zip(results)
                .try_for_each(|(scan_output, result)| scan_output.push(result.tensor()?))?;
        }
        let mut results: Operands = arguments.drain(2..2 + carried_count).collect();
        for (scan_output, (dtype, empty_shape)) in scan_outputs.into_iter().zip(empty_scan_outputs) {
            let shape = scan_output.shape.unwrap_or_else(|| self.sizes.resolve_shape(empty_shape));
            results.push(Tensor::from_bytes(*dtype, &shape, &scan_output.bytes)?.into_owned()?.into());
        }
        Ok(results)
    }
}

fn extract_scalar(value: &Value) -> Result<Scalar> {
    match value.tensor()? {
        tensor if tensor.count_elements() == 1 => Ok(tensor.get_element(0)),
        tensor => Err(Error::new_failed(format!("expected one element, but found {tensor:?}"))),
    }
}

/// Accumulates tensors of one shape, stacked along a new first axis.
#[derive(Default)]
struct ScanOutput {
    shape: Option<Shape>,
    bytes: Vec<u8>,
}

impl ScanOutput {
    fn push(&mut self, tensor: &Tensor) -> Result<()> {
        let shape = self.shape.get_or_insert_with(|| [0].iter().chain(tensor.shape()).copied().collect());
        if shape[1..] != *tensor.shape() {
            let (first, later) = (&shape[1..], tensor.shape());
            return Err(Error::new_failed(format!("a scan output changes its shape from {first:?} to {later:?}")));
        }
        shape[0] += 1;
        let total = compute_byte_count(tensor.dtype(), shape)?;
        self.bytes.try_reserve(tensor.try_bytes()?.len()).map_err(|_| make_out_of_memory_error(total))?;
        self.bytes.extend_from_slice(tensor.bytes());
        Ok(())
    }
}
