"""Options for XLA's GPU compiler. Each set is a contender, in place of the trainer's own choice."""

from fcm_jax.runtime.compiler_options import (
    CONCURRENT_GRAPHS,
    DETERMINISTIC,
    GRAPHS,
    CompilerOptions,
)

OPTION_SETS: dict[str, CompilerOptions] = {
    "xla-defaults": {},
    "graphs": GRAPHS,
    "concurrent-graphs": CONCURRENT_GRAPHS,
    "deterministic": CONCURRENT_GRAPHS | DETERMINISTIC,
}
