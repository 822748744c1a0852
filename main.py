"""The same as `fcm-jax train`. Try: python main.py --config configs/cifar10_fcm56.py"""

from fcm_jax.cli import launch

if __name__ == "__main__":
    launch("train")
