"""Tilery on a GPU: kernels against a copy's bandwidth and cuBLAS, and models against torch.compile with CUDA graphs."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import tilery
import torch

ROWS, COLUMNS = 65536, 4096
"""A gibibyte of float32, so that a kernel's time dwarfs that of a call."""
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
Figure = tuple[str, float, str]
"""A name, a ratio where more is better, and the amounts behind it."""


def measure_seconds(*calls: Callable[[], object], span: float = 2.0) -> list[float]:
    """The median time of each call until the device is idle again. Interleaving makes them share any throttling."""
    times: list[list[float]] = [[] for _ in calls]
    for call in calls * 10:
        call()
    end = time.perf_counter() + span
    while time.perf_counter() < end:
        for call, own in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


class FunctionModule(torch.nn.Module):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)


def compile_and_check(
    net: torch.nn.Module, inputs: tuple, precision: str = "fp32", tolerance: float = 1e-4
) -> Callable:
    """A call of Tilery's model of `net`, once it agrees with PyTorch in full precision."""
    exported = torch.onnx.export(net.eval(), inputs, dynamo=True, verbose=False).model_proto
    model = tilery.compile(exported.SerializeToString(), device="cuda", precision=precision)
    feeds = {declared.name: x for declared, x in zip(model.inputs, inputs, strict=True)}
    allow_tf32(False)
    expected = net(*inputs)
    out = {model.outputs[0].name: (actual := torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device))}
    model.run(feeds, out=out)
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    assert error <= tolerance, f"the relative error is {error:.1e}"
    return lambda: model.run(feeds, out=out)


def allow_tf32(is_allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_allowed


def measure_bandwidths() -> Iterator[Figure]:
    x = torch.randn(ROWS, COLUMNS, device="cuda")
    copy = torch.empty_like(x)
    for name, net, passes in [
        ("elementwise", FunctionModule(lambda x: torch.relu(x * 2 + 1)), 2),
        ("sum of rows", FunctionModule(lambda x: x.sum(1)), 1),
        ("sum of columns", FunctionModule(lambda x: x.sum(0)), 1),
        ("sum of all", FunctionModule(lambda x: (x * x).sum()), 1),
        ("softmax", torch.nn.Softmax(-1), 2),
        ("layer norm", torch.nn.LayerNorm(COLUMNS), 2),
    ]:
        tilery_seconds, copy_seconds = measure_seconds(compile_and_check(net.cuda(), (x,)), lambda: copy.copy_(x))
        rate, peak = passes * x.nbytes / tilery_seconds, 2 * x.nbytes / copy_seconds
        yield name, rate / peak, f"{rate / 1e9:.0f} GB/s, a copy {peak / 1e9:.0f}"


def measure_matmuls(n: int = 4096) -> Iterator[Figure]:
    for name, dtype in ("fp32", torch.float32), ("bf16", torch.bfloat16):
        a, b, c = torch.randn(3, n, n, device="cuda", dtype=dtype)
        call = compile_and_check(FunctionModule(torch.matmul), (a, b), tolerance=TOLERANCES[name])
        tilery_seconds, peer_seconds = measure_seconds(call, lambda a=a, b=b, c=c: torch.matmul(a, b, out=c))
        rates = [2 * n**3 / duration / 1e12 for duration in (tilery_seconds, peer_seconds)]
        yield f"{name} matmul", peer_seconds / tilery_seconds, f"{rates[0]:.1f} TFLOP/s, cuBLAS {rates[1]:.1f}"


def build_networks() -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    import timm
    import transformers

    class Encoder(transformers.BertModel):
        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return super().forward(tokens).last_hidden_state

    image = torch.randn(1, 3, 224, 224)
    yield "ResNet-50", timm.create_model("resnet50", zero_init_last=False), image
    yield "MobileNetV3", timm.create_model("mobilenetv3_large_100"), image
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    yield "MiniLM", Encoder(transformers.BertConfig(**sizes), False), torch.randint(1000, 30000, (1, 128))


def measure_models(precision: str) -> Iterator[Figure]:
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
    for name, net, example in build_networks():
        x = example.cuda()
        call = compile_and_check(net.cuda(), (x,), precision, TOLERANCES[precision])
        allow_tf32(precision == "tf32")
        torch.compiler.reset()
        peer = torch.compile(net, mode="reduce-overhead")
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            tilery_seconds, peer_seconds = measure_seconds(call, lambda peer=peer, x=x: peer(x))
        yield (
            f"{name}, {precision}",
            peer_seconds / tilery_seconds,
            f"{tilery_seconds * 1e3:.3f} ms, torch.compile {peer_seconds * 1e3:.3f}",
        )


def print_figures(figures: Iterator[Figure]) -> list[float]:
    ratios = []
    for name, ratio, amounts in figures:
        print(f"{name:20} {ratio:5.2f}  {amounts}", flush=True)
        ratios.append(ratio)
    return ratios


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "tf32"], choices=TOLERANCES, help="of the models")
    parser.add_argument("--least-share", type=float, default=0.85, help="of a copy's bandwidth, and of cuBLAS")
    parser.add_argument("--least-speedup", type=float, default=1.5, help="of the models, in geometric mean")
    args = parser.parse_args()
    try:
        tilery.check_device("cuda")
    except tilery.UnsupportedError as error:
        sys.exit(f"There is no GPU to measure: {error}")

    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    torch.manual_seed(0)
    is_below_threshold = min(print_figures(measure_bandwidths()) + print_figures(measure_matmuls())) < args.least_share
    for precision in args.precisions:
        speedup = statistics.geometric_mean(print_figures(measure_models(precision)))
        print(f"{'geometric mean':20} {speedup:5.2f}")
        is_below_threshold |= speedup < args.least_speedup
    sys.exit(is_below_threshold)


if __name__ == "__main__":
    main()
