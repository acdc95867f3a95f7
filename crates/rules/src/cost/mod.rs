//! The cost model: every estimate and threshold by which the compiler selects among equally correct alternatives.
//!
//! Each constant states its derivation. One marked "empirical" was set by timing kernels and follows from no hardware
//! parameter. A quantity that does follow from one is a function of the target.

pub(crate) mod block_tile;
pub mod cpu;
mod extent;
pub mod gpu;
pub mod graph;
pub(crate) mod register_tile;
pub(crate) mod winograd;

pub use extent::{MEMORY_PLAN_DIMENSION, estimate_element_count, estimate_extent, estimate_gpu_extent};
pub(crate) use extent::{evaluate_at_estimate, get_min_extent};
use tilery_ir::{Expr, ExprKind};

/// The operations in a math function: a range reduction, a polynomial of degree 5 to 10, and special cases.
const MATH_FUNCTION_OPERATIONS: f64 = 20.0;

/// The most products that one accumulator adds in sequence. Float32 rounding errors grow about as the square root of
/// their number: `sqrt(2^15) * 2^-24` is 1e-5, a tenth of the error that a model may have.
pub(crate) const MAX_ACCUMULATION_LENGTH: i64 = 1 << 15;

/// A read with a larger stride, in elements, uses under a quarter of each cache line that it touches.
pub(crate) const MAX_DENSE_STRIDE: f64 = 4.0;

/// The number of arithmetic operations in `expr`. A dot product counts as its expansion into shifts.
pub fn count_operations(expr: &Expr) -> f64 {
    let mut count = 0.0;
    expr.expand_dots().walk(&mut |node| {
        count += match node.kind() {
            ExprKind::Const(_) | ExprKind::Load(..) | ExprKind::Index(_) | ExprKind::Cond(_) => 0.0,
            _ if tilery_ir::math::expand_function(node).is_some() => MATH_FUNCTION_OPERATIONS,
            _ => 1.0,
        }
    });
    count
}

/// The quotient of positive numbers, rounded up.
pub(crate) fn div_ceil(dividend: i64, divisor: i64) -> i64 {
    (dividend + divisor - 1) / divisor
}

/// The duration of two activities that overlap but for `serial_fraction` of the shorter one.
fn overlap_cycles(first: f64, second: f64, serial_fraction: f64) -> f64 {
    first.max(second) + serial_fraction * first.min(second)
}
