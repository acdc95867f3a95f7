use tilery_ir::{Func, Index, LoopKind};
use tilery_schedule::ErrorKind::*;
use tilery_schedule::{BufferIndex, IndexMap, Schedule, merge_funcs};

use crate::support::*;

/// `A[i + 1, j + 1]` is computed from the element at the indices `source`.
fn build_wavefront(source: &str) -> (Func, Schedule) {
    let body = format!("A[i + 1, j + 1] = A[{source}] + 1.0");
    parse_schedule(&build_staged_script("A: T.Buffer((8, 8))", &[], &[("A", "SS", "6, 6", &body)]))
}

#[test]
fn split_guards_uneven_and_oversized_factors() {
    for (given, extents) in [([0, 4], [4, 4]), ([12, 0], [12, 2]), ([8, 16], [8, 16]), ([0, 100], [1, 100])] {
        let (func, mut s) = build_matmul_schedule();
        let [i, _, _] = get_innermost_loops(&s, "C");
        assert_eq!(split_loop(&mut s, &i, given).map(|var| s.extent(&var).unwrap()), extents.map(Index::from));
        assert_eq!(count_instances(&s, "C"), 13 * 19 * 29);
        assert_same_results(&func, &s, &[]);
    }
}

#[test]
fn split_rejects_invalid_factors_and_consumed_loops() {
    let (_, mut s) = build_matmul_schedule();
    let [i, j, _] = get_innermost_loops(&s, "C");
    for invalid_factors in [&[0, 0][..], &[], &[2, 3], &[0, -4], &[0, 1 << 30, 1 << 30], &[0, i64::MAX]] {
        assert_rejected(&mut s, InvalidArgument, |s| s.split(&i, &to_factors(invalid_factors)));
    }
    assert_rejected(&mut s, InvalidArgument, |s| s.split(&i, &[None, Some((&j).into())]));
    split_loop(&mut s, &i, [0, 4]);
    assert_rejected(&mut s, InvalidHandle, |s| s.unroll(&i));
}

#[test]
fn symbolic_loops_split_and_fuse() {
    let params = "A: T.Buffer((n, m)), B: T.Buffer((n, m))";
    let (func, mut s) =
        parse_schedule(&build_staged_script(params, &[], &[("B", "SS", "n, m", "B[i, j] = A[i, j] + 1.0")]));
    let [n, m] = [0, 1].map(|size_index| Index::from(&func.sizes[size_index]));
    let fused = s.fuse(&get_innermost_loops::<2>(&s, "B")).unwrap();
    assert_rejected(&mut s, UnsupportedForm, |s| s.vectorize(&fused));
    assert_rejected(&mut s, InvalidArgument, |s| s.split(&fused, &[None, Some(&n + &m)]));
    let parts = s.split(&fused, &[None, Some(m)]).unwrap();
    assert_eq!(s.extent(&parts[0]).unwrap(), n);
    s.parallel(&parts[0]).unwrap();
    [[3, 5], [0, 2], [2, 0]].iter().for_each(|sizes| assert_same_results(&func, &s, sizes));
}

#[test]
fn flattened_loops_bind_one_axis() {
    let (func, mut s) = build_matmul_schedule();
    let [i, j, k] = get_innermost_loops(&s, "C");
    assert_rejected(&mut s, UnsupportedForm, |s| s.fuse(&[i.clone(), k]));
    let flat = s.flatten_loops(&[i, j]).unwrap();
    let axes = &s.lookup_block(&find_block(&s, "C")).unwrap().axes;
    assert_eq!((axes.len(), &axes[0].binding), (2, &Index::from(&flat)));
    s.parallel(&flat).unwrap();
    assert_same_results(&func, &s, &[]);
}

#[test]
fn reorder_respects_dependences() {
    let (func, mut s) = build_wavefront("i, j");
    let [i, j] = get_innermost_loops(&s, "A");
    s.reorder(&[j, i]).unwrap();
    assert_same_results(&func, &s, &[]);

    let (_, mut s) = build_wavefront("i, j + 2");
    let [i, j] = get_innermost_loops(&s, "A");
    assert_rejected(&mut s, Dependence, |s| s.reorder(&[j.clone(), i.clone()]));
    assert_rejected(&mut s, InvalidArgument, |s| s.reorder(&[j.clone(), j.clone()]));
}

#[test]
fn concurrent_loops_respect_dependences() {
    let (func, mut s) = build_wavefront("i, j + 2");
    let [i, j] = get_innermost_loops(&s, "A");
    assert_rejected(&mut s, Race, |s| s.parallel(&i));
    s.vectorize(&j).unwrap();
    assert_same_results(&func, &s, &[]);

    // A legal interchange can still turn a parallel loop into a race.
    let (_, mut s) = build_wavefront("i, j");
    let [i, j] = get_innermost_loops(&s, "A");
    s.parallel(&j).unwrap();
    assert_rejected(&mut s, Race, |s| s.reorder(&[j, i]));
}

#[test]
fn reorder_handles_guards_triangular_loops_and_siblings() {
    let script = |start: &str| {
        format!(
            "def main(A: T.Buffer((6, 6)), S: T.Buffer(7)):
    for i in range(6):
        S[i + 1] = {start}
        if i != 3:
            for j in range(i + 1):
                S[i + 1] = S[i + 1] + A[i, j]"
        )
    };
    let (func, mut s) = parse_schedule(&script("1.0"));
    let order: Vec<_> = s.all_loops().into_iter().rev().collect();
    s.reorder(&order).unwrap();
    assert_eq!(s.all_loops()[1..], order);
    assert_same_results(&func, &s, &[]);

    // Here each init reads the previous completed sum, so the inits cannot all run first.
    let (_, mut s) = parse_schedule(&script("S[i]"));
    let order: Vec<_> = s.all_loops().into_iter().rev().collect();
    assert_rejected(&mut s, Dependence, |s| s.reorder(&order));
}

