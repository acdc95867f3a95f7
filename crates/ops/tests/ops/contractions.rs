use std::f64::consts::TAU;

use tilery_ops::*;

use crate::array::{Array, enumerate_indices};
use crate::{Case, assert_rejected, run_random_cases};

fn sum_terms(count: i64, term: impl Fn(i64) -> f64) -> f64 {
    (0..count).map(term).sum()
}

#[test]
fn matmul_broadcasts_batch_axes_of_both_operands() {
    run_random_cases(4, |case| {
        let ((a, left), (b, right)) =
            (case.add_dynamic_input(&[2, 1, 3, 7], &[0, 2]), case.add_dynamic_input(&[4, 7, 5], &[0, 2]));
        let element = |indices: &[i64]| {
            sum_terms(7, |k| {
                left.get_element(&[indices[0], 0, indices[2], k]) * right.get_element(&[indices[1], k, indices[3]])
            })
        };
        case.assert_matches(matmul(&StrictAnalyzer, &a, &b), &Array::from_fn(&[2, 4, 3, 5], element));
        assert_rejected(matmul(&StrictAnalyzer, &b, &case.add_random_input(&[6, 2]).0), "cannot multiply");
    });
}

#[test]
fn matmul_drops_axis_of_vector_operand() {
    let mut case = Case::new(0);
    let ((v, vector), (m, matrix)) = (case.add_random_input(&[3]), case.add_random_input(&[2, 3, 3]));
    case.assert_matches(
        matmul(&StrictAnalyzer, &v, &m),
        &Array::from_fn(&[2, 3], |indices| {
            sum_terms(3, |k| vector.get_element(&[k]) * matrix.get_element(&[indices[0], k, indices[1]]))
        }),
    );
    case.assert_matches(
        matmul(&StrictAnalyzer, &m, &v),
        &Array::from_fn(&[2, 3], |indices| {
            sum_terms(3, |k| matrix.get_element(&[indices[0], indices[1], k]) * vector.get_element(&[k]))
        }),
    );
}

#[test]
fn gemm_handles_transposes_scales_and_zero_k() {
    for reduction_extent in [0, 7] {
        let mut case = Case::new(0);
        let ((a, left), (b, right), (c, addend)) = (
            case.add_random_input(&[reduction_extent, 3]),
            case.add_random_input(&[5, reduction_extent]),
            case.add_random_input(&[5]),
        );
        let element = |indices: &[i64]| {
            0.5 * sum_terms(reduction_extent, |k| {
                left.get_element(&[k, indices[0]]) * right.get_element(&[indices[1], k])
            }) - 2.0 * addend.get_element(&indices[1..])
        };
        let options = Gemm { transpose_a: true, transpose_b: true, alpha: 0.5, beta: -2.0 };
        case.assert_matches(gemm(&StrictAnalyzer, &a, &b, Some(&c), options), &Array::from_fn(&[3, 5], element));
    }
}

#[test]
fn packed_matmul_handles_partial_last_panel() {
    let mut case = Case::new(0);
    let ((a, left), (b, right)) = (case.add_random_input(&[3, 5]), case.add_random_input(&[5, 11]));
    let panels = pack_matmul_operand(&b, 4).unwrap();
    case.assert_matches(
        Ok(panels.clone()),
        &Array::from_fn(&[3, 5, 4], |indices| right.get(&[indices[1], indices[0] * 4 + indices[2]]).unwrap_or(0.0)),
    );
    let reference = Array::from_fn(&[3, 11], |indices| {
        sum_terms(5, |k| left.get_element(&[indices[0], k]) * right.get_element(&[k, indices[1]]))
    });
    case.assert_matches(matmul_packed(&StrictAnalyzer, &a, &panels, &11.into()), &reference);
    assert_rejected(matmul_packed(&StrictAnalyzer, &a, &panels, &13.into()), "not 3 panels of 4");
}

