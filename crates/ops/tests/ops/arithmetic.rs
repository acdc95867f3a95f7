use tilery_ir::te::Reducer;
use tilery_ir::{BinaryOp, DType, Expr};
use tilery_ops::*;

use crate::array::{Array, replace_axis};
use crate::{Case, assert_rejected, run_random_cases};

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

#[test]
fn activations_match_reference() {
    let mut case = Case::new(0);
    let x = case.add_input(DType::F32, &[5], &[-3.0, 0.25, 2.0, 7.0, NAN]);
    let expect = |elements: [f64; 5]| Array::new(&[5], &elements);
    case.assert_matches(relu(&x, 0.5), &expect([0.5, 0.5, 2.0, 7.0, NAN]));
    case.assert_matches(relu6(&x, -1.0), &expect([-1.0, 0.25, 2.0, 6.0, NAN]));
    case.assert_matches(leaky_relu(&x, 0.1), &expect([-0.3, 0.25, 2.0, 7.0, NAN]));
    case.assert_matches(dropout(&x, 0.75, Dropout::DowngradeInInference), &expect([-0.75, 0.0625, 0.5, 1.75, NAN]));
    case.assert_matches(dropout(&x, 0.75, Dropout::UpscaleInTraining), &expect([-3.0, 0.25, 2.0, 7.0, NAN]));

    let ((x, data), (slopes, slope)) = (case.add_random_input(&[2, 3, 5]), case.add_random_input(&[3]));
    let leaky = |indices: &[i64]| {
        if data.get_element(indices) < 0.0 {
            data.get_element(indices) * slope.get_element(&indices[1..2])
        } else {
            data.get_element(indices)
        }
    };
    case.assert_matches(prelu(&StrictAnalyzer, &x, &slopes, -2), &Array::from_fn(&data.shape, leaky));
    assert_rejected(prelu(&StrictAnalyzer, &x, &slopes, 0), "slopes must have shape [2]");
}

#[test]
fn operands_broadcast() {
    let mut case = Case::new(0);
    let ((a, left), (b, right)) = (case.add_random_input(&[3, 1, 5]), case.add_random_input(&[7, 1]));
    let condition = case.add_input(DType::Bool, &[5], &[1.0, 0.0, 0.0, 1.0, 0.0]);
    let (left, right) = (
        |indices: &[i64]| left.get_element(&[indices[0], 0, indices[2]]),
        |indices: &[i64]| right.get_element(&[indices[1], 0]),
    );
    case.assert_matches(
        binary(&StrictAnalyzer, BinaryOp::Sub, &a, &b),
        &Array::from_fn(&[3, 7, 5], |indices| left(indices) - right(indices)),
    );
    let chosen = Array::from_fn(&[3, 7, 5], |indices| if indices[2] % 3 == 0 { left(indices) } else { right(indices) });
    case.assert_matches(select(&StrictAnalyzer, &condition, &a, &b), &chosen);
    assert_rejected(
        binary(&StrictAnalyzer, BinaryOp::Add, &a, &case.add_random_input(&[4]).0),
        "[3, 1, 5] and [4] do not broadcast",
    );
    assert_rejected(binary(&StrictAnalyzer, BinaryOp::Add, &a, &condition), "float32 and bool");
}

#[test]
fn functions_are_accurate_over_their_range() {
    type FunctionPair = (fn(Expr) -> Expr, fn(f64) -> f64);
    let functions: [FunctionPair; 9] = [
        (math::tan, f64::tan),
        (math::asin, f64::asin),
        (math::acos, f64::acos),
        (math::sinh, f64::sinh),
        (math::cosh, f64::cosh),
        (math::asinh, f64::asinh),
        (math::acosh, f64::acosh),
        (math::atanh, f64::atanh),
        (math::softplus, |x| if x > 100.0 { x } else { x.exp().ln_1p() }),
    ];
    let sizes = [0.0, 1e-20, 1e-4, 0.3, 0.999, 1.0, 1.001, 2.5, 39.0, 41.0, 80.0, 1e8, 1e30, f32::INFINITY, f32::NAN];
    for (index, (build_expr, reference)) in functions.into_iter().enumerate() {
        for x in sizes.into_iter().flat_map(|size| [size, -size]).map(f64::from) {
            let actual = build_expr(Expr::number(DType::F32, x)).as_const().unwrap().to_f64();
            let expected = f64::from(reference(x) as f32);
            let agrees = actual == expected
                || (actual - expected).abs() < 1e-6 * expected.abs()
                || (actual.is_nan() && expected.is_nan());
            assert!(agrees, "function {index} gives {actual} at {x}, not {expected}");
        }
    }
}

