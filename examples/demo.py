"""Semantic search with a real sentence-embedding model, compiled on the spot."""

import statistics
import time

import numpy as np
import tilery
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How do I make my program run faster?"
PASSAGES = [
    "Knead the dough for ten minutes and leave it to rise.",
    "Profile the code first, then optimize the slowest loop.",
    "The night train to Vienna leaves from platform four.",
    "She broke the record for the hundred-metre sprint.",
    "A better compiler can speed up software without any edits.",
]


def embed_sentences(model: tilery.Model, tokenizer: Tokenizer, sentences: list[str]) -> NDArray[np.float32]:
    """A unit vector for each sentence: the mean over its tokens."""
    encoded = tokenizer.encode_batch(sentences)
    ids = np.array([sentence.ids for sentence in encoded])
    mask = np.array([sentence.attention_mask for sentence in encoded])
    outputs = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = np.sum(outputs["last_hidden_state"], axis=1, where=mask[:, :, None] == 1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()

    start = time.perf_counter()
    model = tilery.compile(path)
    how = "Compiled" if model.compilations else "Loaded from the cache:"
    print(f"{how} {REPOSITORY} in {time.perf_counter() - start:.2f} s, for any batch size and length.\n")

    similarities = embed_sentences(model, tokenizer, PASSAGES) @ embed_sentences(model, tokenizer, [QUESTION])[0]
    print(QUESTION)
    for similarity, passage in sorted(zip(similarities, PASSAGES, strict=True), reverse=True):
        print(f"  {similarity:5.2f}  {passage}")

    times = []
    for _ in range(200):
        start = time.perf_counter()
        embed_sentences(model, tokenizer, [QUESTION])
        times.append(time.perf_counter() - start)
    print(f"\nEmbedding the question takes {statistics.median(times) * 1e3:.2f} ms on {model.threads} threads.")


if __name__ == "__main__":
    main()
