use tilery_ir::DType;
use tilery_ops::*;

use crate::array::{Array, enumerate_indices};
use crate::{Case, assert_rejected, run_random_cases, to_indices};

/// Random stencil options, and spatial extents that the kernel fits.
struct Geometry {
    extents: Vec<i64>,
    kernel: Vec<i64>,
    margins: Vec<[i64; 2]>,
    stencil: StencilOptions,
}

impl Geometry {
    fn generate_random(case: &mut Case) -> Geometry {
        let rank = [1, 1, 2, 2, 2, 3][case.rng.usize(..6)];
        let max_kernel_extent = if rank == 3 { 2 } else { 3 };
        let (kernel, strides, dilations) = (
            case.generate_integers(rank, 1..=max_kernel_extent),
            case.generate_integers(rank, 1..=3),
            case.generate_integers(rank, 1..=2),
        );
        let extents = (0..rank)
            .map(|axis| (kernel[axis] - 1) * dilations[axis] + case.rng.i64(2..=max_kernel_extent + 2))
            .collect();
        let margins: Vec<[i64; 2]> =
            kernel.iter().map(|&taps| [case.rng.i64(0..taps), case.rng.i64(0..taps)]).collect();
        let stencil =
            StencilOptions { strides, dilations, padding: Padding::Explicit(margins.clone()), ceil_mode: false };
        Geometry { extents, kernel, margins, stencil }
    }

    fn compute_input_index(&self, axis: usize, output_index: i64, tap: i64) -> i64 {
        output_index * self.stencil.strides[axis] + tap * self.stencil.dilations[axis] - self.margins[axis][0]
    }

    fn compute_input_indices(&self, output_index: &[i64], tap: &[i64]) -> Vec<i64> {
        (0..output_index.len()).map(|axis| self.compute_input_index(axis, output_index[axis], tap[axis])).collect()
    }

    fn compute_output_extents(&self) -> Vec<i64> {
        let count = |axis: usize| {
            let fits = |output_index: i64| {
                self.compute_input_index(axis, output_index, self.kernel[axis] - 1)
                    < self.extents[axis] + self.margins[axis][1]
            };
            let whole = (0..).take_while(|&output_index| fits(output_index)).count() as i64;
            let leaves_some = self.compute_input_index(axis, whole - 1, self.kernel[axis] - 1) + 1
                < self.extents[axis] + self.margins[axis][1];
            whole
                + i64::from(
                    self.stencil.ceil_mode
                        && leaves_some
                        && self.compute_input_index(axis, whole, 0) < self.extents[axis],
                )
        };
        (0..self.extents.len()).map(count).collect()
    }

    fn compute_reference_conv(&self, x: &Array, weights: &Array, groups: i64) -> Array {
        let (filters, channels_per_group) = (weights.shape[0], weights.shape[1]);
        Array::from_fn(&[vec![x.shape[0], filters], self.compute_output_extents()].concat(), |indices| {
            let product = |k: &Vec<i64>| {
                let source = [
                    vec![indices[0], indices[1] / (filters / groups) * channels_per_group + k[0]],
                    self.compute_input_indices(&indices[2..], &k[1..]),
                ]
                .concat();
                x.get(&source).unwrap_or(0.0) * weights.get_element(&[&indices[1..2], k].concat())
            };
            enumerate_indices(&weights.shape[1..]).iter().map(product).sum()
        })
    }

    fn add_input(&self, case: &mut Case, channels: i64) -> (tilery_ir::te::Tensor, Array) {
        case.add_dynamic_input(&[&[2, channels], &self.extents[..]].concat(), &[0, 2])
    }

    fn get_spatial_letters(&self) -> &'static str {
        &"DHW"[3 - self.extents.len()..]
    }
}

