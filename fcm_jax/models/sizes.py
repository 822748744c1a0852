"""How large each named network is."""

import math
from typing import Any

import jax

from fcm_jax._io.tables import Table
from fcm_jax.models import Network, ResNet, create_model, list_models
from fcm_jax.models.layers import Conv
from fcm_jax.models.network import count_parameters, variable_shapes
from fcm_jax.models.probing import intercept


def measure_size(model: Network, image_size: int) -> tuple[int, int]:
    """Parameters, and the FLOPs (two per multiply-add) of convs and head for one colour image."""
    multiply_adds = []

    def at_conv(conv: Conv, call: Any, x: jax.Array) -> Any:
        y = call(x)
        multiply_adds.append(y.output.size * math.prod(conv.size) * x.shape[-1] // conv.groups)
        return y

    with intercept(Conv, at_conv):
        shapes = variable_shapes(model, (image_size, image_size, 3))
    head = (leaf.size for leaf in jax.tree.leaves(shapes["params"]["readout"]) if leaf.ndim == 2)
    return count_parameters(shapes), 2 * (sum(multiply_adds) + sum(head))


def model_table() -> Table:
    """Each network at the image size and class count that it is usually quoted at."""
    rows = []
    for name in list_models():
        model = create_model(name)
        if isinstance(model, ResNet) and model.stem == "small":
            size, classes = 32, 10
        else:
            size, classes = 299 if name.startswith("inception") else 224, 1000
        parameters, flops = measure_size(model.clone(num_classes=classes), size)
        rows.append(
            {
                "name": name,
                "parameters": parameters,
                "GFLOPs": flops / 1e9,
                "pixels": size,
                "classes": classes,
            }
        )
    return rows
