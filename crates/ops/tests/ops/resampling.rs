use tilery_ir::DType;
use tilery_ops::*;

use crate::array::Array;
use crate::{Case, run_random_cases};

fn build_options(interpolation: Interpolation, coordinates: CoordinateTransform) -> Resize {
    Resize { interpolation, coordinates, antialias: false, exclude_outside: false }
}

#[test]
fn nearest_and_linear_resize_match_reference() {
    run_random_cases(40, |case| {
        let (from, to) = (case.rng.i64(1..=6), case.rng.i64(2..=12));
        let ((x, data), axes) = (case.add_random_input(&[2, from]), [AxisScale::to_extent(1, to)]);
        let element =
            |indices: &[i64], source_index: i64| data.get_element(&[indices[0], source_index.clamp(0, from - 1)]);
        let expect = |element: &dyn Fn(&[i64]) -> f64| Array::from_fn(&[2, to], element);
        let resized =
            |interpolation, coordinates| resize(&StrictAnalyzer, &x, &axes, build_options(interpolation, coordinates));
        case.assert_matches(
            resized(Interpolation::Nearest(Rounding::Floor), CoordinateTransform::Asymmetric),
            &expect(&|indices| element(indices, indices[1] * from / to)),
        );
        let centered = expect(&|indices| element(indices, (2 * indices[1] + 1) * from / (2 * to)));
        case.assert_matches(
            resized(Interpolation::Nearest(Rounding::HalfUp), CoordinateTransform::HalfPixel),
            &centered,
        );

        let blend = |indices: &[i64], source: f64| {
            let (left, share) = (source.floor() as i64, source - source.floor());
            element(indices, left) * (1.0 - share) + element(indices, left + 1) * share
        };
        let centered = expect(&|indices| blend(indices, (indices[1] as f64 + 0.5) * from as f64 / to as f64 - 0.5));
        case.assert_matches(resized(Interpolation::Linear, CoordinateTransform::HalfPixel), &centered);
        let aligned = expect(&|indices| blend(indices, (indices[1] * (from - 1)) as f64 / (to - 1) as f64));
        case.assert_matches(resized(Interpolation::Linear, CoordinateTransform::AlignCorners), &aligned);
    });
}

#[test]
fn antialiasing_widens_the_filter() {
    let mut case = Case::new(0);
    let (x, data) = case.add_random_input(&[11]);
    let expected = Array::from_fn(&[3], |indices| {
        let weight =
            |pixel: usize| (1.0 - ((pixel as f64 + 0.5) * 3.0 / 11.0 - (indices[0] as f64 + 0.5)).abs()).max(0.0);
        data.elements.iter().enumerate().map(|(pixel, x)| x * weight(pixel)).sum::<f64>()
            / (0..11).map(weight).sum::<f64>()
    });
    let options = Resize {
        antialias: true,
        exclude_outside: true,
        ..build_options(Interpolation::Linear, CoordinateTransform::HalfPixel)
    };
    case.assert_matches(resize(&StrictAnalyzer, &x, &[AxisScale::to_extent(0, 3)], options), &expected);
}

#[test]
fn cubic_filter_reproduces_parabola() {
    let mut case = Case::new(0);
    let x = case.add_input(DType::F32, &[6], &[0.0, 1.0, 4.0, 9.0, 16.0, 25.0]);
    let resized = resize(
        &StrictAnalyzer,
        &x,
        &[AxisScale::to_extent(0, 18)],
        build_options(Interpolation::Cubic(-0.5), CoordinateTransform::Asymmetric),
    );
    let inner = slice(&StrictAnalyzer, &resized.unwrap(), &[Slice::new(0, 3, 12)], &[]);
    case.assert_matches(inner, &Array::from_fn(&[9], |indices| ((indices[0] + 3) as f64 / 3.0).powi(2)));
}

#[test]
fn grid_sample_applies_border_modes() {
    let mut case = Case::new(0);
    let x = case.add_input(DType::F32, &[1, 1, 3], &[10.0, 20.0, 40.0]);
    let grid = case.add_input(DType::F32, &[1, 4, 1], &[0.25, -1.5, 2.0, 9.0]);
    for (border, expected) in [
        (Border::Zeros, [25.0, 5.0, 0.0, 0.0]),
        (Border::Edge, [25.0, 10.0, 40.0, 40.0]),
        (Border::Reflection, [25.0, 15.0, 20.0, 40.0]),
    ] {
        case.assert_matches(
            grid_sample(&StrictAnalyzer, &x, &grid, Sampler { border, ..Sampler::LINEAR }),
            &Array::new(&[1, 1, 4], &expected),
        );
    }
}
