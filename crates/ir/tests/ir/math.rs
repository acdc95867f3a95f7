//! The expansions of math functions, compared with the reference operations.

use std::f64::consts::FRAC_PI_2;

use fastrand::Rng;
use tilery_ir::te::{Tensor, evaluate_f64};
use tilery_ir::{DType, Expr, Scalar, UnaryOp, math};

const FORMATS: [DType; 2] = [DType::F32, DType::F64];

fn expand_recursively(expr: &Expr) -> Expr {
    expr.rewrite(&mut |node| math::expand_function(&node).map_or(node, |expansion| expand_recursively(&expansion)))
}

fn evaluate_elementwise(dtype: DType, xs: &[f64], ys: &[f64], op: impl Fn(&Expr, &Expr) -> Expr) -> Vec<f64> {
    let shape = [xs.len().into()];
    let [x, y] = ["x", "y"].map(|name| Tensor::placeholder(name, dtype, &shape));
    let result = Tensor::compute("result", &shape, |indices| op(&x.at(indices), &y.at(indices)));
    evaluate_f64(&result, &[(&x, xs), (&y, ys)], &[]).unwrap()
}

/// The distance between `a` and `b` in ulp. A mismatched NaN, infinity or sign gives `u64::MAX`.
fn compute_ulp_distance(dtype: DType, a: f64, b: f64) -> u64 {
    match (a.is_nan(), b.is_nan()) {
        (true, true) => 0,
        (false, false) if a.is_sign_negative() == b.is_sign_negative() && a.is_finite() == b.is_finite() => {
            Scalar::from_f64(dtype, a).bits().abs_diff(Scalar::from_f64(dtype, b).bits())
        }
        _ => u64::MAX,
    }
}

fn assert_within_ulps(limit: u64, name: &str, dtype: DType, xs: &[f64], ys: &[f64], op: impl Fn(&Expr, &Expr) -> Expr) {
    let (expected, actual) = (
        evaluate_elementwise(dtype, xs, ys, &op),
        evaluate_elementwise(dtype, xs, ys, |x, y| expand_recursively(&op(x, y))),
    );
    let (error, index) =
        (0..xs.len()).map(|index| (compute_ulp_distance(dtype, expected[index], actual[index]), index)).max().unwrap();
    println!("{name} {dtype}: {error} ulp");
    assert!(
        error <= limit,
        "{dtype} {name} of {:e}, {:e} is {:e}, not {:e}",
        xs[index],
        ys[index],
        actual[index],
        expected[index]
    );
}

fn get_edge_cases() -> Vec<f64> {
    let extremes = [f64::MAX, f64::MIN_POSITIVE, 5e-324, f32::MAX.into(), f32::MIN_POSITIVE.into(), 1e-45];
    let ordinary = [0.0, 0.5, 1.0, 2.0, 3.0, 88.7, 88.8, 103.0, 709.7, 709.8, 745.0, 1e4, f64::INFINITY, f64::NAN];
    extremes.into_iter().chain(ordinary).flat_map(|x| [x, -x]).collect()
}

fn generate_samples(dtype: DType, seed: u64) -> Vec<f64> {
    let mut rng = Rng::with_seed(seed);
    let draw = |case: usize| match case % 6 {
        0 => Scalar::from_bits(dtype, rng.u64(..)).to_f64(),
        1 => (rng.f64() - 0.5) * 2f64.powi(rng.i32(-30..44)),
        2 => (rng.f64() - 0.5) * 2f64.powi(rng.i32(0..12)),
        3 => f64::from(rng.i32(..) >> rng.u32(..32)) * FRAC_PI_2,
        4 => 1.0 + (rng.f64() - 0.5) * 2f64.powi(rng.i32(-30..1)),
        _ => (rng.f64() - 0.5) * 8.0,
    };
    (0..crate::get_case_count(12_000)).map(draw).filter(|x| !x.is_nan()).chain(get_edge_cases()).collect()
}

#[test]
fn unary_functions_meet_ulp_bounds() {
    use UnaryOp::*;
    let limits =
        [(Exp, 2), (Expm1, 2), (Log, 1), (Log1p, 2), (Tanh, 4), (Sigmoid, 4), (Erf, 5), (Sin, 2), (Cos, 2), (Atan, 2)];
    for dtype in FORMATS {
        let xs = generate_samples(dtype, 1);
        for (op, limit) in limits {
            assert_within_ulps(limit, &format!("{op:?}"), dtype, &xs, &xs, |x, _| x.apply_unary(op));
        }
    }
}

#[test]
fn pow_and_fmod_meet_ulp_bounds() {
    for dtype in FORMATS {
        let (mut xs, mut ys, mut rng) = (generate_samples(dtype, 2), generate_samples(dtype, 3), Rng::with_seed(4));
        rng.shuffle(&mut ys);
        for x in get_edge_cases() {
            ys.extend(get_edge_cases());
            xs.resize(ys.len(), x);
        }
        for x in generate_samples(dtype, 5) {
            // Results over the whole range, where an error of the logarithm is amplified most.
            let y = (rng.f64() - 0.5) * if dtype == DType::F32 { 200.0 } else { 1480.0 } / x.abs().ln();
            xs.push(x);
            ys.push(if x < 0.0 { y.round() } else { y });
        }
        assert_within_ulps(2, "pow", dtype, &xs, &ys, |x, y| x.pow(y));
        assert_within_ulps(0, "fmod", dtype, &xs, &ys, |x, y| x % y);
    }
}

#[test]
fn constant_exponents_match_general_pow() {
    for dtype in FORMATS {
        let xs = generate_samples(dtype, 6);
        for exponent in [0.0, 0.25, 0.5, 0.75, 1.5, -0.25, -0.5, -0.75, -1.0, -2.0, 3.0, 4.0, 7.0, -5.0, 2.4] {
            assert_within_ulps(4, &format!("pow {exponent}"), dtype, &xs, &xs, |x, _| x.pow(exponent));
        }
    }
}

#[test]
fn saturating_functions_reach_but_never_exceed_one() {
    let xs: Vec<f64> = (0..20_000).map(|step| f64::from(step) / 1000.0).chain([1e4]).collect();
    for op in [UnaryOp::Erf, UnaryOp::Tanh, UnaryOp::Sigmoid] {
        let values = evaluate_elementwise(DType::F32, &xs, &xs, |x, _| expand_recursively(&x.apply_unary(op)));
        assert!(values.iter().all(|value| *value <= 1.0) && values.last() == Some(&1.0), "{op:?}");
    }
}

#[test]
fn float16_is_computed_in_float32() {
    let xs = generate_samples(DType::F16, 7);
    assert_within_ulps(1, "exp", DType::F16, &xs, &xs, |x, _| x.exp());
}

#[test]
fn argument_reduction_is_exact_near_multiple_of_half_pi() {
    let xs = [6381956970095103.0 * 2f64.powi(797)];
    assert_eq!(
        evaluate_elementwise(DType::F64, &xs, &xs, |x, _| expand_recursively(&x.cos())),
        [-4.687165924254628e-19]
    );
}
