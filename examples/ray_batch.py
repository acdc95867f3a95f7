"""Batch inference with Ray Data. The model is pickled to each worker, which finds it in the cache or compiles it."""

from pathlib import Path

import numpy as np
import tilery
from local_ray import ray
from numpy.typing import NDArray

Batch = dict[str, NDArray[np.float32]]


class Classifier:
    def __init__(self, model: tilery.Model) -> None:
        self.model = model

    def __call__(self, batch: Batch) -> Batch:
        return self.model.run({"features": batch["data"]})


def main() -> None:
    ray.init(include_dashboard=False)
    # Ray gives each worker one core.
    model = tilery.compile(Path(__file__).parent / "service/model.onnx", threads=1)
    rows = ray.data.from_numpy(np.random.default_rng(0).standard_normal((1000, 4), dtype=np.float32))
    results = rows.map_batches(
        Classifier, fn_constructor_args=[model], batch_size=128, num_cpus=1, compute=ray.data.ActorPoolStrategy(size=1)
    )
    classes = [row["probabilities"].argmax() for row in results.iter_rows()]
    print("rows in each class:", np.bincount(classes).tolist())


if __name__ == "__main__":
    main()
