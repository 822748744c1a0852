"""The layers that every network here is built from."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from fcm_jax.models.conv import Window, conv2d, conv2d_relu

Dtype = Any


class BatchNorm(nn.Module):
    """`nn.BatchNorm`'s function and variables, computed as `x * gain + shift`.

    In that form the backward pass keeps only `x` and reads it twice. Statistics are float32
    whatever the input. The momentum is PyTorch's: Flax's 0.99 stays stale for hundreds of steps.
    """

    epsilon: float = 1e-5
    momentum: float = 0.9
    use_scale: bool = True

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        axes, shape = tuple(range(x.ndim - 1)), x.shape[-1:]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean, var = running_mean.value, running_var.value
        if train:
            mean = wide.mean(axes)
            var = jnp.maximum(jnp.square(wide).mean(axes) - jnp.square(mean), 0)
            if not self.is_initializing():
                running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
                running_var.value += (1 - self.momentum) * (var - running_var.value)

        gain = lax.rsqrt(var + self.epsilon)
        if self.use_scale:
            gain *= self.param("scale", nn.initializers.ones, shape, jnp.float32)
        shift = self.param("bias", nn.initializers.zeros, shape, jnp.float32) - mean * gain
        return (wide * jnp.expand_dims(gain, axes) + jnp.expand_dims(shift, axes)).astype(x.dtype)


class Conv(nn.Module):
    """A convolution with the parameters of `nn.Conv`, computed in its input's dtype.

    "same" pads both sides equally, as PyTorch does, also at stride 2.
    """

    features: int
    size: tuple[int, int] = (3, 3)
    stride: int = 1
    padding: Literal["same", "valid"] = "same"
    groups: int = 1
    use_bias: bool = False
    relu: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (*self.size, x.shape[-1] // self.groups, self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape, jnp.float32)
        margins = tuple((n // 2, n // 2) if self.padding == "same" else (0, 0) for n in self.size)
        kernel, window = kernel.astype(x.dtype), Window(self.stride, margins, self.groups)
        if not self.use_bias:
            y = conv2d(x, kernel, window)
            return relu(y) if self.relu else y
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        bias = jnp.expand_dims(bias.astype(x.dtype), (0, 1, 2))
        return (
            conv2d_relu(x, kernel, bias, window) if self.relu else conv2d(x, kernel, window) + bias
        )


class ConvLayer(nn.Module):
    """A conv, then optionally BatchNorm and ReLU. Its output is the layer's *activation*.

    Whatever counts as a layer of a backbone is one of these, which is how `fcm_jax.analysis`
    finds and probes it. Unless `use_bias` says otherwise, it has a bias when it has no BatchNorm.
    """

    features: int
    size: tuple[int, int] = (3, 3)
    stride: int = 1
    padding: Literal["same", "valid"] = "same"
    groups: int = 1
    norm: bool = True
    relu: bool = True
    use_bias: bool | None = None
    use_scale: bool = True
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        use_bias = not self.norm if self.use_bias is None else self.use_bias
        conv = Conv(
            self.features,
            self.size,
            self.stride,
            self.padding,
            self.groups,
            use_bias,
            relu=self.relu and not self.norm,
            name="conv",
        )
        if not self.norm:
            return conv(x)
        x = BatchNorm(self.epsilon, use_scale=self.use_scale, name="norm")(conv(x), train=train)
        return relu(x) if self.relu else x


@jax.custom_jvp
def relu(x: Array) -> Array:
    """A ReLU whose gradient reads its output, which the next layer has to keep anyway."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, output, _: jnp.where(output > 0, tangent, 0))


def max_pool(x: Array, padding: int = 0) -> Array:
    """The 3x3, stride-2 pool of the ImageNet networks. It follows a ReLU, so zeros can pad it."""
    # jax2onnx needs the pools' arguments as keywords, and would ignore their own padding.
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)]) if padding else x
    return nn.max_pool(x, window_shape=(3, 3), strides=(2, 2))
