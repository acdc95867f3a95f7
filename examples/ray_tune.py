"""Tunes a model with its candidates measured on Ray workers: python ray_tune.py MODEL [SECONDS]."""

import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import tilery
from local_ray import ray

THREADS = 1


@ray.remote(num_cpus=THREADS)
def call_function(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


class RayExecutor(Executor):
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return call_function.remote(function, *arguments, **keywords).future()


def main(model: str, seconds: str = "60") -> None:
    ray.init(include_dashboard=False)
    tuned = tilery.tune(
        Path(model).read_bytes(),  # the workers need not share a disk with us
        records=Path(model).with_suffix(".tuning.jsonl"),
        seconds=float(seconds),
        threads=THREADS,
        executor=RayExecutor(),
        workers=int(ray.cluster_resources()["CPU"]) // THREADS,
    )
    print(f"{tuned.candidates} candidates, {tuned.speedup:.3f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
