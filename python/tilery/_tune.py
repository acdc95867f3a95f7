"""Searching for faster kernels by measurement."""

import json
import os
import threading
import uuid
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import _native
from ._native import Func
from .errors import InputError


@dataclass(frozen=True)
class Change:
    """A reduction or a kernel that tuning made faster."""

    name: str
    choices: dict[str, int]
    """The knob values that now differ from the cost model's."""
    defaults: dict[str, int]
    """The cost model's options for those."""
    speedup: float


@dataclass(frozen=True)
class Tuned:
    """The result of tuning."""

    before_ms: float
    """The time of a run at the start, which is with any records that there were."""
    after_ms: float
    seconds: float
    """How long tuning took."""
    candidates: int
    """How many were checked and timed."""
    changes: list[Change]
    records: Path | None
    func: Func | None
    """If a function was tuned, that function with the best schedule."""

    @property
    def speedup(self) -> float:
        return self.before_ms / self.after_ms


@dataclass(frozen=True)
class _Job:
    """All that a worker needs to build and run the workload."""

    identity: uuid.UUID
    subject: Func | str | bytes
    calls: list[dict[str, object]]
    shapes: dict[str, Sequence[int]]
    sizes: dict[str, int]


_benches: dict[uuid.UUID, _native.Bench] = {}
"""This process's bench for its latest job."""
_measurement_lock = threading.Lock()
"""Threads that measured concurrently would disturb each other's timings."""


def _reset_after_fork() -> None:
    """The thread that held the lock, and was using a bench, does not exist in a child process."""
    global _measurement_lock
    _measurement_lock = threading.Lock()
    _benches.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


def _measure_trial(job: _Job, threads: int, trial: bytes) -> bytes:
    with _measurement_lock:
        if job.identity not in _benches:
            _benches.clear()
            _benches[job.identity] = _native.Bench(job, threads)
        return _benches[job.identity].measure(trial)


def _measure_trials(executor: Executor, job: _Job, trials: list[bytes], threads: int) -> list[bytes]:
    return list(executor.map(partial(_measure_trial, job, threads), trials))


def tune(
    subject: Func | str | os.PathLike[str] | bytes,
    *,
    seconds: float = 60,
    records: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, object] | Sequence[Mapping[str, object]] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    sizes: Mapping[str, int] | None = None,
    threads: int | None = None,
    executor: Executor | None = None,
    workers: int = 1,
    progress: bool = True,
) -> Tuned:
    """Searches for faster kernels for an ONNX model or a function, and adds what it finds to the file `records`.

    A model's records go beside it by default, where `compile` finds them. Give `compile` the same `shapes` and
    `threads`. `inputs` is the call to tune for, or a list of calls; inputs that are missing are generated. A function's
    symbolic sizes get their values from `sizes`. With an `executor`, candidates are measured there, `workers` at a
    time.
    """
    if isinstance(subject, Func) and (inputs or shapes):
        raise InputError("inputs and shapes are for models\nhelp: give a function's symbolic sizes in `sizes`")
    if sizes and not isinstance(subject, Func):
        raise InputError("sizes are for functions\nhelp: give a model's `shapes` or `inputs`")
    if workers < 1:
        raise InputError(f"workers is {workers}, but must be at least 1")
    # A worker may have another working directory.
    portable = os.path.abspath(subject) if isinstance(subject, str | os.PathLike) else subject
    calls = [dict(call) for call in inputs] if isinstance(inputs, Sequence) else [dict(inputs or {})]
    job = _Job(uuid.uuid4(), portable, calls, dict(shapes or {}), dict(sizes or {}))
    remote = None if executor is None else (partial(_measure_trials, executor, job), workers)
    try:
        text, func = _native.tune(job, threads, seconds, records, progress, remote)
    finally:
        _benches.pop(job.identity, None)
    report = json.loads(text)
    for warning in report.pop("warnings"):
        warnings.warn(warning, stacklevel=2)
    changes, path = [Change(**change) for change in report.pop("changes")], report.pop("records")
    return Tuned(**report, changes=changes, records=Path(path) if path else None, func=func)
