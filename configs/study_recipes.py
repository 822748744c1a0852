"""fcm-jax study --config configs/study_recipes.py --workdir runs/recipes

What each ingredient of cifar10_fcm56_fast.py gives, on a stand-in that trains in seconds: depth 20,
6,400 images at 16x16, and as many epochs as the real run. Read the validation column only.
"""

from fcm_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig, Study

MOMENTUM = Config(
    model=ModelConfig("fcm_resnet20", downsample="first"),
    data=DataConfig("cifar10", image_size=16, validation_fraction=0.2, train_examples=6_400),
    optimizer=OptimizerConfig(learning_rate=0.2, schedule="linear"),
    steps=640,
    eval_every=640,
)
MUON = MOMENTUM.override(
    {"optimizer": {"name": "muon", "learning_rate": 0.03, "weight_decay": 0.2}}
)

config = Study(
    arms={
        "momentum": MOMENTUM,
        "muon": MUON,
        "muon-rate-0.06": MUON.override({"optimizer.learning_rate": 0.06}),
        "muon-decay-0.02": MUON.override({"optimizer.weight_decay": 0.02}),
        "muon-smoothing": MUON.override({"label_smoothing": 0.2}),
        "muon-alternate": MUON.override({"data.flip": "alternate"}),
        "muon-cutout": MUON.override({"data.cutout": 5}),
        "muon-average": MUON.override({"optimizer.average_fraction": 0.03}),
    },
    seeds=(0,),
)
