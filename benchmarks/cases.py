"""What is timed: FCM-ResNet-56 at batch 128 on 32 pixels, then one change at a time."""

from dataclasses import dataclass

LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.01, 0.9, 5e-4


@dataclass(frozen=True)
class Case:
    model: str = "fcm_resnet56"
    batch: int = 128
    pixels: int = 32
    modes: tuple[str, ...] = ("train", "infer")


def cases(gpu: bool) -> dict[str, Case]:
    return {
        "base": Case(),
        "depth20": Case("fcm_resnet20"),
        "he56": Case("resnet56"),
        "wide110": Case("fcm_resnet110", batch=128 if gpu else 8),
        "batch1": Case(batch=1, modes=("infer",)),
        "batch32": Case(batch=32),
        "batch512": Case(batch=512),
        "pixels28": Case(pixels=28),
        "pixels33": Case(pixels=33),
        "pixels64": Case(pixels=64),
        "resnet18": Case("resnet18", batch=32, pixels=224),
    }
