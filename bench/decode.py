"""Compares Tilery with ONNX Runtime on greedy decoding with a KV cache, from an empty past."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from comparison import start_engines
from decoders import build_empty_past, export_with_cache, generate_tokens
from engines import LOADERS, Session
from models import Model, make_transformer_loader
from optimized import from_low_bit_quantizer

ROUNDS = 3
SENTENCE = [464, 1266, 835, 284, 2193, 257, 649, 3303, 318, 284]
"""GPT-2's tokens for "The best way to learn a new language is to"."""

export = partial(export_with_cache, make_transformer_loader("distilbert/distilgpt2", "AutoModelForCausalLM"))
FLOAT = Model("distilgpt2_cache", export, list)
MODELS = {
    "fp32": FLOAT,
    "int4": Model("distilgpt2_cache_int4", from_low_bit_quantizer(FLOAT), list),
    "int4_int8": Model("distilgpt2_cache_int4_int8", from_low_bit_quantizer(FLOAT, accuracy_level=4), list),
}


def load_model(session: Session, path: Path) -> None:
    session.run = LOADERS[session.engine](path, None, session.threads)


def decode_tokens(session: Session, *arguments) -> tuple[list[int], list[float]]:
    return generate_tokens(session.run, *arguments)


def measure_memory_bandwidth(threads: int) -> float:
    """Bytes per second, as the profiler measures them beside any model."""
    model = Path(__file__).parents[1] / "examples/service/model.onnx"
    command = [sys.executable, "-m", "tilery", "bench", model, "--profile", "--json", "--seconds=0.01"]
    return json.loads(subprocess.check_output([*command, f"--threads={threads}"]))["peak_gigabytes_per_second"] * 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--prompts", type=int, nargs="+", default=[10, 500], help="their lengths in tokens")
    parser.add_argument("--tokens", type=int, default=48, help=f"to generate in each of {ROUNDS} rounds")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every core")
    args = parser.parse_args()

    passed = True
    for name in args.models or MODELS:
        path = MODELS[name].get_path()
        past = build_empty_past(path)
        with start_engines(["onnxruntime", "tilery"], args.threads) as engines:
            for engine in engines:
                engine.call_method(load_model, path)
            for length in args.prompts:
                prompt = np.resize(SENTENCE, length).tolist()
                rounds, rates = [], []
                for _ in range(ROUNDS):
                    rounds.append([engine.call_method(decode_tokens, past, prompt, args.tokens) for engine in engines])
                    # Each float weight is read once for a token. The quantized files also hold a table that is not.
                    rates.append(measure_memory_bandwidth(args.threads) if name == "fp32" else math.inf)
                bandwidth = statistics.median(rates)
                agree = all(theirs[0] == ours[0] for theirs, ours in rounds)
                (their_first, their_next), (first, later) = (
                    (
                        statistics.median(s[0] for _, s in runs),
                        statistics.median(statistics.mean(s[1:]) for _, s in runs),
                    )
                    for runs in zip(*rounds, strict=True)
                )
                share = path.stat().st_size / later / bandwidth
                print(
                    f"{name}, prompt of {length}: {'same' if agree else 'OTHER'} tokens; "
                    f"prompt {first * 1e3:.1f} ms against {their_first * 1e3:.1f}; "
                    f"{1 / later:.1f} tokens/s against {1 / their_next:.1f} ({their_next / later:.2f}x)"
                    + (f", {share:.0%} of the memory's {bandwidth / 1e9:.1f} GB/s" if share else "")
                )
                # Rounding the data to bytes amplifies rounding errors, which can tip a close choice.
                passed &= (agree or name == "int4_int8") and (their_next / later >= 1.2 or share >= 0.85)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
