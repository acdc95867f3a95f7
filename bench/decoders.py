"""Language models with a key-value cache: how they are exported, and how a program drives one."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from engines import Run


def export_with_cache(load: Callable, out: Path) -> None:
    """With the inputs and outputs that Hugging Face's exports have."""
    import torch
    from transformers import DynamicCache

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = load()

        def forward(self, input_ids, attention_mask, position_ids, past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            step = self.net(input_ids, past_key_values=cache, attention_mask=attention_mask, position_ids=position_ids)
            return step.logits, *(x for layer in step.past_key_values.layers for x in (layer.keys, layer.values))

    torch.manual_seed(0)
    wrapper = Wrapper().eval()
    config = wrapper.net.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.zeros(2, heads, 5, config.hidden_size // config.num_attention_heads) for _ in parts]
    tokens, mask, positions = (torch.ones(2, length, dtype=torch.int64) for length in (3, 8, 3))
    new, old = {0: "batch", 1: "length"}, {0: "batch", 2: "past"}
    torch.onnx.export(
        wrapper,
        (tokens, mask, positions, past),
        out,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [old] * len(parts)),
        external_data=False,
        verbose=False,
    )


def build_empty_past(path: Path) -> dict[str, np.ndarray]:
    import onnx

    shapes = {x.name: x.type.tensor_type.shape.dim for x in onnx.load(path).graph.input if "past" in x.name}
    return {name: np.zeros((1, dim[1].dim_value, 0, dim[3].dim_value), np.float32) for name, dim in shapes.items()}


def generate_tokens(
    run: Run, past: dict[str, np.ndarray], prompt: list[int], count: int
) -> tuple[list[int], list[float]]:
    """Greedy decoding: the new tokens, and the seconds that each took. The first includes the prompt."""
    tokens, seen, seconds = list(prompt), 0, []
    for _ in range(count):
        start = time.perf_counter()
        feeds = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens))[None],
        }
        logits, *present = run(feeds | past)
        past, seen = dict(zip(past, present, strict=True)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
        seconds.append(time.perf_counter() - start)
    return tokens[len(prompt) :], seconds
