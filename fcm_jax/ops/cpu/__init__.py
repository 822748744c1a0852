"""`lowering` makes a `job` for the `kernels`, and `machine_code` loads them."""
