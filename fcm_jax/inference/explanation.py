"""Split a class's score exactly among the layers and the pixels that it came from."""

import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from fcm_jax._io.console import track, warn
from fcm_jax._io.page import Section, write_page
from fcm_jax._io.tables import Table, save_csv
from fcm_jax.errors import InputError
from fcm_jax.inference import pictures, scoring
from fcm_jax.inference.classifier import Classifier, OneImage
from fcm_jax.models import FCMHead, Network, Tap
from fcm_jax.models.any_backbone import WithFCMHead
from fcm_jax.models.probing import intercept
from fcm_jax.models.types import Logits, Pixels, Variables
from fcm_jax.ops.reference import widened
from fcm_jax.runs.card import Card
from fcm_jax.runs.outputs import writing_outputs
from fcm_jax.runtime.devices import full_precision

INTRODUCTION = (
    "A class's logit is a constant plus a share from every pixel of every layer that feeds the "
    "head. Red pixels speak for the class and blue ones against it. Each map has its own colour "
    "scale, and its total above it."
)


@dataclass(frozen=True, eq=False)
class Explanation:
    """`logit` is `constant` plus all the numbers in `shares`.

    Attributes:
        image: What the network saw, after cropping, as uint8 of shape (H, W, C).
        class_name: The class whose score is split.
        probability: That of the class.
        logit: Its score before the softmax.
        constant: What the head's biases give any image.
        shares: By layer, in depth order, an array with a number for each of its pixels.
        strides: By layer. The head reads every so many pixels of it, and the rest have no share.
    """

    image: np.ndarray
    class_name: str
    probability: float
    logit: float
    constant: float
    shares: dict[str, np.ndarray]
    strides: dict[str, int]

    def stages(self) -> dict[tuple[str, ...], np.ndarray]:
        """The sum of the maps of each resolution, by the names of their layers."""
        groups: dict[tuple[int, ...], list[str]] = {}
        for name, shares in self.shares.items():
            if shares.ndim == 2:
                groups.setdefault((*shares.shape, self.strides[name]), []).append(name)
        return {tuple(g): np.sum([self.shares[name] for name in g], 0) for g in groups.values()}

    def by_depth(self) -> Table:
        """A row for the constant and for each layer, with its `share` and the `sum` so far."""
        names = ["constant", *self.shares]
        shares = [self.constant, *(float(x.sum(dtype=float)) for x in self.shares.values())]
        rows = zip(names, shares, np.cumsum(shares).tolist(), strict=True)
        return [{"layer": name, "share": share, "sum": total} for name, share, total in rows]

    def figure(self) -> Figure:
        """The maps of `stages` over the image, and `by_depth` below them."""
        return pictures.explanation(self)


def explain(classifier: Classifier, image: OneImage, label: str | int | None = None) -> Explanation:
    """Show where in an image, and at what depth, a class's score comes from.

    The head is linear in its taps, so the split is exact, and involves no gradient of the backbone.
    For a head without taps it is the class activation map of
    [Zhou et al. (2016)](https://arxiv.org/abs/1512.04150).

    Args:
        classifier: From `fcm_jax.load`.
        image: One image, in any form that `Classifier.predict` takes.
        label: A class's name or number. By default, the predicted class.

    Returns:
        The shares, with a table and a figure on demand.

    Raises:
        InputError: If the image cannot be read, there is no such class, or a module of your own
            does not end in an `FCMHead`.

    Examples:
        >>> import fcm_jax
        >>> stroke = np.zeros((28, 28), np.uint8)
        >>> stroke[4:24, 13:16] = 255
        >>> why = explain(fcm_jax.load("mnist_fcm56"), stroke)
        >>> why.class_name, len(why.shares), abs(why.by_depth()[-1]["sum"] - why.logit) < 1e-3
        ('1', 56, True)
    """
    card, pixels = classifier.card, classifier.prepare(image)[None]
    number = -1 if label is None else _class_number(classifier.class_names, label)
    found = _split(card, classifier.variables, pixels, number)
    logits, probabilities, number, constant, taps = jax.device_get(found)
    shares = {tap.name: tap.value for tap in taps}
    parts = np.concatenate([np.ravel(part) for part in (constant, *shares.values())])
    if abs(parts.sum() - logits[number]) > 0.01 * np.abs(parts).sum():
        raise InputError(f"{card.name} changes its head's logits, so they are no sum over its taps")
    return Explanation(
        np.asarray(card.preprocessing.center_crop(jnp.asarray(pixels)))[0],
        card.class_names[number],
        float(probabilities[number]),
        float(logits[number]),
        float(constant),
        shares,
        {tap.name: tap.stride for tap in taps},
    )


