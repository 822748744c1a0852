"""fcm-jax study --config configs/study_fast.py --workdir runs/fast

Which shallow, wide FCM network learns most from about 2 PFLOP? Read the validation column only.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig, Study

BASE = Config(
    model=ModelConfig("fcm_resnet20", downsample="first"),
    data=DataConfig("cifar100", validation_fraction=0.1, flip="alternate", cutout=8),
    optimizer=OptimizerConfig(
        "muon", learning_rate=0.03, weight_decay=0.1, schedule="linear", warmup_fraction=0.05
    ),
    label_smoothing=0.2,
    steps=2_300,
    eval_every=2_300,
    batch_size=512,
)
SHAPES = {
    "three-stages": {"units": (1, 2, 2), "widths": (32, 128, 256)},
    "four-stages": {"units": (1, 1, 2, 1), "widths": (32, 128, 256, 512)},
}

config = Study(
    arms={
        f"{name}-{unit}-unit": BASE.override({"model": shape | {"unit": unit}})
        for name, shape in SHAPES.items()
        for unit in ("fcm", "he")
    },
    seeds=(0,),
)
