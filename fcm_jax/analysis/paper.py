"""The test accuracies of the FCM paper's Tables 2 and 3, in percent."""

from fcm_jax.config import Config

# By data set, model, and whether it has the FCM head: top-1, and top-5 where it is given.
RESULTS: dict[tuple[str, str, bool], tuple[float, ...]] = {
    ("mnist", "inception_v3", False): (99.21,),
    ("mnist", "inception_resnet_v2", False): (99.22,),
    ("mnist", "densenet121", False): (98.90,),
    ("mnist", "fcm_resnet56", False): (99.54,),
    ("mnist", "fcm_resnet56", True): (99.57,),
    ("mnist", "fcm_resnet110", False): (99.61,),
    ("mnist", "fcm_resnet110", True): (99.63,),
    ("cifar10", "inception_v3", False): (88.00,),
    ("cifar10", "inception_resnet_v2", False): (87.87,),
    ("cifar10", "densenet121", False): (88.31,),
    ("cifar10", "fcm_resnet56", False): (89.70,),
    ("cifar10", "fcm_resnet56", True): (90.19,),
    ("cifar10", "fcm_resnet110", False): (90.39,),
    ("cifar10", "fcm_resnet110", True): (90.58,),
    ("cifar100", "fcm_resnet110", False): (72.48, 91.11),
    ("cifar100", "fcm_resnet110", True): (74.11, 91.50),
}


def paper_result(config: Config) -> str:
    """The paper's figure for this data set and network, whatever the recipe. Empty if none."""
    name = config.model.name or ""
    fcm = name.startswith("fcm_") and config.model.head != "last"
    return " / ".join(f"{value:.2f}" for value in RESULTS.get((config.data.name, name, fcm), ()))
