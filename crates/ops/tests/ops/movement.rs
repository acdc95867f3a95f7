use tilery_ir::{DType, Expr, Index};
use tilery_ops::*;

use crate::array::{Array, replace_axis};
use crate::{Case, assert_rejected, run_random_cases, to_indices};

#[test]
fn reshape_preserves_element_order() {
    run_random_cases(60, |case| {
        let factors = case.generate_integers(5, 1..=3);
        let mut regrouped = || {
            let mut shape = vec![1; case.rng.usize(1..=4)];
            let rank = shape.len();
            factors.iter().for_each(|factor| shape[case.rng.usize(..rank)] *= factor);
            shape
        };
        let (from, to) = (regrouped(), regrouped());
        let (x, data) = case.add_random_input(&from);
        case.assert_matches(reshape(&StrictAnalyzer, &x, &to_indices(&to)), &Array::new(&to, &data.elements));
    });
    run_random_cases(8, |case| {
        let (x, data) = case.add_dynamic_input(&[3, 5, 4], &[0, 1]);
        let shape = [&x.shape()[1] * 2, Index::ONE, &x.shape()[0] * 2];
        case.assert_matches(reshape(&StrictAnalyzer, &x, &shape), &Array::new(&[10, 1, 6], &data.elements));
        case.assert_matches(flatten(&x, 2), &Array::new(&[15, 4], &data.elements));
        case.assert_matches(
            squeeze(&StrictAnalyzer, &unsqueeze(&x, &[-1, 0, 2]).unwrap(), &[2]),
            &Array::new(&[1, 3, 5, 4, 1], &data.elements),
        );
    });
    assert_rejected(
        reshape(&StrictAnalyzer, &Case::new(0).add_random_input(&[3, 5]).0, &to_indices(&[4, 4])),
        "cannot reshape [3, 5] to [4, 4]",
    );
}

#[test]
fn axes_are_permuted_reversed_and_repeated() {
    run_random_cases(4, |case| {
        let (x, data) = case.add_dynamic_input(&[2, 3, 5], &[0, 1, 2]);
        case.assert_matches(
            transpose(&x, &[2, 0, -2]),
            &Array::from_fn(&[5, 2, 3], |output_indices| {
                data.get_element(&[output_indices[1], output_indices[2], output_indices[0]])
            }),
        );
        case.assert_matches(move_axis(&x, 1, -1), &data.to_channels_last());
        case.assert_matches(
            reverse(&x, &[0, -1]),
            &Array::from_fn(&data.shape, |output_indices| {
                data.get_element(&[1 - output_indices[0], output_indices[1], 4 - output_indices[2]])
            }),
        );
        case.assert_matches(
            tile(&StrictAnalyzer, &x, &to_indices(&[1, 3, 2])),
            &Array::from_fn(&[2, 9, 10], |output_indices| {
                data.get_element(&[output_indices[0], output_indices[1] % 3, output_indices[2] % 5])
            }),
        );
        assert_rejected(transpose(&x, &[0, 1, 1]), "axis 1 appears twice");
    });
}

#[test]
fn split_undoes_concat() {
    run_random_cases(20, |case| {
        let (axis, lengths) = (case.rng.usize(..2), case.generate_integers(5, 0..=3));
        let (parts, data): (Vec<_>, Vec<_>) =
            lengths.iter().map(|&length| case.add_dynamic_input(&replace_axis(&[3, 2], axis, length), &[axis])).unzip();
        let joined = concat(&StrictAnalyzer, &parts, axis as i64).unwrap();
        let element = |indices: &[i64]| {
            data.iter().flat_map(|part| part.get_axis_slice(indices, axis)).nth(indices[axis] as usize).unwrap()
        };
        case.assert_matches(
            Ok(joined.clone()),
            &Array::from_fn(&replace_axis(&[3, 2], axis, lengths.iter().sum()), element),
        );
        let extents: Vec<Index> = parts.iter().map(|part| part.shape()[axis].clone()).collect();
        for (part, data) in split(&StrictAnalyzer, &joined, &extents, axis as i64).unwrap().into_iter().zip(&data) {
            case.assert_matches(Ok(part), data);
        }
    });
}

/// The indices that Python's `start:end:step` selects.
fn compute_python_slice(extent: i64, start: i64, end: i64, step: i64) -> Vec<i64> {
    let [start, end] = [start, end].map(|bound| if bound < 0 { bound + extent } else { bound });
    let mut indices: Vec<i64> = (0..extent).collect();
    indices.retain(|&i| if step > 0 { start <= i && i < end } else { end < i && i <= start });
    if step < 0 {
        indices.reverse();
    }
    indices.into_iter().step_by(step.unsigned_abs() as usize).collect()
}