#[test]
fn grouped_conv_matches_reference_in_every_layout() {
    run_random_cases(30, |case| {
        let (geometry, groups, channels_per_group) =
            (Geometry::generate_random(case), case.rng.i64(1..=3), case.rng.i64(1..=2));
        let (x, data) = geometry.add_input(case, groups * channels_per_group);
        let filters = groups * case.rng.i64(1..=2);
        let ((w, weights), (b, bias)) = (
            case.add_random_input(&[&[filters, channels_per_group], &geometry.kernel[..]].concat()),
            case.add_random_input(&[filters]),
        );
        let unbiased_output = geometry.compute_reference_conv(&data, &weights, groups);
        let expected = Array::from_fn(&unbiased_output.shape, |indices| {
            unbiased_output.get_element(indices) + bias.get_element(&indices[1..2])
        });
        let convolve = |x: &_| conv(&StrictAnalyzer, x, &w, Some(&b), &geometry.stencil, groups);
        case.assert_matches(convolve(&x), &expected);
        let letters = geometry.get_spatial_letters();
        for (layout, input, output) in [
            (format!("N{letters}C"), data.to_channels_last(), expected.to_channels_last()),
            (
                format!("NC{letters}{channels_per_group}c"),
                data.to_blocked(channels_per_group),
                expected.to_blocked(channels_per_group),
            ),
        ] {
            let x = case.add_input(DType::F32, &input.shape, &input.elements);
            case.assert_matches(apply_in_layout(&x, &layout, convolve), &output);
        }
    });
}

#[test]
fn depthwise_conv_supports_multiplier() {
    run_random_cases(8, |case| {
        let geometry = Geometry::generate_random(case);
        let ((x, data), (w, weights)) =
            (geometry.add_input(case, 3), case.add_random_input(&[&[3, 2], &geometry.kernel[..]].concat()));
        let filters = Array::new(&[&[6, 1], &geometry.kernel[..]].concat(), &weights.elements);
        case.assert_matches(
            depthwise_conv(&StrictAnalyzer, &x, &w, None, &geometry.stencil),
            &geometry.compute_reference_conv(&data, &filters, 3),
        );
    });
}

#[test]
fn same_padding_puts_extra_element_at_one_end() {
    let mut case = Case::new(0);
    let (x, w) =
        (case.add_input(DType::F32, &[1, 1, 3], &[1.0, 2.0, 4.0]), case.add_input(DType::F32, &[1, 1, 2], &[1.0, 1.0]));
    for (padding, expected) in [(Padding::SameUpper, [3.0, 6.0, 4.0]), (Padding::SameLower, [1.0, 3.0, 6.0])] {
        case.assert_matches(
            conv(&StrictAnalyzer, &x, &w, None, &StencilOptions { padding, ..StencilOptions::default() }, 1),
            &Array::new(&[1, 1, 3], &expected),
        );
    }
}

#[test]
fn conv_rejects_invalid_shapes() {
    let mut case = Case::new(0);
    let (x, w, stencil) =
        (case.add_random_input(&[1, 4, 3, 3]).0, case.add_random_input(&[2, 2, 6, 1]).0, StencilOptions::default());
    assert_rejected(conv(&StrictAnalyzer, &x, &w, None, &stencil, 1), "in 1 group(s) do not fit");
    assert_rejected(conv(&StrictAnalyzer, &x, &w, None, &stencil, 2), "does not fit the padded spatial extents");
    assert_rejected(
        conv(&StrictAnalyzer, &x, &w, None, &StencilOptions { strides: vec![0, 1], ..stencil }, 2),
        "strides must be",
    );
}

