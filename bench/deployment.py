"""A saved program's first result, the cost of compiling long models, and speed with too few cores."""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tilery
from engines import read_peak_megabytes
from models import SUITE, Feeds

THREADS = 2


def run_in_new_process(function: Callable, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def measure_startup(program: Path, feeds: Feeds) -> list[float]:
    models = []
    load = measure_milliseconds(lambda: models.append(tilery.load(program)))
    first, *later = (measure_milliseconds(lambda: models[0].run(feeds)) for _ in range(6))
    return [load, load + first, statistics.median(later)]


def measure_first_result(directory: Path) -> None:
    model, program = SUITE["resnet50"], directory / "resnet50.tilery"
    tilery.compile(model.get_path(), threads=THREADS).save(program)
    feeds = model.feeds(np.random.default_rng(0))[0]
    load, first, later = np.median([run_in_new_process(measure_startup, program, feeds) for _ in range(5)], axis=0)
    size = program.stat().st_size / 1e6
    print(f"ResNet-50, {size:.0f} MB: loaded in {load:.0f} ms, first result after {first:.0f}, later runs {later:.0f}")


def build_residual_model(nodes: int) -> bytes:
    """Blocks of six nodes, each with weights of its own."""
    import onnx

    block = "m{0} = MatMul(x{0}, w{0}) a{0} = Add(m{0}, b) r{0} = Relu(a{0}) s{0} = Add(r{0}, x{0}) "
    block += "t{0} = Softmax(s{0}) x{1} = Mul(t{0}, b)"
    count, random = nodes // 6, np.random.default_rng(0)
    body = " ".join(block.format(number, number + 1) for number in range(count))
    graph = f"g (float[n, 16] x0) => (float[n, 16] x{count}) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    for name, shape in [("b", 16), *((f"w{number}", (16, 16)) for number in range(count))]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.random(shape, np.float32), name))
    return model.SerializeToString()


def measure_compile_cost(model: bytes) -> tuple[float, float, int]:
    def get_cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])

    seconds, megabytes = get_cpu_seconds(), read_peak_megabytes()
    elapsed = measure_milliseconds(lambda: tilery.compile(model, threads=THREADS)) / 1e3
    return elapsed, get_cpu_seconds() - seconds, read_peak_megabytes() - megabytes


def measure_long_models(_: Path) -> None:
    for nodes in 6_000, 60_000:
        elapsed, processor, megabytes = run_in_new_process(measure_compile_cost, build_residual_model(nodes))
        print(f"{nodes} nodes: compiled in {elapsed:.2f} s ({processor:.2f} s of CPU) and {megabytes} MB")


def measure_oversubscription(_: Path) -> None:
    source, runs = SUITE["mobilenetv3"], 128
    feeds = source.feeds(np.random.default_rng(0))[0]
    for callers, threads in (1, THREADS), (1, 4 * THREADS), (4 * THREADS, THREADS):
        model = tilery.compile(source.get_path(), threads=threads)
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(model.run, [feeds] * callers))
            elapsed = measure_milliseconds(lambda model=model: list(pool.map(model.run, [feeds] * runs)))
        print(f"MobileNetV3, {callers} callers with {threads} threads each: {runs / elapsed * 1e3:.0f} runs a second")


def main() -> None:
    parts = {
        "first_result": measure_first_result,
        "long_models": measure_long_models,
        "crowding": measure_oversubscription,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help="default: %(default)s")
    os.environ["TILERY_CACHE"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    with tempfile.TemporaryDirectory() as directory:
        for name in parser.parse_args().parts:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
