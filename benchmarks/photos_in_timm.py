"""The `photos` recipe in timm, for a folder with train/ and val/. It needs no JAX."""

import math
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

LINEAR_FIT = Path(__file__).parents[1] / "fcm_jax" / "training" / "linear_fit.py"
STORED, SIZE = 256, 224


def read(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Decoded once and kept in memory, as ours are."""

    def decode(path: str) -> np.ndarray:
        return np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (STORED, STORED)))

    paths, labels = zip(*ImageFolder(folder).samples, strict=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        images = np.stack(list(pool.map(decode, paths)))
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor(labels)


def main(root: Path, steps: int, batch_size: int) -> None:
    (images, labels), (test_images, test_labels) = read(root / "train"), read(root / "val")
    counts = labels.bincount()
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(counts))
    model = model.to(memory_format=torch.channels_last).eval()
    normalize = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomResizedCrop(SIZE, (0.25, 1))])

    def scaled(batch: torch.Tensor) -> torch.Tensor:
        return normalize(batch / 255).contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def features(images: torch.Tensor) -> torch.Tensor:
        batches = map(scaled, v2.CenterCrop(SIZE)(images).split(batch_size))
        return torch.cat([model.forward_features(batch).mean((2, 3)) for batch in batches])

    fit = runpy.run_path(str(LINEAR_FIT))["fit_classifier"]
    head = fit(features(images).numpy(), labels.numpy(), 1 / counts.numpy())
    model.fc.load_state_dict(
        {"weight": torch.tensor(head["kernel"].T), "bias": torch.tensor(head["bias"])}
    )

    optimizer, warmup = torch.optim.Adam(model.parameters(), 1e-4, fused=True), steps // 10
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (
            (step + 1) / (warmup + 1)
            if step < warmup
            else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        ),
    )
    epoch = len(labels) // batch_size
    for step in range(steps):
        if step % epoch == 0:
            order = torch.randperm(len(labels)).split(batch_size)
        rows = order[step % epoch]
        logits = model(scaled(torch.stack([augment(image) for image in images[rows]])))
        torch.nn.functional.cross_entropy(logits + counts.log(), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    right = model.fc(features(test_images)).argmax(1) == test_labels
    print(f"Test accuracy {right.float().mean():.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
