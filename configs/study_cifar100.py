"""fcm-jax study --config configs/study_cifar100.py --workdir runs/cifar100

Does the head help on CIFAR-100? Each arm has the rate that was best in study_cifar100_rates.py, and
other seeds than the one that chose it.
"""

from fcm_jax.config import Study, load_definition

SEARCH = load_definition("study_cifar100_rates", Study).arms
BEST_RATES = {
    "adam-baseline": 0.003,
    "adam-fcm-printed": 0.01,
    "momentum-baseline": 0.45,
    "momentum-fcm": 0.45,
    "momentum-lean": 0.45,
    "adam-baseline-weak-decay": 0.01,
}

config = Study(
    arms={name: SEARCH[f"{name}-{rate}"] for name, rate in BEST_RATES.items()},
    baselines={
        "adam-fcm-printed": "adam-baseline",
        "momentum-fcm": "momentum-baseline",
        "momentum-lean": "momentum-baseline",
        "adam-baseline-weak-decay": "adam-fcm-printed",
    },
    seeds=(1, 2, 3, 4),
)
