//! The discrete Fourier transform. The last axis of a signal holds its real part, then perhaps its imaginary part.

use std::f64::consts::TAU;

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{DType, Expr, Index};

use crate::pad::pad_to_shape;
use crate::shape::{self, ensure_float, replace_axis};
use crate::{Result, SizeAnalyzer, cast, ensure, move_axis, require, reshape};

/// A transform up to this length is one matmul. A longer one splits off a radix no larger than this.
const MAX_RADIX: i64 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DftOptions {
    pub inverse: bool,
    /// The signal is real, and its spectrum is only the first half, which determines the rest.
    pub one_sided: bool,
}

/// The transform along `axis` of `x`, truncated or zero-padded to `length`. It is computed in float64.
pub fn dft(sizes: &dyn SizeAnalyzer, x: &Tensor, axis: i64, length: &Index, options: DftOptions) -> Result<Tensor> {
    dft_with_row_transform(sizes, x, axis, length, options, |rows| {
        transform_rows(rows, if options.inverse { 1.0 } else { -1.0 })
    })
}

/// Whether [`dft`] takes O(n log n) time at this length: it is static, and has no prime factor above the radix limit.
pub fn has_small_factors(length: &Index) -> bool {
    let remove_factor = |mut rest: i64, factor: i64| {
        while rest > 1 && rest % factor == 0 {
            rest /= factor;
        }
        rest
    };
    length.as_const().is_some_and(|length| (2..=MAX_RADIX).fold(length, remove_factor) == 1)
}

/// As [`dft`]. `transform_rows` maps float64 `[rows, length, 1 or 2]` to its unnormalized transform `[rows, length, 2]`.
pub fn dft_with_row_transform(
    sizes: &dyn SizeAnalyzer,
    x: &Tensor,
    axis: i64,
    length: &Index,
    options: DftOptions,
    transform_rows: impl FnOnce(&Tensor) -> Tensor,
) -> Result<Tensor> {
    ensure_float(x)?;
    let (axis, last) = (shape::normalize_axis(axis, x.rank())?, x.rank() - 1);
    let parts = &x.shape()[last];
    let has_parts = axis < last && (parts.is_const(1) || parts.is_const(2));
    ensure!(has_parts, "shape {:?} must end, after axis {axis}, in 1 or 2 parts of a complex number", x.shape());
    require!(sizes, length.greater_than(0), "the length of a transform must be positive, but is {length}");

    let moved = move_axis(&cast(x, DType::F64), axis as i64, -2)?;
    let batch = &moved.shape()[..last - 1];
    let rows = reshape(sizes, &moved, &[batch.iter().product(), x.shape()[axis].clone(), parts.clone()])?;
    let (half, is_half) = (length / 2 + 1, options.inverse && options.one_sided);
    let input_shape = replace_axis(rows.shape(), 1, if is_half { &half } else { length });
    let mut signal = pad_to_shape(sizes, &rows, [Index::ZERO; 3].iter(), &input_shape, Expr::number(DType::F64, 0.0));
    if is_half {
        signal = Tensor::compute("whole_spectrum", &replace_axis(&input_shape, 1, length), |indices| {
            let value = signal.at(replace_axis(indices, 1, indices[1].clamp_max(length - &indices[1])));
            Expr::select(indices[1].greater_equal(&half) & indices[2].equals(1), -&value, value)
        });
    }
    let spectrum = transform_rows(&signal);
    let output_extents = [
        if options.one_sided && !options.inverse { half } else { length.clone() },
        Index::from(if is_half { 1 } else { 2 }),
    ];
    let divisor = Expr::from(if options.inverse { length } else { &Index::ONE }).cast(DType::F64);
    let result = Tensor::compute("dft", &[batch, &output_extents].concat(), |indices| {
        let (batch_indices, inner_indices) = indices.split_at(batch.len());
        let value =
            (spectrum.at([&[Index::flatten(batch_indices, batch)], inner_indices].concat()) / divisor).cast(x.dtype());
        // The first and the middle bin of a real signal's transform are real, whatever the rounding errors.
        let is_real_bin = parts.equals(1) & (inner_indices[0].equals(0) | (&inner_indices[0] * 2).equals(length));
        Expr::select(is_real_bin & inner_indices[1].equals(1), value.make_const(0.0), value)
    });
    move_axis(&result, -2, axis as i64)
}

/// What part `from` of a number adds to part `to` when it turns by `steps` of a circle of `length`.
fn build_twiddle_factors(length: &Index, sign: f64) -> impl Fn(Index, &Index, &Index) -> Expr {
    let table = Tensor::compute("roots_of_unity", &[length.clone(), 2.into(), 2.into()], |indices| {
        let angle = Expr::from(&indices[0]).cast(DType::F64) * (sign * TAU) / Expr::from(length).cast(DType::F64);
        Expr::select(
            indices[1].equals(&indices[2]),
            angle.cos(),
            Expr::from(&indices[1] - &indices[2]).cast(DType::F64) * angle.sin(),
        )
    });
    move |steps, to, from| table.at([&(steps % length), to, from])
}

/// Transforms each row of `[rows, length, parts]`, by Cooley-Tukey recursion if the length is static.
fn transform_rows(x: &Tensor, sign: f64) -> Tensor {
    let (rows, length, parts) = (&x.shape()[0], &x.shape()[1], &x.shape()[2]);
    let twiddle = build_twiddle_factors(length, sign);
    let shape = [rows.clone(), length.clone(), 2.into()];
    let long = length.as_const().filter(|length| *length > MAX_RADIX);
    let Some(radix) = long.and_then(|length| (2..=MAX_RADIX).rev().find(|radix| length % radix == 0)) else {
        return Tensor::reduce("dft", &shape, Reducer::Sum, &x.shape()[1..], |indices, k| {
            x.at([&indices[0], &k[0], &k[1]]) * twiddle(&indices[1] * &k[0], &indices[2], &k[1])
        });
    };
    let rest = length / radix;
    let strided = Tensor::compute("strided", &[rows * &rest, radix.into(), parts.clone()], |indices| {
        x.at([&indices[0] / &rest, &indices[1] * &rest + &indices[0] % &rest, indices[2].clone()])
    });
    let first = transform_rows(&strided, sign);
    let twiddled = Tensor::compute("twiddled", &[rows * radix, rest.clone(), 2.into()], |indices| {
        let (row, frequency) = (&indices[0] / radix * &rest + &indices[1], &indices[0] % radix);
        let term =
            |part: Index| first.at([&row, &frequency, &part]) * twiddle(&indices[1] * &frequency, &indices[2], &part);
        term(Index::ZERO) + term(Index::ONE)
    });
    let second = transform_rows(&twiddled, sign);
    Tensor::compute("in_order", &shape, |indices| {
        second.at([&indices[0] * radix + &indices[1] % radix, &indices[1] / radix, indices[2].clone()])
    })
}
