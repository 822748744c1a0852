"""The network in stock Flax layers, with the head as the paper writes it."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.job import Job, Run
from benchmarks.ours import own_step


class Layer(nn.Module):
    width: int
    stride: int
    norm: bool
    relu: bool
    size: int = 3

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        window = (self.size, self.size), self.stride, self.size // 2
        x = nn.Conv(self.width, *window, use_bias=not self.norm, dtype=x.dtype, name="conv")(x)
        if self.norm:
            x = nn.BatchNorm(not train, momentum=0.9, dtype=x.dtype, name="norm")(x)
        return nn.relu(x) if self.relu else x


class Unit(nn.Module):
    width: int
    stride: int
    he: bool
    project: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> tuple[jax.Array, ...]:
        first = Layer(self.width, self.stride, self.he, True, name="layer1")(x, train)
        second = Layer(self.width, 1, True, False, name="layer2")(first, train)
        x, margin = x[:, :: self.stride, :: self.stride], (self.width - x.shape[-1]) // 2
        if margin and self.project:
            x = nn.Conv(self.width, (1, 1), use_bias=False, dtype=x.dtype, name="shortcut_conv")(x)
            x = nn.BatchNorm(not train, momentum=0.9, dtype=x.dtype, name="shortcut_norm")(x)
        else:
            x = jnp.pad(x, [(0, 0)] * 3 + [(margin, margin)])
        x += second
        return nn.relu(x) if self.he else x, first, second


class Head(nn.Module):
    fcm: bool

    @nn.compact
    def __call__(self, x: jax.Array, taps: list[Any], train: bool) -> jax.Array:
        for name, tap, stride in taps if self.fcm else ():
            if tap.shape != x.shape:
                shape = (tap.shape[-1], x.shape[-1])
                kernel = self.param(f"project_{name}", nn.initializers.lecun_normal(), shape)
                kernel, layout = kernel[None, None].astype(x.dtype), ("NHWC", "HWIO", "NHWC")
                tap = jax.lax.conv_general_dilated(
                    tap, kernel, (stride, stride), "VALID", dimension_numbers=layout
                )
            x += tap
        pooled = x.mean((1, 2), dtype=jnp.float32)
        if self.fcm:
            pooled = nn.BatchNorm(not train, momentum=0.9, name="pool_norm")(pooled)
        return nn.Dense(10, name="classifier")(pooled)


class Network(nn.Module):
    units: tuple[tuple[str, int, int], ...]
    he: bool
    stem_stride: int
    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        large = self.stem_stride > 1
        stem = Layer(
            self.units[0][1], self.stem_stride, self.he, self.he, 7 if large else 3, name="stem"
        )
        x = stem(x.astype(self.dtype), train)
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))) if large else x
        later = math.prod(stride for _, _, stride in self.units)
        taps = [("stem", x, later)]
        for name, width, stride in self.units:
            x, first, second = Unit(width, stride, self.he, large, name=name)(x, train)
            later //= stride
            taps += [(f"{name}.layer1", first, later), (f"{name}.layer2", second, later)]
        return Head(not self.he, name="readout")(x, taps, train)


def build(job: Job) -> Run:
    dtype = "bfloat16" if job.gpu else "float32"
    return own_step(job, Network(tuple(job.units), job.style == "he", job.stem_stride, dtype))