#[test]
fn conv_transpose_matches_scatter_reference() {
    run_random_cases(40, |case| {
        let (geometry, groups) = (Geometry::generate_random(case), case.rng.i64(1..=2));
        let extra: Vec<i64> = geometry.stencil.strides.iter().map(|&stride| case.rng.i64(0..stride)).collect();
        let ((x, data), (w, weights)) =
            (geometry.add_input(case, 2), case.add_random_input(&[&[2, 3], &geometry.kernel[..]].concat()));
        let extent = |axis: usize| {
            geometry.compute_input_index(axis, geometry.extents[axis] - 1, geometry.kernel[axis] - 1) + 1 + extra[axis]
                - geometry.margins[axis][1]
        };
        let shape: Vec<i64> = [2, 3 * groups].into_iter().chain((0..extra.len()).map(extent)).collect();
        let mut expected = Array::from_fn(&shape, |_| 0.0);
        for (indices, k) in enumerate_indices(&data.shape)
            .iter()
            .flat_map(|indices| enumerate_indices(&weights.shape[1..]).into_iter().map(move |k| (indices, k)))
        {
            let target = [
                vec![indices[0], indices[1] / (2 / groups) * 3 + k[0]],
                geometry.compute_input_indices(&indices[2..], &k[1..]),
            ]
            .concat();
            if let Some(sum) = expected.get_mut(&target) {
                *sum += data.get_element(indices) * weights.get_element(&[&indices[1..2], &k].concat());
            }
        }
        let extents = TransposedExtents { output_padding: extra, output_shape: Vec::new() };
        case.assert_matches(
            conv_transpose(&StrictAnalyzer, &x, &w, None, &geometry.stencil, groups, &extents),
            &expected,
        );
    });
}

#[test]
fn col2im_accumulates_columns() {
    run_random_cases(10, |case| {
        let geometry = Geometry::generate_random(case);
        let (taps, output_points) =
            (enumerate_indices(&geometry.kernel), enumerate_indices(&geometry.compute_output_extents()));
        let (columns, data) = case.add_random_input(&[1, 2 * taps.len() as i64, output_points.len() as i64]);
        let mut expected = Array::from_fn(&[&[1, 2], &geometry.extents[..]].concat(), |_| 0.0);
        for output_indices in enumerate_indices(&data.shape) {
            let pixel = geometry.compute_input_indices(
                &output_points[output_indices[2] as usize],
                &taps[output_indices[1] as usize % taps.len()],
            );
            if let Some(sum) = expected.get_mut(&[vec![0, output_indices[1] / taps.len() as i64], pixel].concat()) {
                *sum += data.get_element(&output_indices);
            }
        }
        case.assert_matches(
            col2im(
                &StrictAnalyzer,
                &columns,
                &to_indices(&geometry.extents),
                &to_indices(&geometry.kernel),
                &geometry.stencil,
            ),
            &expected,
        );
    });
}

const POOLINGS: [Pooling; 4] =
    [Pooling::Max, Pooling::Average { exclusive: true }, Pooling::Average { exclusive: false }, Pooling::Norm(3.0)];

fn compute_reference_pool(pooling: Pooling, elements: &[f64], count_with_padding: usize) -> f64 {
    match pooling {
        Pooling::Max => elements.iter().copied().fold(f64::NEG_INFINITY, f64::max),
        Pooling::Average { exclusive } => {
            elements.iter().sum::<f64>() / if exclusive { elements.len() } else { count_with_padding } as f64
        }
        Pooling::Norm(p) => elements.iter().map(|x| x.abs().powf(p)).sum::<f64>().powf(1.0 / p),
    }
}

