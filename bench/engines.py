"""The engines under comparison, each in a process of its own.

An engine that is not being asked anything is stopped, so its spinning threads cost the others nothing.
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from models import Feeds

Run = Callable[[Feeds], list[np.ndarray]]
Shapes = dict[str, list[int]] | None


def load_tilery(path: Path, shapes: Shapes, threads: int) -> Run:
    import tilery

    model = tilery.compile(path, shapes=shapes, threads=threads)
    return lambda feeds: list(model.run(feeds).values())


def load_onnxruntime(path: Path, shapes: Shapes, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def load_openvino(path: Path, shapes: Shapes, threads: int) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape(shapes)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True, share_outputs=True).values())


def load_ncnn(path: Path, shapes: Shapes, threads: int) -> Run:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    for flag in ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage"):
        setattr(net.opt, flag, False)
    net.load_param(str(path.with_suffix(".ncnn.param")))
    net.load_model(str(path.with_suffix(".ncnn.bin")))

    def run(feeds: Feeds) -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(feeds["x"][0]))
            return [np.array(extractor.extract("out0")[1])[None]]

    return run


LOADERS = {"tilery": load_tilery, "onnxruntime": load_onnxruntime, "openvino": load_openvino, "ncnn": load_ncnn}


def read_peak_megabytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) // 1024


class Session:
    """What an engine's process does on request. It holds one model at a time."""

    def __init__(self, engine: str, threads: int) -> None:
        self.engine, self.threads = engine, threads

    def load_model(self, path: Path, shapes: Shapes, inputs: list[Feeds]) -> tuple[list[np.ndarray], float, int]:
        """The first results, the seconds that they took to come, and the process's peak megabytes."""
        __import__(self.engine)
        self.run, self.inputs = None, inputs  # Frees the last model's threads.
        start = time.perf_counter()
        self.run = LOADERS[self.engine](path, shapes, self.threads)
        return self.compute_outputs(inputs), time.perf_counter() - start, read_peak_megabytes()

    def compute_outputs(self, inputs: list[Feeds]) -> list[np.ndarray]:
        return [np.array(out) for feeds in inputs for out in self.run(feeds)]

    def measure_median_seconds(self, seconds: float) -> float:
        times, end = [], time.perf_counter() + seconds
        while len(times) < 2 or time.perf_counter() < end:
            start = time.perf_counter()
            for feeds in self.inputs:
                self.run(feeds)
            times.append((time.perf_counter() - start) / len(self.inputs))
        return statistics.median(times)


class EngineError(Exception):
    pass


def serve_requests(session: Session, cache: str, pipe: Connection) -> None:
    os.environ["TILERY_CACHE"] = cache
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(method(session, *arguments))
        except Exception as error:
            pipe.send(EngineError(f"{type(error).__name__}: {error}".splitlines()[0][:120]))


class Engine:
    """A `Session` in another process, which starts on first use and again after a crash."""

    def __init__(self, name: str, threads: int, cache: str) -> None:
        self.name, self.threads, self.cache = name, threads, cache
        self.process = None

    def call_method(self, method: Callable, *arguments):
        if self.process is None:
            self.start()
        os.kill(self.process.pid, signal.SIGCONT)
        try:
            self.pipe.send((method, arguments))
            reply = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise EngineError("crashed") from None
        os.kill(self.process.pid, signal.SIGSTOP)
        if isinstance(reply, EngineError):
            raise reply
        return reply

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(
            target=serve_requests, args=(Session(self.name, self.threads), self.cache, far_end)
        )
        self.process.start()
        far_end.close()

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None
