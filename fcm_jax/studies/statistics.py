"""What a few seeds can and cannot show."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import stats


class Difference(NamedTuple):
    """A mean paired difference. With one pair there is no interval, and its ends are NaN."""

    mean: float
    low: float
    high: float


def paired_difference(arm: Mapping[int, float], baseline: Mapping[int, float]) -> Difference | None:
    """Over the seeds that both have, with Student's 95% interval."""
    differences = np.array([arm[seed] - baseline[seed] for seed in arm if seed in baseline])
    if not differences.size:
        return None
    mean, margin = float(differences.mean()), np.nan
    if differences.size > 1:
        margin = float(stats.t.ppf(0.975, differences.size - 1) * stats.sem(differences))
    return Difference(mean, mean - margin, mean + margin)
