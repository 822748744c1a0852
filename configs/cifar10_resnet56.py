"""python main.py --config configs/cifar10_resnet56.py

The matched baseline of FCM-ResNet-56 on CIFAR-10. The paper reports 89.70%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig

config = Config(
    model=ModelConfig("fcm_resnet56", head="last"),
    data=DataConfig("cifar10"),
    steps=50_000,
    batch_size=128,
)
