"""Write a classifier in a format that other programs run."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from fcm_jax.errors import FcmError, InputError
from fcm_jax.inference.classifier import Classifier
from fcm_jax.inference.scoring import forward
from fcm_jax.models import plain_convolutions
from fcm_jax.runs.outputs import writing_outputs
from fcm_jax.runs.weights import METADATA_KEY, Trained, write_weights

ONNX_TOLERANCE = 1e-3


def export(classifier: Classifier, format: str, path: str | Path, *, half: bool = False) -> None:
    """Write a classifier to a file.

    Args:
        classifier: From `fcm_jax.load`.
        format: "safetensors" holds the weights. "onnx" and "stablehlo" hold a program from uint8
            images of shape (batch, *preprocessing.image_shape) to probabilities.
        path: The file. One that exists is replaced only if it is an earlier export in that format.
        half: Store the kernels of a safetensors file as float16. They load as float32 again.

    Raises:
        InputError: If the format is unknown or has no `half`, or `path` holds something else.
        FcmError: If the `onnx` extra is missing, or its result is wrong.

    Examples:
        >>> import fcm_jax, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     export(fcm_jax.load("mnist_fcm56"), "safetensors", f"{folder}/weights")
        ...     fcm_jax.load(f"{folder}/weights")
        Classifier(fcm_resnet56, 10 classes)
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of the file to write.")
    if format not in ("safetensors", *_PROGRAMS):
        raise InputError(f"format must be safetensors, onnx or stablehlo, not {format!r}")
    if half and format != "safetensors":
        raise InputError(f"half precision is for safetensors only, not for {format}")
    with writing_outputs(path.parent, [path.name], f"{format} export") as folder:
        if format == "safetensors":
            write_weights(folder / path.name, Trained(classifier.card, classifier.variables), half)
        else:
            (folder / path.name).write_bytes(_PROGRAMS[format](classifier))


def _probabilities(classifier: Classifier) -> Callable[[jax.Array], jax.Array]:
    return lambda images: jax.nn.softmax(forward(classifier.card, classifier.variables, images))


def _images(classifier: Classifier) -> jax.ShapeDtypeStruct:
    shape = (*jax.export.symbolic_shape("batch"), *classifier.preprocessing.image_shape)
    return jax.ShapeDtypeStruct(shape, jnp.uint8)


def _stablehlo(classifier: Classifier) -> bytes:
    of_batch = program = _probabilities(classifier)
    if classifier.card.own:  # It may take the `len` of its batch, which a free size does not have.
        program = jax.vmap(lambda image: of_batch(image[None])[0])
    exporter = jax.export.export(jax.jit(program), platforms=("cpu", "cuda", "tpu"))
    # The function's name is the one text that the format keeps and that a reader can get at.
    exported = dataclasses.replace(
        exporter(_images(classifier)), fun_name=classifier.card.as_metadata()
    )
    return bytes(exported.serialize())


def _onnx(classifier: Classifier) -> bytes:
    try:
        from jax2onnx import to_onnx
        from onnxruntime import InferenceSession
    except ImportError as error:
        raise FcmError(
            f'ONNX export needs the onnx extra: pip install ".[onnx]" in the checkout ({error})'
        ) from error

    random = np.random.default_rng(0)
    images = random.integers(0, 256, (2, *classifier.preprocessing.image_shape), np.uint8)
    expected = classifier.predict(images)
    with plain_convolutions():
        model = to_onnx(
            _probabilities(classifier),
            [_images(classifier)],
            model_name=classifier.card.label,
            input_names=["images"],
            output_names=["probabilities"],
        )
    model.metadata_props.add(key=METADATA_KEY, value=classifier.card.as_metadata())
    content = model.SerializeToString()
    # The converter can get an operation wrong without saying so.
    [actual] = InferenceSession(content).run(None, {"images": images})
    if not (gap := np.abs(actual - expected).max()) <= ONNX_TOLERANCE:
        raise FcmError(
            f"the ONNX model's probabilities are off by {gap:.1g}, so it was not written"
        )
    return content


_PROGRAMS = {"stablehlo": _stablehlo, "onnx": _onnx}