#[test]
fn mul_flattens_its_operands() {
    let mut case = Case::new(0);
    let ((a, left), (b, right), (t, transposed)) =
        (case.add_random_input(&[2, 3, 2, 3]), case.add_random_input(&[6, 5]), case.add_random_input(&[5, 3, 2]));
    let row = |indices: &[i64], k: i64| left.get_element(&[indices[0], indices[1], k / 3, k % 3]);
    case.assert_matches(
        mul(&StrictAnalyzer, &a, &b, 2, 1, false),
        &Array::from_fn(&[2, 3, 5], |indices| sum_terms(6, |k| row(indices, k) * right.get_element(&[k, indices[2]]))),
    );
    let expected = Array::from_fn(&[2, 3, 5], |indices| {
        sum_terms(6, |k| row(indices, k) * transposed.get_element(&[indices[2], k / 2, k % 2]))
    });
    case.assert_matches(mul(&StrictAnalyzer, &a, &t, 2, 1, true), &expected);
}

#[test]
fn einsum_matches_reference() {
    let mut case = Case::new(0);
    let ((a, first), (b, second), (c, third)) =
        (case.add_random_input(&[2, 3, 3]), case.add_random_input(&[1, 3, 5]), case.add_random_input(&[5]));
    let reference = |item: i64, i: i64| {
        enumerate_indices(&[3, 5])
            .iter()
            .map(|k| {
                first.get_element(&[item, i, k[0]]) * second.get_element(&[0, k[0], k[1]]) * third.get_element(&k[1..])
            })
            .sum()
    };
    let operands = [a.clone(), b, c];
    case.assert_matches(
        einsum(&StrictAnalyzer, "...ij, ...jk, k -> i...", &operands),
        &Array::from_fn(&[3, 2], |indices| reference(indices[1], indices[0])),
    );
    case.assert_matches(
        einsum(&StrictAnalyzer, "...ij,...jk,k", &operands),
        &Array::from_fn(&[2, 3], |indices| reference(indices[0], indices[1])),
    );
    case.assert_matches(
        einsum(&StrictAnalyzer, "bii", &operands[..1]),
        &Array::from_fn(&[2], |indices| sum_terms(3, |i| first.get_element(&[indices[0], i, i]))),
    );
    case.assert_matches(
        einsum(&StrictAnalyzer, "cbA", &operands[..1]),
        &Array::from_fn(&[3, 3, 2], |indices| first.get_element(&[indices[2], indices[1], indices[0]])),
    );
    assert_rejected(einsum(&StrictAnalyzer, "ij->i", &operands[..1]), "does not describe shape [2, 3, 3]");
    assert_rejected(einsum(&StrictAnalyzer, "bij->k", &operands[..1]), "come from an operand");
}

#[test]
fn dft_handles_short_prime_and_composite_lengths() {
    for length in [1, 6, 37, 66, 1089] {
        let mut case = Case::new(0);
        let (x, data) = case.add_random_input(&[length + 1, 1, 2]);
        let spectrum = Array::from_fn(&[length, 1, 2], |indices| {
            sum_terms(length, |j| {
                let (sine, cosine) = (-TAU * (j * indices[0]) as f64 / length as f64).sin_cos();
                let (real, imaginary) = (data.get_element(&[j, 0, 0]), data.get_element(&[j, 0, 1]));
                if indices[2] == 0 { real * cosine - imaginary * sine } else { real * sine + imaginary * cosine }
            })
        });
        case.assert_matches(dft(&StrictAnalyzer, &x, 0, &length.into(), DftOptions::default()), &spectrum);

        let (x, data) = case.add_random_input(&[length, 1]);
        let half = dft(&StrictAnalyzer, &x, 0, &length.into(), DftOptions { inverse: false, one_sided: true }).unwrap();
        assert_eq!(half.shape()[0], (length / 2 + 1).into());
        case.assert_matches(
            dft(&StrictAnalyzer, &half, 0, &length.into(), DftOptions { inverse: true, one_sided: true }),
            &data,
        );
    }
}
