use std::collections::BTreeSet;

use tilery_ir::{Annotation, Func, Scope, structural_equal};
use tilery_schedule::ErrorKind::*;
use tilery_schedule::{BufferIndex, IndexMap, Schedule, Trace};

use crate::support::*;

/// Saved by the first release. It must remain loadable.
const VERSION_1: &str = include_str!("trace_v1.json");

fn build_sample_schedule() -> (Func, Schedule) {
    let (func, mut s) = build_matmul_schedule();
    let [i, j, k] = get_innermost_loops(&s, "C");
    let height = s.sample_categorical(&[4, 6], &[0.25, 0.75], Some(1)).unwrap();
    let [i0, i1] = split_loop(&mut s, &i, [0, height]);
    s.reorder(&clone_vars(&[&k, &i1, &j])).unwrap();
    let copy = s.cache_read(&find_block(&s, "C"), 1, Scope::Local).unwrap();
    let panels = IndexMap::new(2, |indices| vec![&indices[1] / 8, indices[0].clone(), &indices[1] % 8]);
    s.transform_layout(&copy, BufferIndex::Write(0), &panels, Some(f64::NEG_INFINITY)).unwrap();
    s.prefetch(&k, &func.params[0], (&i0 * 174 + &k).clamp_max(100)).unwrap();
    s.annotate(&s.root_block(), "note \"a\"", Annotation::List(vec![Annotation::Float(1.0), Annotation::Bool(true)]))
        .unwrap();
    (func, s)
}

#[test]
fn trace_prints_as_python() {
    let expected = r#"def apply_trace(s):
    s.sample_categorical([4, 6], [0.25, 0.75], 1)
    b0 = s.get_block("C")
    l1, l2, l3 = s.get_loops(b0)
    l4, l5 = s.split(l1, [None, 6])
    s.reorder(l3, l5, l2)
    b6 = s.cache_read(b0, 1, "local")
    s.transform_layout(b6, ("write", 0), lambda i0, i1: [(i1 // 8), i0, (i1 % 8)], float("-inf"))
    s.prefetch(l3, s.buffers[0], ((l3.var + (l4.var * 174) + -100).at_most(0) + 100))
    b7 = s.root_block()
    s.annotate(b7, "note \"a\"", [1.0, True])
"#;
    assert_eq!(build_sample_schedule().1.trace().to_string(), expected);
}

#[test]
fn version_1_trace_replays() {
    let (func, s) = build_sample_schedule();
    let mut replayed = Schedule::new(func.clone());
    Trace::from_json(VERSION_1).unwrap().apply(&mut replayed).unwrap();
    assert!(structural_equal(replayed.func(), s.func()));
    assert_same_results(&func, &replayed, &[]);
}

#[test]
fn invalid_trace_leaves_schedule_unchanged() {
    let apply = |text: String| move |s: &mut Schedule| Trace::from_json(&text)?.apply(s);
    let corrupt_traces = [
        "[".repeat(100_000),
        VERSION_1.replace("\"version\":1", "\"version\":2"),
        VERSION_1.replace("cache_read", "cache_red"),
        VERSION_1.replace("{\"buffer\":0}", "{\"buffer\":9}"),
        VERSION_1.replace("[null,6]", "[null,6,2]"),
    ];
    corrupt_traces
        .into_iter()
        .for_each(|text| assert_rejected(&mut build_matmul_schedule().1, InvalidTrace, apply(text)));
    assert_rejected(&mut build_chain_schedule("64", "B[i]").1, InvalidTrace, apply(VERSION_1.into()));
}

#[test]
fn sample_perfect_tile_covers_all_factorizations_and_is_deterministic() {
    let (func, s) = build_chain_schedule("12", "B[i]");
    let [i] = get_innermost_loops(&s, "C");
    let draw = |seed, limit| {
        let mut s = Schedule::with_seed(func.clone(), seed);
        (0..400).map(|_| s.sample_perfect_tile(&i, 3, limit, None).unwrap()).collect::<Vec<_>>()
    };
    let distinct = |tiles: Vec<Vec<i64>>| tiles.into_iter().collect::<BTreeSet<_>>().len();
    assert_eq!((distinct(draw(1, 12)), distinct(draw(1, 2))), (18, 10));
    assert_eq!(draw(1, 12), draw(1, 12));
    assert_ne!(draw(1, 12), draw(2, 12));
    assert_rejected(&mut s.clone(), InvalidArgument, |s| s.sample_perfect_tile(&i, 2, 16, Some(vec![5, 2])));
    assert_rejected(&mut s.clone(), InvalidArgument, |s| s.sample_perfect_tile(&i, 0, 16, None));
}

#[test]
fn sample_categorical_follows_weights() {
    let (_, mut s) = build_matmul_schedule();
    let draws: Vec<i64> =
        (0..1000).map(|_| s.sample_categorical(&[1, 2, 3], &[3.0, 0.0, 1.0], None).unwrap()).collect();
    let count = |candidate| draws.iter().filter(|drawn| **drawn == candidate).count();
    assert!((700..800).contains(&count(1)) && count(2) == 0);
    for weights in [&[1.0][..], &[0.0, 0.0], &[-1.0, 2.0], &[f64::NAN, 1.0]] {
        assert_rejected(&mut s, InvalidArgument, |s| s.sample_categorical(&[1, 2], weights, None));
    }
}
