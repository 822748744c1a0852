"""python -m benchmarks.streaming FOLDER: our loader beside PyTorch's, on class folders of JPEGs."""

import itertools
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from PIL import Image

from fcm_jax import Config
from fcm_jax.runtime import process

BATCH, SIDE = 32, 224


def images_per_second(batches: Iterable[Any], count: int) -> float:
    remaining = iter(batches)
    next(remaining)
    start = time.perf_counter()
    taken = sum(1 for _ in itertools.islice(remaining, count))
    return taken * BATCH / (time.perf_counter() - start)


class Jpegs:
    """What torchvision's ImageFolder and RandomResizedCrop do, with Pillow alone."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.rglob("*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        image = Image.open(self.paths[index]).convert("RGB")
        box = (0, 0, image.width * 0.8, image.height * 0.8)
        return np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))


def main(folder: Path, /, steps: int = 4, torch: bool = True) -> None:
    """Also times ResNet-18's step while streaming, against the same step on a batch in place."""
    import jax

    from benchmarks.costs import in_turns
    from benchmarks.worker import peak_bytes
    from fcm_jax.runtime import devices
    from fcm_jax.training import feeds
    from fcm_jax.training.plan import make_plan
    from fcm_jax.training.steps import initial_state

    data = {"name": "folder", "dir": folder, "image_size": SIDE}
    settings = {"model.name": "resnet18", "batch_size": BATCH, "steps": 10**6, "data": data}
    plan = make_plan(Config().override(settings))
    recipe, sharding = plan.recipe(), devices.batch_sharding()
    batches = feeds.HostBatches(recipe, plan.dataset.train, 0, sharding)
    print(f"fcm-jax: {images_per_second(feeds.stream(batches, 0, 10**6), 500):,.0f} images/s")

    state = initial_state(recipe, plan.initial_variables(), 0)
    state = devices.place(state, devices.replicated(sharding))
    feed = feeds.StreamingFeed(recipe, state, batches, sharding, plan.rate, {})
    batch = batches.place(batches.read(0))

    def in_place() -> None:
        nonlocal state
        for _ in range(steps):
            state, _ = jax.block_until_ready(feed.program(state, batch, np.float32(plan.rate)))

    def streamed() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(feed.run(state, 0, steps))

    in_turns({"in place": in_place, "streamed": streamed}, 3)
    print(f"{len(plan.dataset.train):,} training files: peak {peak_bytes(gpu=False) / 1e6:,.0f} MB")
    if torch:
        from torch.utils.data import DataLoader

        workers = {"num_workers": process.usable_cores(), "multiprocessing_context": "spawn"}
        loader = DataLoader(Jpegs(folder), BATCH, shuffle=True, **workers)
        print(f"DataLoader: {images_per_second(loader, 100):,.0f} images/s")


if __name__ == "__main__":
    tyro.cli(main)
