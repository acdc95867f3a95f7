//! Fourier transforms, windows and mel filters.

use std::f64::consts::TAU;

use tilery_base::host::HostOp;
use tilery_graph::Result;
use tilery_ir::te::Tensor;
use tilery_ir::{DType, Expr, Index};
use tilery_ops::shape::{self, ensure_float, ensure_same_type, require_shape};
use tilery_ops::{self as ops, DftOptions, SizeAnalyzer, require};

use super::{Operator, define_op, to_values};
use crate::node::Node;

pub const OPERATORS: &[Operator] = &[
    define_op("DFT", 17, "axis inverse onesided", import_dft),
    define_op("STFT", 17, "onesided", import_stft),
    define_op("HannWindow", 17, "output_datatype periodic", |n| import_cosine_window(n, &[0.5, -0.5])),
    define_op("HammingWindow", 17, "alpha beta output_datatype periodic", |n| match n.opset {
        ..29 => import_cosine_window(n, &[25.0 / 46.0, -21.0 / 46.0]),
        _ => import_cosine_window(
            n,
            &[n.get_attribute_or("alpha", f64::from(0.54_f32))?, -n.get_attribute_or("beta", f64::from(0.46_f32))?],
        ),
    }),
    define_op("BlackmanWindow", 17, "output_datatype periodic", |n| import_cosine_window(n, &[0.42, -0.5, 0.08])),
    define_op("MelWeightMatrix", 17, "output_datatype", import_mel_weight_matrix),
];

fn import_dft(node: &Node) -> Result<Tensor> {
    let x = &node.fix_last_extent(0, "the number of complex components")?;
    let options = DftOptions {
        inverse: node.get_attribute_or("inverse", false)?,
        one_sided: node.get_attribute_or("onesided", false)?,
    };
    let axis = if node.opset < 20 {
        node.get_attribute_or("axis", 1)?
    } else {
        node.read_static_integer(2, "the axis")?.unwrap_or(-2)
    };
    let extent = &x.shape()[shape::normalize_axis(axis, x.rank())?];
    let length = match node.get_optional_input(1)? {
        Some(_) => node.read_count(1, "the length")?,
        None if options.inverse && options.one_sided => (extent - 1) * 2,
        None => extent.clone(),
    };
    compute_spectrum(node, x, axis, &length, options)
}

/// A length that tensor expressions cannot transform in O(n log n) goes to a host step.
fn compute_spectrum(node: &Node, x: &Tensor, axis: i64, length: &Index, options: DftOptions) -> Result<Tensor> {
    let transform_on_host = |rows: &Tensor| {
        let shape = shape::replace_axis(rows.shape(), 2, 2);
        let signal = Tensor::compute("complex", &shape, |indices| {
            let part = rows.at(shape::replace_axis(indices, 2, indices[2].clamp_max(&rows.shape()[2] - 1)));
            Expr::select(indices[2].less_than(&rows.shape()[2]), part.clone(), part.make_const(0.0))
        });
        let spectrum = Tensor::placeholder("spectrum", DType::F64, &shape);
        node.add_host_op(HostOp::Dft { inverse: options.inverse }, to_values([signal]), to_values([spectrum.clone()]));
        spectrum
    };
    let spectrum = match ops::has_small_factors(length) {
        true => ops::dft(node, x, axis, length, options)?,
        false => ops::dft_with_row_transform(node, x, axis, length, options, transform_on_host)?,
    };
    node.importer.spectra.borrow_mut().insert(spectrum.clone());
    Ok(spectrum)
}

