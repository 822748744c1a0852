"""Fit a linear classifier to fixed features, with nothing for a user to tune.

Ridge regression has a closed form for what it would say of each image had that image been left
out. Those scores pick its strength, and then a scale and a bias for each class. Scores on the
training images themselves would flatter a rare class, which new photos would then seldom reach.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

STRENGTHS = (0.1, 0.3, 1, 3, 10, 30)
"""In units of the features' mean variance."""
MAX_SCORES = 2**21
BIAS_PENALTY = 1e-3


class Calibration(NamedTuple):
    loss: float
    scale: float
    bias: np.ndarray


def fit_classifier(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """The parameters of an `nn.Dense`. `weights` says how much an image of each class counts."""
    shares = weights[labels] / weights[labels].sum()
    priors = np.bincount(labels, shares, len(weights))
    centre = shares @ features
    centred = features - centre
    variances, axes = np.linalg.eigh(centred.T @ (shares[:, None] * centred))
    rotated = centred @ axes
    sums = np.zeros((len(weights), len(axes)))
    np.add.at(sums, labels, shares[:, None] * rotated)

    # With thousands of classes, a sample of the images is enough to calibrate on.
    rows = np.argsort(labels, kind="stable")[:: -(-len(labels) * len(weights) // MAX_SCORES)]
    truth = labels[rows, None] == np.arange(len(weights))
    # Laplace's rule of succession keeps a few images from proving a class certain.
    doubt = 1 / (np.bincount(labels)[labels[rows], None] + 2)
    targets = np.where(truth, 1 - doubt, doubt / (len(weights) - 1))

    def fit(strength: float) -> tuple[Calibration, np.ndarray]:
        gains = 1 / (variances + strength * (variances.mean() or 1))
        leverage = shares[rows, None] * (1 + np.square(rotated[rows]) @ gains[:, None])
        scores = rotated[rows] * gains @ sums.T
        left_out = (scores - leverage * (truth - priors)) / (1 - leverage)
        return _calibrate(left_out, targets, shares[rows] / shares[rows].sum()), gains

    (_, scale, bias), gains = min(map(fit, STRENGTHS), key=lambda fitted: fitted[0].loss)
    kernel = scale * (axes * gains) @ sums.T
    return {"kernel": kernel.astype(np.float32), "bias": np.float32(bias - centre @ kernel)}


def _calibrate(scores: np.ndarray, targets: np.ndarray, shares: np.ndarray) -> Calibration:
    """The scale and biases that give `scores` the least cross-entropy."""
    classes = scores.shape[1]
    penalty = BIAS_PENALTY / classes

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        scale, bias = values[0], values[1:]
        logs = log_softmax(scale * scores + bias, axis=1)
        errors = shares[:, None] * (np.exp(logs) - targets)
        loss = penalty * bias @ bias - shares @ (targets * logs).sum(1)
        return loss, np.r_[np.vdot(errors, scores), errors.sum(0) + 2 * penalty * bias]

    # The lower bound keeps a classifier even where no image can vouch for another.
    bounds = [(1, None)] + [(None, None)] * classes
    found = minimize(loss_and_gradient, np.r_[1, np.zeros(classes)], jac=True, bounds=bounds)
    return Calibration(found.fun, found.x[0], found.x[1:])
