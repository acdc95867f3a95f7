//! GEMM through CBLAS, with the 32-bit integers that OpenBLAS and MKL use by default.

use std::ffi::c_int;

use super::{Adapter, Library, to_f32_pointer};
use crate::Result;

const ROW_MAJOR: c_int = 101;
const NO_TRANSPOSE: c_int = 111;
const TRANSPOSE: c_int = 112;

type Sgemm = unsafe extern "C" fn(
    layout: c_int,
    transpose_a: c_int,
    transpose_b: c_int,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: f32,
    a: *const f32,
    a_stride: c_int,
    b: *const f32,
    b_stride: c_int,
    beta: f32,
    c: *mut f32,
    c_stride: c_int,
);

pub struct Gemm(Sgemm);

impl Gemm {
    pub fn from_library(library: &Library) -> Result<Gemm> {
        // SAFETY: this is its signature in `cblas.h`.
        unsafe { library.get_function("cblas_sgemm") }.map(Gemm)
    }
}

impl Adapter for Gemm {
    /// CBLAS has no batched GEMM, and the libraries' extensions differ, so each matrix is a separate call.
    unsafe fn call_routine(&self, arguments: &[i64]) -> Option<()> {
        let [
            a,
            b,
            c,
            is_a_transposed,
            is_b_transposed,
            a_batch,
            b_batch,
            batch,
            rows,
            columns,
            reduction_extent,
            alpha,
        ] = *arguments
        else {
            return None;
        };
        let (m, n, k): (c_int, c_int, c_int) =
            (rows.try_into().ok()?, columns.try_into().ok()?, reduction_extent.try_into().ok()?);
        let (transpose_a, a_stride) =
            if is_a_transposed == 0 { (NO_TRANSPOSE, k.max(1)) } else { (TRANSPOSE, m.max(1)) };
        let (transpose_b, b_stride) =
            if is_b_transposed == 0 { (NO_TRANSPOSE, n.max(1)) } else { (TRANSPOSE, k.max(1)) };
        let alpha = f64::from_bits(alpha as u64) as f32;
        for batch_index in 0..batch {
            let matrix = |start, count: i64, elements: i64| {
                to_f32_pointer(start).wrapping_add((batch_index % count * elements) as _)
            };
            let (a, b) = (matrix(a, a_batch, rows * reduction_extent), matrix(b, b_batch, reduction_extent * columns));
            let c = matrix(c, batch, rows * columns);
            // SAFETY: the caller guarantees that the matrices have these sizes.
            unsafe {
                (self.0)(
                    ROW_MAJOR,
                    transpose_a,
                    transpose_b,
                    m,
                    n,
                    k,
                    alpha,
                    a,
                    a_stride,
                    b,
                    b_stride,
                    0.0,
                    c,
                    n.max(1),
                )
            };
        }
        Some(())
    }
}
