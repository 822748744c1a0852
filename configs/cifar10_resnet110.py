"""python main.py --config configs/cifar10_resnet110.py

The matched baseline of FCM-ResNet-110 on CIFAR-10. The paper reports 90.39%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig

config = Config(
    model=ModelConfig("fcm_resnet110", head="last"),
    data=DataConfig("cifar10"),
    steps=50_000,
    batch_size=128,
)
