"""main.py for the cluster tests, with gloo bound to loopback instead of the host's address."""

import functools
import os
import sys

from jaxlib import _jax

from fcm_jax.cli import main

if __name__ == "__main__":
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    os.environ["no_proxy"] = "127.0.0.1"
    sys.exit(main(["train", *sys.argv[1:]]))
