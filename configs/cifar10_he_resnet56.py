"""python main.py --config configs/cifar10_he_resnet56.py

He et al.'s ResNet-56 and CIFAR-10 recipe, for which they report 93.03%. For their other depths,
change --model.name; they warm depth 110 up for 400 steps (--optimizer.warmup-fraction 0.00625).
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig("resnet56"),
    data=DataConfig("cifar10"),
    optimizer=OptimizerConfig(weight_decay=1e-4, schedule="step", warmup_fraction=0),
    steps=64_000,
    batch_size=128,
)
