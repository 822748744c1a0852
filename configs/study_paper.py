"""fcm-jax study --config configs/study_paper.py --workdir runs/paper

Every cell of the paper's Tables 2 and 3, with three seeds. It needs a GPU.
"""

from fcm_jax.config import Study, load_config

NETWORKS = ("inception_v3", "inception_resnet_v2", "densenet121")
NETWORKS += ("resnet56", "fcm56", "resnet110", "fcm110")
CELLS = [f"{data}_{network}" for data in ("mnist", "cifar10") for network in NETWORKS]
CELLS += ["cifar100_resnet110", "cifar100_fcm110"]

config = Study(
    arms={cell: load_config(cell) for cell in CELLS},
    baselines={cell: cell.replace("fcm", "resnet") for cell in CELLS if "fcm" in cell},
    seeds=(0, 1, 2),
)
