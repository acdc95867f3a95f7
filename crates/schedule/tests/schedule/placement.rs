use tilery_ir::Scope;
use tilery_schedule::ErrorKind::*;

use crate::support::*;

#[test]
fn compute_at_infers_tight_regions() {
    // The consumer's extent and expression, and the maximum producer instance count with tiles of 8.
    let cases = [
        ("64", "B[i]", 64),
        ("50", "B[i]", 56),
        ("64", "B[63 - i]", 64),
        ("21", "B[3 * i + 1]", 21),
        ("32", "B[62 - 2 * i]", 32),
        ("64", "B[i // 4]", 16),
        ("64", "B[(i + 7) % 64]", 64),
        ("64", "B[(i + 1) % 64] + B[(i - 1) % 64]", 80),
        ("32", "B[i] + B[i + 32]", 64),
        ("64", "B[63 - i] + B[(i + 7) % 64]", 128),
        ("64", "B[T.min(i + 2, 63)]", 62),
        ("64", "T.if_then_else(i > 0, B[i - 1], 0.0) + T.if_then_else(i < 63, B[i + 1], 0.0)", 78),
    ];
    for (extent, consumer, max_instances) in cases {
        let (func, mut s) = build_chain_schedule(extent, consumer);
        let [i] = get_innermost_loops(&s, "C");
        let [tile, _] = split_loop(&mut s, &i, [0, 8]);
        s.compute_at(&find_block(&s, "B"), &tile, false).unwrap();
        s.parallel(&tile).unwrap();
        assert!(count_instances(&s, "B") <= max_instances, "{} runs\n{}", count_instances(&s, "B"), s.func());
        assert_same_results(&func, &s, &[]);
    }
}

#[test]
fn uneven_inner_split_does_not_widen_tile() {
    let (func, mut s) = build_chain_schedule("64", "B[i]");
    let [i] = get_innermost_loops(&s, "C");
    let [tile, inner] = split_loop(&mut s, &i, [0, 6]);
    let [half, _] = split_loop(&mut s, &inner, [0, 4]);
    s.compute_at(&find_block(&s, "B"), &tile, false).unwrap();
    assert_eq!((count_instances(&s, "B"), format_allocation_extents(&s, "B")), (64, "[6]".into()));
    s.compute_at(&find_block(&s, "B"), &half, false).unwrap();
    assert_eq!(format_allocation_extents(&s, "B"), "[4]");
    assert_same_results(&func, &s, &[]);
}

#[test]
fn reverse_compute_at_runs_consumer_after_last_input() {
    for consumer in ["B[i] + B[i + 1]", "B[i + 1] + B[i]", "B[62 - i]", "B[i // 3]"] {
        let (func, mut s) = build_chain_schedule("63", consumer);
        let [i] = get_innermost_loops(&s, "B");
        let [tile, _] = split_loop(&mut s, &i, [0, 10]);
        s.reverse_compute_at(&find_block(&s, "C"), &tile, false).unwrap();
        assert_eq!(count_instances(&s, "C"), 63);
        assert_same_results(&func, &s, &[]);
    }
    let (_, mut s) = build_chain_schedule("64", "B[i] + B[63 - i]");
    let [i] = get_innermost_loops(&s, "B");
    assert_rejected(&mut s, Dependence, |s| s.reverse_compute_at(&find_block(s, "C"), &i, false));
}

#[test]
fn write_back_cannot_move_inside_reduction() {
    let (func, mut s) = build_matmul_schedule();
    let [i, j, k] = get_innermost_loops(&s, "C");
    let ([i0, i1], [j0, j1], [k0, k1]) =
        (split_loop(&mut s, &i, [0, 4]), split_loop(&mut s, &j, [0, 4]), split_loop(&mut s, &k, [0, 4]));
    s.reorder(&clone_vars(&[&i0, &k0, &j0, &i1, &k1, &j1])).unwrap();
    let write_back = s.cache_write(&find_block(&s, "C"), 0, Scope::Local).unwrap();
    assert_rejected(&mut s, Dependence, |s| s.reverse_compute_at(&write_back, &j0, false));
    s.reverse_compute_at(&write_back, &i0, false).unwrap();
    s.parallel(&i0).unwrap();
    assert_eq!(format_allocation_extents(&s, "C_local"), "[4, 20]");
    assert_same_results(&func, &s, &[]);
}

#[test]
fn precondition_failures_have_distinct_error_kinds() {
    let stages = [
        ("B", "S", "8", "B[i] = A[i] * 2.0"),
        ("C", "S", "8", "C[i] = B[i] + 1.0"),
        ("D", "S", "8", "D[i] = B[i] + C[i]"),
        ("E", "S", "8", "E[i] = A[i]"),
        ("again", "S", "8", "E[i] = E[i] + 1.0"),
    ];
    let (func, mut s) =
        parse_schedule(&build_staged_script("A: T.Buffer(8), D: T.Buffer(8)", &["B: 8", "C: 8", "E: 8"], &stages));
    let [[b], [c], [e], [again]] = ["B", "C", "E", "again"].map(|name| get_innermost_loops(&s, name));
    assert_rejected(&mut s, LoopIsAncestor, |s| s.compute_at(&find_block(s, "B"), &b, false));
    assert_rejected(&mut s, ConsumerOutsideLoop, |s| s.compute_at(&find_block(s, "B"), &c, false));
    assert_rejected(&mut s, ProducerOutsideLoop, |s| s.reverse_compute_at(&find_block(s, "D"), &c, false));
    assert_rejected(&mut s, OutputBlock, |s| s.compute_at(&find_block(s, "D"), &e, false));
    assert_rejected(&mut s, NotCompactDataflow, |s| s.compute_at(&find_block(s, "E"), &again, false));
    s.blockize(&e).unwrap();
    assert_rejected(&mut s, DifferentScope, |s| s.compute_at(&find_block(s, "C"), &e, false));
    s.move_block(&find_block(&s, "D"), &c, false).unwrap();
    assert_same_results(&func, &s, &[]);
}

