"""No call sees the data of an earlier one, and running out of memory is an error."""

import numpy as np
import pytest
import tilery
from samples import run_python

SCATTER_THEN_READ = """
@T.prim_func
def main(values: T.Buffer((8, {width}), "float32"), indices: T.Buffer((8, {width}), "int32"),
         out: T.Buffer((8, {width}), "float32")):
    temporary = T.alloc_buffer((8, {width}), "float32")
    for row in T.{loop_kind}(8):
        for column in range({width}):
            {store}
        for column in range({width}):
            out[row, column] = temporary[row, column]
"""
INDEXED_STORE = "temporary[row, indices[row, column]] = values[row, column]"
CONDITIONAL_STORE = "if indices[row, column] == column: temporary[row, column] = values[row, column]"


@pytest.mark.parametrize("store", [INDEXED_STORE, CONDITIONAL_STORE], ids=["indexed", "conditional"])
@pytest.mark.parametrize("loop_kind", ["serial", "parallel"])
@pytest.mark.parametrize("width", [16, 5000], ids=["stack", "arena"])
def test_unwritten_elements_of_a_temporary_are_zero(width, loop_kind, store):
    kernel = tilery.build(tilery.parse(SCATTER_THEN_READ.format(width=width, loop_kind=loop_kind, store=store)))
    values, out = np.full((8, width), 7, np.float32), np.empty((8, width), np.float32)
    indices = np.tile(np.arange(width, dtype=np.int32), (8, 1))
    kernel(values, indices, out)
    np.testing.assert_array_equal(out, values)
    indices[1:] = 0
    kernel(values, indices, out)
    np.testing.assert_array_equal(out, np.where(indices == np.arange(width), values, 0))


def test_elements_that_only_some_sizes_leave_unwritten_are_zero():
    kernel = tilery.build(
        tilery.parse("""
@T.prim_func
def main(a: T.handle, out: T.Buffer((5000,), "float32")):
    n = T.int64()
    values = T.match_buffer(a, (n,), "float32")
    temporary = T.alloc_buffer((5000,), "float32")
    for i in range(5000):
        if 0 < n:
            temporary[i] = values[0]
    for i in range(5000):
        out[i] = temporary[i]
""")
    )
    out = np.empty(5000, np.float32)
    for size, expected in ((1, 7), (0, 0)):
        kernel(np.full(size, 7, np.float32), out)
        np.testing.assert_array_equal(out, expected)


def test_no_memory_for_a_dense_copy_of_a_kv_cache_is_an_error():
    run_python("""
        import resource, pytest
        from samples import serialize_model
        append = tilery.compile(serialize_model(
            "g (float[2, n, 4096] past, float[2, 1, 4096] new) => (float[] present) "
            "{ present = Concat<axis=1>(past, new) }"))
        text = "g (float[2, n, 4096] x) => (float[] y) { y = ReduceSum(x) }"
        total = tilery.compile(serialize_model(text), threads=1)
        cache, new = np.ones((2, 4096, 4096), np.float32), np.ones((2, 1, 4096), np.float32)
        for _ in range(2):
            cache = append.run({"past": cache, "new": new})["present"]
        assert not cache.flags.c_contiguous
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + cache.nbytes // 2, resource.RLIM_INFINITY))
        with pytest.raises(tilery.RunError, match="out of memory"):
            total.run({"x": cache})
    """)