#[test]
fn pool_matches_reference_in_every_rank_and_mode() {
    run_random_cases(60, |case| {
        let mut geometry = Geometry::generate_random(case);
        geometry.stencil.ceil_mode = case.rng.bool();
        let ((x, data), kernel) = (geometry.add_input(case, 2), to_indices(&geometry.kernel));
        let shape = [vec![2, 2], geometry.compute_output_extents()].concat();
        for pooling in POOLINGS {
            let expected = Array::from_fn(&shape, |output_indices| {
                let pixels: Vec<Vec<i64>> = enumerate_indices(&geometry.kernel)
                    .iter()
                    .map(|tap| geometry.compute_input_indices(&output_indices[2..], tap))
                    .collect();
                let elements: Vec<f64> =
                    pixels.iter().filter_map(|pixel| data.get(&[&output_indices[..2], pixel].concat())).collect();
                let is_padded = |pixel: &&Vec<i64>| {
                    (0..pixel.len()).all(|axis| pixel[axis] < geometry.extents[axis] + geometry.margins[axis][1])
                };
                compute_reference_pool(pooling, &elements, pixels.iter().filter(is_padded).count())
            });
            let apply = |x: &_| pool(&StrictAnalyzer, x, pooling, &kernel, &geometry.stencil);
            case.assert_matches(apply(&x), &expected);
            if pooling == Pooling::Max {
                let offsets = expected.map(|maximum| data.elements.iter().position(|x| *x == maximum).unwrap() as f64);
                case.assert_matches(
                    max_pool_indices(
                        &StrictAnalyzer,
                        &x,
                        &apply(&x).unwrap(),
                        &geometry.stencil.resolve_axes(&StrictAnalyzer, &x.shape()[2..], &kernel).unwrap(),
                        false,
                    ),
                    &offsets,
                );
                let (last, layout) = (data.to_channels_last(), format!("N{}C", geometry.get_spatial_letters()));
                let x = case.add_input(DType::F32, &last.shape, &last.elements);
                case.assert_matches(apply_in_layout(&x, &layout, apply), &expected.to_channels_last());
            }
        }
    });
}

#[test]
fn adaptive_and_global_pool_match_reference() {
    run_random_cases(25, |case| {
        let (extents, counts) = (case.generate_integers(2, 1..=7), case.generate_integers(2, 1..=5));
        let (x, data) = case.add_dynamic_input(&[&[1, 2], &extents[..]].concat(), &[2, 3]);
        let reference = |pooling: Pooling, counts: &[i64]| {
            Array::from_fn(&[&[1, 2], counts].concat(), |output_indices| {
                // A pixel belongs to every window that it overlaps, with both stretched over the same length.
                let overlaps = |pixel: &Vec<i64>| {
                    (0..2).all(|a| {
                        (pixel[a] + 1) * counts[a] > output_indices[2 + a] * extents[a]
                            && pixel[a] * counts[a] < (output_indices[2 + a] + 1) * extents[a]
                    })
                };
                let elements: Vec<f64> = enumerate_indices(&extents)
                    .into_iter()
                    .filter(overlaps)
                    .map(|pixel| data.get_element(&[&output_indices[..2], &pixel].concat()))
                    .collect();
                compute_reference_pool(pooling, &elements, elements.len())
            })
        };
        for pooling in POOLINGS {
            case.assert_matches(
                adaptive_pool(&StrictAnalyzer, &x, pooling, &to_indices(&counts)),
                &reference(pooling, &counts),
            );
            case.assert_matches(global_pool(&x, pooling), &reference(pooling, &[1, 1]));
        }
    });
}

#[test]
fn integer_offsets_shift_deformable_conv() {
    run_random_cases(6, |case| {
        let mut geometry = Geometry::generate_random(case);
        let (rank, taps) = (geometry.kernel.len() as i64, geometry.kernel.iter().product::<i64>());
        let (x, data) = case.add_random_input(&[&[1, 2], &geometry.extents[..]].concat());
        let (w, weights) = case.add_random_input(&[&[3, 2], &geometry.kernel[..]].concat());
        let shifts = Array::from_fn(&[vec![1, taps * rank], geometry.compute_output_extents()].concat(), |indices| {
            f64::from(indices[1] % rank == 0)
        });
        let offsets = case.add_input(DType::F32, &shifts.shape, &shifts.elements);
        let result = deformable_conv(
            &StrictAnalyzer,
            &x,
            &w,
            None,
            &geometry.stencil,
            1,
            Deformation { groups: 1, offsets: &offsets, mask: None },
        );
        geometry.margins[0] = [geometry.margins[0][0] - 1, geometry.margins[0][1] + 1];
        case.assert_matches(result, &geometry.compute_reference_conv(&data, &weights, 1));
    });
}
