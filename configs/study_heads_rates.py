"""fcm-jax study --config configs/study_heads_rates.py --workdir runs/heads-rates

Finds each arm's learning rate for study_heads.py, with a seed that the study does not use. Read the
validation column only.
"""

from fcm_jax.config import Study, load_definition

RATES = {"momentum": (0.05, 0.15, 0.45), "adam": (0.001, 0.003, 0.01, 0.03)}
# These arms did best at an end of the range above, so theirs goes further.
MORE_RATES = {"momentum-fcm-printed": (0.005, 0.015), "adam-fcm-printed": (0.1,)}

config = Study(
    arms={
        f"{name}-{rate}": arm.override({"optimizer.learning_rate": rate})
        for name, arm in load_definition("study_heads", Study).arms.items()
        for rate in sorted(RATES[arm.optimizer.name] + MORE_RATES.get(name, ()))
        if name != "adam-baseline-fast"
    },
    seeds=(0,),
)
