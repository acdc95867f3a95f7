//! The checking interpreter: the reference semantics of a function, and the oracle for generated code.

mod machine;
mod program;
mod races;

use std::sync::Arc;

use crate::{Buffer, Func, Var};

/// Why the interpreter stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trap {
    #[error("{0}")]
    InvalidArguments(String),
    #[error("the function is malformed: {0}")]
    Malformed(String),
    #[error("{buffer}{indices:?} is outside the buffer's shape {shape:?}")]
    OutOfBounds { buffer: String, indices: Vec<i64>, shape: Vec<i64> },
    #[error("{buffer}{indices:?} is read before anything is written to it")]
    Uninitialized { buffer: String, indices: Vec<i64> },
    #[error("axis {axis} of block {block:?} is bound to {value}, outside its extent {extent}")]
    AxisOutOfRange { block: String, axis: String, value: i64, extent: i64 },
    #[error("iterations of loop {var} run at once, but race on {buffer}{indices:?}")]
    Race { var: String, buffer: String, indices: Vec<i64> },
    /// A checked index was out of range. Generated code reports this too.
    #[error("{0}")]
    CheckFailure(Arc<str>),
    /// A division of tensor values. Generated code reports this too.
    #[error("integer division by zero")]
    DivisionByZero,
    #[error("an index overflows or divides by zero")]
    UndefinedIndex,
    #[error("the interpreter cannot call {0}; build the function to run it")]
    ExternalCall(String),
    #[error("stopped")]
    Stopped,
}

/// Runs `func` on the little-endian bytes of its parameters. `sizes` follows `func.sizes`.
pub fn interpret(func: &Func, buffers: &mut [impl AsMut<[u8]>], sizes: &[i64]) -> Result<(), Trap> {
    interpret_until(func, buffers, sizes, &|| false)
}

/// As [`interpret`], but stops once `should_stop` returns true. It is polled every few milliseconds.
pub fn interpret_until(
    func: &Func,
    buffers: &mut [impl AsMut<[u8]>],
    sizes: &[i64],
    should_stop: &dyn Fn() -> bool,
) -> Result<(), Trap> {
    if buffers.len() != func.params.len() || sizes.len() != func.sizes.len() {
        let (expected, actual) = ((func.params.len(), func.sizes.len()), (buffers.len(), sizes.len()));
        return Err(Trap::InvalidArguments(format!(
            "{} takes {expected:?} buffers and sizes, not {actual:?}",
            func.name
        )));
    }
    if sizes.iter().any(|size| *size < 0) {
        return Err(Trap::InvalidArguments(format!("the sizes {sizes:?} include a negative one")));
    }
    let program = program::resolve_func(func)?;
    machine::run_program(func, &program, buffers.iter_mut().map(AsMut::as_mut).collect(), sizes, should_stop)
}

/// The extents and element count of `buffer`, whose size in bytes also fits a `usize`.
pub(crate) fn evaluate_shape(
    buffer: &Buffer,
    get_size: &impl Fn(&Var) -> Option<i64>,
) -> Result<(Vec<i64>, usize), Trap> {
    let shape: Option<Vec<i64>> = buffer.shape().iter().map(|extent| extent.evaluate(get_size)).collect();
    let counted = shape.and_then(|shape| {
        let multiply = |bytes: usize, extent: &i64| bytes.checked_mul(usize::try_from(*extent.max(&0)).ok()?);
        let bytes = shape.iter().try_fold(buffer.dtype().byte_width(), multiply)?;
        Some((shape, bytes / buffer.dtype().byte_width()))
    });
    counted.ok_or_else(|| Trap::InvalidArguments(format!("the shape of {buffer:?} has no value that fits in memory")))
}

/// Allocates `count` default values. `buffer` is named in the error if the allocation fails.
pub(crate) fn allocate_zeroed<T: Clone + Default>(buffer: &Buffer, count: usize) -> Result<Vec<T>, Trap> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|_| Trap::InvalidArguments(format!("no memory for {buffer:?}")))?;
    values.resize(count, T::default());
    Ok(values)
}
