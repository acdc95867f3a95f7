use tilery_base::gpu::Precision;
use tilery_ir::te::{self, Tensor};
use tilery_ir::{BinaryOp, DType, Index, Var};
use tilery_ops::{StrictAnalyzer, binary, cast, map, matmul, relu, reshape, softmax, transpose};

use crate::harness::{
    check_against_reference, check_kernels, check_on_targets, create_constant, create_gpu_target, create_input,
    create_weights, list_cpu_targets,
};
use crate::shape;

pub fn build_dense_layer(x: &Tensor, k_extent: usize, width: usize) -> Tensor {
    let matmul_output = matmul(&StrictAnalyzer, x, &create_weights(&[k_extent, width])).unwrap();
    binary(&StrictAnalyzer, BinaryOp::Add, &matmul_output, &create_weights(&[width])).unwrap()
}

#[test]
fn a_layer_and_its_epilogue_are_one_kernel() {
    for (rows, k_extent, width) in [(1, 131, 77), (13, 29, 19), (49, 67, 100), (601, 5, 9), (7, 1200, 70)] {
        let layer = relu(&build_dense_layer(&create_input(shape![rows, k_extent]), k_extent, width), 0.0).unwrap();
        assert_eq!(check_kernels(&layer, &[&[]]), ["product"]);
    }
}

#[test]
fn page_strided_rows_are_copied_in_the_same_kernel() {
    let page_wide = create_input(shape![513, 1024]);
    let x = Tensor::compute("narrow", shape![513, 5], |indices| page_wide.at(indices));
    assert_eq!(
        check_kernels(&matmul(&StrictAnalyzer, &x, &create_input(shape![5, 515])).unwrap(), &[&[]]),
        ["product"]
    );
}

#[test]
fn gemm_with_many_rows_prefetches() {
    let small_caches = list_cpu_targets().map(|target| tilery_base::Target { l2_bytes: 64 << 10, ..target });
    let x = create_input(shape![770, 260]);
    for data in [x.clone(), map("shifted", &x, |x| (x * 3.0 + 1.0).max(0.0))] {
        assert_eq!(check_on_targets(small_caches.clone(), &build_dense_layer(&data, 260, 17), &[&[]]), ["product"]);
    }
}

#[test]
fn one_kernel_handles_dynamic_batch_and_length() {
    let (batch, length) = (Var::size("batch"), Var::size("length"));
    let x = create_input(shape![&batch, &length, 37]);
    let layer = binary(&StrictAnalyzer, BinaryOp::Add, &build_dense_layer(&x, 37, 37), &x).unwrap();
    let size_cases = [(1, 1), (3, 23), (1, 400), (0, 5), (2, 2)].map(|(b, n)| [(&batch, b), (&length, n)]);
    assert_eq!(check_kernels(&layer, &size_cases.each_ref().map(|sizes| &sizes[..])), ["product"]);
}

#[test]
fn matmul_accepts_two_runtime_operands() {
    let [m, k, n] = ["m", "k", "n"].map(Var::size);
    let matmul_output = matmul(&StrictAnalyzer, &create_input(shape![&m, &k]), &create_input(shape![&k, &n])).unwrap();
    let size_cases = [(1, 1, 1), (13, 29, 19), (70, 3, 150), (4, 0, 5)].map(|(a, b, c)| [(&m, a), (&k, b), (&n, c)]);
    check_kernels(&matmul_output, &size_cases.each_ref().map(|sizes| &sizes[..]));
    for rows in [1, 2, 31] {
        let b = create_input(shape![3, 45, 21]);
        check_kernels(&matmul(&StrictAnalyzer, &create_input(shape![3, rows, 45]), &b).unwrap(), &[&[]]);
        check_kernels(
            &matmul(&StrictAnalyzer, &create_input(shape![3, rows, 21]), &transpose(&b, &[0, 2, 1]).unwrap()).unwrap(),
            &[&[]],
        );
    }
}

pub fn build_attention(batch: &Index, length: &Index) -> Tensor {
    let x = create_input(shape![batch, length, 24]);
    let heads = |order: &[i64]| {
        transpose(
            &reshape(&StrictAnalyzer, &build_dense_layer(&x, 24, 96), shape![batch, length, 6, 16]).unwrap(),
            order,
        )
        .unwrap()
    };
    let scores =
        map("scale", &matmul(&StrictAnalyzer, &heads(&[0, 2, 1, 3]), &heads(&[0, 2, 3, 1])).unwrap(), |score| {
            score / 4.0
        });
    let masked = binary(&StrictAnalyzer, BinaryOp::Add, &scores, &create_input(shape![batch, 1, 1, length])).unwrap();
    let context = matmul(&StrictAnalyzer, &softmax(&masked, &[-1]).unwrap(), &heads(&[0, 2, 1, 3])).unwrap();
    build_dense_layer(
        &reshape(&StrictAnalyzer, &transpose(&context, &[0, 2, 1, 3]).unwrap(), shape![batch, length, 96]).unwrap(),
        96,
        10,
    )
}

