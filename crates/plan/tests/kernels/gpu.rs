//! Tests of the GPU rules. The cases of the other modules also run on a GPU.
//!
//! The simulator's counters replace a profiler: accesses must be wide, coalesced and free of bank conflicts.

use tilery_base::Target;
use tilery_base::gpu::{Gpu, Precision};
use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{BinaryOp, DType, Var};
use tilery_ops::{StrictAnalyzer, binary, cast, conv, map, matmul, reduce, relu, softmax, standardize, transpose};
use tilery_simulator::{InstructionClass, PerformanceCounters};

use crate::convolutions::{build_conv_layer, build_stencil_options};
use crate::harness::{
    build_scheduled_func, check_against_reference, check_on_targets, check_with_knobs, create_constant,
    create_gpu_target, create_input, create_weights,
};
use crate::matmuls::{build_attention, build_dense_layer};
use crate::shape;
use crate::simulator::collect_counters;

type Rounding<'a> = &'a dyn Fn(&Tensor) -> Tensor;

/// A GPU with one multiprocessor, so that small cases get the schedules of large ones.
fn create_small_gpu_target(precision: Precision) -> Target {
    Target::from_isa(tilery_base::Isa::Cuda(Gpu { multiprocessors: 1, precision, ..Gpu::SM_80 }))
}

fn simulate_kernels(target: Target, output: &Tensor) -> (Vec<String>, PerformanceCounters) {
    collect_counters(|| check_on_targets([target], output, &[&[]]))
}

#[track_caller]
fn assert_efficient(counters: &PerformanceCounters) {
    assert_eq!(counters.get_instruction_count(InstructionClass::Local), 0, "{counters}");
    assert!(counters.shared_wavefronts * 10 <= counters.ideal_shared_wavefronts * 11, "bank conflicts: {counters}");
    assert!(counters.global_sectors * 32 * 10 <= counters.global_bytes * 13, "scattered accesses: {counters}");
}

#[test]
fn elementwise_ops_use_16_byte_accesses() {
    let x = create_input(shape![67, 1004]);
    let (kernels, counters) = simulate_kernels(
        create_gpu_target(Precision::Fp32),
        &binary(&StrictAnalyzer, BinaryOp::Add, &x, &create_weights(&[1004])).unwrap(),
    );
    assert_eq!(
        (kernels.len(), counters.get_instruction_count(InstructionClass::GlobalStore)),
        (1, (67 * 1004_u64).div_ceil(128))
    );
    assert_efficient(&counters);
    assert_efficient(
        &simulate_kernels(
            create_gpu_target(Precision::Fp32),
            &transpose(&create_input(shape![3, 96, 72]), &[0, 2, 1]).unwrap(),
        )
        .1,
    );
}

#[test]
fn reductions_select_thread_warp_block_or_two_pass_schedule() {
    let cases = [
        ((3000, 3), 1, [1, 0, 0]),
        ((2000, 96), 1, [1, 1, 0]),
        ((3, 5000), 1, [1, 1, 1]),
        ((1, 70004), 1, [2, 1, 1]),
        ((700, 96), 0, [1, 0, 1]),
        ((9000, 32), 0, [2, 0, 1]),
    ];
    for ((rows, columns), axis, expected) in cases {
        let magnitudes = map("abs", &create_input(shape![rows, columns]), |x| x.abs());
        let (kernels, counters) = simulate_kernels(
            create_gpu_target(Precision::Fp32),
            &reduce(&magnitudes, Reducer::Sum, &[axis], false).unwrap(),
        );
        let actual = [
            kernels.len() as u64,
            counters.get_instruction_count(InstructionClass::Shuffle).min(1),
            counters.barriers.min(1),
        ];
        assert_eq!(actual, expected, "{rows}×{columns}: {counters}");
    }
}

