"""python main.py --config configs/mnist_inception_v3.py

InceptionV3 on MNIST, resized to 139x139 on the device. The paper reports 99.21%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig("inception_v3"),
    data=DataConfig("mnist", image_size=139),
    optimizer=OptimizerConfig(warmup_fraction=0.02),
    steps=2_000,
    batch_size=128,
)
