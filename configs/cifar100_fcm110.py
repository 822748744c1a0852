"""python main.py --config configs/cifar100_fcm110.py

FCM-ResNet-110 on CIFAR-100. The paper reports 74.11% top-1.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig

config = Config(
    model=ModelConfig("fcm_resnet110"),
    data=DataConfig("cifar100"),
    steps=50_000,
    batch_size=128,
)
