use tilery_base::Target;
use tilery_ir::te::Tensor;
use tilery_ir::{BinaryOp, Var};
use tilery_ops::winograd::winograd_conv;
use tilery_ops::{
    Padding, Pooling, StencilOptions, StrictAnalyzer, TransposedExtents, batch_norm, binary, concat, conv,
    conv_transpose, flatten, global_pool, leaky_relu, map, matmul, pool, relu,
};

use crate::harness::{assert_close, check_kernels, check_on_targets, create_input, create_weights, list_cpu_targets};
use crate::shape;

pub fn build_stencil_options(rank: usize, stride: i64, dilation: i64, margin: i64) -> StencilOptions {
    let padding = Padding::Explicit(vec![[margin; 2]; rank]);
    StencilOptions { strides: vec![stride; rank], dilations: vec![dilation; rank], padding, ceil_mode: false }
}

pub fn build_conv_layer(x: &Tensor, filters: usize, taps: usize, stride: i64, groups: usize) -> Tensor {
    let channels_per_group = x.shape()[1].as_const().unwrap() as usize / groups;
    let (kernel, options) = (
        create_weights(&[filters, channels_per_group, taps, taps]),
        build_stencil_options(2, stride, 1, taps as i64 / 2),
    );
    relu(&conv(&StrictAnalyzer, x, &kernel, Some(&create_weights(&[filters])), &options, groups as i64).unwrap(), 0.0)
        .unwrap()
}

#[test]
fn strided_and_grouped_convs_match_interpreter() {
    check_kernels(&build_conv_layer(&create_input(shape![2, 1, 19, 17]), 21, 7, 2, 1), &[&[]]);
    assert!(
        check_kernels(&build_conv_layer(&create_input(shape![1, 3, 38, 31]), 45, 7, 2, 1), &[&[]])
            .contains(&"winograd".into())
    );
    check_kernels(
        &build_conv_layer(&build_conv_layer(&create_input(shape![1, 5, 11, 13]), 18, 1, 1, 1), 15, 3, 2, 3),
        &[&[]],
    );
    check_kernels(
        &build_conv_layer(&build_conv_layer(&create_input(shape![1, 5, 9, 9]), 6, 1, 2, 1), 12, 3, 1, 6),
        &[&[]],
    );
}

#[test]
fn depthwise_conv_inlines_padding() {
    for (size, taps, stride) in [(7, 5, 1), (15, 3, 2), (23, 3, 1), (2, 5, 2)] {
        let expanded = build_conv_layer(&create_input(shape![1, 4, size, size + 2]), 27, 1, 1, 1);
        let kernels =
            check_kernels(&build_conv_layer(&build_conv_layer(&expanded, 27, taps, stride, 27), 9, 1, 1, 1), &[&[]]);
        assert!(!kernels.contains(&"map".into()), "{kernels:?}");
    }
    check_kernels(&build_conv_layer(&create_input(shape![2, 5, 13, 21]), 5, 3, 1, 5), &[&[]]);
}

/// Targets whose L2 cache even small tensors exceed.
fn list_small_cache_targets() -> [Target; 3] {
    list_cpu_targets().map(|target| Target { l2_bytes: 48 << 10, ..target })
}

#[test]
fn stencil_prefetches_next_rows() {
    for (batch, height, taps, stride) in [(1, 15, 3, 2), (2, 6, 5, 1)] {
        let expanded = build_conv_layer(&create_input(shape![batch, 3, height, 17]), 27, 1, 1, 1);
        check_on_targets(list_small_cache_targets(), &build_conv_layer(&expanded, 27, taps, stride, 27), &[&[]]);
    }
}

#[test]
fn wide_image_conv_inlines_padding() {
    for (batch, height, width, filters, groups) in [(1, 9, 29, 32, 2), (2, 4, 34, 21, 1), (1, 33, 28, 6, 2)] {
        let x = build_conv_layer(&create_input(shape![batch, 2, height, width]), 14, 1, 1, 1);
        let kernels =
            check_on_targets(list_small_cache_targets(), &build_conv_layer(&x, filters, 3, 2, groups), &[&[]]);
        assert!(!kernels.contains(&"map".into()), "{kernels:?}");
    }
}

#[test]
fn first_layer_is_computed_by_image_rows() {
    check_on_targets(
        list_small_cache_targets(),
        &build_conv_layer(&create_input(shape![2, 3, 9, 115]), 19, 3, 2, 1),
        &[&[]],
    );
}

#[test]
fn winograd_supports_groups() {
    for (channels_per_group, width, groups) in [(16, 16, 3), (12, 32, 2), (24, 24, 2)] {
        let x = build_conv_layer(&create_input(shape![2, 2, 11, 12]), channels_per_group * groups, 1, 1, 1);
        let kernels = check_on_targets(list_cpu_targets(), &build_conv_layer(&x, width * groups, 3, 1, groups), &[&[]]);
        assert_eq!(kernels, ["product", "reduced", "reduced", "reduced", "winograd", "copy"]);
    }
}

