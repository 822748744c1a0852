"""python main.py --config configs/cifar10_fcm56.py

FCM-ResNet-56 on CIFAR-10. The paper reports 90.19%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig

config = Config(
    model=ModelConfig("fcm_resnet56"),
    data=DataConfig("cifar10"),
    steps=50_000,
    batch_size=128,
)
