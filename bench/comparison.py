"""Checks and times several engines on one model, and summarizes the results over many."""

import argparse
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import chart
import numpy as np
from engines import Engine, EngineError, Session
from models import Feeds

ROUNDS = 5


def build_common_parser(seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every core")
    parser.add_argument("--seconds", type=float, default=seconds, help=f"per engine, in each of {ROUNDS} rounds")
    parser.add_argument("--mean", type=float, default=0, help="minimum geometric mean speed-up over the best peer")
    parser.add_argument("--worst", type=float, default=0, help="minimum speed-up on any one entry")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the speed-ups as a bar chart")
    return parser


@contextmanager
def start_engines(names: list[str], threads: int, cache: str = "") -> Iterator[list[Engine]]:
    """An empty `cache` turns Tilery's off."""
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Engine(name, threads, cache))) for name in names]


@dataclass
class Result:
    failure: str = ""
    error: float = 0.0
    cold_seconds: float = 0.0
    megabytes: int = 0
    times: list[float] = field(default_factory=list)

    @property
    def median_ms(self) -> float:
        return statistics.median(self.times) * 1e3


def compute_norm(array: np.ndarray) -> float:
    # Not np.linalg.norm: its BLAS threads would go on spinning while an engine is timed.
    return np.sqrt(np.square(array).sum())


def compute_relative_error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    if [o.shape for o in outputs] != [e.shape for e in expected]:
        return float("inf")
    pairs = [(o.astype(np.float64), e.astype(np.float64)) for o, e in zip(outputs, expected, strict=True)]
    return float(np.max([compute_norm(o - e) / (compute_norm(e) + 1e-30) for o, e in pairs]))


def find_static_shapes(inputs: list[Feeds]) -> dict[str, list[int]] | None:
    """The inputs' shapes, if all the calls agree on them."""
    first, *others = ({name: list(value.shape) for name, value in feeds.items()} for feeds in inputs)
    return first if all(shapes == first for shapes in others) else None


def compare_engines(
    engines: list[Engine],
    path: Path,
    generate_inputs: Callable[[np.random.Generator], list[Feeds]],
    tolerance: float,
    seconds: float,
    pin: bool = True,
) -> dict[str, Result]:
    """Runs `engines` interleaved. The others must match the outputs of the first, before and after the timing."""
    inputs, validation_inputs = (generate_inputs(np.random.default_rng(seed)) for seed in range(2))
    shapes = find_static_shapes(inputs) if pin else None
    results = {engine.name: Result() for engine in engines}

    def call_each_engine(method: Callable, *arguments) -> dict:
        replies = {}
        for engine in (e for e in engines if not results[e.name].failure):
            try:
                replies[engine.name] = engine.call_method(method, *arguments)
            except EngineError as error:
                if engine is engines[0]:
                    raise RuntimeError(f"{engine.name} gives no reference for {path.name}: {error}") from None
                results[engine.name].failure = str(error)
        return replies

    def check_outputs(outputs: dict[str, list[np.ndarray]]) -> None:
        for name, values in outputs.items():
            error = compute_relative_error(values, outputs[engines[0].name])
            results[name].error = max(results[name].error, error)
            if not error <= tolerance:
                results[name].failure = f"wrong result, error {error:.1e}"

    first_outputs = {}
    for name, reply in call_each_engine(Session.load_model, path, shapes, inputs).items():
        first_outputs[name], results[name].cold_seconds, results[name].megabytes = reply
    check_outputs(first_outputs)
    for _ in range(ROUNDS):
        for name, median in call_each_engine(Session.measure_median_seconds, seconds).items():
            results[name].times.append(median)
    check_outputs(call_each_engine(Session.compute_outputs, validation_inputs))
    return results


@dataclass
class Row:
    name: str
    subject: Result
    best_peer: str
    peer_ms: float

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.subject.median_ms


class ResultTable:
    """Prints a line for each comparison as it ends, and a summary after the last."""

    def __init__(self, subject: str, describe: Callable[[Result], str]) -> None:
        self.subject, self.describe = subject, describe
        self.rows: list[Row] = []
        self.failed: list[str] = []

    def add_result(self, name: str, results: dict[str, Result]) -> None:
        times = {engine: result.median_ms for engine, result in results.items() if not result.failure}
        if times.pop(self.subject, None) and times:
            best_peer = min(times, key=times.get)
            self.rows.append(Row(name, results[self.subject], best_peer, times[best_peer]))
            status_text = f"{self.rows[-1].speedup:.2f}x"
        else:
            self.failed.append(name)
            status_text = "FAIL"
        cells = [f"{engine} {result.failure or self.describe(result)}" for engine, result in results.items()]
        print(f"{name:24} {status_text:>6}  " + " | ".join(cells), flush=True)

    def print_summary(self, options: argparse.Namespace) -> bool:
        """Whether everything ran and met the bounds in `options`."""
        if not self.rows:
            print(f"nothing ran: {' '.join(self.failed)}")
            return False
        mean = statistics.geometric_mean(row.speedup for row in self.rows)
        median = statistics.median(row.speedup for row in self.rows)
        worst = min(self.rows, key=lambda row: row.speedup)
        slowest = max(self.rows, key=lambda row: row.subject.cold_seconds)
        print(
            f"{mean:.2f}x the best peer over {len(self.rows)}; median {median:.2f}x; "
            f"worst {worst.name} {worst.speedup:.2f}x; "
            f"slowest start {slowest.name} {slowest.subject.cold_seconds:.1f} s; "
            f"failed: {' '.join(self.failed) or 'none'}"
        )
        if options.chart:
            title = f"Speed-up over the fastest peer (threads: {options.threads}, geometric mean: {mean:.2f}x)"
            bars = [
                chart.Bar(
                    row.name, row.speedup, f"{row.subject.median_ms:.4g} ms; {row.best_peer} {row.peer_ms:.4g} ms"
                )
                for row in self.rows
            ]
            options.chart.write_text(
                chart.draw_chart(title, bars + [chart.Bar(name, 0, "failed") for name in self.failed])
            )
        return not self.failed and mean >= options.mean and worst.speedup >= options.worst