fn import_stft(node: &Node) -> Result<Tensor> {
    let (given, window, step) =
        (node.get_input(0)?, node.get_optional_input(2)?, node.read_count(1, "the frame step")?);
    ensure_float(given)?;
    ensure_same_type([given].into_iter().chain(window))?;
    // PyTorch exports a real signal without its last axis.
    let signal = if given.rank() == 2 {
        ops::unsqueeze(given, &[2])?
    } else {
        node.fix_last_extent(0, "the number of complex components")?
    };
    let [batch, samples, parts] = shape::unpack_shape("the signal", &signal)?;
    let given_length = node.get_optional_input(3)?.map(|_| node.read_count(3, "the frame length")).transpose()?;
    let length = window.map(|window| window.count_elements()).or(given_length.clone()).unwrap_or(samples.clone());
    window
        .map(|window| require_shape(node, "the window", window, &[given_length.unwrap_or(length.clone())]))
        .transpose()?;
    require!(
        node,
        step.greater_than(0) & length.less_equal(&samples),
        "frames of {length}, every {step}, do not fit {samples} samples"
    );
    let count = node.simplify(&((samples - &length) / &step + 1));
    let frames = Tensor::compute("frames", &[batch, count, length.clone(), parts], |indices| {
        let sample = signal.at([&indices[0], &(&indices[1] * &step + &indices[2]), &indices[3]]);
        window.iter().fold(sample, |sample, window| sample * window.at([&indices[2]]))
    });
    compute_spectrum(
        node,
        &frames,
        2,
        &length,
        DftOptions { inverse: false, one_sided: node.get_attribute_or("onesided", true)? },
    )
}

fn index_to_f64(index: &Index) -> Expr {
    Expr::from(index).cast(DType::F64)
}

fn read_output_dtype(node: &Node) -> Result<DType> {
    Ok(node.get_dtype_attribute("output_datatype")?.unwrap_or(DType::F32))
}

/// A sum of cosines with these weights, the first of frequency zero.
fn import_cosine_window(node: &Node, weights: &[f64]) -> Result<Tensor> {
    let (size, dtype) = (node.read_count(0, "the size")?, read_output_dtype(node)?);
    let period = index_to_f64(&(&size - i64::from(!node.get_attribute_or("periodic", true)?)));
    Ok(Tensor::compute("window", &[size], |indices| {
        let term =
            |harmonic: usize| weights[harmonic] * (index_to_f64(&indices[0]) * (TAU * harmonic as f64) / &period).cos();
        (1..weights.len()).fold(period.make_const(weights[0]), |sum, harmonic| sum + term(harmonic)).cast(dtype)
    }))
}

fn import_mel_weight_matrix(node: &Node) -> Result<Tensor> {
    const BREAK_HERTZ: f64 = 700.0;
    let (bands, length, dtype) = (
        node.read_count(0, "the number of bands")?,
        node.read_count(1, "the transform's length")?,
        read_output_dtype(node)?,
    );
    let number = |index: usize, role: &str| node.read_scalar(index, role).map(|value| value.cast(DType::F64));
    let rate = number(2, "the sample rate")?;
    // The mel scale up to a constant factor, which cancels.
    let [low, high] =
        [number(3, "the lower edge")?, number(4, "the upper edge")?].map(|hertz| (hertz / BREAK_HERTZ).log1p());
    let edges = Tensor::compute("edges", &[&bands + 2], |indices| {
        let hertz =
            (index_to_f64(&indices[0]) * (high - &low) / index_to_f64(&(&bands + 2)) + low).expm1() * BREAK_HERTZ;
        (index_to_f64(&(&length + 1)) * hertz / rate).floor()
    });
    Ok(Tensor::compute("mel_weights", &[&length / 2 + 1, bands.clone()], |indices| {
        let (bin, [left, center, right]) =
            (index_to_f64(&indices[0]), [0, 1, 2].map(|step| edges.at([&indices[1] + step])));
        let slope = |foot: &Expr| ((&bin - foot) / (&center - foot)).max(0.0);
        let is_outside = bin.less_equal(&left) | bin.greater_equal(&right);
        let off_center = Expr::select(
            is_outside,
            bin.make_const(0.0),
            Expr::select(bin.less_than(&center), slope(&left), slope(&right)),
        );
        Expr::select(bin.equals(&center), bin.make_const(1.0), off_center).cast(dtype)
    }))
}
