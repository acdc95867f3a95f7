//! Real object code for processors that this machine may lack. AArch64 code runs, under emulation if need be.
//! AVX-512 code is linked, which fails on an undefined symbol or a relocation that the loader does not know.

use rustc_hash::FxHashMap;
use tilery_base::{Feature, Isa, Target};
use tilery_ir::te::Tensor;
use tilery_ir::{BinaryOp, DType, Expr, PackedDot, Var};
use tilery_ops::{StrictAnalyzer, binary, cast, gather, map, matmul, relu, softmax, standardize};
use tilery_plan::partition_graph;
use tilery_runtime::Image;

use crate::convolutions::build_conv_layer;
use crate::harness::{LoadedKernel, Sizes, build_scheduled_func, check_on_targets, create_constant, create_input};
use crate::matmuls::{build_attention, build_dense_layer};
use crate::shape;

/// Returns the names of the AArch64 kernels.
fn check_cross_targets(output: &Tensor, size_cases: &[Sizes]) -> Vec<String> {
    check_with_dot_product(false, output, size_cases)
}

fn check_with_dot_product(byte_dot_product: bool, output: &Tensor, size_cases: &[Sizes]) -> Vec<String> {
    let [avx512, neon] = [(Isa::Avx512, Feature::Avx512Vnni), (Isa::Neon, Feature::DotProd)]
        .map(|(isa, feature)| Target::from_isa(isa).with_features(byte_dot_product.then_some(feature)).with_threads(2));
    let mut plan = partition_graph(&[vec![output.clone()]], &avx512);
    for kernel in plan.constants.into_iter().chain(plan.segments.remove(0).kernels) {
        let compiled = tilery_codegen::compile_kernel(&build_scheduled_func(&kernel, &avx512), &avx512).unwrap();
        Image::link([&compiled.object[..]]).unwrap();
    }
    check_on_targets([neon], output, size_cases)
}

#[test]
fn matmuls_match_interpreter() {
    let rows = Var::size("rows");
    let y = relu(&build_dense_layer(&create_input(shape![&rows, 67]), 67, 101), 0.0).unwrap();
    assert_eq!(check_cross_targets(&y, &[&[(&rows, 1)], &[(&rows, 49)], &[(&rows, 0)]]), ["product"]);
    check_cross_targets(&build_attention(&2.into(), &19.into()), &[&[]]);
}

#[test]
fn winograd_and_depthwise_convs_match_interpreter() {
    let x = build_conv_layer(&create_input(shape![1, 2, 13, 10]), 35, 1, 1, 1);
    assert!(check_cross_targets(&build_conv_layer(&x, 43, 3, 1, 1), &[&[]]).contains(&"winograd".into()));
    check_cross_targets(&build_conv_layer(&build_conv_layer(&x, 35, 3, 1, 35), 35, 5, 2, 35), &[&[]]);
}

#[test]
fn normalizations_match_interpreter() {
    let length = Var::size("length");
    let x = map("scaled", &create_input(shape![5, &length]), |x| x * 40.0);
    for y in [softmax(&x, &[-1]), standardize(&x, &[-1], 1e-5)] {
        check_cross_targets(&y.unwrap(), &[&[(&length, 3)], &[(&length, 203)]]);
    }
}

/// None of these may become a call to the C library.
#[test]
fn math_functions_need_no_libm() {
    let functions: [fn(&Expr) -> Expr; 8] =
        [Expr::exp, Expr::log, Expr::sin, Expr::tanh, Expr::erf, Expr::sqrt, Expr::floor, Expr::round];
    for dtype in [DType::F32, DType::F64] {
        let x = Tensor::placeholder("x", dtype, shape![37]);
        for function in functions {
            check_cross_targets(&map("function", &x, |x| function(&(x * 6.0 + 3.5))), &[&[]]);
        }
    }
}

