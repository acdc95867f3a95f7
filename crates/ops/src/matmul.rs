use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{Expr, Index};

use crate::broadcast::BroadcastMap;
use crate::shape::{self, ensure_numeric, ensure_same_type};
use crate::sizes::select_simpler_extent;
use crate::{
    Result, SizeAnalyzer, Slice, broadcast_shape, broadcast_to, cast, cast_to_accumulator, ensure, flatten,
    layout_transform, map, require, reshape, slice, transpose, zip,
};

/// Matrix multiplication as in NumPy: leading axes broadcast, and a vector is a row of `a` or a column of `b`.
pub fn matmul(sizes: &dyn SizeAnalyzer, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Ok(cast(&accumulate_matmul(sizes, a, b)?, a.dtype()))
}

fn accumulate_matmul(sizes: &dyn SizeAnalyzer, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    ensure_same_type([a, b])?;
    ensure_numeric(a)?;
    let mismatch = || format!("cannot multiply shapes {:?} and {:?}", a.shape(), b.shape());
    ensure!(a.rank() > 0 && b.rank() > 0, "{}", mismatch());
    let (a_batch, a_matrix) = a.shape().split_at(a.rank().saturating_sub(2));
    let (b_batch, b_matrix) = b.shape().split_at(b.rank().saturating_sub(2));
    let (rows, a_reduction_extent) = a_matrix.split_at(a_matrix.len() - 1);
    let (b_reduction_extent, columns) = b_matrix.split_at(1);
    require!(sizes, a_reduction_extent[0].equals(&b_reduction_extent[0]), "{}", mismatch());
    let batch = broadcast_shape(sizes, a_batch, b_batch)?;
    let (a_broadcast, b_broadcast) =
        (BroadcastMap::new(sizes, a_batch, &batch), BroadcastMap::new(sizes, b_batch, &batch));
    let (shape, reduction_extent) =
        ([&batch, rows, columns].concat(), select_simpler_extent(&a_reduction_extent[0], &b_reduction_extent[0]));
    let (a, b) = (cast_to_accumulator(a), cast_to_accumulator(b));
    Ok(Tensor::reduce("matmul", &shape, Reducer::Sum, &[reduction_extent], |indices, k| {
        let (batch_indices, matrix_indices) = indices.split_at(batch.len());
        let (row, column) = matrix_indices.split_at(rows.len());
        a.at([&a_broadcast.map_indices(batch_indices), row, k].concat())
            * b.at([&b_broadcast.map_indices(batch_indices), k, column].concat())
    }))
}

/// The options of `alpha * a @ b + beta * c`. Transposing swaps the last two axes, and leaves a vector alone.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub transpose_a: bool,
    pub transpose_b: bool,
    pub alpha: f64,
    pub beta: f64,
}

impl Default for Gemm {
    fn default() -> Gemm {
        Gemm { transpose_a: false, transpose_b: false, alpha: 1.0, beta: 1.0 }
    }
}

pub(crate) fn transpose_if(is_transposed: bool, x: &Tensor) -> Result<Tensor> {
    let mut order = shape::get_axes_from(0, x);
    if is_transposed && x.rank() >= 2 {
        order.swap(x.rank() - 2, x.rank() - 1);
    }
    transpose(x, &order)
}

/// A [`matmul`] with transposes, scales, and an addend that broadcasts to the result.
pub fn gemm(sizes: &dyn SizeAnalyzer, a: &Tensor, b: &Tensor, c: Option<&Tensor>, options: Gemm) -> Result<Tensor> {
    ensure_same_type([a, b].into_iter().chain(c))?;
    let accumulator =
        accumulate_matmul(sizes, &transpose_if(options.transpose_a, a)?, &transpose_if(options.transpose_b, b)?)?;
    Ok(cast(&options.apply_epilogue(sizes, &accumulator, c)?, a.dtype()))
}

impl Gemm {
    /// `alpha * accumulator + beta * c`, in the dtype of the accumulator.
    pub fn apply_epilogue(self, sizes: &dyn SizeAnalyzer, accumulator: &Tensor, c: Option<&Tensor>) -> Result<Tensor> {
        let (Gemm { alpha, beta, .. }, dtype) = (self, accumulator.dtype());
        let is_exact = dtype.is_float() || (alpha.fract() == 0.0 && beta.fract() == 0.0);
        ensure!(is_exact, "an integer GEMM needs integer alpha and beta, but they are {alpha} and {beta}");
        let scaled = |x: Expr, scale: f64| if dtype.is_float() { x * scale } else { x * scale as i64 };
        match c.filter(|_| beta != 0.0) {
            Some(c) => {
                let addend = broadcast_to(sizes, &cast(c, dtype), accumulator.shape())?;
                zip(sizes, "gemm", [accumulator, &addend], |[accumulator, addend]| {
                    scaled(accumulator, alpha) + scaled(addend, beta)
                })
            }
            None if alpha == 1.0 => Ok(accumulator.clone()),
            None => Ok(map("gemm", accumulator, |accumulator| scaled(accumulator, alpha))),
        }
    }
}

/// Packs a `[K, N]` matrix into panels, `[ceil(N / width), K, width]`, zero-padded after the last column.
pub fn pack_matmul_operand(b: &Tensor, width: usize) -> Result<Tensor> {
    layout_transform(b, "KN", &format!("NK{width}n"))
}

/// `a` times the matrix of `columns` columns that [`pack_matmul_operand`] made `panels` from.
pub fn matmul_packed(sizes: &dyn SizeAnalyzer, a: &Tensor, panels: &Tensor, columns: &Index) -> Result<Tensor> {
    let [count, _, width] = shape::unpack_shape("the packed operand", panels)?;
    let padded = layout_transform(panels, &format!("NK{width}n"), "KN")?;
    require!(sizes, columns.div_ceil(&width).equals(&count), "{columns} columns are not {count} panels of {width}");
    matmul(sizes, a, &slice(sizes, &padded, &[Slice::new(1, 0, columns)], &[])?)
}

/// Multiplies `a` and `b`, flattened to matrices whose rows are their first `a_row_axes` and `b_row_axes` axes. With
/// `transpose_b` the rows of `b` become the result's columns. The uncontracted axes keep their shape.
pub fn mul(
    sizes: &dyn SizeAnalyzer,
    a: &Tensor,
    b: &Tensor,
    a_row_axes: usize,
    b_row_axes: usize,
    transpose_b: bool,
) -> Result<Tensor> {
    let accumulator = matmul(sizes, &flatten(a, a_row_axes)?, &transpose_if(transpose_b, &flatten(b, b_row_axes)?)?)?;
    let (b_rows, b_columns) = b.shape().split_at(b_row_axes);
    reshape(sizes, &accumulator, &[&a.shape()[..a_row_axes], if transpose_b { b_rows } else { b_columns }].concat())
}