#[test]
fn producer_cannot_move_past_write_of_its_input() {
    let stages = [("B", "S", "8", "B[i] = A[i] * 2.0"), ("A", "S", "8", "A[i] = 5.0"), ("C", "S", "8", "C[i] = B[i]")];
    let (_, mut s) = parse_schedule(&build_staged_script("A: T.Buffer(8), C: T.Buffer(8)", &["B: 8"], &stages));
    let [i] = get_innermost_loops(&s, "C");
    assert_rejected(&mut s, Dependence, |s| s.compute_at(&find_block(s, "B"), &i, false));
    assert_rejected(&mut s, Dependence, |s| s.compute_inline(&find_block(s, "B")));
}

#[test]
fn simple_compute_at_shares_leading_loops() {
    for (moved, target_block) in [("B", "C"), ("C", "B")] {
        let (func, mut s) = build_chain_schedule("64", "B[i] + 1.0");
        let ([moved_loop], [target_loop]) = (get_innermost_loops(&s, moved), get_innermost_loops(&s, target_block));
        let ([_, kept], [shared, _]) =
            (split_loop(&mut s, &moved_loop, [4, 16]), split_loop(&mut s, &target_loop, [4, 16]));
        s.simple_compute_at(&find_block(&s, moved), &shared).unwrap();
        assert_eq!(get_innermost_loops(&s, moved), [shared, kept]);
        assert_same_results(&func, &s, &[]);
    }
    let (_, mut s) = build_chain_schedule("64", "B[63 - i]");
    let [i] = get_innermost_loops(&s, "B");
    assert_rejected(&mut s, Dependence, |s| s.simple_compute_at(&find_block(s, "C"), &i));
}

#[test]
fn inlining_removes_the_temporary() {
    for (extent, consumer, is_reversible) in
        [("64", "B[63 - i] * B[63 - i]", true), ("50", "B[i + 3]", true), ("63", "B[i] + B[i + 1]", false)]
    {
        let (func, mut s) = build_chain_schedule(extent, consumer);
        let [i] = get_innermost_loops(&s, "B");
        split_loop(&mut s, &i, [8, 16]);
        let mut reversed = s.clone();
        assert_rejected(&mut s, OutputBlock, |s| s.compute_inline(&find_block(s, "C")));
        s.compute_inline(&find_block(&s, "B")).unwrap();
        assert!(s.func().temps.is_empty());
        assert_same_results(&func, &s, &[]);
        assert_eq!(reversed.reverse_compute_inline(&find_block(&s, "C")).is_ok(), is_reversible);
        assert_eq!(reversed.func().temps.is_empty(), is_reversible);
        assert_same_results(&func, &reversed, &[]);
    }
}

#[test]
fn fused_loop_tile_computes_only_required_points() {
    for (shape, sizes) in [("7, 29", &[][..]), ("m, n", &[7, 29])] {
        let stages = [("B", "SS", shape, "B[i, j] = A[i, j] * 2.0"), ("C", "SS", shape, "C[i, j] = B[i, j] + 1.0")];
        let params = format!("A: T.Buffer(({shape})), C: T.Buffer(({shape}))");
        for (target_block, moved_block) in [("C", "B"), ("B", "C")] {
            let (func, mut s) = parse_schedule(&build_staged_script(&params, &[&format!("B: ({shape})")], &stages));
            let fused = s.fuse(&get_innermost_loops::<2>(&s, target_block)).unwrap();
            let [tile, _] = split_loop(&mut s, &fused, [0, 12]);
            s.move_block(&find_block(&s, moved_block), &tile, false).unwrap();
            s.parallel(&tile).unwrap();
            assert!(!sizes.is_empty() || count_instances(&s, moved_block) == 7 * 29, "{}", s.func());
            assert_same_results(&func, &s, sizes);
        }
    }
}

#[test]
fn clipped_3d_tile_allows_cooperative_fetch() {
    let stages =
        [("B", "SSS", "8, 6, 3", "B[i, j, k] = A[i, j, k]"), ("C", "SSS", "16, 6, 3", "C[i, j, k] = B[i % 8, j, k]")];
    let (func, mut s) = parse_schedule(&build_staged_script(
        "A: T.Buffer((8, 6, 3)), C: T.Buffer((16, 6, 3))",
        &["B: (8, 6, 3)"],
        &stages,
    ));
    let [i, j, _] = get_innermost_loops(&s, "C");
    let ([repeat, _, row], [columns, _]) = (split_loop(&mut s, &i, [0, 2, 4]), split_loop(&mut s, &j, [0, 4]));
    s.reorder(&clone_vars(&[&columns, &row])).unwrap();
    s.compute_at(&find_block(&s, "B"), &columns, false).unwrap();
    s.parallel(&repeat).unwrap();
    let fused = s.fuse(&get_innermost_loops::<3>(&s, "B")).unwrap();
    split_loop(&mut s, &fused, [0, 2, 4]);
    assert_eq!(format_allocation_extents(&s, "B"), "[4, 4, 3]");
    assert_same_results(&func, &s, &[]);
}
