use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{BinaryOp, DType, Expr, Var};
use tilery_ops::{
    Extremum, StrictAnalyzer, arg_extreme, binary, cast, cumulative, map, reduce, reverse, softmax, standardize,
    transpose,
};

use crate::harness::{check_kernels, create_input, create_weights};
use crate::shape;

#[test]
fn reduce_handles_any_axes_and_extents() {
    let x = create_input(shape![3, 37, 71]);
    for (reducer, axes) in [
        (Reducer::Sum, &[0][..]),
        (Reducer::Max, &[1]),
        (Reducer::Min, &[2]),
        (Reducer::Sum, &[0, 2]),
        (Reducer::Max, &[0, 1, 2]),
    ] {
        check_kernels(&reduce(&x, reducer, axes, false).unwrap(), &[&[]]);
    }
    let [rows, columns] = ["rows", "columns"].map(Var::size);
    let size_cases = [(1, 1), (3, 0), (1100, 5), (2, 17001)].map(|(m, n)| [(&rows, m), (&columns, n)]);
    for axis in [0, 1] {
        let squares = map("square", &create_input(shape![&rows, &columns]), |x| &x * &x);
        check_kernels(
            &reduce(&squares, Reducer::Sum, &[axis], true).unwrap(),
            &size_cases.each_ref().map(|sizes| &sizes[..]),
        );
    }
    check_kernels(
        &reduce(&map("abs", &create_input(shape![1301, 9]), |x| x.abs()), Reducer::Sum, &[0], true).unwrap(),
        &[&[]],
    );
}

#[test]
fn a_normalization_is_one_kernel() {
    let rows = Var::size("rows");
    let x = create_input(shape![2, &rows, 203]);
    let normalized =
        binary(&StrictAnalyzer, BinaryOp::Mul, &standardize(&x, &[-1], 1e-5).unwrap(), &create_weights(&[203]))
            .unwrap();
    for y in [normalized, softmax(&x, &[-1]).unwrap()] {
        assert_eq!(check_kernels(&y, &[&[(&rows, 1)], &[(&rows, 45)]]).len(), 1);
    }
    check_kernels(&softmax(&create_input(shape![5, 19, 33]), &[1]).unwrap(), &[&[]]);
    check_kernels(&softmax(&create_input(shape![3, 53, 49]), &[-1]).unwrap(), &[&[]]);
    check_kernels(&softmax(&create_input(shape![1, 1001]), &[1]).unwrap(), &[&[]]);
}

#[test]
fn elementwise_ops_handle_every_dtype_and_stride() {
    let length = Var::size("length");
    for dtype in DType::ALL {
        let x = Tensor::placeholder("x", dtype, shape![3, &length]);
        let y = binary(&StrictAnalyzer, BinaryOp::Max, &x, &reverse(&x, &[1]).unwrap()).unwrap();
        check_kernels(&cast(&map("scaled", &cast(&y, DType::F32), |x| x * 300.0), DType::I16), &[&[(&length, 37)]]);
    }
    check_kernels(&transpose(&create_input(shape![3, 45, 270]), &[0, 2, 1]).unwrap(), &[&[]]);
    check_kernels(&map("gelu", &create_input(shape![7, 3, 1001]), |x| (x.erf() + 1.0) * x), &[&[]]);
}

#[test]
fn scans_and_argmax_match_interpreter() {
    let x = transpose(&create_input(shape![19, 35]), &[1, 0]).unwrap();
    for axis in [0, 1] {
        check_kernels(&cumulative(&x, Reducer::Sum, axis, false, axis == 0).unwrap(), &[&[]]);
        check_kernels(&arg_extreme(&StrictAnalyzer, &x, Extremum::Max, axis, false, false).unwrap(), &[&[]]);
    }
}

#[test]
fn only_a_true_softmax_divides_by_a_reciprocal() {
    // The second row's total is subnormal, so its reciprocal is infinite.
    let x = Tensor::compute("rows", shape![2, 9], |indices| Expr::from(&indices[0] * -95).cast(DType::F32));
    let x = binary(&StrictAnalyzer, BinaryOp::Add, &x, &create_input(shape![2, 9])).unwrap();
    let global_max = reduce(&x, Reducer::Max, &[0, 1], true).unwrap();
    let exponentials = map("exp", &binary(&StrictAnalyzer, BinaryOp::Sub, &x, &global_max).unwrap(), |x| x.exp());
    let probabilities = binary(
        &StrictAnalyzer,
        BinaryOp::Div,
        &exponentials,
        &reduce(&exponentials, Reducer::Sum, &[1], true).unwrap(),
    )
    .unwrap();
    check_kernels(&map("is_finite", &probabilities, |x| x.less_than(2.0)), &[&[]]);
}

#[test]
fn gather_of_reduction_is_not_fused_as_epilogue() {
    let order: Vec<u8> = (0..37_i64).flat_map(|index| (index * 5 % 37).to_le_bytes()).collect();
    let order = Tensor::constant("order", DType::I64, &[37], order.into());
    let row_sums = reduce(&create_input(shape![37, 20]), Reducer::Sum, &[1], false).unwrap();
    let gather_row =
        |index: &[_]| Expr::with_checked_index(order.at(index), &37.into(), "out of range", |row| row_sums.at([row]));
    check_kernels(&Tensor::compute("picked", shape![37], gather_row), &[&[]]);
}
