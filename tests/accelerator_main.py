"""main.py for tests/test_gpu.py. With `measure SOURCE FILE`, it saves what a model gives."""

import contextlib
import os
import sys

import jax
import numpy as np

import fcm_jax
from fcm_jax.cli import main
from fcm_jax.models import plain_convolutions
from fcm_jax.training import steps


def measure(source):
    classifier, digits = fcm_jax.load(source), fcm_jax.load_dataset("digits").test
    pixels = np.stack([classifier.prepare(image) for image in digits.images[:16]])
    rows = fcm_jax.analysis.layer_gradients(
        classifier.model, classifier.variables, classifier.preprocessing(pixels), digits.labels[:16]
    )
    return {
        "logits": classifier.logits(pixels),
        "gradients": np.array([row["weight_grad_rms"] for row in rows]),
    }


if __name__ == "__main__":
    assert jax.devices()[0] in jax.devices(os.environ["FCM_JAX_TEST_GPU"])
    rehearsing = jax.default_backend() == "cpu"
    if rehearsing:  # The CPU then runs the program that a GPU gets.
        steps.pays_on = lambda _: True
    with plain_convolutions() if rehearsing else contextlib.nullcontext():
        if sys.argv[1] == "measure":
            np.savez(sys.argv[3], **measure(sys.argv[2]))
        else:
            sys.exit(main(["train", *sys.argv[1:]]))
