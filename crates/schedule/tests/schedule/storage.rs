use tilery_ir::{Index, Scope, StrideAlignment};
use tilery_schedule::ErrorKind::*;
use tilery_schedule::{BufferIndex, IndexMap};

use crate::support::*;

#[test]
fn cached_input_accepts_transform_layout_and_compute_at() {
    let (func, mut s) = build_matmul_schedule();
    let [i, j, k] = get_innermost_loops(&s, "C");
    let [panel, column] = split_loop(&mut s, &j, [0, 8]);
    s.reorder(&clone_vars(&[&panel, &i, &k, &column])).unwrap();
    assert_rejected(&mut s, InvalidArgument, |s| s.cache_read(&find_block(s, "C"), 2, Scope::Global));
    let packing = s.cache_read(&find_block(&s, "C"), 1, Scope::Global).unwrap();
    let panels = IndexMap::new(2, |indices| vec![&indices[1] / 8, indices[0].clone(), &indices[1] % 8]);
    s.transform_layout(&packing, BufferIndex::Write(0), &panels, None).unwrap();
    assert_eq!(s.func().temps[0].shape(), [3, 29, 8].map(Index::from));
    s.compute_at(&packing, &panel, false).unwrap();
    s.parallel(&panel).unwrap();
    assert_eq!(
        (count_instances(&s, "B_global"), format_allocation_extents(&s, "B_global")),
        (29 * 19, "[1, 29, 8]".into())
    );
    assert_same_results(&func, &s, &[]);
}

#[test]
fn shared_tile_covers_whole_thread_block() {
    for (scope, tile) in [(Scope::Shared, "[16]"), (Scope::Local, "[4]")] {
        let (func, mut s) = build_chain_schedule("64", "B[i]");
        let [i] = get_innermost_loops(&s, "C");
        let [group, thread, _] = split_loop(&mut s, &i, [4, 4, 4]);
        s.bind(&group, "blockIdx.x".parse().unwrap()).unwrap();
        s.bind(&thread, "threadIdx.x".parse().unwrap()).unwrap();
        s.set_scope(&find_block(&s, "B"), 0, scope).unwrap();
        s.compute_at(&find_block(&s, "B"), &thread, false).unwrap();
        assert_eq!(format_allocation_extents(&s, "B"), tile);
        assert_same_results(&func, &s, &[]);
    }
}

#[test]
fn cache_write_copies_only_written_elements() {
    for body in ["A[2 * i + 1] = 7.0", "A[i + 4] = A[i + 4] * 2.0", "A[i] = A[i + 1]", "A[i + 1] = A[i] * 2.0"] {
        let (func, mut s) = parse_schedule(&build_staged_script("A: T.Buffer(16)", &[], &[("A", "S", "6", body)]));
        s.cache_write(&find_block(&s, "A"), 0, Scope::Local).unwrap();
        assert_eq!(count_instances(&s, "A_local"), 6);
        assert_same_results(&func, &s, &[]);
    }
}

#[test]
fn cache_read_copies_after_preceding_writes() {
    let (func, mut s) =
        parse_schedule(&build_staged_script("A: T.Buffer(16)", &[], &[("A", "S", "15", "A[i + 1] = A[i] + 1.0")]));
    let copy = s.cache_read(&find_block(&s, "A"), 0, Scope::Local).unwrap();
    assert_eq!(s.get_loops(&copy).unwrap()[0], get_innermost_loops::<1>(&s, "A")[0]);
    assert_same_results(&func, &s, &[]);
}

#[test]
fn transform_layout_pads_and_requires_injective_map() {
    let (func, mut s) = build_chain_schedule("64", "B[i]");
    let (producer, output) = (find_block(&s, "B"), BufferIndex::Write(0));
    let map = |to: fn(&Index) -> Vec<Index>| IndexMap::new(1, |indices| to(&indices[0]));
    assert_rejected(&mut s, Dependence, |s| s.transform_layout(&producer, output, &map(|i| vec![i / 2]), None));
    assert_rejected(&mut s, InvalidArgument, |s| s.transform_layout(&producer, output, &map(|i| vec![i - 1]), None));
    assert_rejected(&mut s, OutputBlock, |s| {
        s.transform_layout(&producer, BufferIndex::Read(0), &map(|i| vec![i + 1]), None)
    });
    s.transform_layout(&producer, output, &map(|i| vec![i / 10, i % 10]), Some(0.0)).unwrap();
    assert_eq!(count_instances(&s, "B_pad"), 6);
    assert_rejected(&mut s, InvalidArgument, |s| s.storage_align(&producer, 0, 2, 8, 1));
    s.storage_align(&producer, 0, -2, 8, 1).unwrap();
    assert_eq!(s.func().temps[0].alignments(), [StrideAlignment { axis: 0, factor: 8, offset: 1 }]);
    assert_same_results(&func, &s, &[]);
}

#[test]
fn lanes_share_a_temporary_unless_they_overlap() {
    for (consumer, tile) in [("B[i]", "[8]"), ("B[i] + B[i + 1]", "[2]")] {
        let (func, mut s) = build_chain_schedule("56", consumer);
        let [i] = get_innermost_loops(&s, "C");
        let [_, lane] = split_loop(&mut s, &i, [0, 8]);
        s.compute_at(&find_block(&s, "B"), &lane, false).unwrap();
        s.vectorize(&lane).unwrap();
        assert_eq!(format_allocation_extents(&s, "B"), tile);
        assert_same_results(&func, &s, &[]);
    }
}

#[test]
fn loop_carried_values_prevent_buffer_shrinking() {
    let (_, mut s) = build_chain_schedule("64", "B[i // 2]");
    let merged = s.merge(&s.all_loops()).unwrap();
    assert_eq!(format_allocation_extents(&s, "B"), "[64]");
    assert_rejected(&mut s, Race, |s| s.parallel(&merged));
}
