"""The Python side of schedules: every method, its trace and its errors."""

import numpy as np
import pytest
import tilery
from tilery import te


def build_layer(rows):
    A, B, k = te.placeholder((rows, 12), name="A"), te.placeholder((12, 8), name="B"), te.reduce_axis(12)
    D = te.compute((rows, 12), lambda i, k: A[i, k] * 2, name="D")
    C = te.compute((rows, 8), lambda i, j: te.sum(D[i, k] * B[k, j], axis=k), name="C")
    E = te.compute((rows, 8), lambda i, j: C[i, j] + 1, name="E")
    return te.create_prim_func([A, B, te.compute((rows, 8), lambda i, j: te.max(E[i, j], 0), name="F")])


def apply_tiling(s):
    s.compute_inline("D")
    s.reverse_compute_inline("F")
    i, j, k = s.get_loops("C")
    i0, i1 = s.split(i, [None, s.sample_categorical([3, 4], [0.5, 0.5])])
    k0, k1 = s.split(k, s.sample_perfect_tile(k, 2, max_innermost_factor=4))
    s.reorder(i0, k0, k1, i1, j)
    s.compute_at(s.cache_read("C", 0, "local"), i0)
    s.reverse_compute_at(s.get_consumers("C")[0], i0)
    s.prefetch(k0, s.buffers[0], (i0.var * 48).at_most(s.extent(i0)))
    s.parallel(i0)
    s.unroll(i1)
    s.vectorize(j)
    s.decompose_reduction("C", k0)


def apply_storage_steps(s):
    s.transform_layout("D", ("write", 0), lambda i, k: [k // 5, i, k % 5], pad_value=0)
    s.transform_layout("F", "E", lambda i, j: (j, i))
    s.set_scope("C", 0, "shared")
    s.storage_align("C", 0, 0, 16, 1)
    s.cache_write("F", 0, "local")
    s.rfactor(s.split(s.get_loops("C")[2], [3, None])[0], 0)


def apply_loop_regrouping(s):
    s.simple_compute_at("D", s.get_loops("C")[0])
    rows = s.merge(s.get_loops("E")[0], s.get_loops("F")[0])
    s.annotate(rows, "note", [1, 2.5, "x", True])
    s.annotate(s.root_block(), "gone", 1)
    s.unannotate(s.root_block(), "gone")
    s.bind(s.add_unit_loop(rows), "blockIdx.x")
    s.loop_partition(s.get_loops("F")[-1], [3, None])


def apply_flattening(s):
    s.flatten_loops(*s.get_loops("D"))
    s.blockize(s.get_loops("F")[1])
    s.fuse(*s.get_loops("C")[:2])


def apply_tensorization(s):
    script = """def f(X: T.Buffer(4), Y: T.Buffer(4)):
        for i in {}(4):
            with T.block("b"):
                v = T.axis.S(4, i)
                Y[v] = X[v] + 1"""
    intrinsic = tilery.Intrinsic("add_one", *(tilery.parse(script.format(kind)) for kind in ["range", "T.vectorized"]))
    s.tensorize(s.split(s.get_loops("E")[1], [None, 4])[1], intrinsic)


def apply_tvm_style_steps(s):
    i, j, _ = s.get_loops(s.get_sblock("C", func_name="main"))
    tile = s.sample_perfect_tile(j, n=2, max_innermost_factor=-1)
    j0, j1 = s.split(j, factors=[s.get(factor) for factor in tile], preserve_unit_iters=True, disable_predication=True)
    outer = s.fuse(i, j0, preserve_unit_iters=False)
    s.compute_at(s.cache_read("C", "B", "local"), outer, preserve_unit_loops=True, index=-1)
    s.set_scope("D", s.writes("D")[0], "shared")
    s.blockize(j1, preserve_unit_iters=True)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        apply_tiling,
        apply_storage_steps,
        apply_loop_regrouping,
        apply_flattening,
        apply_tensorization,
        apply_tvm_style_steps,
    ],
)
def test_steps_keep_the_result_and_replay(steps, symbolic):
    func = build_layer(te.var("n") if symbolic else 7)
    s = tilery.Schedule(func, seed=1)
    steps(s)
    rng = np.random.default_rng(0)
    a, b, out = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(7, 12), (12, 8), (7, 8)])
    tilery.build(s.func)(a, b, out)
    np.testing.assert_array_equal(out, np.maximum(2 * a @ b + 1, 0))

    from_json, from_text, scope = tilery.Schedule(func), tilery.Schedule(func), {"tilery": tilery}
    tilery.Trace.from_json(s.trace.to_json()).apply(from_json)
    exec(str(s.trace), scope)
    scope["apply_trace"](from_text)
    for replayed in (from_json.func, from_text.func, tilery.parse(str(s.func))):
        assert tilery.structural_equal(replayed, s.func)


