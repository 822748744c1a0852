"""The test accuracies of the FCM paper's Tables 2 and 3, in percent."""

import numpy as np

from fcm_jax.runs.card import Card
from fcm_jax.runs.folder import RunFolder

# By data set, model, and whether it has the FCM head: top-1, and top-5 where it is given.
RESULTS: dict[tuple[str, str, bool], tuple[float, ...]] = {
    ("mnist", "inception_v3", False): (99.21,),
    ("mnist", "inception_resnet_v2", False): (99.22,),
    ("mnist", "densenet121", False): (98.90,),
    ("mnist", "fcm_resnet56", False): (99.54,),
    ("mnist", "fcm_resnet56", True): (99.57,),
    ("mnist", "fcm_resnet110", False): (99.61,),
    ("mnist", "fcm_resnet110", True): (99.63,),
    ("cifar10", "inception_v3", False): (88.00,),
    ("cifar10", "inception_resnet_v2", False): (87.87,),
    ("cifar10", "densenet121", False): (88.31,),
    ("cifar10", "fcm_resnet56", False): (89.70,),
    ("cifar10", "fcm_resnet56", True): (90.19,),
    ("cifar10", "fcm_resnet110", False): (90.39,),
    ("cifar10", "fcm_resnet110", True): (90.58,),
    ("cifar100", "fcm_resnet110", False): (72.48, 91.11),
    ("cifar100", "fcm_resnet110", True): (74.11, 91.50),
}

# Of the training pixels. They tell the real data from, say, Fashion-MNIST in the same files.
MEANS = {
    "mnist": (0.1307,),
    "cifar10": (0.4914, 0.4822, 0.4465),
    "cifar100": (0.5071, 0.4865, 0.4409),
}
TEST_IMAGES = 10_000
MAX_VALIDATION_FRACTION = 0.1


def paper_result(run: RunFolder) -> str:
    """The paper's figure, whatever the recipe, if `run` has the paper's network and data."""
    config, card = run.config(), run.card()
    if card.own:
        return ""
    figures = RESULTS.get((config.data.name, card.name, card.model.head != "last"), ())
    if figures and not config.model.weights and _is_papers_network(card) and _has_papers_data(run):
        return " / ".join(f"{value:.2f}" for value in figures)
    return ""


def _is_papers_network(card: Card) -> bool:
    """BatchNorm on the pooled vector counts as part of the recipe."""
    return card.model.head != "lean" and card.alterations().keys() <= {"head", "head_norm"}


def _has_papers_data(run: RunFolder) -> bool:
    data, card, summary = run.config().data, run.card(), run.summary()
    stored, fed = card.preprocessing.image_shape[0], card.preprocessing.input_size[0]
    tested = summary["test_examples"] + summary.get("test_left_out", 0) if summary else TEST_IMAGES
    return (
        data.train_examples is None
        and data.validation_fraction <= MAX_VALIDATION_FRACTION
        and tested == TEST_IMAGES
        # The paper's ImageNet networks need their images enlarged.
        and (fed == stored if card.name.startswith("fcm_") else fed >= stored)
        and np.allclose(card.preprocessing.mean, MEANS[data.name], atol=0.002)
    )
