"""python main.py --config configs/cifar10_densenet121.py

DenseNet-121 on CIFAR-10, resized to 139x139 on the device. The paper reports 88.31%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig

config = Config(
    model=ModelConfig("densenet121"),
    data=DataConfig("cifar10", image_size=139),
    steps=50_000,
    batch_size=128,
)
