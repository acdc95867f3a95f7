use tilery_ir::{AxisKind, Index, parse};
use tilery_schedule::ErrorKind::*;
use tilery_schedule::Intrinsic;

use crate::support::*;

fn build_row_reduction_script(body: &str) -> String {
    build_staged_script("A: T.Buffer((3, n)), B: T.Buffer(3)", &[], &[("B", "SR", "3, n", body)])
}

#[test]
fn rfactor_initializes_empty_partial_results() {
    for body in ["B[i] = 5.0; B[i] = B[i] + A[i, j]", "B[i] = -9.0; B[i] = T.max(A[i, j] - 5.0, B[i])"] {
        for factored in [0, 1] {
            let (func, mut s) = parse_schedule(&build_row_reduction_script(body));
            let [i, j] = get_innermost_loops(&s, "B");
            let parts = split_loop(&mut s, &j, [0, 8]);
            assert_rejected(&mut s, InvalidArgument, |s| s.rfactor(&i, 0));
            assert_rejected(&mut s, InvalidArgument, |s| s.rfactor(&parts[factored], 2));
            s.rfactor(&parts[factored], 0).unwrap();
            s.parallel(&parts[factored]).unwrap();
            [0, 3, 21].iter().for_each(|n| assert_same_results(&func, &s, &[*n]));
        }
    }
}

#[test]
fn only_commuting_updates_are_reordered() {
    let (func, mut s) = parse_schedule(&build_row_reduction_script("B[i] = 0.0; B[i] = A[i, j] - B[i]"));
    let [i, j] = get_innermost_loops(&s, "B");
    let [outer, inner] = split_loop(&mut s, &j, [0, 4]);
    assert_rejected(&mut s, Dependence, |s| s.reorder(&clone_vars(&[&inner, &outer])));
    assert_rejected(&mut s, Race, |s| s.vectorize(&inner));
    assert_rejected(&mut s, UnsupportedForm, |s| s.rfactor(&inner, 0));
    s.reorder(&[outer, inner, i]).unwrap();
    assert_same_results(&func, &s, &[9]);
}

#[test]
fn lanes_and_gpu_threads_may_reduce_but_cpu_threads_may_not() {
    let (func, mut s) = build_matmul_schedule();
    let [_, _, k] = get_innermost_loops(&s, "C");
    assert_rejected(&mut s, Race, |s| s.parallel(&k));
    assert_rejected(&mut s, Race, |s| s.bind(&k, "blockIdx.x".parse().unwrap()));
    s.bind(&k, "threadIdx.x".parse().unwrap()).unwrap();
    s.vectorize(&k).unwrap();
    assert_same_results(&func, &s, &[]);
}

#[test]
fn decompose_reduction_preserves_init_guards() {
    for level in 0..4 {
        let (func, mut s) = parse_schedule(&build_row_reduction_script("B[i] = 1.0; B[i] = B[i] + A[i, j]"));
        let [i, j] = get_innermost_loops(&s, "B");
        let all = [split_loop(&mut s, &i, [12, 0]), split_loop(&mut s, &j, [0, 4])].concat();
        let update = find_block(&s, "B");
        let init = s.decompose_reduction(&update, &all[level]).unwrap();
        assert_eq!([find_block(&s, "B_init"), find_block(&s, "B_update")], [init, update.clone()]);
        assert_rejected(&mut s, UnsupportedForm, |s| s.decompose_reduction(&update, &all[0]));
        [0, 7].iter().for_each(|n| assert_same_results(&func, &s, &[*n]));
    }
}

fn build_matmul_tile_script(step: &str) -> String {
    let params = "A: T.Buffer((4, 4)), B: T.Buffer((4, 4)), C: T.Buffer((4, 4))";
    build_staged_script(params, &[], &[("tile", "SSR", "4, 4, 4", step)])
}

#[test]
fn blockize_and_tensorize_replace_matching_tiles() {
    let description = || parse(&build_matmul_tile_script("C[i, j] = C[i, j] + A[i, k] * B[k, j]")).unwrap();
    let implementation = parse(&build_matmul_tile_script("C[3 - i, j] = C[3 - i, j] + B[k, j] * A[3 - i, k]")).unwrap();
    let intrinsic = Intrinsic::new("product", description(), implementation).unwrap();
    let mismatched = parse(&build_matmul_tile_script("C[i, j] = C[i, j] + A[i, k] * B[j, k]")).unwrap();
    assert_eq!(Intrinsic::new("product", description(), mismatched).unwrap_err().kind, InvalidArgument);

    for (reduction_extent, operand, is_match) in [(8, "B[k, j]", true), (7, "B[k, j]", false), (8, "B[j, k]", false)] {
        let body = format!("C[i, j] = 0.0; C[i, j] = C[i, j] + A[i, k] * {operand}");
        let params = "A: T.Buffer((12, 8)), B: T.Buffer((8, 8)), C: T.Buffer((12, 8))";
        let (func, mut s) = parse_schedule(&build_staged_script(
            params,
            &[],
            &[("C", "SSR", &format!("12, 8, {reduction_extent}"), &body)],
        ));
        let [[i0, i1], [j0, j1], [k0, k1]] = get_innermost_loops(&s, "C").map(|var| split_loop(&mut s, &var, [0, 4]));
        s.reorder(&clone_vars(&[&i0, &j0, &k0, &i1, &j1, &k1])).unwrap();
        let outer = s.blockize(&i1).unwrap();
        let axes: Vec<(AxisKind, Index)> =
            s.lookup_block(&outer).unwrap().axes.iter().map(|axis| (axis.kind, axis.extent.clone())).collect();
        assert_eq!(axes, [(AxisKind::Spatial, 3.into()), (AxisKind::Spatial, 2.into()), (AxisKind::Reduce, 2.into())]);
        assert_same_results(&func, &s, &[]);
        if is_match {
            s.tensorize(&outer, &intrinsic).unwrap();
            s.decompose_reduction(&outer, &k0).unwrap();
            s.parallel(&i0).unwrap();
            assert!(s.get_block("tile").is_ok() && s.get_block("C").is_err());
            assert_same_results(&func, &s, &[]);
        } else {
            assert_rejected(&mut s, UnsupportedForm, |s| s.tensorize(&outer, &intrinsic));
        }
    }
}
