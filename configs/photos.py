"""python main.py --config configs/photos.py --data.dir DIR

Fine-tunes ResNet-18 from ImageNet on your own photos: the classifier first, and then all of it.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig

config = Config(
    model=ModelConfig(weights="timm/resnet18.a1_in1k", head_first=True, freeze_statistics=True),
    data=DataConfig("folder", flip="random"),
    optimizer=OptimizerConfig("adam", weight_decay=0),
    steps="auto",
    batch_size="auto",
    balance_classes=True,
)
