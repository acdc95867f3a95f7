//! The schedules that fast kernels need must be accepted, with their temporaries shrunk to tiles.

use tilery_ir::te::{Reducer, Tensor, create_func};
use tilery_ir::{DType, Expr, Func, Index, Var};
use tilery_schedule::Schedule;

use crate::support::{
    assert_same_results, clone_vars, format_allocation_extents, get_innermost_loops, split_loop, to_factors,
};

fn create_input(name: &str, shape: &[Index]) -> Tensor {
    Tensor::placeholder(name, DType::F32, shape)
}

fn to_shape<const N: usize>(extents: [i64; N]) -> [Index; N] {
    extents.map(Index::from)
}

/// A matmul with packed weights, whose accumulator is padded to whole panels.
fn build_dense(batch: Index, length: Index, reduction_extent: Index) -> Func {
    let rows = &batch * &length;
    let (a, w) = (
        create_input("A", &[rows.clone(), reduction_extent.clone()]),
        create_input("W", &[5.into(), reduction_extent.clone(), 16.into()]),
    );
    let acc = Tensor::reduce("acc", &[rows, 5.into(), 16.into()], Reducer::Sum, &[reduction_extent], |i, k| {
        a.at([&i[0], &k[0]]) * w.at([&i[1], &k[0], &i[2]])
    });
    let out = Tensor::compute("out", &[batch, length.clone(), 70.into()], |i| {
        acc.at([&i[0] * &length + &i[1], &i[2] / 16, &i[2] % 16]).max(0.0)
    });
    create_func("dense", &[a, w], &[out]).unwrap()
}

/// Tiles `block`'s three spatial loops and one reduction loop as a register tile.
fn apply_register_tiling(s: &mut Schedule, block: &str) {
    let [row, panel, column, k] = get_innermost_loops(s, block);
    let [vector, lane] = split_loop(s, &column, [0, 8]);
    let [k_outer, k_inner] = split_loop(s, &k, [0, 4]);
    s.reorder(&clone_vars(&[&k_outer, &k_inner, &row, &panel, &vector, &lane])).unwrap();
    for var in [&k_inner, &row, &vector] {
        s.unroll(var).unwrap();
    }
    s.vectorize(&lane).unwrap();
    s.decompose_reduction(&s.get_block(block).unwrap(), &k_outer).unwrap();
}

#[test]
fn register_tiling_accepts_symbolic_sizes() {
    let [b, l, k] = ["B", "S", "K"].map(|name| Index::from(Var::size(name)));
    let cases = [
        (build_dense(b.clone(), l.clone(), 9.into()), vec![vec![3, 19], vec![1, 1], vec![2, 0]]),
        (build_dense(b, l, k), vec![vec![2, 7, 5], vec![2, 3, 0]]),
        (build_dense(2.into(), 25.into(), 8.into()), vec![vec![]]),
    ];
    for (func, all_sizes) in cases {
        let mut s = Schedule::new(func.clone());
        let [batch, token, column] = get_innermost_loops(&s, "out");
        let row = s.fuse(&[batch, token]).unwrap();
        let [m0, m1, m2] = split_loop(&mut s, &row, [0, 8, 6]);
        let [n0, n1, n2, n3] = split_loop(&mut s, &column, [0, 4, 2, 8]);
        s.reorder(&clone_vars(&[&m0, &n0, &n1, &m1, &m2, &n2, &n3])).unwrap();
        let task = s.fuse(&[m0, n0]).unwrap();
        s.compute_at(&s.get_block("acc").unwrap(), &m1, true).unwrap();
        apply_register_tiling(&mut s, "acc");
        s.unroll(&m2).unwrap();
        s.vectorize(&n3).unwrap();
        s.parallel(&task).unwrap();
        assert_eq!(format_allocation_extents(&s, "acc"), "[6, 1, 16]", "{}", s.func());
        all_sizes.iter().for_each(|sizes| assert_same_results(&func, &s, sizes));
    }
}

#[test]
fn loop_partition_allows_two_tile_heights() {
    let func = build_dense(1.into(), 16.into(), 8.into());
    let mut s = Schedule::new(func.clone());
    let [row, _] = get_innermost_loops(&s, "out");
    let parts = s.loop_partition(&row, &to_factors(&[6, 0])).unwrap();
    s.clone_producer(&s.get_block("acc").unwrap(), &parts[1]).unwrap();
    for (consumer, producer, height) in [("out", "acc", 6), ("out_part1", "acc_clone", 5)] {
        let [row, column] = get_innermost_loops(&s, consumer);
        let ([m0, m1], [n0, n1]) = (split_loop(&mut s, &row, [0, height]), split_loop(&mut s, &column, [0, 16]));
        s.reorder(&clone_vars(&[&m0, &n0, &m1, &n1])).unwrap();
        s.compute_at(&s.get_block(producer).unwrap(), &n0, true).unwrap();
        apply_register_tiling(&mut s, producer);
        assert_eq!(format_allocation_extents(&s, producer), format!("[{height}, 1, 16]"));
    }
    assert_same_results(&func, &s, &[]);
}

