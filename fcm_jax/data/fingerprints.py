"""What makes two images the same one, and which images a model has learned from."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


def fingerprints(images: np.ndarray) -> np.ndarray:
    """64 bits for each NHWC image, from its pixels alone. Grey counts the same in 1 channel or 3.

    Stored runs hold these numbers, so the function must never change.
    """
    images = np.ascontiguousarray(images)
    size = hashlib.sha256("{}x{}".format(*images.shape[1:3]).encode())
    # One row rules out nearly every colour image, for a fraction of the work.
    maybe_grey = _is_grey(images[:, images.shape[1] // 2]) & (images.shape[3] == 3)
    digests = []
    for image, check in zip(images, maybe_grey.tolist(), strict=True):
        digest = size.copy()
        digest.update((image[..., 0].copy() if check and _is_grey(image).all() else image).data)
        digests.append(digest.digest()[:8])
    return np.frombuffer(b"".join(digests), "<i8")


def _is_grey(rows: np.ndarray) -> np.ndarray:
    return (rows[..., 1:] == rows[..., :1]).all((1, 2))


def ranks(fingerprints: np.ndarray, purpose: str) -> np.ndarray:
    """A number from 0 to 1 for each fingerprint, uniform and unrelated between purposes."""
    salt = np.frombuffer(hashlib.sha256(purpose.encode()).digest()[:8], "<u8")
    bits = fingerprints.astype(np.uint64) ^ salt
    # The mixing step of SplitMix64 (Steele, Lea and Flood 2014).
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * np.uint64(factor)
    return (bits >> 11) / 2**53


@dataclass(frozen=True, eq=False)
class Learned:
    """The images that a model was trained on, in its own run and in those that it started from.

    Attributes:
        complete: False if one of those runs kept no record, as none did in format 1.
        old_run: A format-1 run folder from which the rest may yet be worked out.
    """

    fingerprints: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    complete: bool = True
    old_run: Path | None = None

    def __or__(self, other: Learned) -> Learned:
        both = np.union1d(self.fingerprints, other.fingerprints)
        return Learned(both, self.complete and other.complete)
