"""python main.py --config configs/mnist_inception_resnet_v2.py

Inception-ResNet-V2 on MNIST, resized to 139x139 on the device. The paper reports 99.22%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig("inception_resnet_v2"),
    data=DataConfig("mnist", image_size=139),
    optimizer=OptimizerConfig(warmup_fraction=0.02),
    steps=2_000,
    batch_size=128,
)
