use tilery_ir::te::Reducer;
use tilery_ir::{DType, Trap};
use tilery_ops::*;

use crate::array::{Array, enumerate_indices, replace_axis};
use crate::{Case, run_random_cases};

fn generate_indices(
    case: &mut Case,
    shape: &[i64],
    extent: i64,
) -> (tilery_ir::te::Tensor, impl Fn(&[i64]) -> i64 + use<>) {
    let data = Array::from_fn(shape, |_| case.rng.i64(-extent..extent) as f64);
    let dtype = if case.rng.bool() { DType::I32 } else { DType::I64 };
    (case.add_input(dtype, shape, &data.elements), move |indices: &[i64]| {
        (data.get_element(indices) as i64).rem_euclid(extent)
    })
}

#[test]
fn gathers_match_reference() {
    run_random_cases(8, |case| {
        let (x, data) = case.add_random_input(&[3, 5, 2]);
        let (indices, index) = generate_indices(case, &[2, 7], 5);
        case.assert_matches(
            gather(&StrictAnalyzer, &x, &indices, 1),
            &Array::from_fn(&[3, 2, 7, 2], |output_indices| {
                data.get_element(&[output_indices[0], index(&output_indices[1..3]), output_indices[3]])
            }),
        );
        let (indices, index) = generate_indices(case, &[2, 7, 2], 5);
        case.assert_matches(
            gather_elements(&StrictAnalyzer, &x, &indices, -2),
            &Array::from_fn(&[2, 7, 2], |output_indices| {
                data.get_element(&replace_axis(output_indices, 1, index(output_indices)))
            }),
        );
        let (indices, index) = generate_indices(case, &[3, 4, 1], 5);
        let expected = Array::from_fn(&[3, 4, 2], |output_indices| {
            data.get_element(&replace_axis(output_indices, 1, index(&replace_axis(output_indices, 2, 0))))
        });
        case.assert_matches(gather_nd(&StrictAnalyzer, &x, &indices, 1), &expected);
    });
}

#[test]
fn scatter_overwrites_or_reduces_duplicate_indices() {
    run_random_cases(8, |case| {
        let ((x, data), (updates, new)) = (case.add_random_input(&[2, 3, 2]), case.add_random_input(&[2, 7, 2]));
        let after = |target: &dyn Fn(&[i64]) -> Vec<i64>, combine: fn(f64, f64) -> f64| {
            let mut result = data.clone();
            for output_indices in enumerate_indices(&new.shape) {
                let element = result.get_mut(&target(&output_indices)).unwrap();
                *element = combine(*element, new.get_element(&output_indices));
            }
            result
        };
        let (indices, index) = generate_indices(case, &[7], 3);
        let target = |output_indices: &[i64]| replace_axis(output_indices, 1, index(&output_indices[1..2]));
        case.assert_matches(scatter_assign(&StrictAnalyzer, &x, &indices, &updates, 1), &after(&target, |_, new| new));
        case.assert_matches(
            scatter_add(&StrictAnalyzer, &x, &indices, &updates, 1),
            &after(&target, |old, new| old + new),
        );
        let (indices, index) = generate_indices(case, &[2, 7, 2], 3);
        let expected = after(&|output_indices| replace_axis(output_indices, 1, index(output_indices)), f64::max);
        case.assert_matches(
            scatter_elements(&StrictAnalyzer, &x, &indices, &updates, 1, Some(Reducer::Max)),
            &expected,
        );
        let tuples = Array::from_fn(&[2, 7, 2], |_| case.rng.i64(0..2) as f64);
        let indices = case.add_input(DType::I64, &tuples.shape, &tuples.elements);
        let target = |output_indices: &[i64]| {
            vec![
                tuples.get_element(&replace_axis(output_indices, 2, 0)) as i64,
                tuples.get_element(&replace_axis(output_indices, 2, 1)) as i64,
                output_indices[2],
            ]
        };
        case.assert_matches(
            scatter_nd(&StrictAnalyzer, &x, &indices, &updates, Some(Reducer::Product)),
            &after(&target, |old, new| old * new),
        );
    });
}

#[test]
fn out_of_range_index_fails_runtime_check() {
    for index in [3.0, -4.0, 2_f64.powi(32), -2_f64.powi(63)] {
        let mut case = Case::new(0);
        let (x, updates, indices) =
            (case.add_random_input(&[3]).0, case.add_random_input(&[1]).0, case.add_input(DType::I64, &[1], &[index]));
        for result in
            [gather(&StrictAnalyzer, &x, &indices, 0), scatter_add(&StrictAnalyzer, &x, &indices, &updates, 0)]
        {
            assert!(matches!(case.evaluate_tensor(&result.unwrap()), Err(Trap::CheckFailure { .. })), "{index}");
        }
    }
}
