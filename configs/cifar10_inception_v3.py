"""python main.py --config configs/cifar10_inception_v3.py

InceptionV3 on CIFAR-10, resized to 139x139 on the device. The paper reports 88.00%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig

config = Config(
    model=ModelConfig("inception_v3"),
    data=DataConfig("cifar10", image_size=139),
    steps=50_000,
    batch_size=128,
)
