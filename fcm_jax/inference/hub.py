"""ResNets that were trained in PyTorch: from timm's hub repositories, or from a local file."""

from pathlib import Path
from typing import Any

from PIL import Image

from fcm_jax._io.files import read_json
from fcm_jax._io.hub import limit_timeouts
from fcm_jax.data import Preprocessing
from fcm_jax.data.framing import Framing
from fcm_jax.data.images import Decoding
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

    limit_timeouts()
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

    for_imagenet = getattr(model, "stem", None) == "imagenet"
    settings = {
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
        **(IMAGENET_INPUT if for_imagenet else CIFAR_INPUT),
        **timm.get("pretrained_cfg", {}),
    }
    given = timm.get("label_names") or settings.get("label_names")
    if not given and for_imagenet and classes == 1000:
        given = read_json(Path(__file__).with_name("imagenet.json"))["names"]
    card = Card(name, model, _preprocessing(settings, beside), _class_names(given, classes, beside))
    return Trained(card, variables)


def _preprocessing(settings: dict[str, Any], source: Path) -> Preprocessing:
    channels, size, width = settings["input_size"]
    interpolation = settings.get("interpolation", "bilinear")
    if interpolation.upper() not in Image.Resampling.__members__:
        raise InputError(f"{source} asks for the unknown interpolation {interpolation!r}")
    if size != width or settings.get("crop_mode", "center") != "center" or settings["crop_pct"] > 1:
        raise InputError(f"{source} asks for a crop that is not a central square of the picture")
    stored = int(size / settings["crop_pct"])
    return Preprocessing(
        (stored, stored, channels),
        (size, size),
        tuple(settings["mean"]),
        tuple(settings["std"]),
        size / stored,
        Decoding(framing=Framing(interpolation, size)),
    )


def _class_names(
    given: list[str] | dict[str, str] | None, classes: int, source: Path
) -> tuple[str, ...]:
    """timm has a list, or a dict by class number that may have gaps."""
    names = given if isinstance(given, dict) else {str(n): x for n, x in enumerate(given or ())}
    if unknown := names.keys() - set(map(str, range(classes))):
        raise InputError(
            f"{source} names class {min(unknown)}, but the weights have {classes} classes"
        )
    # Not bare numbers, which a data set of digits would take for its own classes.
    return tuple(str(names.get(str(number), f"class {number}")) for number in range(classes))
