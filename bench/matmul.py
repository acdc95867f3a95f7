"""A float32 matmul, written as a tensor expression and given the default schedule, against the FMA peak."""

import argparse
import statistics
import sys
import time

import numpy as np
import tilery
from tilery import te


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--least", type=float, default=0.9, help="minimum share of the peak")
    args = parser.parse_args()
    n = args.size

    left, right = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
    k = te.reduce_axis(n)
    result = te.compute((n, n), lambda i, j: te.sum(left[i, k] * right[k, j], axis=k), name="C")
    func = tilery.auto_schedule(te.create_prim_func([left, right, result]), threads=args.threads)
    kernel = tilery.build(func, threads=args.threads)

    a, b, c = np.random.default_rng(0).standard_normal((3, n, n), dtype=np.float32)
    times = []
    for _ in range(100):
        start = time.perf_counter()
        kernel(a, b, c)
        times.append(time.perf_counter() - start)
    rate, peak = 2 * n**3 / statistics.median(times), tilery.measure_peak(args.threads)
    np.testing.assert_allclose(c, a @ b, rtol=1e-4, atol=1e-5 * n)

    print(f"{n}x{n}x{n}: {rate / 1e9:.1f} GFLOP/s, {rate / peak:.1%} of the measured peak of {peak / 1e9:.1f}")
    sys.exit(rate / peak < args.least)


if __name__ == "__main__":
    main()
