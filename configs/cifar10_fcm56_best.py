"""python main.py --config configs/cifar10_fcm56_best.py

The fast recipe in the paper's layout, with cutout, for 200 epochs. It needs a GPU, and has been
neither run nor tuned.
"""

from fcm_jax.config import load_config

config = load_config("cifar10_fcm56_fast").override(
    {
        "steps": 78_000,
        "model.downsample": "last",
        "data.cutout": 12,
        "optimizer": {"learning_rate": 0.01, "weight_decay": 0.05, "warmup_fraction": 0.01},
    }
)
