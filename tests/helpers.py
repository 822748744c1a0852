import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from fcm_jax import Config
from fcm_jax.models import create_model
from fcm_jax.runs import checkpoints

ROOT = Path(__file__).parents[1]
TINY = {
    "model.units": (1, 1),
    "model.widths": (8, 16),
    "batch_size": 32,
    "steps": 120,
    "checkpoint_every": 20,
}


def tiny_config(workdir, **changes):
    return Config().override({**TINY, "workdir": workdir, **changes})


def flags(settings):
    words = []
    for name, value in settings.items():
        words += [
            f"--{name.replace('_', '-')}",
            *map(str, value if isinstance(value, tuple) else [value]),
        ]
    return words


def start_training(workdir, *, devices=2, script=ROOT / "main.py", preexec_fn=None, **changes):
    return subprocess.Popen(
        [sys.executable, script, *flags({**TINY, "workdir": workdir, **changes})],
        env={**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=preexec_fn,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def tiny_model(name="fcm_resnet20", **fields):
    return create_model(name, **{"units": (2, 1, 2), "widths": (4, 6, 8), **fields})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def random_variables(model, images, seed=0):
    """Weights and BatchNorm statistics with no zeros or ones to hide a mistake behind."""
    random = np.random.default_rng(seed)

    def draw(path, like):
        if path[-1].key in ("var", "scale"):
            return random.uniform(0.5, 1.5, like.shape).astype(np.float32)
        scale = 0.2 if like.ndim == 1 else np.prod(like.shape[:-1]) ** -0.5
        return (scale * random.standard_normal(like.shape)).astype(np.float32)

    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images, train=False))
    return jax.tree.map_with_path(draw, shapes)


def assert_close(actual, expected, tolerance=1e-4, noise=0):
    """Each leaf relative to its own largest expected value.

    Some gradients are zero but for rounding, such as that of a bias before a BatchNorm. For them,
    `noise` allows that share of the largest value in the whole tree.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    assert 0 < largest < np.inf
    for a, (path, b) in zip(
        jax.tree.leaves(actual), jax.tree.leaves_with_path(expected), strict=True
    ):
        allowed = tolerance * np.abs(b).max() + noise * largest
        np.testing.assert_allclose(a, b, rtol=0, atol=allowed, err_msg=jax.tree_util.keystr(path))


def assert_identical(actual, expected):
    actual, expected = checkpoints.by_name(actual), checkpoints.by_name(expected)
    assert actual.keys() == expected.keys()
    assert [name for name in actual if actual[name].tobytes() != expected[name].tobytes()] == []


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def linear_profile(space):
    """A minimal ICC profile with sRGB's primaries and no gamma."""

    def xyz(*values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(v * 65536) for v in values))

    white, linear = xyz(0.9642, 1, 0.8249), b"curv" + bytes(8)
    tags = {
        b"wtpt": white,
        b"desc": b"desc" + struct.pack(">II", 0, 12) + b"linear sRGB" + bytes(81),
    }
    if space == b"GRAY":
        tags[b"kTRC"] = linear
    else:
        tags |= dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], linear)
        tags[b"rXYZ"], tags[b"gXYZ"] = xyz(0.4361, 0.2225, 0.0139), xyz(0.3851, 0.7169, 0.0971)
        tags[b"bXYZ"] = xyz(0.1431, 0.0606, 0.7141)
    table, data = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(data), len(content))
        data += content
    header = struct.pack(">III", 128 + len(table + data), 0, 0x02100000) + b"mntr" + space + b"XYZ "
    header += bytes(12) + b"acsp" + bytes(28) + white[8:]
    return header.ljust(128, b"\0") + table + data


def rewound(source, folder):
    """A copy of a finished run as it was at its last checkpoint but one."""
    shutil.copytree(source, folder)
    shutil.rmtree(folder / "checkpoints" / str(checkpoints.saved_steps(folder / "checkpoints")[-1]))
    for name in ("summary.json", "weights.safetensors"):
        (folder / name).unlink()
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