#[test]
fn merge_respects_dependences() {
    let (func, mut s) = build_chain_schedule("64", "B[i] + B[i // 2]");
    let merged = s.merge(&s.all_loops()).unwrap();
    assert_eq!(s.blocks_under(&merged).unwrap(), s.all_blocks());
    assert_same_results(&func, &s, &[]);

    assert_rejected(&mut build_chain_schedule("64", "B[63 - i]").1, Dependence, |s| s.merge(&s.all_loops()));
    assert_rejected(&mut build_chain_schedule("32", "B[i]").1, InvalidArgument, |s| s.merge(&s.all_loops()));
}

#[test]
fn loop_partition_appends_remainder_part() {
    let (func, mut s) = build_matmul_schedule();
    let [_, _, k] = get_innermost_loops(&s, "C");
    assert_rejected(&mut s, InvalidArgument, |s| s.loop_partition(&k, &to_factors(&[20, 10])));
    let parts = s.loop_partition(&k, &to_factors(&[1, 24])).unwrap();
    assert_eq!(parts.iter().map(|var| s.extent(var).unwrap()).collect::<Vec<_>>(), [1, 24, 4].map(Index::from));
    let unit = s.add_unit_loop(&parts[1]).unwrap();
    s.bind(&unit, "blockIdx.x".parse().unwrap()).unwrap();
    assert!(matches!(s.get_loop(&unit).unwrap().kind, LoopKind::Bound(_)));
    assert_same_results(&func, &s, &[]);
}

#[test]
fn error_underlines_offending_loop() {
    let (_, mut s) = build_matmul_schedule();
    let [_, _, k] = get_innermost_loops(&s, "C");
    let message = s.parallel(&k).unwrap_err().to_string();
    assert!(message.starts_with("parallel: iterations of loop k0 run at once"), "{message}");
    assert!(message.ends_with(&s.func().format_with_loop_underlined(&k)), "{message}");
}

#[test]
fn merged_functions_share_parameters_by_name() {
    let part = |params, name, body| parse_schedule(&build_staged_script(params, &[], &[(name, "S", "n", body)])).0;
    let first = part("A: T.Buffer(n), B: T.Buffer(n)", "B", "B[i] = A[i] + 1.0");
    let second = part("B: T.Buffer(n), C: T.Buffer(n)", "C", "C[i] = B[i] * 2.0");
    let merged = merge_funcs(&[first.clone(), second]).unwrap();
    assert_eq!((merged.params.len(), merged.sizes.len()), (3, 1));
    let s = Schedule::new(merged);
    assert_eq!(s.get_consumers(&find_block(&s, "B")).unwrap(), [find_block(&s, "C")]);
    assert_eq!(s.get_producers(&find_block(&s, "C")).unwrap(), [find_block(&s, "B")]);
    assert_eq!(s.get_child_blocks(&s.root_block()).unwrap(), s.get_output_blocks());

    let clashing = part("B: T.Buffer((n, 2))", "C", "B[i, 0] = 0.0");
    assert_eq!(merge_funcs(&[first, clashing]).unwrap_err().kind, InvalidArgument);
}

#[test]
fn repeated_steps_are_rejected_at_size_limits() {
    let (_, mut s) = build_matmul_schedule();
    let add_loop = |s: &mut Schedule| s.add_unit_loop(&find_block(s, "C"));
    assert!((0..1000).any(|_| add_loop(&mut s).is_err()));
    assert_rejected(&mut s, InvalidArgument, add_loop);

    let (_, mut s) = build_chain_schedule("60", "B[i]");
    let shuffle = |s: &mut Schedule, factor| {
        let [i] = get_innermost_loops(s, "C");
        let parts = s.split(&i, &to_factors(&[0, factor]))?;
        s.reorder(&clone_vars(&[&parts[1], &parts[0]]))?;
        s.fuse(&clone_vars(&[&parts[1], &parts[0]]))
    };
    let failure = [3, 4, 5].into_iter().cycle().take(100).find_map(|factor| shuffle(&mut s, factor).err());
    assert!(failure.is_some_and(|error| matches!(error.kind, InvalidArgument | Dependence)));
}

#[test]
fn bounds_are_still_provable_after_fusing_equal_sizes() {
    let params = "A: T.Buffer((n, n, n)), C: T.Buffer((n, n, n))";
    let stages = [
        ("B", "SSS", "n, n, n", "B[i, j, k] = A[k, j, i]"),
        ("C", "SSS", "n, n, n", "C[i, j, k] = B[i, j, k] + B[k, j, i]"),
    ];
    let (func, mut s) = parse_schedule(&build_staged_script(params, &["B: (n, n, n)"], &stages));
    s.transform_layout(
        &find_block(&s, "B"),
        BufferIndex::Write(0),
        &IndexMap::new(3, |indices| vec![&indices[0] / 2, &indices[0] % 2, indices[1].clone(), indices[2].clone()]),
        None,
    )
    .unwrap();
    let flat = s.flatten_loops(&get_innermost_loops::<3>(&s, "C")).unwrap();
    s.compute_at(&find_block(&s, "B"), &flat, false).unwrap();
    [0, 3].iter().for_each(|n| assert_same_results(&func, &s, &[*n]));
}
