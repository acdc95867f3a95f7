//! Tensors that a C function computes.

use super::{Source, Tensor};
use crate::{Buffer, Call, CallArgument, DType, Import, Index};

/// The tensor that a function in a shared library writes. `arguments` receives the output argument.
///
/// The inputs among the arguments are tensors. Nothing can check that the function takes these arguments or stays
/// inside them: a kernel that calls it is no safer than C.
///
/// ```
/// use tilery_ir::te::{Tensor, external};
/// use tilery_ir::{CallArgument::{Input, Value}, DType, Expr, Import};
///
/// // void sort(const float *input, float *output, int32_t count);
/// let x = Tensor::placeholder("x", DType::F32, &[100.into()]);
/// let sorted = external("sorted", x.dtype(), x.shape(), Import::new("libsort.so", "sort"), |output| {
///     vec![Input((*x).clone()), output, Value(Expr::number(DType::I32, 100.0))]
/// });
/// assert_eq!(sorted.inputs(), [x]);
/// ```
pub fn external(
    name: &str,
    dtype: DType,
    shape: &[Index],
    import: Import,
    arguments: impl FnOnce(CallArgument) -> Vec<CallArgument>,
) -> Tensor {
    let output = CallArgument::Output(Buffer::new(name, dtype, shape.to_vec()));
    Tensor::new(name, dtype, shape.to_vec(), Source::External(Call { import, arguments: arguments(output) }))
}
