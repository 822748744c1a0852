"""fcm-jax study --config configs/study_fast.py --workdir runs/fast

Which shallow, wide FCM network learns most from 0.3 PFLOP? Read the validation column only.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig, Study

START = Config(
    model=ModelConfig(
        "fcm_resnet20", units=(1, 1, 2, 1), widths=(16, 64, 128, 256), downsample="first"
    ),
    data=DataConfig("cifar100", validation_fraction=0.1, flip="alternate", cutout=8),
    optimizer=OptimizerConfig(
        "muon", learning_rate=0.03, weight_decay=0.1, schedule="linear", warmup_fraction=0.05
    ),
    label_smoothing=0.2,
    steps=2_750,
    eval_every=2_750,
    batch_size=256,
)
CHANGES = {
    "start": {},
    "he-unit": {"model.unit": "he"},
    "lean": {"model.head": "lean"},
    "three-stages": {"model": {"units": (1, 2, 2), "widths": (16, 64, 128)}},
}

config = Study(arms={name: START.override(change) for name, change in CHANGES.items()}, seeds=(0,))
