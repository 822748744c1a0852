"""python main.py --config configs/mnist_densenet121.py

DenseNet-121 on MNIST, resized to 139x139 on the device. The paper reports 98.90%.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig("densenet121"),
    data=DataConfig("mnist", image_size=139),
    optimizer=OptimizerConfig(warmup_fraction=0.02),
    steps=2_000,
    batch_size=128,
)
