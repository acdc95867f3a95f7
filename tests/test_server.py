"""Threads, processes, signals and memory."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tilery
from samples import ADD, COUNT_WHILE, Perceptron, build_python_command, generate_normal, run_python

RESIDENT_MEGABYTES = """
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
"""


def test_many_threads_run_many_models_and_get_the_same_bits():
    models = [tilery.compile(Perceptron(seed=threads).bytes, threads=threads) for threads in (1, 2, 8)]
    calls = [(model, {"x": generate_normal(rows, 64)}) for model in models for rows in (1, 33, 300)]
    serial_results = [model.run(feeds)["y"].tobytes() for model, feeds in calls]
    with ThreadPoolExecutor(40) as pool:
        concurrent_results = list(pool.map(lambda call: call[0].run(call[1])["y"].tobytes(), calls * 200))
    assert concurrent_results == serial_results * 200


def test_threads_that_need_the_same_variant_compile_it_once():
    model, a = tilery.compile(ADD), generate_normal(4, 3)
    with ThreadPoolExecutor(8) as pool:
        for outputs in pool.map(model.run, [{"a": a, "b": a[:1]}] * 8):
            np.testing.assert_array_equal(outputs["y"], a + a[:1])
    assert model.compilations == 2


def test_models_share_their_workers_which_use_no_cpu_when_idle():
    run_python("""
        import pathlib, time
        from samples import Perceptron
        for model in [tilery.compile(Perceptron().bytes, threads=4) for _ in range(5)]:
            Perceptron().check_model(model, rows=500)
        time.sleep(0.5)
        tasks = [task for task in pathlib.Path("/proc/self/task").iterdir() if "tilery" in (task / "comm").read_text()]
        assert len(tasks) == 3, tasks
        activity = lambda: [(task / "stat").read_text().split()[13:15] for task in tasks]
        before = activity()
        time.sleep(0.3)
        assert activity() == before
    """)


def test_the_default_thread_count_follows_affinity():
    source = """
        import os
        from samples import ADD
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(tilery.compile(ADD).threads)
    """
    assert run_python(source) == "1\n"


def test_a_child_of_fork_runs_and_compiles_while_the_parent_is_busy():
    run_python("""
        import os, signal, threading
        from samples import ADD, Perceptron, generate_normal
        sample = Perceptron()
        model, add = tilery.compile(sample.bytes, threads=3), tilery.compile(ADD)
        feeds = {"x": generate_normal(500, 64)}
        expected, done = model.run(feeds)["y"], threading.Event()
        def keep_busy():
            while not done.is_set():
                model.run(feeds)
        threading.Thread(target=keep_busy).start()
        statuses = []
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(60)
                same = (model.run(feeds)["y"] == expected).all()
                has_workers = len(os.listdir("/proc/self/task")) == 3
                add.run({"a": generate_normal(2, 3), "b": generate_normal(1, 3)})
                os._exit(0 if same and has_workers else 1)
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        assert statuses == [0] * 10, statuses
    """)


def test_a_fork_while_another_thread_compiles_does_not_hang_the_child():
    run_python("""
        import os, signal, threading, time
        from samples import ADD, generate_normal
        os.environ["TILERY_CACHE"] = ""
        models, done = [], threading.Event()
        broadcast = {"a": generate_normal(2, 3), "b": generate_normal(1, 3)}
        def compile_variants():
            while not done.is_set():
                models.append(tilery.compile(ADD))
                models[-1].run(broadcast)
        threading.Thread(target=compile_variants).start()
        statuses = []
        for attempt in range(12):
            time.sleep(0.003 * attempt)
            if not (child := os.fork()):
                signal.alarm(60)
                model = models[-1] if models else tilery.compile(ADD)
                os._exit(int((model.run(broadcast)["y"] != broadcast["a"] + broadcast["b"]).any()))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        assert statuses == [0] * 12, statuses
    """)


ENDLESS_LOOP = """
    from samples import COUNT_WHILE
    model = tilery.compile(COUNT_WHILE)
    work = lambda: model.run({"step": 0})
"""
LONG_COMPILE = """
    from samples import serialize_model
    nodes = " ".join(f"x{i + 1} = Concat<axis=0>(y{i}, x0) y{i + 1} = Softmax(x{i + 1})" for i in range(3000))
    long = serialize_model(f"g (float[1] x0, float[1] y0) => (float[3001] y3000) {{ {nodes} }}")
    work = lambda: tilery.compile(long)
"""


@pytest.mark.parametrize("setup", [ENDLESS_LOOP, LONG_COMPILE], ids=["loop", "compile"])
def test_sigint_interrupts_run_and_compile(setup):
    rest = """
    import signal
    from samples import Perceptron
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        print("working", flush=True)
        work()
    except KeyboardInterrupt:
        Perceptron().check_model(tilery.compile(Perceptron().bytes))
        print("interrupted")
    """
    with subprocess.Popen(build_python_command(setup + rest), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "working\n"
            time.sleep(0.3)
            os.kill(process.pid, signal.SIGINT)
            assert process.communicate(timeout=20)[0] == "interrupted\n"
        finally:
            process.kill()
    assert process.returncode == 0


def test_another_thread_runs_meanwhile_and_can_cancel():
    model, cancellation = tilery.compile(COUNT_WHILE), tilery.Cancellation()
    threading.Timer(0.05, setattr, (cancellation, "cancelled", True)).start()
    with pytest.raises(tilery.RunError, match="cancelled"):
        model.run({"step": 0}, cancellation=cancellation)
    assert model.run({"step": 50})["total"] == 100


def test_memory_stays_flat_over_many_runs_and_shapes():
    source = """
    from samples import Perceptron, generate_normal
    model, x = tilery.compile(Perceptron().bytes), generate_normal(1000, 64)
    model.run({"x": x})
    before = resident()
    for _ in range(100_000):
        model.run({"x": x[:1]})
    for rows in range(1000):
        model.run({"x": x[:rows]})
    print(resident() - before)
    """
    assert float(run_python(RESIDENT_MEGABYTES + source)) < 3


def test_memory_of_large_request_is_released():
    source = """
    from samples import generate_normal, serialize_model
    model = tilery.compile(serialize_model('''
        g (float[n, 1] x) => (float y) {
            t = Transpose(x) outer = MatMul(x, t) sums = CumSum(outer, zero) y = ReduceMax<keepdims=0>(sums)
        }''', zero=np.array(0)))
    model.run({"x": generate_normal(10, 1)})
    before = resident()
    model.run({"x": generate_normal(7000, 1)})
    print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3 - before, resident() - before)
    """
    peak, kept = map(float, run_python(RESIDENT_MEGABYTES + source).split())
    assert peak > 150 and kept < 5
