"""python main.py --config configs/mnist_resnet56.py

The matched baseline of FCM-ResNet-56 on MNIST. The paper reports 99.54%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig("fcm_resnet56", head="last"),
    data=DataConfig("mnist"),
    optimizer=OptimizerConfig(warmup_fraction=0.02),
    steps=2_000,
    batch_size=128,
)