#[test]
fn a_normalization_keeps_its_row_in_registers() {
    for (rows, length) in [(70, 384), (5, 4096), (33, 49)] {
        let x = binary(
            &StrictAnalyzer,
            BinaryOp::Add,
            &create_input(shape![rows, length]),
            &create_input(shape![rows, length]),
        )
        .unwrap();
        for y in [softmax(&x, &[-1]).unwrap(), standardize(&x, &[-1], 1e-5).unwrap()] {
            let (kernels, counters) = simulate_kernels(create_gpu_target(Precision::Fp32), &y);
            assert_eq!((kernels.len(), counters.global_bytes), (1, 3 * 4 * (rows * length) as u64), "{counters}");
            assert_eq!(counters.get_instruction_count(InstructionClass::Local), 0);
        }
    }
}

#[test]
fn large_tiles_are_pipelined_without_bank_conflicts() {
    for (a_is_transposed, b_is_transposed) in [(false, false), (false, true), (true, false)] {
        let operand = |rows: i64, columns: i64, is_transposed| match is_transposed {
            true => transpose(&create_input(shape![columns, rows]), &[1, 0]).unwrap(),
            false => create_input(shape![rows, columns]),
        };
        let matmul_output =
            matmul(&StrictAnalyzer, &operand(128, 136, a_is_transposed), &operand(136, 256, b_is_transposed)).unwrap();
        let (kernels, counters) = simulate_kernels(create_small_gpu_target(Precision::Fp32), &matmul_output);
        assert_eq!((kernels.len(), counters.get_instruction_count(InstructionClass::GlobalLoad)), (1, 0), "{counters}");
        assert!(
            counters.get_instruction_count(InstructionClass::Float)
                >= 12 * counters.get_instruction_count(InstructionClass::SharedLoad),
            "{counters}"
        );
        assert_efficient(&counters);
    }
}

#[test]
fn images_of_whole_tiles_are_tiled_in_any_batch() {
    let batch = Var::size("batch");
    let x = build_conv_layer(&create_input(shape![&batch, 8, 8, 24]), 16, 1, 1, 1);
    check_on_targets(
        [create_gpu_target(Precision::Fp32)],
        &binary(&StrictAnalyzer, BinaryOp::Add, &build_conv_layer(&x, 16, 3, 1, 1), &x).unwrap(),
        &[&[(&batch, 3)]],
    );
}

#[test]
fn grouped_conv_lowers_to_batched_gemm() {
    for (channels_per_group, width, groups) in [(16, 16, 3), (12, 32, 2)] {
        let x = build_conv_layer(&create_input(shape![2, 2, 11, 12]), channels_per_group * groups, 1, 1, 1);
        simulate_kernels(create_gpu_target(Precision::Fp32), &build_conv_layer(&x, width * groups, 3, 1, groups));
    }
}

#[test]
fn dynamic_dimensions_are_scheduled_for_large_extents() {
    let length = Var::size("length");
    let x = map("abs", &create_input(shape![&length]), |x| x.abs());
    for y in [x.clone(), reduce(&x, Reducer::Sum, &[0], true).unwrap()] {
        assert_efficient(
            &collect_counters(|| {
                check_on_targets([create_small_gpu_target(Precision::Fp32)], &y, &[&[(&length, 50_003)]])
            })
            .1,
        );
    }
}

#[test]
fn gemv_loads_half_precision_weights_directly() {
    let (x, matrix) = (Tensor::placeholder("x", DType::F16, shape![1, 512]), create_constant(DType::F16, &[512, 200]));
    let (_, counters) = simulate_kernels(
        create_gpu_target(Precision::Fp32),
        &matmul(&StrictAnalyzer, &cast(&x, DType::F32), &cast(&matrix, DType::F32)).unwrap(),
    );
    assert_eq!(counters.global_bytes, 200 * (2 * 512 * 2 + 4), "{counters}");
    assert!(counters.get_instruction_count(InstructionClass::GlobalLoad) <= 200 * 8, "{counters}");
}

