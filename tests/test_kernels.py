"""Script, and calling built kernels."""

import pickle
import signal
import threading

import ml_dtypes
import numpy as np
import pytest
import tilery
from tilery.script import tir as T

SHIFT = """
@T.prim_func
def shift(A: T.Buffer(("n", 4)), B: T.Buffer(("n + 1", 4))):
    for i, j in T.grid(n + 1, 4):
        B[i, j] = A[i - 1, j] + 1 if i > 0 else 0
"""


@pytest.fixture(scope="module", params=["native", "interpreted"])
def shift(request):
    func = tilery.parse(SHIFT)
    return tilery.build(func) if request.param == "native" else lambda *arrays: tilery.interpret(func, *arrays)


def make_rows(count):
    return np.arange(4 * count, dtype=np.float32).reshape(count, 4)


def compute_shift_reference(a):
    return np.vstack([np.zeros((1, 4)), a + 1])


class Exporter:
    """An array of another library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("count", [0, 1, 7])
def test_sizes_follow_from_shapes(shift, count):
    out = make_rows(count + 1)
    shift(make_rows(count), out)
    np.testing.assert_array_equal(out, compute_shift_reference(make_rows(count)))


@pytest.mark.parametrize(
    "a",
    [
        make_rows(6)[::-2],
        np.asfortranarray(make_rows(3)),
        make_rows(3).astype(">f4"),
        np.broadcast_to(make_rows(1), (3, 4)),
    ],
    ids=["strided", "transposed", "big-endian", "read-only"],
)
def test_inputs_may_have_any_layout(shift, a):
    out = make_rows(4)
    shift(a, out)
    np.testing.assert_array_equal(out, compute_shift_reference(a))


def test_an_input_may_overlap_an_output(shift):
    both = make_rows(4)
    shift(both[:3], both)
    np.testing.assert_array_equal(both, compute_shift_reference(make_rows(3)))


def test_kernel_accepts_dlpack_arrays(shift):
    out = make_rows(4)
    shift(Exporter(make_rows(3)), Exporter(out))
    np.testing.assert_array_equal(out, compute_shift_reference(make_rows(3)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([make_rows(3)], r"takes the arrays \(A, B\), but got 1"),
        (
            [make_rows(3), make_rows(3)],
            r"argument B: it has shape \[3, 4\], but the kernel takes \[n \+ 1, 4\], with n = 3",
        ),
        ([make_rows(3).ravel(), make_rows(4)], "argument A: it has shape"),
        ([make_rows(3).astype(float), make_rows(4)], "argument A: it has dtype float64"),
        ([make_rows(3).astype(complex), make_rows(4)], "unsupported type complex128"),
        ([make_rows(3), make_rows(8)[::2]], "argument B: the kernel writes it"),
        ([make_rows(3), np.frombuffer(bytes(64), np.float32).reshape(4, 4)], "argument B: the kernel writes it"),
        ([make_rows(3), make_rows(4).tolist()], "argument 2, a list"),
    ],
)
def test_invalid_arguments_are_rejected(shift, arrays, message):
    with pytest.raises(tilery.InputError, match=message):
        shift(*arrays)


def test_outputs_may_not_overlap():
    kernel = tilery.build(tilery.parse("def f(A: T.Buffer(2), B: T.Buffer(2)):\n A[1] = 1\n B[0] = 2"))
    memory = np.zeros(3, np.float32)
    with pytest.raises(tilery.InputError, match="outputs A and B overlap"):
        kernel(memory[:2], memory[1:])


def test_a_size_that_no_shape_gives_is_a_keyword():
    kernel = tilery.build(tilery.parse("def f(A: T.Buffer((), 'int64')):\n n = T.int64()\n A[()] = n * 2"))
    out = np.zeros((), np.int64)
    kernel(out, n=21)
    assert out == 42
    for sizes, message in [({}, "does not follow"), ({"n": -1}, "outside"), ({"m": 1}, "has no size m")]:
        with pytest.raises(tilery.InputError, match=message):
            kernel(out, **sizes)


def test_an_index_from_data_is_checked():
    kernel = tilery.build(tilery.parse("def f(I: T.Buffer(1, 'int32'), A: T.Buffer(2, 'bfloat16')):\n A[I[0]] = 1.5"))
    out = np.zeros(2, ml_dtypes.bfloat16)
    kernel(np.array([1], np.int32), out)
    assert out.tolist() == [0, 1.5]
    with pytest.raises(tilery.RunError, match="out of range for axis 0 of A"):
        kernel(np.array([2], np.int32), out)


def test_out_of_bounds_index_is_rejected_at_build():
    func = tilery.parse(SHIFT.replace("i > 0", "i >= 0"))
    with pytest.raises(tilery.Error, match=r"A\[i - 1, j\] may be out of bounds"):
        tilery.build(func)
    with pytest.raises(tilery.RunError, match=r"A\[-1, 0\] is outside"):
        tilery.interpret(func, make_rows(1), make_rows(2))


def test_threads_may_share_a_kernel():
    kernel, outs = tilery.build(tilery.parse(SHIFT)), [make_rows(1000 + n) for n in range(1, 5)]
    threads = [threading.Thread(target=kernel, args=(make_rows(len(out) - 1), out)) for out in outs]
    for thread in threads:
        thread.start()
    for thread, out in zip(threads, outs, strict=True):
        thread.join()
        np.testing.assert_array_equal(out, compute_shift_reference(make_rows(len(out) - 1)))


def test_the_decorator_sees_the_constants_around_it():
    def build_scale_func(shape, dtype, factor):
        @T.prim_func
        def scale(A: T.Buffer(shape, dtype)):
            for i in range(shape[0]):
                A[i] *= factor

        return scale

    values = np.array([1, 2, 3], np.int16)
    tilery.build(build_scale_func((3,), "int16", 5))(values)
    assert values.tolist() == [5, 10, 15]


def test_a_declared_size_hides_a_constant_of_its_name():
    n = 3

    @T.prim_func
    def clear(A: T.Buffer(("n",))):
        n = T.int64()
        for i in range(n):
            A[i] = 0

    values = np.ones(n + 1, np.float32)
    tilery.build(clear)(values)
    assert not values.any()


def test_a_signal_stops_the_interpreter():
    endless = tilery.parse("def f():\n for i in range(2 ** 60): pass")
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        tilery.interpret(endless)


def test_a_script_error_points_into_the_file():
    with pytest.raises(tilery.ScriptError, match="has 1 axes") as caught:

        @T.prim_func(s_tir=True)
        def wrong(A: T.Buffer(4)):
            A[0, 0] = 1

    with open(__file__) as file:
        assert file.readlines()[caught.value.line - 1][caught.value.column - 1 :] == "A[0, 0] = 1\n"


def test_functions_and_errors_survive_pickling():
    func = tilery.parse(SHIFT)
    assert tilery.structural_equal(pickle.loads(pickle.dumps(func)), func)
    assert pickle.loads(pickle.dumps(tilery.ScheduleError("no", "race"))).kind == "race"


def test_listing_emits_llvm_and_assembly():
    assert "define" in tilery.listing(tilery.parse(SHIFT), "llvm")
    assert "fadd" in tilery.listing(tilery.parse(SHIFT), target="aarch64")