#[test]
fn integer_powers_are_exact() {
    let integer = |value: i64| Expr::from(tilery_ir::Index::from(value));
    for (base, exponent, expected) in
        [(3, 39, 3_i64.pow(39)), (-2, 5, -32), (0, 0, 1), (0, 64, 0), (-1, 1001, -1), (-1, -3, -1), (2, -1, 0)]
    {
        assert_eq!(math::power(&integer(base), &integer(exponent)), integer(expected), "{base} to the {exponent}");
    }
}

#[test]
fn reductions_and_scans_match_reference_on_any_axis() {
    run_random_cases(20, |case| {
        let (shape, axis) = (case.generate_integers(3, 1..=5), case.rng.usize(..3));
        let ((x, data), signed_axis) = (case.add_dynamic_input(&shape, &[(axis + 1) % 3]), axis as i64 - 3);
        let reduced = |function: &dyn Fn(Vec<f64>) -> f64| {
            Array::from_fn(&replace_axis(&shape, axis, 1), |indices| function(data.get_axis_slice(indices, axis)))
        };
        let total_exp = |lane: Vec<f64>| lane.iter().map(|x| x.exp()).sum::<f64>();
        case.assert_matches(
            reduce(&x, Reducer::Product, &[signed_axis], true),
            &reduced(&|lane| lane.iter().product()),
        );
        case.assert_matches(
            mean(&x, &[signed_axis], true),
            &reduced(&|lane| lane.iter().sum::<f64>() / lane.len() as f64),
        );
        case.assert_matches(log_sum_exp(&x, &[signed_axis], true), &reduced(&|lane| total_exp(lane).ln()));
        let argmin = |lane: Vec<f64>| (0..lane.len()).min_by(|&a, &b| lane[a].total_cmp(&lane[b])).unwrap() as f64;
        case.assert_matches(
            arg_extreme(&StrictAnalyzer, &x, Extremum::Min, signed_axis, true, false),
            &reduced(&argmin),
        );

        let probabilities = Array::from_fn(&shape, |indices| {
            data.get_element(indices).exp() / total_exp(data.get_axis_slice(indices, axis))
        });
        case.assert_matches(softmax(&x, &[signed_axis]), &probabilities);
        case.assert_matches(log_softmax(&x, &[signed_axis]), &probabilities.map(f64::ln));

        let (exclusive, backwards) = (case.rng.bool(), case.rng.bool());
        let counts = |other: i64, own: i64| if other == own { !exclusive } else { (other > own) == backwards };
        let sum = |indices: &[i64]| {
            (0..shape[axis])
                .filter(|&i| counts(i, indices[axis]))
                .map(|i| data.get_element(&replace_axis(indices, axis, i)))
                .sum()
        };
        case.assert_matches(
            cumulative(&x, Reducer::Sum, signed_axis, exclusive, backwards),
            &Array::from_fn(&shape, sum),
        );
    });
}

#[test]
fn softmax_handles_large_and_masked_rows() {
    let mut case = Case::new(0);
    let x = case.add_input(DType::F32, &[2, 2], &[1000.0, 1000.0, -INFINITY, -INFINITY]);
    case.assert_matches(softmax(&x, &[1]), &Array::new(&[2, 2], &[0.5, 0.5, NAN, NAN]));
    case.assert_matches(masked_softmax(&x, &[1]), &Array::new(&[2, 2], &[0.5, 0.5, 0.0, 0.0]));
    case.assert_matches(log_sum_exp(&x, &[1], false), &Array::new(&[2], &[1000.0 + 2_f64.ln(), -INFINITY]));
}