#[test]
fn loop_partition_duplicates_private_temporaries() {
    let func = build_dense(1.into(), Var::size("S").into(), 8.into());
    let mut s = Schedule::new(func.clone());
    let [row, _] = get_innermost_loops(&s, "out");
    s.compute_at(&s.get_block("acc").unwrap(), &row, false).unwrap();
    for part in s.loop_partition(&row, &to_factors(&[3, 0])).unwrap() {
        assert_eq!(s.blocks_under(&part).unwrap().len(), 2);
        s.parallel(&part).unwrap();
    }
    assert_eq!(format_allocation_extents(&s, "acc_part1"), "[1, 5, 16]");
    [0, 2, 7].iter().for_each(|length| assert_same_results(&func, &s, &[*length]));
}

#[test]
fn row_stages_fuse_with_vectorized_reductions() {
    let [rows, n] = ["R", "N"].map(|name| Index::from(Var::size(name)));
    let (full_shape, per_row) = ([rows.clone(), n.clone()], [rows]);
    let x = create_input("X", &full_shape);
    let row_max = Tensor::reduce("row_max", &per_row, Reducer::Max, &full_shape[1..], |i, k| x.at([&i[0], &k[0]]));
    let shifted = Tensor::compute("shifted", &full_shape, |i| x.at(i) - row_max.at(&i[..1]));
    let row_sum = Tensor::reduce("total", &per_row, Reducer::Sum, &full_shape[1..], |i, k| shifted.at([&i[0], &k[0]]));
    let out = Tensor::compute("out", &full_shape, |i| shifted.at(i) + row_sum.at(&i[..1]));
    let func = create_func("rows", &[x], &[out]).unwrap();

    let mut s = Schedule::new(func.clone());
    let [row, _] = get_innermost_loops(&s, "out");
    for stage in ["total", "shifted", "row_max"] {
        s.compute_at(&s.get_block(stage).unwrap(), &row, false).unwrap();
    }
    for stage in ["out", "total", "shifted", "row_max"] {
        let [column] = get_innermost_loops(&s, stage);
        let [outer, lane] = split_loop(&mut s, &column, [0, 8]);
        if stage == "total" {
            let partial = s.rfactor(&lane, -1).unwrap();
            s.decompose_reduction(&partial, &outer).unwrap();
        }
        s.vectorize(&lane).unwrap();
    }
    s.parallel(&row).unwrap();
    assert_eq!(
        ["row_max", "shifted", "total_rf"].map(|name| format_allocation_extents(&s, name)),
        ["[1]", "[1, (N + 7) // 8 * 8]", "[1, 8]"]
    );
    [[3, 19], [2, 3], [2, 0]].iter().for_each(|sizes| assert_same_results(&func, &s, sizes));
}

#[test]
fn attention_accepts_nested_tiling() {
    let [heads, n] = ["H", "S"].map(|name| Index::from(Var::size(name)));
    let tokens = [heads.clone(), n.clone(), 16.into()];
    let [q, k, v] = ["Q", "K", "V"].map(|name| create_input(name, &tokens));
    let panels = n.div_ceil(16);
    let packed = Tensor::compute("packed", &[heads.clone(), panels.clone(), 16.into(), 16.into()], |i| {
        let key = &i[1] * 16 + &i[3];
        Expr::if_then_else(key.less_than(&n), k.at([&i[0], &key, &i[2]]), Expr::number(DType::F32, 0.0))
    });
    let qk =
        Tensor::reduce("qk", &[heads.clone(), n.clone(), panels, 16.into()], Reducer::Sum, &to_shape([16]), |i, d| {
            q.at([&i[0], &i[1], &d[0]]) * packed.at([&i[0], &i[2], &d[0], &i[3]])
        });
    let scores = Tensor::compute("scores", &[heads.clone(), n.clone(), n.clone()], |i| {
        qk.at([i[0].clone(), i[1].clone(), &i[2] / 16, &i[2] % 16]).abs()
    });
    let row_sum =
        Tensor::reduce("total", &tokens[..2], Reducer::Sum, &tokens[1..2], |i, j| scores.at([&i[0], &i[1], &j[0]]));
    let pv = Tensor::reduce("pv", &[heads, n.clone(), 1.into(), 16.into()], Reducer::Sum, &tokens[1..2], |i, j| {
        scores.at([&i[0], &i[1], &j[0]]) * v.at([&i[0], &j[0], &i[3]])
    });
    let out = Tensor::compute("out", &tokens, |i| pv.at([&i[0], &i[1], &Index::ZERO, &i[2]]) - row_sum.at(&i[..2]));
    let func = create_func("attention", &[q, k, v], &[out]).unwrap();

    let mut s = Schedule::new(func.clone());
    let [head, row, _] = get_innermost_loops(&s, "out");
    let [block, tile, _] = split_loop(&mut s, &row, [0, 2, 6]);
    for (stage, target_loop) in [("pv", &tile), ("total", &block), ("scores", &block)] {
        s.compute_at(&s.get_block(stage).unwrap(), target_loop, true).unwrap();
    }
    let [row, key] = get_innermost_loops(&s, "scores");
    let ([m0, m1], [n0, n1]) = (split_loop(&mut s, &row, [0, 6]), split_loop(&mut s, &key, [0, 16]));
    s.reorder(&clone_vars(&[&n0, &m0, &m1, &n1])).unwrap();
    s.compute_at(&s.get_block("qk").unwrap(), &m0, true).unwrap();
    s.compute_at(&s.get_block("packed").unwrap(), &head, true).unwrap();
    apply_register_tiling(&mut s, "qk");
    apply_register_tiling(&mut s, "pv");
    s.parallel(&head).unwrap();
    let extents = ["qk", "pv", "scores"].map(|name| format_allocation_extents(&s, name));
    assert_eq!(extents, ["[1, 6, 1, 16]", "[1, 6, 1, 16]", "[1, 12, (S + 15) // 16 * 16]"], "{}", s.func());
    [[2, 19], [1, 1], [1, 0]].iter().for_each(|sizes| assert_same_results(&func, &s, sizes));
}

