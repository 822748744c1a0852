"""What the convolution and its derivatives mean, in terms of `jax.lax`."""

from typing import NamedTuple

import jax
from jax import Array, lax

LAYOUT = ("NHWC", "HWIO", "NHWC")

Padding = tuple[tuple[int, int], ...]


class Window(NamedTuple):
    """How a kernel slides over an image. `padding` is (before, after) for rows, then columns."""

    stride: int
    padding: Padding
    groups: int = 1


def output(images: Array, kernel: Array, *, window: Window) -> list[Array]:
    strides = (window.stride, window.stride)
    return [
        lax.conv_general_dilated(
            images,
            kernel,
            strides,
            window.padding,
            dimension_numbers=LAYOUT,
            feature_group_count=window.groups,
        )
    ]


def rectified(images: Array, kernel: Array, bias: Array, *, window: Window) -> list[Array]:
    return [jax.nn.relu(output(images, kernel, window=window)[0] + bias)]


def tangent(
    images: Array, kernel: Array, d_images: Array, d_kernel: Array, *, window: Window
) -> list[Array]:
    [by_images] = output(d_images, kernel, window=window)
    [by_kernel] = output(images, d_kernel, window=window)
    return [by_images + by_kernel]


def gradients(images: Array, kernel: Array, d_output: Array, *, window: Window) -> list[Array]:
    _, pull_back = jax.vjp(lambda *operands: output(*operands, window=window), images, kernel)
    return list(pull_back([d_output]))
