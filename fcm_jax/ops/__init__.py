"""The conv layer and the max pool: their meaning in `jax.lax`, and faster kernels for the CPU."""
