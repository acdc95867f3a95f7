"""Generated kernels beside the vendor paths, each as a one-operator model with row-major inputs and outputs."""

import argparse
import os
import statistics
import time
from functools import partial

import numpy as np
import tilery
from tilery import ops, te, vendor

# An operator, the shapes of its inputs and of its constant weights, and its options.
CASES = [
    ("matmul", [(1024, 1024), (1024, 1024)], [], {}),
    ("matmul", [(128, 384)], [(384, 1536)], {}),
    ("matmul", [(12, 128, 64), (12, 64, 128)], [], {}),
    ("conv", [(1, 64, 56, 56)], [(64, 64, 3, 3)], {"padding": 1}),
    ("conv", [(1, 256, 14, 14)], [(1024, 256, 1, 1)], {}),
    ("conv", [(1, 3, 224, 224)], [(64, 3, 7, 7)], {"strides": 2, "padding": 3}),
    ("softmax", [(12, 128, 128)], [], {}),
]


def measure_model(model: tilery.Model, feeds: dict[str, np.ndarray], seconds: float) -> tuple[float, np.ndarray]:
    """The median time of a run in microseconds, and its result."""
    time.sleep(0.2)  # lets the last contender's threads stop spinning
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        outputs = model.run(feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6, outputs["y"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each measurement")
    parser.add_argument("--cblas", default=vendor.OPENBLAS)
    parser.add_argument("--onednn", default=vendor.ONEDNN)
    args = parser.parse_args()
    for library in "OMP", "OPENBLAS", "MKL":
        os.environ[f"{library}_NUM_THREADS"] = str(args.threads)
    noise = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)

    print(f"{'':40}{'Tilery us':>10}{'vendor us':>11}{'ratio':>7}  library")
    for operator, shapes, weight_shapes, options in CASES:
        inputs = [te.placeholder(shape, name=f"x{number}") for number, shape in enumerate(shapes)]
        operands = [*inputs, *(te.constant(noise(shape)) for shape in weight_shapes)]
        feeds = {x.name: noise(shape) for x, shape in zip(inputs, shapes, strict=True)}
        library = args.cblas if operator == "matmul" else args.onednn
        operators = getattr(ops, operator), partial(getattr(vendor, operator), library=library)
        models = [te.compile(inputs, {"y": f(*operands, **options)}, threads=args.threads) for f in operators]
        (tilery_seconds, result), (vendor_seconds, expected) = (
            measure_model(model, feeds, args.seconds) for model in models
        )
        assert np.linalg.norm(result - expected) <= 1e-4 * np.linalg.norm(expected)
        name = " ".join([operator, *("x".join(map(str, shape)) for shape in shapes + weight_shapes)])
        print(f"{name:40}{tilery_seconds:10.0f}{vendor_seconds:11.0f}{vendor_seconds / tilery_seconds:7.2f}  {library}")


if __name__ == "__main__":
    main()
