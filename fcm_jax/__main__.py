from fcm_jax.cli import launch

launch()
