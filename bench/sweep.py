"""Benchmarks Tilery against ONNX Runtime and OpenVINO on one operator at a time.

Each engine keeps one process for the whole sweep. A time includes the call from Python.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from comparison import ResultTable, build_common_parser, compare_engines, start_engines
from operators import CASES

TOLERANCE = 1e-4  # relative L2 error against ONNX Runtime
SHORT_MS = 0.05  # below this, the cost of the call decides a case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[build_common_parser(seconds=0.02)])
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="a regular expression for names")
    parser.add_argument("--peers", default="openvino", help="beside onnxruntime; may be empty")
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep NAME.onnx and NAME.npz, for `tilery bench`")
    args = parser.parse_args()
    cases = {name: case for name, case in CASES.items() if args.pattern.search(name)}
    if not cases:
        parser.error(f"no case matches; the names are {' '.join(CASES)}")

    names = ["onnxruntime", *filter(None, args.peers.split(",")), "tilery"]
    table = ResultTable("tilery", lambda result: f"{result.median_ms * 1e3:7.1f} us")
    with tempfile.TemporaryDirectory() as scratch, start_engines(names, args.threads) as engines:
        directory = args.save or Path(scratch)
        directory.mkdir(parents=True, exist_ok=True)
        for name, case in cases.items():
            path = directory / f"{name}.onnx"
            onnx.save(case.build_model(), path)
            if args.save:
                np.savez(path.with_suffix(".npz"), **case.generate_feeds(np.random.default_rng(0))[0])
            table.add_result(name, compare_engines(engines, path, case.generate_feeds, TOLERANCE, args.seconds))

    short = sum(row.peer_ms < SHORT_MS for row in table.rows)
    print(f"{short} of {len(table.rows)} cases take a peer under {SHORT_MS * 1e3:.0f} us")
    sys.exit(not table.print_summary(args))


if __name__ == "__main__":
    main()
