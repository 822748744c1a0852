"""Write a classifier in a format that other programs run."""

import json
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from fcm_jax.classifier import Classifier
from fcm_jax.errors import FcmError, InputError
from fcm_jax.files import FORMAT_VERSION, replacing
from fcm_jax.models import plain_convolutions
from fcm_jax.training.evaluation import forward
from fcm_jax.weights import METADATA_KEY, Trained, write_weights


def export(classifier: Classifier, format: str, path: str | Path) -> None:
    """Write "safetensors", "onnx" or "stablehlo".

    The last two map uint8 images of shape (batch, *preprocessing.image_shape) to probabilities.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of the file to write.")
    if format == "safetensors":
        return write_weights(path, Trained(classifier.card, classifier.variables))
    if format not in _PROGRAMS:
        raise InputError(f"format must be safetensors, onnx or stablehlo, not {format!r}")
    with plain_convolutions():
        content = _PROGRAMS[format](classifier)
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def _probabilities(classifier: Classifier) -> Callable[[jax.Array], jax.Array]:
    return lambda images: jax.nn.softmax(forward(classifier.card, classifier.variables, images))


def _images(classifier: Classifier) -> jax.ShapeDtypeStruct:
    shape = (*jax.export.symbolic_shape("batch"), *classifier.preprocessing.image_shape)
    return jax.ShapeDtypeStruct(shape, jnp.uint8)


def _stablehlo(classifier: Classifier) -> bytes:
    exporter = jax.export.export(
        jax.jit(_probabilities(classifier)), platforms=("cpu", "cuda", "tpu")
    )
    return bytes(exporter(_images(classifier)).serialize())


def _onnx(classifier: Classifier) -> bytes:
    try:
        from jax2onnx import to_onnx
    except ImportError as error:
        raise FcmError(
            f'ONNX export needs the onnx extra: pip install ".[onnx]" in the checkout ({error})'
        ) from error

    model = to_onnx(
        _probabilities(classifier),
        [_images(classifier)],
        model_name=classifier.card.name,
        input_names=["images"],
        output_names=["probabilities"],
    )
    record = {"format_version": FORMAT_VERSION, **classifier.card.to_json()}
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps(record))
    return model.SerializeToString()


_PROGRAMS = {"stablehlo": _stablehlo, "onnx": _onnx}
