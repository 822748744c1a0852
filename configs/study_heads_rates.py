"""fcm-jax study --config configs/study_heads_rates.py --workdir runs/heads-rates

Finds each arm's learning rate for study_heads.py. Read the validation column only.
"""

from fcm_jax.config import Study
from fcm_jax.config_files import load_definition

RATES = {"momentum": (0.05, 0.15, 0.45), "adam": (0.003, 0.01, 0.03)}
# As printed, the FCM head starts at a loss near 10 and needs smaller steps.
PRINTED_RATES = {"momentum": (0.005, 0.015, 0.05), "adam": (0.001, 0.003, 0.01)}

config = Study(
    arms={
        f"{name}-{rate}": arm.override({"optimizer.learning_rate": rate})
        for name, arm in load_definition("study_heads", Study).arms.items()
        for rate in (PRINTED_RATES if "printed" in name else RATES)[arm.optimizer.name]
    },
    seeds=(0,),
)
