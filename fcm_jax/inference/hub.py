"""ResNets that were trained in PyTorch: from timm's hub repositories, or from a local file."""

from pathlib import Path

from fcm_jax._io.files import read_json
from fcm_jax.data import Preprocessing
from fcm_jax.errors import FcmError, InputError
from fcm_jax.models import create_model, from_torch
from fcm_jax.models.torch_weights import canonical_entries
from fcm_jax.runs.card import Card
from fcm_jax.runs.weights import Trained, open_safetensors

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET_INPUT = {"input_size": (3, 224, 224), "crop_pct": 0.875}
CIFAR_INPUT = {"input_size": (3, 32, 32), "crop_pct": 1.0}


def download_weights(repository: str) -> Trained:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repository, "config.json")
        weights = hf_hub_download(repository, "model.safetensors")
    except OSError as error:
        raise FcmError(
            f"could not download {repository}: {str(error).splitlines()[0]}\n"
            "Check the name, or save its model.safetensors and config.json in one folder and give "
            "the path of model.safetensors."
        ) from error
    return read_torch_weights(Path(weights))


def read_torch_weights(path: Path, model_name: str | None = None) -> Trained:
    """A timm config.json beside the file gives the network and its preprocessing. Without one,
    it is `model_name` with the ImageNet statistics, which torchvision's weights expect."""
    beside = path.with_name("config.json")
    timm = read_json(beside) if beside.is_file() else {}
    timm = timm if "pretrained_cfg" in timm else {}
    name = timm.get("architecture", model_name)
    if name is None:
        raise InputError(
            f"{path} does not say which network it is for. "
            "Name it: with --model.name to train, or as fcm_jax.load(path, name)."
        )
    with open_safetensors(path) as file:
        arrays = canonical_entries(file.get_tensors())
    classes = len(arrays["fc.weight"]) if "fc.weight" in arrays else 1000
    try:
        model = create_model(name, num_classes=classes)
        variables = from_torch(model, arrays)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error

    usual = IMAGENET_INPUT if getattr(model, "stem", None) == "imagenet" else CIFAR_INPUT
    settings = {
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
        **usual,
        **timm.get("pretrained_cfg", {}),
    }
    channels, size, _ = settings["input_size"]
    stored = int(size / settings["crop_pct"])
    preprocessing = Preprocessing(
        (stored, stored, channels),
        (size, size),
        tuple(settings["mean"]),
        tuple(settings["std"]),
        size / stored,
    )
    # Not bare numbers, which a data set of digits would take for its own classes.
    class_names = timm.get("label_names") or [f"class {number}" for number in range(classes)]
    return Trained(Card(name, model, preprocessing, tuple(class_names)), variables)
