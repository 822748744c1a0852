"""Any convolution and its gradients, in the forms that XLA hands to its fast CPU libraries.

XLA's own forms keep a layout that misses them, which is slow everywhere and 15 to 26 times slower
inside a loop.
"""

import jax.numpy as jnp
from jax import Array, lax

from fcm_jax.models.conv import reference
from fcm_jax.models.conv.chunks import scan_chunks
from fcm_jax.models.conv.reference import Window

PIXELS_PER_CHUNK = 2048


def convolve(images: Array, kernel: Array, window: Window) -> Array:
    rows, columns, inputs, outputs = kernel.shape
    if images.shape[1] >= rows and images.shape[2] >= columns:
        return reference.output(images, kernel, window=window)[0]
    # XLA would swap the image with the larger kernel, into a form that is 100 times slower.
    grouped = kernel.reshape(rows * columns, inputs, window.groups, -1)
    result = jnp.einsum("nhwkgi,kigo->nhwgo", _patches(images, kernel, window), grouped)
    return result.reshape(*result.shape[:3], outputs)


def gradients(
    images: Array, kernel: Array, d_output: Array, *, window: Window, lanes: int
) -> list[Array]:
    return [
        _image_gradient(images, kernel, d_output, window),
        _kernel_gradient(images, kernel, d_output, window, lanes),
    ]


def _patches(images: Array, kernel: Array, window: Window) -> Array:
    """What the kernel sees, as (batch, row, column, kernel position, group, channel)."""
    rows, columns, inputs, _ = kernel.shape
    margins = [(0, 0, 0), *((*margin, 0) for margin in window.padding), (0, 0, 0)]
    padded = lax.pad(images, jnp.zeros_like(images, shape=()), margins)
    height, width = padded.shape[1] - rows + 1, padded.shape[2] - columns + 1
    shifted = [
        padded[:, y : y + height : window.stride, x : x + width : window.stride]
        for y in range(rows)
        for x in range(columns)
    ]
    patches = jnp.stack(shifted, 3)
    return patches.reshape(*patches.shape[:4], window.groups, inputs)


def _image_gradient(images: Array, kernel: Array, d_output: Array, window: Window) -> Array:
    """Convolve with the mirrored kernel. A stride splits that into one small convolution for each
    phase of the pixel grid, where dilating `d_output` would mostly multiply zeros."""
    stride, groups = window.stride, window.groups
    rows, columns, inputs, _ = kernel.shape
    swapped = kernel.reshape(rows, columns, inputs, groups, -1).transpose(0, 1, 4, 3, 2)
    swapped = swapped.reshape(rows, columns, -1, groups * inputs)
    batch, height, width, channels = images.shape
    size = (-(-height // stride), -(-width // stride))

    def phase(*start: int) -> Array:
        shifts = [at + before for at, (before, _) in zip(start, window.padding, strict=True)]
        taps = swapped[shifts[0] % stride :: stride, shifts[1] % stride :: stride][::-1, ::-1]
        if not taps.size:
            return jnp.zeros_like(images, shape=(batch, *size, channels))
        margins = tuple(
            (span - 1 - shift // stride, wanted - length + shift // stride)
            for span, shift, wanted, length in zip(
                taps.shape[:2], shifts, size, d_output.shape[1:3], strict=True
            )
        )
        return convolve(d_output, taps, Window(1, margins, groups))

    phases = [jnp.stack([phase(y, x) for x in range(stride)], 3) for y in range(stride)]
    woven = jnp.stack(phases, 2).reshape(batch, size[0] * stride, size[1] * stride, channels)
    return woven[:, :height, :width]


def _kernel_gradient(
    images: Array, kernel: Array, d_output: Array, window: Window, lanes: int
) -> Array:
    """One matrix product between the image patches and the output gradient."""
    groups = window.groups
    rows, columns, inputs, outputs = kernel.shape
    height, width = d_output.shape[1:3]

    def step(chunk: Array, d_chunk: Array) -> tuple[None, Array]:
        patches = _patches(chunk, kernel, window).reshape(lanes, -1, rows * columns, groups, inputs)
        d_chunk = d_chunk.reshape(lanes, -1, groups, outputs // groups)
        return None, jnp.einsum("lnkgi,lngo->lgkio", patches, d_chunk)

    size = max(1, PIXELS_PER_CHUNK // (height * width))
    _, d_kernel = scan_chunks(step, images, d_output, lanes=lanes, size=size)
    return jnp.moveaxis(d_kernel, 0, 2).reshape(kernel.shape)
