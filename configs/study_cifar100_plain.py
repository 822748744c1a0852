"""fcm-jax study --config configs/study_cifar100_plain.py --workdir runs/cifar100-plain

Can the head stand in for the shortcuts? The rates are the best in study_cifar100_rates.py.
"""

from fcm_jax.config import Study, load_definition

SEARCH = load_definition("study_cifar100_rates", Study).arms

config = Study(
    arms={
        "adam-plain": SEARCH["adam-plain-0.01"],
        "adam-plain-fcm-printed": SEARCH["adam-plain-fcm-printed-0.03"],
    },
    baselines={"adam-plain-fcm-printed": "adam-plain"},
    seeds=(1, 2),
)
