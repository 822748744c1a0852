import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

from fcm_jax.models.conv import Window, conv2d, conv2d_relu, direct, plain_convolutions, winograd
from fcm_jax.training.devices import batch_sharding, compiler_options

SAME = Window(1, ((1, 1), (1, 1)))
X, KERNEL = normal(8, 16, 16, 8), normal(3, 3, 8, 32, seed=1) / 8


def reference(x, kernel, window=SAME):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (window.stride,) * 2, window.padding, None, None, layout, window.groups
    )


def ours(x, kernel):
    return conv2d(x, kernel, SAME)


def gradient(conv):
    return jax.grad(lambda x, kernel: jnp.sin(conv(x, kernel)).sum(), (0, 1))


def expected_results(x, kernel, window):
    y, pull_back = jax.vjp(lambda x, kernel: reference(x, kernel, window), x, kernel)
    return y, list(pull_back(jnp.cos(y)))


margins = st.tuples(st.integers(0, 2), st.integers(0, 2))
sides = st.integers(5, 19)


@settings(max_examples=10)
@given(st.integers(1, 9), st.integers(1, 2), sides, sides, st.integers(1, 9), margins, margins)
@example(37, 2, 33, 28, 8, (1, 1), (1, 1))  # Several chunks, the last of them padded.
@example(37, 2, 33, 28, 5, (1, 1), (0, 2))  # The results fit where the operands were.
def test_winograd_matches_lax(per_lane, lanes, height, width, channels, rows, columns):
    x, kernel = normal(per_lane * lanes, height, width, channels), normal(3, 3, channels, 5)
    options = {"window": Window(1, (rows, columns)), "lanes": lanes}

    @jax.jit
    def both(x, kernel):
        y, gradients = expected_results(x, kernel, options["window"])
        [fast] = winograd.output(x, kernel, **options)
        return [fast, *winograd.gradients(x, kernel, jnp.cos(y), **options)], [y, *gradients]

    for actual, expected in zip(*both(x, kernel), strict=True):
        assert_close(actual, expected, 5e-5)


@settings(max_examples=14)
@given(
    st.tuples(st.integers(1, 5), sides, sides),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.builds(Window, st.integers(1, 3), st.tuples(margins, margins), st.integers(1, 3)),
)
@example((2, 16, 15), (7, 7), Window(2, ((3, 3), (3, 3))))
@example((2, 7, 8), (1, 1), Window(2, ((0, 0), (0, 0))))
@example((2, 2, 2), (3, 3), SAME._replace(groups=2))  # The kernel is the larger.
@example((2, 1, 3), (3, 3), SAME._replace(stride=2))
def test_direct_forms_match_lax(shape, size, window):
    x, kernel = normal(*shape, 2 * window.groups), normal(*size, 2, 3 * window.groups)

    @jax.jit
    def both(x, kernel):
        y, gradients = expected_results(x, kernel, window)
        ours = direct.gradients(x, kernel, jnp.cos(y), window=window, lanes=1)
        return [direct.convolve(x, kernel, window), *ours], [y, *gradients]

    for actual, expected in zip(*both(x, kernel), strict=True):
        assert_close(actual, expected, 1e-5)


TRANSFORMATIONS = {
    "grad": gradient,
    "vmap": lambda f: lambda x, k: jax.vmap(gradient(f), (None, 0))(x, jnp.stack([k, -2 * k])),
    "jvp": lambda f: lambda x, k: jax.jvp(f, (x, k), (x[::-1], k[::-1])),
    "forward over reverse": lambda f: lambda x, k: jax.jvp(gradient(f), (x, k), (x[::-1], k))[1],
    "reverse over reverse": lambda f: jax.grad(lambda x, k: (gradient(f)(x, k)[1] ** 2).sum(), 1),
    "remat": lambda f: gradient(jax.checkpoint(f)),
    "scan": lambda f: lambda x, k: lax.map(lambda k: gradient(f)(x, k), jnp.stack([k, 2 * k])),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_transformations_match_lax(transform):
    assert_close(jax.jit(transform(ours))(X, KERNEL), jax.jit(transform(reference))(X, KERNEL))


def test_linear_transpose():
    def transposed(conv):
        return jax.linear_transpose(lambda x: conv(x, KERNEL), X)(normal(8, 16, 16, 32))

    assert_close(transposed(ours), transposed(reference))


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap", "forward over reverse"])
def test_fused_relu(name):
    def results(layer):
        # The bias rides along in the kernel's last row, so that it is differentiated too.
        transformed = TRANSFORMATIONS[name](lambda x, k: layer(x, k[:3], k[3:, :1, :1]))
        return jax.jit(transformed)(X, np.concatenate([KERNEL, KERNEL[:1]]))

    fused = results(lambda x, kernel, bias: conv2d_relu(x, kernel, bias, SAME))
    assert_close(fused, results(lambda x, kernel, bias: jax.nn.relu(reference(x, kernel) + bias)))


def test_the_fast_path_is_taken_on_cpu_only():
    def lowered(platform):
        traced = jax.jit(gradient(ours)).trace(X, KERNEL)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "stablehlo.convolution" not in lowered("cpu")
    assert "stablehlo.while" not in lowered("cuda")
    with plain_convolutions():
        assert "conv2d" not in str(jax.make_jaxpr(ours)(X, KERNEL))


def test_working_in_place_spares_operands_that_are_needed_again():
    x, kernel = jnp.array(normal(40, 32, 32, 32)), normal(3, 3, 32, 32) / 16

    def residual(conv):
        return jax.jit(gradient(lambda x, k: x + conv(conv(x, k), k)))(x, kernel)

    assert_close(ours(x, kernel), reference(x, kernel))
    assert_close(residual(ours), residual(reference))
    np.testing.assert_array_equal(x, normal(40, 32, 32, 32))


@pytest.mark.parametrize("widths", [(32, 32), (32, 40)])
def test_inference_memory_does_not_grow_with_depth(widths):
    def scratch_bytes(pairs):
        x, kernels = normal(64, 32, 32, 32), [normal(3, 3, *widths), normal(3, 3, *widths[::-1])]
        chain = jax.jit(lambda x, kernels: functools.reduce(ours, kernels * pairs, x))
        return chain.lower(x, kernels).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(6) < 1.2 * scratch_bytes(2)


@pytest.mark.parametrize(
    ("window", "width"), [(SAME, 32), (SAME, 8), (SAME._replace(stride=2), 32)]
)
def test_a_sharded_batch_stays_where_it_is(window, width):
    x, kernel = jax.device_put(normal(32, 16, 16, 8), batch_sharding()), KERNEL[..., :width]
    step = jax.jit(gradient(lambda x, k: conv2d(x, k, window))).lower(x, kernel)
    program = step.compile(compiler_options(deterministic=True))
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in program.as_text()
    assert_close(program(x, kernel), gradient(lambda x, k: reference(x, k, window))(x, kernel))


def test_shard_map():
    x, mesh = normal(16, 16, 16, 8), batch_sharding().mesh
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    assert_close(jax.jit(gradient(sharded))(x, KERNEL), gradient(reference)(x, KERNEL))


def test_export_with_a_free_batch_size():
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16, 16, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(gradient(ours)))(images, KERNEL)
    assert_close(exported.call(X[:3], KERNEL), gradient(reference)(X[:3], KERNEL))


def test_without_jit():
    with jax.disable_jit():
        assert_close(ours(X, KERNEL), reference(X, KERNEL))