#[test]
fn small_gemm_with_large_k_uses_split_k() {
    let layer = relu(&build_dense_layer(&create_input(shape![19, 3001]), 3001, 45), 0.0).unwrap();
    assert_eq!(simulate_kernels(create_gpu_target(Precision::Fp32), &layer).0, ["partial_product", "reduced"]);
}

#[test]
fn half_precision_matmuls_use_tensor_cores() {
    for (dtype, target) in
        [(DType::F16, create_small_gpu_target(Precision::Fp32)), (DType::BF16, create_gpu_target(Precision::Fp32))]
    {
        let x = |shape: &[_]| Tensor::placeholder("x", dtype, shape);
        let transposed = |shape: &[_]| transpose(&x(shape), &[1, 0]).unwrap();
        let pairs = [
            (x(shape![128, 136]), x(shape![136, 256])),
            (transposed(shape![136, 64]), transposed(shape![144, 136])),
            (x(shape![37, 51]), create_constant(dtype, &[51, 29])),
        ];
        for (case, (a, b)) in pairs.iter().enumerate() {
            let matmul_output = matmul(&StrictAnalyzer, &cast(a, DType::F32), &cast(b, DType::F32)).unwrap();
            let (kernels, counters) = simulate_kernels(target.clone(), &matmul_output);
            assert!(
                kernels.len() == 1 && counters.get_instruction_count(InstructionClass::Matrix) > 0,
                "{kernels:?} {counters}"
            );
            if case < 2 {
                assert_efficient(&counters);
            }
        }
        let (image, kernel) =
            (cast(&x(shape![1, 8, 9, 7]), DType::F32), cast(&create_constant(dtype, &[24, 8, 3, 3]), DType::F32));
        let y = conv(&StrictAnalyzer, &image, &kernel, None, &build_stencil_options(2, 1, 1, 1), 1).unwrap();
        assert!(simulate_kernels(target, &y).1.get_instruction_count(InstructionClass::Matrix) > 0);
    }
}

#[test]
fn lower_precision_rounds_only_operands() {
    let to_tf32 =
        |x: &Tensor| map("tf32", x, |x| ((x.bitcast(DType::U32) + 0x1000) & 0xffff_e000_i64).bitcast(DType::F32));
    let round_trip_cast = |dtype| move |x: &Tensor| cast(&cast(x, dtype), DType::F32);
    let roundings: [(Precision, Rounding); 3] = [
        (Precision::Tf32, &to_tf32),
        (Precision::Fp16, &round_trip_cast(DType::F16)),
        (Precision::Bf16, &round_trip_cast(DType::BF16)),
    ];
    let rows = Var::size("rows");
    for (precision, round) in roundings {
        for (a, b) in [
            (create_input(shape![&rows, 75]), create_weights(&[75, 41])),
            (create_input(shape![&rows, 136]), create_input(shape![136, 144])),
        ] {
            let [matmul_output, rounded] =
                [(a.clone(), b.clone()), (round(&a), round(&b))].map(|(a, b)| matmul(&StrictAnalyzer, &a, &b).unwrap());
            let (_, counters) = collect_counters(|| {
                check_against_reference(
                    [create_gpu_target(precision), create_small_gpu_target(precision)],
                    &matmul_output,
                    &rounded,
                    &[&[(&rows, 67)]],
                )
            });
            assert!(counters.get_instruction_count(InstructionClass::Matrix) > 0, "{precision:?}");
        }
    }
}

