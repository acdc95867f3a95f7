//! Evaluates tensor expressions with the interpreter.

use super::{Source, Tensor, create_func, sort_topologically};
use crate::interpreter::{allocate_zeroed, evaluate_shape};
use crate::{Scalar, Trap, Var, interpret};

/// The bytes of `outputs`, given those of `inputs` and the values of size symbols. Constants supply their own.
pub fn evaluate_tensors(
    outputs: &[Tensor],
    inputs: &[(Tensor, Vec<u8>)],
    sizes: &[(Var, i64)],
) -> Result<Vec<Vec<u8>>, Trap> {
    let (mut sources, mut buffers): (Vec<Tensor>, Vec<Vec<u8>>) = inputs.iter().cloned().unzip();
    for tensor in sort_topologically(outputs, |tensor| sources.contains(tensor)) {
        if let (Source::Constant(data), false) = (tensor.source(), sources.contains(&tensor)) {
            buffers.push(data.to_vec());
            sources.push(tensor);
        }
    }
    let func = create_func("evaluate", &sources, outputs).map_err(|error| Trap::InvalidArguments(error.to_string()))?;
    let get_size = |var: &Var| sizes.iter().find(|(size, _)| size == var).map(|(_, value)| *value);
    for output in outputs {
        let (_, count) = evaluate_shape(output, &get_size)?;
        buffers.push(allocate_zeroed(output, count * output.dtype().byte_width())?);
    }
    let require_size =
        |size: &Var| get_size(size).ok_or_else(|| Trap::InvalidArguments(format!("size {size:?} has no value")));
    interpret(&func, &mut buffers, &func.sizes.iter().map(require_size).collect::<Result<Vec<_>, _>>()?)?;
    Ok(buffers.split_off(sources.len()))
}

/// As [`evaluate_tensors`], with elements of every dtype passed as `f64`.
pub fn evaluate_f64(output: &Tensor, inputs: &[(&Tensor, &[f64])], sizes: &[(Var, i64)]) -> Result<Vec<f64>, Trap> {
    let encode = |&(tensor, values): &(&Tensor, &[f64])| {
        let mut bytes = vec![0; values.len() * tensor.dtype().byte_width()];
        values
            .iter()
            .enumerate()
            .for_each(|(index, value)| Scalar::from_f64(tensor.dtype(), *value).write_element(&mut bytes, index));
        (tensor.clone(), bytes)
    };
    let bytes = evaluate_tensors(std::slice::from_ref(output), &inputs.iter().map(encode).collect::<Vec<_>>(), sizes)?
        .remove(0);
    Ok(bytes
        .chunks(output.dtype().byte_width())
        .map(|element| Scalar::read_element(output.dtype(), element, 0).to_f64())
        .collect())
}
