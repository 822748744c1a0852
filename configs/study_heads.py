"""fcm-jax study --config configs/study_heads.py --workdir runs/heads

Does the FCM head help? Five heads under two optimizers, at a size that a CPU can repeat: depth 32
in He's layout, and two epochs of CIFAR-10 at 16x16. Each rate is its arm's best on the validation
split in study_heads_rates.py.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, Study

BASE = Config(
    model=ModelConfig("fcm_resnet32", downsample="first"),
    data=DataConfig("cifar10", image_size=16, validation_fraction=0.1),
    steps=700,
    eval_every=700,
)

# Head, its BatchNorm, and the rates for momentum and Adam.
HEADS = {
    "baseline": ("last", False, 0.15, 0.01),
    "baseline-norm": ("last", True, 0.15, 0.003),
    "fcm-printed": ("fcm", False, 0.05, 0.03),
    "fcm": ("fcm", True, 0.15, 0.003),
    "lean": ("lean", True, 0.15, 0.003),
}

arms, baselines = {}, {}
for column, optimizer in enumerate(("momentum", "adam")):
    for name, (head, norm, *rates) in HEADS.items():
        arms[f"{optimizer}-{name}"] = BASE.override(
            {
                "model": {"head": head, "head_norm": norm},
                "optimizer": {"name": optimizer, "learning_rate": rates[column]},
            }
        )
        # Each comparison changes one thing: the taps, or else the BatchNorm.
        if name != "baseline":
            matched = "baseline-norm" if norm and head != "last" else "baseline"
            baselines[f"{optimizer}-{name}"] = f"{optimizer}-{matched}"

# A control: does the printed head owe its lead under Adam to its higher rate?
arms["adam-baseline-fast"] = arms["adam-fcm-printed"].override({"model.head": "last"})
baselines["adam-baseline-fast"] = "adam-baseline"

config = Study(arms, baselines, seeds=(1, 2, 3, 4, 5))