#[test]
fn half_floats_accumulate_in_float32() {
    let mut case = Case::new(0);
    let ones = case.add_input(DType::F16, &[3000], &[1.0; 3000]);
    case.assert_matches(reduce(&ones, Reducer::Sum, &[0], false), &Array::new(&[], &[3000.0]));
    case.assert_matches(matmul(&StrictAnalyzer, &ones, &ones), &Array::new(&[], &[3000.0]));
}

#[test]
fn normalization_is_accurate_for_large_mean() {
    let mut case = Case::new(0);
    let x = case.add_input(DType::F32, &[4], &[9999.0, 10001.0, 9999.0, 10001.0]);
    case.assert_matches(standardize(&x, &[0], 0.0), &Array::new(&[4], &[-1.0, 1.0, -1.0, 1.0]));
    let x = case.add_input(DType::F32, &[2], &[1.0, -7.0]);
    case.assert_matches(rms_norm(&x, &[0], 0.0), &Array::new(&[2], &[0.2, -1.4]));
}

#[test]
fn batch_norm_supports_nchw_and_blocked_layouts() {
    let mut case = Case::new(0);
    let (x, data) = case.add_random_input(&[2, 6, 3, 5]);
    let [(scale, s), (bias, b), (mean, m), (variance, v)] = [(); 4].map(|()| case.add_random_input(&[6]));
    let expected = Array::from_fn(&data.shape, |indices| {
        let channel = &indices[1..2];
        (data.get_element(indices) - m.get_element(channel)) / (v.get_element(channel) + 2.5).sqrt()
            * s.get_element(channel)
            + b.get_element(channel)
    });
    let normalize = |x: &_| batch_norm(&StrictAnalyzer, x, [&scale, &bias, &mean, &variance], 2.5);
    case.assert_matches(normalize(&x), &expected);
    let blocked = data.to_blocked(3);
    let x = case.add_input(DType::F32, &blocked.shape, &blocked.elements);
    case.assert_matches(apply_in_layout(&x, "NCHW3c", normalize), &expected.to_blocked(3));
}

#[test]
fn local_response_norm_includes_extra_following_channel_for_even_size() {
    let mut case = Case::new(0);
    let (x, data) = case.add_random_input(&[1, 5, 3]);
    let sum_squares = |indices: &[i64]| {
        (-1..=2).filter_map(|step| data.get(&replace_axis(indices, 1, indices[1] + step))).map(|x| x * x).sum::<f64>()
    };
    let expected = Array::from_fn(&data.shape, |indices| {
        data.get_element(indices) / (2.0 + 0.5 * sum_squares(indices) / 4.0).powf(0.75)
    });
    case.assert_matches(local_response_norm(&x, 4, 0.5, 0.75, 2.0), &expected);
}

#[test]
fn quantization_rounds_to_even_and_saturates() {
    let mut case = Case::new(0);
    let x = case.add_input(DType::F32, &[5], &[1.0, 3.0, -1000.0, 1000.0, -5.0]);
    let quantization = Quantization {
        scale: case.add_input(DType::F32, &[], &[2.0]),
        zero_point: case.add_input(DType::I8, &[], &[-1.0]),
    };
    let integers = quantization.quantize(&StrictAnalyzer, &x).unwrap();
    case.assert_matches(Ok(integers.clone()), &Array::new(&[5], &[-1.0, 1.0, -128.0, 127.0, -3.0]));
    case.assert_matches(
        quantization.dequantize(&StrictAnalyzer, &integers),
        &Array::new(&[5], &[0.0, 4.0, -254.0, 256.0, -4.0]),
    );

    let covering = compute_dynamic_quantization(&case.add_input(DType::F32, &[2], &[-102.0, 408.0])).unwrap();
    case.assert_matches(Ok(covering.scale), &Array::new(&[], &[2.0]));
    case.assert_matches(Ok(covering.zero_point), &Array::new(&[], &[51.0]));
}