#[test]
fn every_block_tile_handles_uneven_matmul() {
    for (precision, round) in [(Precision::Fp32, DType::F32), (Precision::Fp16, DType::F16)] {
        let (a, b) = (
            cast(&cast(&create_input(shape![13, 200]), round), DType::F32),
            cast(&create_constant(round, &[200, 139]), DType::F32),
        );
        let matmul_output = matmul(&StrictAnalyzer, &a, &b).unwrap();
        for (rows, columns) in
            [(128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (64, 32), (32, 128), (32, 64), (32, 32), (16, 64)]
        {
            let knob_values = [("block_tile".to_string(), (rows * 1000 + columns) * 1000 + 1)];
            let knobs = std::rc::Rc::new(tilery_rules::Knobs::new(knob_values.clone().into()));
            check_with_knobs([create_gpu_target(precision)], &matmul_output, &matmul_output, &[&[]], &|_| {
                knobs.clone()
            });
            assert_eq!(knobs.list_decided()[0].value, knob_values[0].1);
        }
    }
}

#[test]
fn attention_is_one_kernel() {
    assert_eq!(
        simulate_kernels(create_gpu_target(Precision::Fp32), &build_attention(&1.into(), &53.into())).0.len(),
        5
    );
    let (batch, length) = (Var::size("batch"), Var::size("length"));
    let kernels = check_on_targets(
        [create_small_gpu_target(Precision::Fp32)],
        &build_attention(&(&batch).into(), &(&length).into()),
        &[&[(&batch, 2), (&length, 71)]],
    );
    assert_eq!(kernels.len(), 5, "{kernels:?}");
}

#[test]
fn wide_head_attention_fits_minimum_shared_memory() {
    let [q, k, v] = [shape![2, 70, 128], shape![2, 128, 70], shape![2, 70, 128]].map(|shape| create_input(shape));
    let context =
        matmul(&StrictAnalyzer, &softmax(&matmul(&StrictAnalyzer, &q, &k).unwrap(), &[-1]).unwrap(), &v).unwrap();
    let square = matmul(&StrictAnalyzer, &create_input(shape![256, 256]), &create_input(shape![256, 256])).unwrap();
    for precision in [Precision::Fp32, Precision::Tf32, Precision::Bf16] {
        for output in [&context, &square] {
            let target = create_small_gpu_target(precision);
            let kernels = tilery_plan::partition_graph(&[vec![output.clone()]], &target).segments.remove(0).kernels;
            let [kernel] = &kernels[..] else { panic!("{} kernels", kernels.len()) };
            let scheduled = build_scheduled_func(kernel, &target);
            tilery_codegen::compile_kernel(&scheduled, &target)
                .unwrap_or_else(|error| panic!("{precision:?}: {error}"));
        }
    }
}

#[test]
fn attention_workspace_is_linear_in_sequence_length() {
    let (length, target) = (Var::size("length"), create_gpu_target(Precision::Fp32));
    let [q, k, v] =
        [shape![8, &length, 64], shape![8, 64, &length], shape![8, &length, 64]].map(|shape| create_input(shape));
    let context =
        matmul(&StrictAnalyzer, &softmax(&matmul(&StrictAnalyzer, &q, &k).unwrap(), &[-1]).unwrap(), &v).unwrap();
    let kernel = tilery_plan::partition_graph(&[vec![context]], &target).segments.remove(0).kernels.remove(0);
    let bytes =
        tilery_codegen::compile_kernel(&build_scheduled_func(&kernel, &target), &target).unwrap().workspace_bytes;
    let [short, long] = [1 << 14, 1 << 16].map(|length| bytes.evaluate(&|_| Some(length)).unwrap());
    assert!(short > 0 && long <= 4 * short, "{bytes}");
}

#[test]
fn winograd_is_selected_only_when_profitable() {
    let x = build_conv_layer(&create_input(shape![1, 2, 19, 22]), 60, 1, 1, 1);
    let y = build_conv_layer(&x, 70, 3, 1, 1);
    assert!(simulate_kernels(create_small_gpu_target(Precision::Fp32), &y).0.contains(&"winograd".into()));
    assert!(!simulate_kernels(create_gpu_target(Precision::Fp32), &y).0.contains(&"winograd".into()));
}
