"""python main.py --config configs/mnist_resnet110.py

The matched baseline of FCM-ResNet-110 on MNIST. The paper reports 99.61%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig("fcm_resnet110", head="last"),
    data=DataConfig("mnist"),
    optimizer=OptimizerConfig(warmup_fraction=0.02),
    steps=2_000,
    batch_size=128,
)
