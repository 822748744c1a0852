"""python main.py --config configs/cifar10_fcm_fast.py

A shallow, wide FCM network for 24 epochs of CIFAR-10, within 2 PFLOP. It takes every change that
gained on validation images in study_fast.py, and doubles the width and the batch.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig(
        "fcm_resnet20",
        head="lean",
        unit="he",
        units=(1, 2, 2),
        widths=(32, 128, 256),
        downsample="first",
    ),
    data=DataConfig("cifar10", flip="alternate", cutout=8),
    optimizer=OptimizerConfig(
        "muon", learning_rate=0.03, weight_decay=0.1, schedule="linear", warmup_fraction=0.05
    ),
    label_smoothing=0.2,
    steps=2_300,
    batch_size=512,
)
