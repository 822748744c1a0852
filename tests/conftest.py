import os
import tempfile
from pathlib import Path

# Before JAX starts. The tests are mostly compilation, which this makes quicker and shares.
SCRATCH = tempfile.TemporaryDirectory(prefix="fcm-jax-tests-")
CACHE = os.environ.setdefault("FCM_JAX_TEST_CACHE", SCRATCH.name)
os.environ.update(
    FCM_JAX_CACHE=CACHE,
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="2",
    JAX_NUMPY_RANK_PROMOTION="raise",
    JAX_COMPILATION_CACHE_DIR=f"{CACHE}/compiled",
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.2",
    XLA_FLAGS="--xla_backend_optimization_level=0",
)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
from helpers import tiny_config  # noqa: E402

from fcm_jax import train  # noqa: E402
from fcm_jax._io import console  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def printing():
    """Pytest sets up logging, which a plain program does not."""
    with console.printing():
        yield


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished run on the digits. Tests that change it must copy it."""
    return train(tiny_config(tmp_path_factory.mktemp("finished") / "run")).workdir


@pytest.fixture(scope="session")
def real_data():
    if "FCM_JAX_TEST_DATA" not in os.environ:
        pytest.skip("set FCM_JAX_TEST_DATA to a folder with the real data; see docs/development.md")
    return Path(os.environ["FCM_JAX_TEST_DATA"])
