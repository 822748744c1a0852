"""Signal propagation plots (Brock et al. 2021)."""

import functools
from collections import OrderedDict
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from fcm_jax._io.tables import Table, by_depth
from fcm_jax.analysis.comparison import without_remat
from fcm_jax.errors import InputError
from fcm_jax.models import Network
from fcm_jax.models.probing import intercept, layer_name
from fcm_jax.models.types import Images, Variables
from fcm_jax.models.units import Unit
from fcm_jax.runtime.devices import full_precision


def signal_propagation(
    model: Network, variables: Variables, images: Images, *, train: bool = True
) -> Table:
    """Measure the forward signal at each residual unit's output and at the end of its branch.

    These are the plots of [Brock et al. (2021)](https://arxiv.org/abs/2101.08692).

    Args:
        model: One of our ResNets.
        variables: Its variables.
        images: The model's float input.
        train: Let BatchNorm use the batch's statistics.

    Returns:
        A dict for each unit, with the squared channel mean and the channel variance at both
        places, each averaged over the channels.

    Raises:
        InputError: If the model has none of our residual units.

    Examples:
        >>> from fcm_jax.models import create_model
        >>> model = create_model("fcm_resnet20", units=(1,), widths=(4,))
        >>> images = jax.random.normal(jax.random.key(0), (4, 8, 8, 3))
        >>> variables = model.init(jax.random.key(1), images, train=False)
        >>> round(signal_propagation(model, variables, images)[0]["branch_variance"], 2)
        1.0
    """
    measured = jax.device_get(_measure(without_remat(model), variables, images, train))
    if not measured:
        raise InputError(f"{type(model).__name__} is not built on the ResNet backbone")
    return by_depth("unit", measured)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _measure(model: nn.Module, variables: Variables, images: Images, train: bool) -> Any:
    rows = OrderedDict()

    def at_unit(unit: Unit, call: Any, x: Array) -> Any:
        output, layers = call(x)
        row = rows[layer_name(unit)] = OrderedDict[str, Array]()
        for place, value in (("output", output), ("branch", layers[-1].activation)):
            row[f"{place}_squared_mean"] = (value.mean((0, 1, 2)) ** 2).mean()
            row[f"{place}_variance"] = value.var((0, 1, 2)).mean()
        return output, layers

    with intercept(Unit, at_unit), full_precision():
        model.apply(variables, images, train=train, mutable="batch_stats")
    return rows