def test_queries_describe_blocks_and_loops():
    s = tilery.Schedule(build_layer(te.var("n")))
    assert [s.block_name(block) for block in s.get_child_blocks(s.root_block())] == ["D", "C", "E", "F"]
    assert s.get_producers("C") == [s.get_block("D")] and s.get_output_blocks() == [s.get_sblock("F")]
    assert [buffer.name for buffer in s.reads("C")] == ["D", "B"]
    assert s.writes("C")[0].shape == (s.sizes[0], 8) and s.axis_kinds("C") == "SSR"
    assert [str(s.extent(loop)) for loop in s.get_loops("C")] == ["n", "8", "12"]


def test_queries_follow_tvm_api():
    s = tilery.Schedule(build_layer(7), seed=None, debug_mask="all")
    assert tilery.structural_equal(s.mod["main"], build_layer(7))
    assert s.get(s.get_loop("j", "C")).extent == 8 and s.get_loop("j", "C") == s.get_loops("C")[1]
    assert [s.get(block).name_hint for block in s.get_output_blocks(s.get_block("root"))] == ["F"]


def test_rejected_step_has_kind_and_changes_nothing():
    s = tilery.Schedule(build_layer(7))
    i, j, k = s.get_loops("C")
    s.split(i, [None, 2])
    before = s.copy()
    for step, kind in [
        (lambda: s.parallel(k), "race"),
        (lambda: s.unroll(i), "invalid_handle"),
        (lambda: s.get_block("Z"), "invalid_handle"),
        (lambda: s.compute_at("F", j), "output_block"),
        (lambda: s.split(j, [None, 1.5]), "invalid_argument"),
        (lambda: s.split(s.get_block("C"), [2, 4]), "invalid_argument"),
        (lambda: s.cache_read("C", -1, "local"), "invalid_argument"),
        (lambda: s.cache_read("C", "A", "local"), "invalid_argument"),
        (lambda: s.compute_at("D", j, index=0), "invalid_argument"),
        (lambda: s.get_loop("j"), "invalid_handle"),
        (lambda: s.bind(j, "warp"), "invalid_argument"),
        (lambda: s.transform_layout("C", "D", lambda i: [i]), "invalid_argument"),
        (lambda: tilery.Trace.from_json("{}"), "invalid_trace"),
    ]:
        with pytest.raises(tilery.ScheduleError) as caught:
            step()
        assert caught.value.kind == kind
    assert str(s.func) == str(before.func) and s.trace.to_json() == before.trace.to_json()


def test_merged_functions_share_their_parameters():
    first = tilery.parse("def f(A: T.Buffer(1), B: T.Buffer(1)):\n B[0] = A[0] + 1")
    second = tilery.parse("def g(B: T.Buffer(1), C: T.Buffer(1)):\n C[0] = B[0] * 3")
    a, b, c = np.ones((3, 1), np.float32)
    tilery.build(tilery.merge_funcs([first, second]))(a, b, c)
    assert (b[0], c[0]) == (2, 6)


def test_functions_with_repeated_names_are_not_merged():
    a, b = te.placeholder((4,)), te.placeholder((4,))
    funcs = [te.create_prim_func([a, b, te.compute((4,), lambda i: a[i] - b[i], name=name)]) for name in "CD"]
    with pytest.raises(tilery.ScheduleError, match="several parameters or sizes named placeholder"):
        tilery.merge_funcs(funcs)