def write_explanations(
    classifier: Classifier, paths: Sequence[str], out: str | Path, label: str | None = None
) -> Table:
    """Write a page with a figure for each file, and give each one's class and probability.

    A file that cannot be read is named in a warning, and has no row.
    """
    stems = (re.sub(r"[^\w-]+", "_", Path(path).stem)[:50] for path in paths)
    names = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    files = [f"{name}.{kind}" for name in names for kind in ("png", "npz")]
    answers: Table = []
    layers: Table = []

    def sections(folder: Path) -> Iterator[Section]:
        for path, name in track(zip(paths, names, strict=True), "Explaining", len(paths)):
            try:
                pixels = classifier.prepare(path)
            except InputError as error:
                warn(str(error))
                continue
            why = explain(classifier, pixels, label)
            answer = {"path": path, "label": why.class_name}
            answers.append(answer | {"probability": why.probability, "logit": why.logit})
            layers.extend(answer | row for row in why.by_depth())
            arrays: dict[str, Any] = why.shares
            np.savez_compressed(folder / f"{name}.npz", **arrays)
            yield Section(name, path, "", why.figure(), why.by_depth())

    with writing_outputs(out, [*files, "layers.csv", "index.html"], "explanation") as folder:
        write_page(folder / "index.html", "Explanations", INTRODUCTION, sections(folder))
        if not answers:
            raise InputError("none of the images could be read")
        save_csv(folder / "layers.csv", layers)
    return answers


def _class_number(names: list[str], label: str | int) -> int:
    if label in names:
        return names.index(str(label))
    if str(label).isdecimal() and int(label) < len(names):
        return int(label)
    nearest = difflib.get_close_matches(str(label), names, 5) or names[:5]
    examples = ", ".join(map(repr, nearest))
    raise InputError(f"there is no class {label!r}. There are {len(names):,}, such as {examples}")


@functools.partial(jax.jit, static_argnums=0)
def _split(card: Card, variables: Variables, pixels: Pixels, number: Array) -> tuple[Any, ...]:
    """Of the class `number`, or if that is negative, of the likeliest."""
    with full_precision():
        logits, head, head_variables, taps = _up_to_the_head(card, variables, pixels)
        number = jnp.where(number < 0, logits[0].argmax(), number)

        def score(taps: list[Tap]) -> Array:
            return cast(Logits, head.apply(head_variables, taps, train=False))[0, number]

        # A linear function's gradient is its weights, and its value at zero is its constant.
        taps = jax.tree.map(widened, taps)
        constant, weights = jax.value_and_grad(score)(jax.tree.map(jnp.zeros_like, taps))
    shares = jax.tree.map(lambda value, weight: (value * weight)[0].sum(-1), taps, weights)
    shares = [Tap(tap.name, tap.value, 1 if head.lean else tap.stride) for tap in shares]
    return logits[0], jax.nn.softmax(logits[0]), number, constant, shares


def _up_to_the_head(
    card: Card, variables: Variables, pixels: Pixels
) -> tuple[Logits, FCMHead, Variables, list[Tap]]:
    heads = []
    whole: list[list[Tap]] = []

    def at_head(head: FCMHead, call: Any, taps: list[Tap]) -> Logits:
        logits = call(taps)
        heads.append((*head.unbind(), whole[-1] if whole else taps))
        return logits

    # These two hand their heads taps that are already averaged.
    def at_network(network: Network, call: Any, images: Array) -> list[Tap]:
        whole.append(network.summed_taps(network.activations(images, train=False)))
        return whole[-1]

    def at_wrapper(_: WithFCMHead, call: Any, images: Array) -> list[Tap]:
        whole.append(call(images))
        return whole[-1]

    with (
        intercept(FCMHead, at_head),
        intercept(Network, at_network, "head_inputs"),
        intercept(WithFCMHead, at_wrapper, "taps"),
    ):
        logits = scoring.forward(card, variables, pixels)
    if not heads:
        raise InputError(
            f"{card.name} has no FCMHead, so its logits are no sum over taps. Build it with "
            'with_fcm_head, whose head="last" gives the ordinary class activation map.'
        )
    return logits, *heads[-1]
