"""Options for XLA's GPU compiler that only a card can judge. Each is a contender."""

from typing import Any

from fcm_jax.runtime.compiler_options import DETERMINISTIC

# This puts the convolutions into CUDA graphs too.
_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,"
    "DYNAMIC_SLICE_FUSION,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
}
_FUSED = {"xla_gpu_experimental_enable_conv_fusion": True}
_UNFUSED = {"xla_gpu_experimental_enable_conv_fusion": False}

OPTION_SETS: dict[str, dict[str, Any]] = {
    "graphs": _GRAPHS,
    "fused-graphs": _FUSED | _GRAPHS,
    "unfused": _UNFUSED,
    "unfused-graphs": _UNFUSED | _GRAPHS,
    "deterministic": DETERMINISTIC,
    "unfused-deterministic": _UNFUSED | DETERMINISTIC,
}
