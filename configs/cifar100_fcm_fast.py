"""python main.py --config configs/cifar100_fcm_fast.py

The recipe of cifar10_fcm_fast.py for 60 epochs of CIFAR-100, within 5 PFLOP.
"""

from fcm_jax.config import load_config

config = load_config("cifar10_fcm_fast").override({"data.name": "cifar100", "steps": 5_800})
