"""What tuning gains, measured independently of the tuner: the default and the tuned code run interleaved."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tilery
from comparison import find_static_shapes
from models import SUITE, Feeds
from onnx import numpy_helper, parser

ROWS, REDUCTION_EXTENT, COLUMNS = 128, 384, 1536
# A loss below this cannot be told from chance.
NOISE = 0.01


def measure_seconds(model: tilery.Model, inputs: list[Feeds]) -> float:
    start = time.perf_counter()
    for feeds in inputs:
        model.run(feeds)
    return (time.perf_counter() - start) / len(inputs)


def measure_interleaved(runners: list[Callable[[], float]], seconds: float) -> np.ndarray:
    """A row of times for each round. Each is the second of two runs, so its caches are warm."""
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([(run(), run())[1] for run in runners])
    return np.array(rounds)


def tune_and_verify(name: str, path: Path, inputs: list[Feeds], seconds: float, args: argparse.Namespace) -> np.ndarray:
    options, records = {"shapes": find_static_shapes(inputs), "threads": args.threads}, args.records / f"{name}.jsonl"
    calls = inputs[:1] if options["shapes"] else inputs
    tuned = tilery.tune(path, inputs=calls, seconds=seconds, records=records, **options)
    # Without changes the code is the same, and a second copy would measure only where its memory happens to lie.
    models = [
        tilery.compile(path, records=file, **options) for file in [os.devnull, records][: 1 + bool(tuned.changes)]
    ]
    times = measure_interleaved([lambda model=model: measure_seconds(model, inputs) for model in models], args.verify)
    print(
        f"{name:18}{np.median(times[:, 0]) * 1e3:9.3f} ms  gain {compute_speedup(times):.3f}"
        f" (the tuner says {tuned.speedup:.3f})"
        f"  {len(tuned.changes)} changes from {tuned.candidates} candidates in {tuned.seconds:.0f} s"
    )
    for change in tuned.changes:
        print(f"    {change.speedup:.2f}  {change.name}: {change.defaults} -> {change.choices}")
    return times


def compute_speedup(times: np.ndarray) -> float:
    return np.median(times[:, 0] / times[:, -1])


def tune_matmul(args: argparse.Namespace) -> np.ndarray:
    x, w = (
        np.random.default_rng(0).standard_normal(s, np.float32)
        for s in [(ROWS, REDUCTION_EXTENT), (REDUCTION_EXTENT, COLUMNS)]
    )
    graph = f"g (float[{ROWS}, {REDUCTION_EXTENT}] x) => (float[] y) {{ y = MatMul(x, w) }}"
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    (path := args.records / "matmul.onnx").write_bytes(model.SerializeToString())
    times = tune_and_verify("matmul", path, [{"x": x}], min(args.seconds, 10), args)
    rate = 2 * ROWS * REDUCTION_EXTENT * COLUMNS / np.median(times[:, -1])
    peak = statistics.median(tilery.measure_peak(args.threads) for _ in range(5))
    print(f"    {rate / 1e9:.1f} GFLOP/s, {rate / peak:.1%} of the measured peak")
    return times


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("models", nargs="*", default=["matmul", *SUITE], help="default: %(default)s")
    options.add_argument("--threads", type=int, default=2)
    options.add_argument("--seconds", type=float, default=60, help="to tune each model for; the matmul gets 10 at most")
    options.add_argument("--verify", type=float, default=2, help="seconds to measure each gain for")
    options.add_argument("--records", type=Path, help="a directory to keep them in")
    args, gains = options.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        args.records = args.records or Path(scratch)
        for name in args.models:
            if name == "matmul":
                gains.append(compute_speedup(tune_matmul(args)))
            else:
                inputs = SUITE[name].feeds(np.random.default_rng(0))
                gains.append(compute_speedup(tune_and_verify(name, SUITE[name].get_path(), inputs, args.seconds, args)))
    sys.exit(int(min(gains) < 1 - NOISE))


if __name__ == "__main__":
    main()
