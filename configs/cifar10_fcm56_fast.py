"""python main.py --config configs/cifar10_fcm56_fast.py

FCM-ResNet-56 in He's layout for 13 epochs of CIFAR-10. study_recipes.py tests the ingredients.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig("fcm_resnet56", downsample="first"),
    data=DataConfig("cifar10", flip="alternate"),
    optimizer=OptimizerConfig(
        "muon", learning_rate=0.025, weight_decay=0.1, schedule="linear", warmup_fraction=0.05
    ),
    label_smoothing=0.2,
    steps=5_000,
    batch_size=128,
)
