"""python main.py --config configs/cifar10_inception_resnet_v2.py

Inception-ResNet-V2 on CIFAR-10, resized to 139x139 on the device. The paper reports 87.87%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig

config = Config(
    model=ModelConfig("inception_resnet_v2"),
    data=DataConfig("cifar10", image_size=139),
    steps=50_000,
    batch_size=128,
)
