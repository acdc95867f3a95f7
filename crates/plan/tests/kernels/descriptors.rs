//! Scheduling follows the descriptors that algorithms give their stages, and reports a rule that it cannot apply.

use tilery_base::gpu::Precision;
use tilery_ir::structural_equal;
use tilery_ir::te::descriptor::{Gemm, RegisterTile};
use tilery_ir::te::{Descriptor, Tensor};
use tilery_ops::StrictAnalyzer;
use tilery_ops::winograd::winograd_conv;
use tilery_plan::{Kernel, partition_graph};
use tilery_rules::{Knobs, Rule, ScheduledKernel, schedule_kernel};

use crate::convolutions::build_stencil_options;
use crate::harness::{check_on_targets, create_gpu_target, create_input, create_weights, list_cpu_targets};
use crate::matmuls::{build_attention, build_dense_layer};
use crate::shape;

fn list_kernels(output: &Tensor, target: &tilery_base::Target) -> Vec<Kernel> {
    partition_graph(&[vec![output.clone()]], target).segments.remove(0).kernels
}

fn schedule_with_default_knobs(kernel: &Kernel, target: &tilery_base::Target) -> ScheduledKernel {
    schedule_kernel(kernel.as_described_func(), target, &Knobs::default())
}

#[test]
fn the_register_tile_comes_from_the_descriptor() {
    let [target, ..] = list_cpu_targets();
    let mut kernel = list_kernels(&build_dense_layer(&create_input(shape![24, 32]), 32, 64), &target).remove(0);
    let default = schedule_with_default_knobs(&kernel, &target);
    let gemm = *kernel.descriptors[0].as_gemm().unwrap();
    kernel.descriptors[0] = Descriptor::Gemm(Gemm { tile: RegisterTile { row_count: 1, ..gemm.tile }, ..gemm });
    let one_row = schedule_with_default_knobs(&kernel, &target);
    assert_eq!((default.rule, one_row.rule), (Rule::Gemm, Rule::Gemm));
    assert!(!structural_equal(default.schedule.func(), one_row.schedule.func()));
}

#[test]
fn a_gemm_without_its_descriptor_is_a_reported_fallback() {
    let [cpu, ..] = list_cpu_targets();
    for target in [cpu, create_gpu_target(Precision::Fp32)] {
        let mut kernel = list_kernels(&build_dense_layer(&create_input(shape![24, 32]), 32, 64), &target).remove(0);
        kernel.descriptors.fill(Descriptor::Generic);
        let scheduled = schedule_with_default_knobs(&kernel, &target);
        assert_eq!(scheduled.rule, Rule::Naive);
        assert!(scheduled.fallback.is_some_and(|reason| !reason.is_empty()));
    }
}

#[test]
fn attention_has_its_rule_on_every_target() {
    for target in list_cpu_targets().into_iter().chain([create_gpu_target(Precision::Fp32)]) {
        let kernels = list_kernels(&build_attention(&1.into(), &53.into()), &target);
        let rules: Vec<Rule> = kernels.iter().map(|kernel| schedule_with_default_knobs(kernel, &target).rule).collect();
        assert_eq!(rules.iter().filter(|rule| **rule == Rule::Attention).count(), 1, "{rules:?}");
    }
}

#[test]
fn a_transform_that_the_user_wrote_is_classified() {
    let ([target, ..], x) = (list_cpu_targets(), create_input(shape![1, 16, 8, 8]));
    let y = winograd_conv(
        &StrictAnalyzer,
        &x,
        &create_weights(&[16, 16, 3, 3]),
        None,
        &build_stencil_options(2, 1, 1, 1),
        &[4, 4],
    )
    .unwrap();
    let kernels = list_kernels(&y, &target);
    assert!(kernels.iter().flat_map(|kernel| &kernel.descriptors).any(|x| x.as_transform().is_some()));
    check_on_targets([target], &y, &[&[]]);
}
