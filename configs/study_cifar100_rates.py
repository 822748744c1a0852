"""fcm-jax study --config configs/study_cifar100_rates.py --workdir runs/cifar100-rates

Finds each head's learning rate on CIFAR-100, at depth 56 in He's layout. Every arm gets the same
search: three rates about a factor of 3 apart, and one more beyond the best for as long as the best
is at an end. Read the validation column only.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, Study

BASE = Config(
    model=ModelConfig("fcm_resnet56", downsample="first"),
    data=DataConfig("cifar100", validation_fraction=0.1),
    steps=3_000,
    eval_every=3_000,
)

# The paper's head has no BatchNorm. Under momentum it needs one, so its baseline gets one too.
HEADS = {
    "adam": {"baseline": ("last", False), "fcm-printed": ("fcm", False)},
    "momentum": {"baseline": ("last", True), "fcm": ("fcm", True), "lean": ("lean", True)},
}
RATES = {"adam": (0.003, 0.01, 0.03), "momentum": (0.05, 0.15, 0.45)}
FURTHER_RATES = {("adam", "baseline"): (0.001,)}

config = Study(
    arms={
        f"{optimizer}-{name}-{rate}": BASE.override(
            {
                "model": {"head": head, "head_norm": norm},
                "optimizer": {"name": optimizer, "learning_rate": rate},
            }
        )
        for optimizer, heads in HEADS.items()
        for name, (head, norm) in heads.items()
        for rate in sorted(RATES[optimizer] + FURTHER_RATES.get((optimizer, name), ()))
    },
    seeds=(0,),
)