fn build_padded_stencil(name: &str, source: &Tensor) -> Tensor {
    Tensor::reduce(name, source.shape(), Reducer::Sum, &to_shape([3]), |i, k| {
        let row = &i[0] + &k[0] - 1;
        let inside = row.is_in_range(&source.shape()[0]);
        Expr::if_then_else(inside, source.at([&row, &i[1]]), Expr::number(DType::F32, 0.0))
    })
}

#[test]
fn parallel_loop_recomputes_overlapping_halos() {
    let x = create_input("X", &[Var::size("H").into(), 8.into()]);
    let last = build_padded_stencil("third", &build_padded_stencil("second", &build_padded_stencil("first", &x)));
    let func = create_func("chain", &[x], &[last]).unwrap();
    let mut s = Schedule::new(func.clone());
    let [row, _, _] = get_innermost_loops(&s, "third");
    let [band, _] = split_loop(&mut s, &row, [0, 4]);
    for stage in ["second", "first"] {
        s.compute_at(&s.get_block(stage).unwrap(), &band, false).unwrap();
    }
    s.parallel(&band).unwrap();
    assert_eq!(
        ["second", "first"].map(|name| format_allocation_extents(&s, name)),
        ["[6, 8]", "[8, 8]"],
        "{}",
        s.func()
    );
    [13, 1].iter().for_each(|height| assert_same_results(&func, &s, &[*height]));
}

#[test]
fn winograd_transforms_compute_at_fused_tiles() {
    let [h, w] = ["H", "W"].map(|name| Index::from(Var::size(name)));
    for ([h, w], sizes) in [([h, w], vec![9, 14]), (to_shape([14, 14]), vec![])] {
        let (tiles_per_row, x) = (w.div_ceil(4), create_input("X", &[h.clone(), w.clone(), 8.into()]));
        let tiles = h.div_ceil(4) * &tiles_per_row;
        let v = Tensor::compute("V", &[6.into(), tiles.clone(), 8.into()], |i| {
            let (y, column) = (&i[1] / &tiles_per_row * 4 + &i[0] - 1, &i[1] % &tiles_per_row * 4);
            let inside = y.is_in_range(&h) & column.is_in_range(&w);
            Expr::if_then_else(inside, x.at([&y, &column, &i[2]]), Expr::number(DType::F32, 0.0))
        });
        let m = Tensor::reduce("M", &[6.into(), tiles.clone(), 16.into()], Reducer::Sum, &to_shape([8]), |i, c| {
            v.at([&i[0], &i[1], &c[0]])
        });
        let y = Tensor::compute("Y", &[tiles, 4.into(), 16.into()], |i| {
            m.at([&i[1], &i[0], &i[2]]) + m.at([&(&i[1] + 2), &i[0], &i[2]])
        });
        let out = Tensor::compute("out", &[h, w, 16.into()], |i| {
            y.at([&i[0] / 4 * &tiles_per_row + &i[1] / 4, &i[0] % 4, i[2].clone()])
        });
        let func = create_func("winograd", &[x], &[out]).unwrap();

        let mut s = Schedule::new(func.clone());
        let [row, column, channel] = get_innermost_loops(&s, "out");
        let ([h0, h1], [w0, w1]) = (split_loop(&mut s, &row, [0, 4]), split_loop(&mut s, &column, [0, 4]));
        let [c0, c1] = split_loop(&mut s, &channel, [0, 8]);
        s.reorder(&clone_vars(&[&h0, &w0, &c0, &h1, &w1, &c1])).unwrap();
        let tile = s.fuse(&[h0, w0]).unwrap();
        let [block, _] = split_loop(&mut s, &tile, [0, 5]);
        for (stage, target_loop) in [("Y", &c0), ("M", &block), ("V", &block)] {
            s.compute_at(&s.get_block(stage).unwrap(), target_loop, true).unwrap();
        }
        s.vectorize(&c1).unwrap();
        s.parallel(&block).unwrap();
        let extents = ["Y", "M", "V"].map(|name| format_allocation_extents(&s, name));
        assert_eq!(extents, ["[1, 4, 8]", "[6, 5, 16]", "[6, 5, 8]"], "{}", s.func());
        assert_same_results(&func, &s, &sizes);
    }
}