#[test]
fn integer_matmuls_match_interpreter() {
    let centered = |x: &Tensor, zero: i64| map("centered", &cast(x, DType::I32), |x| x - zero);
    for (k_extent, byte_dot_product) in [(67, false), (70, false), (68, true)] {
        let a = centered(&Tensor::placeholder("a", DType::U8, shape![13, k_extent]), 255);
        let matmul_output =
            matmul(&StrictAnalyzer, &a, &centered(&create_constant(DType::I8, &[k_extent, 43]), 127)).unwrap();
        check_with_dot_product(byte_dot_product, &matmul_output, &[&[]]);
    }
}

#[test]
fn signed_byte_dot_product_matches_the_interpreter_with_and_without_sdot() {
    let words = Tensor::placeholder("words", DType::I32, shape![37]);
    let dot_products = map("dot", &words, |word| PackedDot::SignedBytes.build_expr(&word, &(&word * 0x3501_7b4d)));
    for has_sdot in [false, true] {
        check_with_dot_product(has_sdot, &dot_products, &[&[]]);
    }
}

/// The compiler's support library has routines for some of these, and the loader has none.
#[test]
fn every_type_converts_to_and_from_narrow_floats() {
    for dtype in DType::ALL {
        for narrow in [DType::F16, DType::BF16] {
            check_cross_targets(&cast(&Tensor::placeholder("x", narrow, shape![37]), dtype), &[&[]]);
            // The bits of the result: a wide integer becomes infinite, and infinities have no relative error.
            let narrowed = cast(&Tensor::placeholder("x", dtype, shape![37]), narrow);
            check_cross_targets(&map("bits", &narrowed, |x| x.bitcast(DType::U16)), &[&[]]);
        }
    }
    let x = Tensor::placeholder("x", DType::F16, shape![3, 37]);
    check_cross_targets(
        &binary(&StrictAnalyzer, BinaryOp::Mul, &x, &create_constant(DType::F16, &[37])).unwrap(),
        &[&[]],
    );
}

#[test]
fn a_gather_reports_an_index_out_of_range() {
    let indices = Tensor::placeholder("indices", DType::U8, shape![9]);
    check_cross_targets(&gather(&StrictAnalyzer, &create_input(shape![256, 11]), &indices, 0).unwrap(), &[&[]]);

    let (table, target) = (create_input(shape![8, 11]), Target::from_isa(Isa::Neon));
    let mut plan = partition_graph(&[vec![gather(&StrictAnalyzer, &table, &indices, 0).unwrap()]], &target);
    let built = LoadedKernel::new(plan.segments[0].kernels.remove(0), &target);
    let memory = FxHashMap::from_iter([(table, vec![0; 8 * 11 * 4]), (indices, (0..9).collect())]);
    let message = built.run(&memory, 9 * 11 * 4, &|_| None, 1).unwrap_err();
    assert!(message.contains("out of range for axis 0"), "{message}");
}

#[test]
fn four_bit_weights_match_interpreter() {
    let (rows, quantized_weights, scales) =
        (Var::size("rows"), create_constant(DType::U8, &[43, 64]), create_constant(DType::F32, &[43, 2]));
    let weights = Tensor::compute("weights", shape![64, 43], |indices| {
        ((quantized_weights.at([&indices[1], &indices[0]]) & 15_i64).cast(DType::F32) - 8.0)
            * scales.at([&indices[1], &(&indices[0] / 32)])
    });
    let (bytes, data_scales) =
        (Tensor::placeholder("bytes", DType::I8, shape![&rows, 64]), create_input(shape![&rows, 2]));
    let rounded = Tensor::compute("rounded", bytes.shape(), |indices| {
        bytes.at(indices).cast(DType::F32) * data_scales.at([&indices[0], &(&indices[1] / 32)])
    });
    for (x, byte_dot_product) in [(create_input(shape![&rows, 64]), false), (rounded.clone(), false), (rounded, true)] {
        let matmul_output = matmul(&StrictAnalyzer, &x, &weights).unwrap();
        check_with_dot_product(byte_dot_product, &matmul_output, &[&[(&rows, 1)], &[(&rows, 13)]]);
    }
}
