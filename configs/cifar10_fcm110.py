"""python main.py --config configs/cifar10_fcm110.py

FCM-ResNet-110 on CIFAR-10. The paper reports 90.58%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig

config = Config(
    model=ModelConfig("fcm_resnet110"),
    data=DataConfig("cifar10"),
    steps=50_000,
    batch_size=128,
)
