"""fcm-jax study --config configs/study_cifar100_rates.py --workdir runs/cifar100-rates

Finds each head's learning rate on CIFAR-100, at depth 56 in He's layout, and without shortcuts too.
Every arm gets the same search: three rates about a factor of 3 apart, and one more beyond the best
for as long as the best is at an end. Read the validation column only.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, Study

BASE = Config(
    model=ModelConfig("fcm_resnet56", downsample="first"),
    data=DataConfig("cifar100", validation_fraction=0.1),
    steps=3_000,
    eval_every=3_000,
)


def arm(optimizer: str, head: str, head_norm: bool, **fields: str) -> Config:
    model = {"head": head, "head_norm": head_norm, **fields}
    return BASE.override({"model": model, "optimizer.name": optimizer})


# The paper's head has no BatchNorm. Under momentum it needs one, so its baseline gets one too.
ARMS = {
    "adam-baseline": arm("adam", "last", False),
    "adam-fcm-printed": arm("adam", "fcm", False),
    "momentum-baseline": arm("momentum", "last", True),
    "momentum-fcm": arm("momentum", "fcm", True),
    "momentum-lean": arm("momentum", "lean", True),
    "adam-plain": arm("adam", "last", False, name="plain56"),
    "adam-plain-fcm-printed": arm("adam", "fcm", False, name="plain56"),
}
# The control. The printed head makes the gradients about five times as large beside the decay.
ARMS["adam-baseline-weak-decay"] = ARMS["adam-baseline"].override({"optimizer.weight_decay": 1e-4})
RATES = {"adam": (0.003, 0.01, 0.03), "momentum": (0.05, 0.15, 0.45)}
FURTHER_RATES = {
    "adam-baseline": (0.001,),
    "momentum-baseline": (1.35,),
    "momentum-fcm": (1.35,),
    "momentum-lean": (1.35,),
    "adam-plain-fcm-printed": (0.1,),
}

SEARCH = {
    f"{name}-{rate}": each.override({"optimizer.learning_rate": rate})
    for name, each in ARMS.items()
    for rate in sorted(RATES[each.optimizer.name] + FURTHER_RATES.get(name, ()))
}
# That ratio of gradients is measured on these two, whose weights the decay has not shaped.
UNDECAYED = {
    f"{name}-no-decay-0.01": SEARCH[f"{name}-0.01"].override({"optimizer.weight_decay": 0})
    for name in ("adam-baseline", "adam-fcm-printed")
}

config = Study(arms=SEARCH | UNDECAYED, seeds=(0,))
