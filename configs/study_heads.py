"""fcm-jax study --config configs/study_heads.py --workdir runs/heads

Does the FCM head help? Five heads under two optimizers, at a size that a CPU can repeat: depth 20
in He's layout, CIFAR-10 at 16x16, 300 steps. The rates below are guesses: run
study_heads_rates.py, and put in its best ones.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, Study

BASE = Config(
    model=ModelConfig("fcm_resnet20", downsample="first"),
    data=DataConfig("cifar10", image_size=16, validation_fraction=0.1),
    steps=300,
    eval_every=300,
)

# Head, its BatchNorm, and the rates for momentum and Adam.
HEADS = {
    "baseline": ("last", False, 0.15, 0.01),
    "baseline-norm": ("last", True, 0.15, 0.01),
    "fcm-printed": ("fcm", False, 0.015, 0.003),
    "fcm": ("fcm", True, 0.15, 0.01),
    "lean": ("lean", True, 0.15, 0.01),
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

config = Study(arms, baselines, seeds=(1, 2, 3, 4, 5))