#[test]
fn attention_is_one_kernel() {
    assert_eq!(check_kernels(&build_attention(&1.into(), &53.into()), &[&[]]).len(), 5);
    let (batch, length) = (Var::size("batch"), Var::size("length"));
    let size_cases = [(1, 1), (2, 7), (1, 67)].map(|(b, n)| [(&batch, b), (&length, n)]);
    assert_eq!(
        check_kernels(
            &build_attention(&(&batch).into(), &(&length).into()),
            &size_cases.each_ref().map(|sizes| &sizes[..])
        )
        .len(),
        5
    );
}

#[test]
fn integer_matmuls_are_exact() {
    for (rows, k_extent, width) in [(1, 64, 16), (13, 67, 43), (13, 70, 43)] {
        let centered = |x: &Tensor, zero: i64| map("centered", &cast(x, DType::I32), |x| x - zero);
        let a = centered(&Tensor::placeholder("a", DType::U8, shape![rows, k_extent]), 255);
        check_kernels(
            &matmul(&StrictAnalyzer, &a, &centered(&create_constant(DType::I8, &[k_extent, width]), 127)).unwrap(),
            &[&[]],
        );
        let seven_bits: Vec<u8> =
            (0..k_extent * width).map(|index| if index % 3 == 0 { -64_i8 } else { (index % 65) as i8 } as u8).collect();
        let seven_bits = cast(&Tensor::constant("w", DType::I8, &[k_extent, width], seven_bits.into()), DType::I32);
        for data in [a, centered(&Tensor::placeholder("a", DType::I8, shape![rows, k_extent]), -7)] {
            check_kernels(&matmul(&StrictAnalyzer, &data, &seven_bits).unwrap(), &[&[]]);
        }
    }
}

#[test]
fn auto_schedule_plans_user_function() {
    let n = Var::size("n");
    for rows in [Index::from(37), Index::from(&n)] {
        let (a, b) = (create_input(shape![1, &rows, 50]), create_input(shape![50, 70]));
        let outputs = [softmax(&matmul(&StrictAnalyzer, &a, &b).unwrap(), &[-1]).unwrap()];
        let func = te::create_func("f", &[a, b], &outputs).unwrap();
        let run = |func: &tilery_ir::Func| {
            let ramp = |count: i32| {
                (0..count).flat_map(|index| ((index % 17) as f32 / 17.0).to_le_bytes()).collect::<Vec<u8>>()
            };
            let mut buffers = [ramp(37 * 50), ramp(50 * 70), ramp(37 * 70)];
            tilery_ir::interpret(func, &mut buffers, &[37][..func.sizes.len()]).unwrap();
            buffers[2].clone()
        };
        for target in list_cpu_targets().into_iter().chain([create_gpu_target(Precision::Fp32)]) {
            let scheduled = tilery_plan::auto_schedule(&func, &target);
            tilery_ir::verify_func(&scheduled).unwrap_or_else(|error| panic!("{error}"));
            assert!(
                scheduled.to_string().contains(if target.as_gpu().is_some() { "tiles" } else { "panels" }),
                "{scheduled}"
            );
            crate::harness::assert_close(DType::F32, &run(&scheduled), &run(&func), "softmax of a matmul");
        }
    }
}

#[test]
fn matmul_with_large_k_is_accurate() {
    let positive = |shape: &[Index]| map("positive", &create_input(shape), |x| x * 0.01 + 0.1);
    let (a, b) = (positive(shape![3, 300_007]), positive(shape![300_007, 4]));
    let exact = matmul(&StrictAnalyzer, &cast(&a, DType::F64), &cast(&b, DType::F64)).unwrap();
    check_against_reference(
        list_cpu_targets(),
        &matmul(&StrictAnalyzer, &a, &b).unwrap(),
        &cast(&exact, DType::F32),
        &[&[]],
    );
}

#[test]
fn infinite_scale_is_not_folded_into_weights() {
    let scales = Tensor::constant("scales", DType::F32, &[9], f32::INFINITY.to_le_bytes().repeat(9).into());
    let matmul_output = matmul(&StrictAnalyzer, &create_input(shape![5, 20]), &create_weights(&[20, 9])).unwrap();
    check_kernels(
        &map("is_nan", &binary(&StrictAnalyzer, BinaryOp::Mul, &matmul_output, &scales).unwrap(), |x| x.is_nan()),
        &[&[]],
    );
}
