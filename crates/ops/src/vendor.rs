//! Operators that call a vendor's library in place of generated code. Nothing chooses them but their callers.
//!
//! They take float32. `library` is a path, or a file name for the system's loader to find when the kernel is loaded.

use tilery_ir::CallArgument::{self, Input, Value};
use tilery_ir::te::{self, Tensor};
use tilery_ir::{DType, Expr, Import, Index, Routine};

use crate::stencil::get_spatial_extents;
use crate::{Result, SizeAnalyzer, StencilOptions, bail, ensure, require, shape};

/// `alpha` times the matmul of two matrices, or of batches of them, through CBLAS. Either may first be transposed. A
/// single matrix, or a batch of one, broadcasts over the other batch.
pub fn matmul(
    sizes: &dyn SizeAnalyzer,
    [a, b]: [&Tensor; 2],
    transposed: [bool; 2],
    alpha: f64,
    library: &str,
) -> Result<Tensor> {
    let [a_batch, rows, reduction_extent] = get_matrix_shape(a, transposed[0])?;
    let [b_batch, b_reduction_extent, columns] = get_matrix_shape(b, transposed[1])?;
    require!(sizes, reduction_extent.equals(&b_reduction_extent), "cannot multiply {a:?} by {b:?}");
    let batch = if a_batch.is_const(1) { b_batch.clone() } else { a_batch.clone() };
    require!(sizes, b_batch.equals(&batch) | b_batch.equals(1), "the batches of {a:?} and {b:?} differ");
    let result = [batch.clone(), rows.clone(), columns.clone()];
    let flags = transposed.map(|flag| Index::from(i64::from(flag)));
    let mut rest =
        to_call_arguments(flags.into_iter().chain([a_batch, b_batch, batch, rows, columns, reduction_extent]));
    rest.push(Value(Expr::number(DType::F64, alpha)));
    build_routine_call("cblas_gemm", library, Routine::CblasGemm, &[a, b], &result[3 - a.rank().max(b.rank())..], rest)
}

/// As [`conv`](crate::conv) with no bias and one to three spatial axes, through oneDNN.
pub fn conv(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    weights: &Tensor,
    stencil: &StencilOptions,
    groups: i64,
    library: &str,
) -> Result<Tensor> {
    let result = crate::conv(sizes, x, weights, None, stencil, groups)?;
    ensure!((3..=5).contains(&x.rank()), "oneDNN convolves one to three spatial axes, but not {x:?}");
    let mut numbers = vec![x.shape()[0].clone(), x.shape()[1].clone(), weights.shape()[0].clone(), groups.into()];
    for axis in stencil.resolve_axes(sizes, get_spatial_extents(x)?, &weights.shape()[2..])? {
        numbers.extend([axis.extent, axis.taps, axis.output_extent, axis.stride.into(), axis.dilation.into()]);
        numbers.extend(axis.margins);
    }
    build_routine_call(
        "dnnl_convolution",
        library,
        Routine::DnnlConvolution,
        &[x, weights],
        result.shape(),
        to_call_arguments(numbers),
    )
}

/// Softmax along one axis, through oneDNN.
pub fn softmax(x: &Tensor, axis: i64, library: &str) -> Result<Tensor> {
    let axis = shape::normalize_axis(axis, x.rank())?;
    let parts = [&x.shape()[..axis], &x.shape()[axis..=axis], &x.shape()[axis + 1..]];
    let counts = to_call_arguments(parts.map(|extents| extents.iter().product()));
    build_routine_call("dnnl_softmax", library, Routine::DnnlSoftmax, &[x], x.shape(), counts)
}

/// The batch, rows and columns of an operand.
fn get_matrix_shape(x: &Tensor, is_transposed: bool) -> Result<[Index; 3]> {
    let [batch, rows, columns] = match x.shape() {
        [rows, columns] => [&Index::ONE, rows, columns].map(Index::clone),
        [batch, rows, columns] => [batch, rows, columns].map(Index::clone),
        _ => bail!("CBLAS multiplies matrices and batches of them, but not {x:?}"),
    };
    Ok(if is_transposed { [batch, columns, rows] } else { [batch, rows, columns] })
}

fn to_call_arguments(numbers: impl IntoIterator<Item = Index>) -> Vec<CallArgument> {
    numbers.into_iter().map(|number| Value(Expr::from(&number))).collect()
}

/// A routine takes its inputs, its result, and then the rest.
fn build_routine_call(
    name: &str,
    library: &str,
    routine: Routine,
    inputs: &[&Tensor],
    shape: &[Index],
    rest: Vec<CallArgument>,
) -> Result<Tensor> {
    if let Some(other) = inputs.iter().find(|input| input.dtype() != DType::F32) {
        bail!("a vendor's operator takes float32, but not {other:?}");
    }
    let inputs = inputs.iter().map(|&input| Input((**input).clone()));
    let arguments = |output| inputs.chain([output]).chain(rest).collect();
    Ok(te::external(name, DType::F32, shape, Import::new(library, routine.to_symbol()), arguments))
}
