"""Measurements of a network, each a table that `pandas.DataFrame` takes. Figures are in `plots`."""

from functools import partial

from fcm_jax._io.lazy import submodule
from fcm_jax.analysis.comparison import calibrate, matched_networks
from fcm_jax.analysis.gradients import layer_gradients, probe
from fcm_jax.analysis.lesions import lesions, tap_shares
from fcm_jax.analysis.signals import signal_propagation

__all__ = [
    "calibrate",
    "layer_gradients",
    "lesions",
    "matched_networks",
    "probe",
    "signal_propagation",
    "tap_shares",
]

__getattr__ = partial(submodule, __name__)