#[test]
fn winograd_supports_dense_convs() {
    for (batch, height, width) in [(1, 13, 18), (2, 7, 7), (1, 3, 41)] {
        let x = build_conv_layer(&create_input(shape![batch, 2, height, width]), 35, 1, 1, 1);
        assert!(check_kernels(&build_conv_layer(&x, 43, 3, 1, 1), &[&[]]).contains(&"winograd".into()));
    }
}

#[test]
fn winograd_supports_dilated_1d_convs() {
    let length = Var::size("length");
    for (taps, dilation) in [(3, 1), (5, 6), (7, 3)] {
        let x = leaky_relu(&create_input(shape![1, 40, &length]), 0.1).unwrap();
        let options = build_stencil_options(1, 1, dilation, dilation * (taps as i64 / 2));
        let y = conv(&StrictAnalyzer, &x, &create_weights(&[48, 40, taps]), None, &options, 1).unwrap();
        check_kernels(&y, &[&[(&length, 1)], &[(&length, 77)]]);
    }
}

#[test]
fn every_winograd_tile_matches_direct_conv() {
    for (taps, tile) in (2..=7).flat_map(|taps| (1..=9 - taps).map(move |tile| (taps, tile))) {
        let (x, kernel, options) = (
            create_weights(&[2, 3, 9, 11]),
            create_weights(&[2, 3, taps as usize, 2]),
            build_stencil_options(2, 1, 1, 1),
        );
        let tiled = winograd_conv(&StrictAnalyzer, &x, &kernel, None, &options, &[tile, 3]).unwrap();
        let results = tilery_ir::te::evaluate_tensors(
            &[tiled, conv(&StrictAnalyzer, &x, &kernel, None, &options, 1).unwrap()],
            &[],
            &[],
        )
        .unwrap();
        assert_close(x.dtype(), &results[0], &results[1], &format!("F({tile}, {taps})"));
    }
}

#[test]
fn one_network_handles_dynamic_image_sizes() {
    let [batch, height, width] = ["batch", "height", "width"].map(Var::size);
    let x = build_conv_layer(&create_input(shape![&batch, 3, &height + 1, &width + 1]), 32, 3, 2, 1);
    let x =
        binary(&StrictAnalyzer, BinaryOp::Add, &build_conv_layer(&build_conv_layer(&x, 32, 5, 1, 32), 32, 3, 1, 1), &x)
            .unwrap();
    let x = pool(&StrictAnalyzer, &x, Pooling::Max, shape![3, 3], &build_stencil_options(2, 2, 1, 1)).unwrap();
    let x = flatten(&global_pool(&x, Pooling::Average { exclusive: true }).unwrap(), 1).unwrap();
    let size_cases = [(1, 0, 0), (2, 12, 26)].map(|(n, h, w)| [(&batch, n), (&height, h), (&width, w)]);
    check_kernels(
        &matmul(&StrictAnalyzer, &x, &create_weights(&[32, 5])).unwrap(),
        &size_cases.each_ref().map(|sizes| &sizes[..]),
    );
}

#[test]
fn batch_norm_folds_into_the_weights() {
    let x = conv(
        &StrictAnalyzer,
        &create_input(shape![1, 6, 5, 5]),
        &create_weights(&[11, 6, 1, 1]),
        None,
        &StencilOptions::default(),
        1,
    )
    .unwrap();
    let (vector, variance) = (create_weights(&[11]), map("square", &create_weights(&[11]), |x| &x * &x));
    let y = batch_norm(&StrictAnalyzer, &x, [&vector, &vector, &vector, &variance], 0.01).unwrap();
    // An output itself is rounded as written, since the caller may compare it.
    let y = map("exp", &y, |y| y.exp());
    check_kernels(&y, &[&[]]);
    let plan = tilery_plan::partition_graph(&[vec![y]], &crate::harness::list_cpu_targets()[0]);
    assert_eq!(plan.segments[0].kernels[0].inputs.len(), 3, "the data, the weights and one shift");
}

#[test]
fn layouts_propagate_through_reshape_and_concat() {
    let x = build_conv_layer(&create_input(shape![2, 3, 6, 5]), 12, 1, 1, 1);
    check_kernels(&matmul(&StrictAnalyzer, &flatten(&x, 1).unwrap(), &create_weights(&[360, 7])).unwrap(), &[&[]]);
    let concatenated =
        concat(&StrictAnalyzer, &[x.clone(), build_conv_layer(&x, 9, 1, 1, 1), create_input(shape![2, 2, 6, 5])], 1)
            .unwrap();
    check_kernels(&build_conv_layer(&concatenated, 10, 3, 1, 1), &[&[]]);
    for (taps, margin) in [(2, 0), (4, 1)] {
        let (kernel, options) = (create_weights(&[12, 9, taps, taps]), build_stencil_options(2, 2, 1, margin));
        let upsampled = conv_transpose(
            &StrictAnalyzer,
            &x,
            &kernel,
            Some(&create_weights(&[9])),
            &options,
            1,
            &TransposedExtents::default(),
        );
        check_kernels(&build_conv_layer(&upsampled.unwrap(), 4, 3, 1, 1), &[&[]]);
    }
}