#[test]
fn slice_matches_python() {
    run_random_cases(400, |case| {
        let extent = case.rng.i64(0..=6);
        let mut bound = || [case.rng.i64(-8..=8), i64::MIN, i64::MAX][case.rng.usize(..8).saturating_sub(5)];
        let (start, end, step) = (bound(), bound(), [1, -1, 2, -2, 3, -3, i64::MAX, i64::MIN][case.rng.usize(..8)]);
        let selected = compute_python_slice(extent, start, end, step);
        let (x, mut data) = case.add_dynamic_input(&[2, extent], &[1]);
        let slices = [Slice { axis: -1, start: start.into(), end: end.into(), step }];
        let sliced = slice(&StrictAnalyzer, &x, &slices, &[]).unwrap();
        let negated = map("negated", &sliced, |x| -x);
        case.assert_matches(
            Ok(sliced),
            &Array::from_fn(&[2, selected.len() as i64], |indices| {
                data.get_element(&[indices[0], selected[indices[1] as usize]])
            }),
        );
        data = Array::from_fn(&data.shape, |indices| {
            if selected.contains(&indices[1]) { -data.get_element(indices) } else { data.get_element(indices) }
        });
        case.assert_matches(slice_assign(&StrictAnalyzer, &x, &slices, &negated), &data);
    });
}

#[test]
fn slice_drops_axes() {
    let mut case = Case::new(0);
    let (x, data) = case.add_random_input(&[3, 5]);
    case.assert_matches(
        slice(&StrictAnalyzer, &x, &[Slice::new(0, -2, -1)], &[0]),
        &Array::from_fn(&[5], |indices| data.get_element(&[1, indices[0]])),
    );
    assert_rejected(slice(&StrictAnalyzer, &x, &[Slice::new(0, 3, 4)], &[0]), "its extent is not 1");
}

#[test]
fn pad_matches_reference_in_every_mode() {
    run_random_cases(60, |case| {
        let (extent, margins) = (case.rng.i64(3..=5), case.generate_integers(2, -1..=11));
        let (x, data) = case.add_random_input(&[extent]);
        let kept = &data.elements[(-margins[0]).max(0) as usize..(extent + margins[1].min(0)) as usize];
        let length = kept.len() as i64;
        let mirrored = |mut i: i64| {
            while length > 1 && !(0..length).contains(&i) {
                i = if i < 0 { -i } else { 2 * (length - 1) - i };
            }
            i.clamp(0, length - 1)
        };
        for mode in [PadMode::Constant(Expr::number(DType::F32, 9.0)), PadMode::Edge, PadMode::Reflect, PadMode::Wrap] {
            let expected = Array::from_fn(&[extent + margins[0] + margins[1]], |indices| {
                let i = indices[0] - margins[0].max(0);
                let source = match mode {
                    PadMode::Constant(_) => i,
                    PadMode::Edge => i.clamp(0, length - 1),
                    PadMode::Reflect => mirrored(i),
                    PadMode::Wrap => i.rem_euclid(length),
                };
                kept.get(source as usize).copied().unwrap_or(9.0)
            });
            case.assert_matches(pad(&StrictAnalyzer, &x, &[[margins[0].into(), margins[1].into()]], &mode), &expected);
        }
    });
    let (empty, _) = Case::new(0).add_random_input(&[0]);
    assert_rejected(
        pad(&StrictAnalyzer, &empty, &[[Index::ONE, Index::ZERO]], &PadMode::Edge),
        "cannot extend an empty axis",
    );
}

#[test]
fn layout_transform_keeps_remainder_channels() {
    run_random_cases(4, |case| {
        let (x, data) = case.add_dynamic_input(&[2, 5, 3, 2], &[0, 1]);
        case.assert_matches(layout_transform(&x, "NCHW", "NHWC"), &data.to_channels_last());
        let blocked = layout_transform(&x, "NCHW", "NCHW4c").unwrap();
        case.assert_matches(Ok(blocked.clone()), &data.to_blocked(4));
        let padded = Array::from_fn(&[2, 8, 3, 2], |indices| data.get(indices).unwrap_or(0.0));
        case.assert_matches(layout_transform(&blocked, "NCHW4c", "NCHW"), &padded);
        case.assert_matches(layout_transform(&blocked, "NCHW4c", "NCHW3c"), &padded.to_blocked(3));
        let weight = |indices: &[i64]| {
            data.get(&[indices[0] * 3 + indices[5], indices[1] * 2 + indices[4], indices[2], indices[3]]).unwrap_or(0.0)
        };
        case.assert_matches(layout_transform(&x, "OIHW", "OIHW2i3o"), &Array::from_fn(&[1, 3, 3, 2, 2, 3], weight));
        assert_rejected(layout_transform(&x, "NCHW", "NCHW0c"), "\"0c\"");
        assert_rejected(layout_transform(&x, "NCHW", "NCH"), "different axes");
        assert_rejected(layout_transform(&x, "NCHW8c", "NCHW"), "does not have layout");
    });
}

#[test]
fn space_to_depth_inverts_depth_to_space() {
    let mut case = Case::new(0);
    let (x, data) = case.add_random_input(&[1, 12, 2, 3]);
    for order in [BlockOrder::BlockThenChannel, BlockOrder::ChannelThenBlock] {
        let spread = depth_to_space(&StrictAnalyzer, &x, 2, order).unwrap();
        let expected = Array::from_fn(&[1, 3, 4, 6], |indices| {
            let pixel = indices[2] % 2 * 2 + indices[3] % 2;
            let channel =
                if order == BlockOrder::BlockThenChannel { pixel * 3 + indices[1] } else { indices[1] * 4 + pixel };
            data.get_element(&[0, channel, indices[2] / 2, indices[3] / 2])
        });
        case.assert_matches(Ok(spread.clone()), &expected);
        case.assert_matches(space_to_depth(&StrictAnalyzer, &spread, 2, order), &data);
    }
}
