"""The conv layer against plain `lax` and `flax.linen`, under every transformation."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_identical, normal, random_variables, tiny_model
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from layer_cases import SAME, Case, compare, expected, ours

from fcm_jax.models import plain_convolutions
from fcm_jax.ops.conv import conv_layer
from fcm_jax.ops.cpu import calls
from fcm_jax.ops.pool import max_pool
from fcm_jax.ops.reference import Inputs, Layer, Window

# The rest of the suite saves time with unoptimised code.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})

margins = st.tuples(st.integers(0, 2), st.integers(0, 2))
sides, widths = st.integers(5, 21), st.integers(1, 70)
tails = {
    "norm": st.sampled_from([None, "batch", "stored"]),
    "relu": st.sampled_from([None, "activation", "output"]),
    "shortcut": st.booleans(),
    "tap_stride": st.sampled_from([None, 1, 2, 4]),
}
shapes = st.tuples(st.integers(1, 9), sides, sides, widths)


@settings(max_examples=25)
@given(st.builds(Case, shapes, widths, st.just((3, 3)), st.just(SAME), **tails))
@example(Case((37, 33, 28, 17), 33, norm="batch", shortcut=True, tap_stride=4))  # Many tasks.
@example(Case((2, 3, 150, 8), 5, relu="activation"))
@example(Case((70, 4, 4, 130), 150, norm="batch", relu="output"))  # Images share a block.
def test_3x3_layers_match_lax(case):
    compare(case, jit)


@settings(max_examples=25)
@given(
    st.builds(
        Case,
        st.tuples(st.integers(1, 5), sides, sides, st.sampled_from([6, 12, 18, 36])),
        st.sampled_from([6, 18, 42]),
        st.tuples(st.integers(1, 5), st.integers(1, 5)),
        st.builds(Window, st.integers(1, 3), st.tuples(margins, margins), st.integers(1, 3)),
        **tails,
    )
)
@example(Case((2, 46, 45, 3), 20, (7, 7), Window(2, ((3, 3), (3, 3))), "batch", "activation"))
@example(Case((2, 7, 8, 40), 9, (1, 1), Window(2, ((0, 0), (0, 0)))))
@example(Case((2, 2, 1, 1), 1))  # The kernel is the larger.
def test_other_layers_match_lax(case):
    compare(case, jit)


CASES = {
    "relu": Case((8, 9, 8, 8), 8, relu="activation", tap_stride=2),
    "norm": Case((8, 9, 8, 8), 8, norm="batch", relu="output", shortcut=True, tap_stride=1),
}


def loss(f):
    return lambda inputs: sum(jnp.sin(x).mean() for x in jax.tree.leaves(f(inputs)))


def gradient(f):
    return jax.grad(loss(f))


def twice(inputs):
    return jax.tree.map(lambda x: jnp.stack([x, -2 * x]), inputs)


def mirrored(inputs):
    return jax.tree.map(lambda x: x[::-1], inputs)


TRANSFORMATIONS = {
    "vmap": lambda f: lambda x: jax.vmap(gradient(f))(twice(x)),
    "grad of vmap": lambda f: lambda x: gradient(jax.vmap(f))(twice(x)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (mirrored(x),)),
    "forward over reverse": lambda f: lambda x: jax.jvp(gradient(f), (x,), (mirrored(x),))[1],
    "reverse over reverse": lambda f: gradient(gradient(f)),
    "remat": lambda f: gradient(jax.checkpoint(f)),
    "scan": lambda f: lambda x: gradient(functools.partial(lax.map, f))(twice(x)),
    "images only": lambda f: lambda x: gradient(lambda y: f(x._replace(images=y)))(x.images),
    "kernel only": lambda f: lambda x: gradient(lambda y: f(x._replace(kernel=y)))(x.kernel),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_transformations_match_lax(transform, case):
    actual, wanted = (jit(transform(functools.partial(f, case))) for f in (ours, expected))
    assert_close(actual(case.inputs()), wanted(case.inputs()))


MESH = Mesh(np.array(jax.devices()), "batch")
BY_IMAGE = Inputs(P("batch"), P(), P(), P(), P("batch"))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_sharded_batch_stays_where_it_is(case):
    def put(x, spec):
        return x if x is None else jax.device_put(x, NamedSharding(MESH, spec))

    inputs = Inputs(*map(put, case.inputs(), BY_IMAGE, strict=True))
    program = jit(gradient(functools.partial(ours, case))).lower(inputs).compile()
    assert "fcm_jax_layer" in program.as_text()
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in program.as_text()
    assert_close(program(inputs), jit(gradient(functools.partial(expected, case)))(case.inputs()))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_shard_map(case):
    def result(f):
        on_each = functools.partial(f, case)
        sharded = jax.shard_map(on_each, mesh=MESH, in_specs=(BY_IMAGE,), out_specs=P("batch"))
        return jit(gradient(sharded))(case.inputs())

    assert_close(result(ours), result(expected))


IMAGES = normal(12, 16, 16, 3)
MODEL = tiny_model(widths=(8, 16, 24))
VARIABLES = random_variables(MODEL, IMAGES)


def network_gradient(variables, images=IMAGES):
    return gradient(lambda v: MODEL.apply(v, images, train=True, mutable=True)[0])(variables)


def test_a_network_is_the_same_with_and_without_the_kernels():
    fast = jit(network_gradient).lower(VARIABLES)
    with plain_convolutions():
        plain = jit(network_gradient).lower(VARIABLES)
    assert "stablehlo.convolution" not in fast.as_text()
    assert "custom_call" not in plain.as_text()
    assert_close(fast.compile()(VARIABLES), plain.compile()(VARIABLES), noise=1e-6)


def test_other_platforms_never_meet_the_kernels(monkeypatch):
    lowered = jax.jit(network_gradient).trace(VARIABLES).lower(lowering_platforms=("cuda",))
    assert "custom_call" not in lowered.as_text()
    with plain_convolutions():
        plain = jax.make_jaxpr(network_gradient)(VARIABLES)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert str(jax.make_jaxpr(lambda v: network_gradient(v))(VARIABLES)) == str(plain)


@pytest.mark.parametrize("batch", ["12", "b"])
def test_exports_hold_no_custom_call(batch):
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 16, 16, 3"), jnp.float32)
    forward = jax.jit(lambda x: MODEL.apply(VARIABLES, x, train=False))
    exported = jax.export.export(forward)(images)
    assert "fcm_jax_layer" not in exported.mlir_module()
    assert_close(exported.call(IMAGES), forward(IMAGES))


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    case, results = Case((64, 32, 32, 16), 32, norm="batch", tap_stride=2), []
    for threads in (1, 2, 7):
        jax.clear_caches()
        monkeypatch.setattr(calls, "usable_cores", lambda threads=threads: threads)
        program = jit(jax.value_and_grad(loss(functools.partial(ours, case))))
        results.append((program.lower(case.inputs()).as_text(), program(case.inputs())))
    assert len({text for text, _ in results}) == 3
    for _, result in results[1:]:
        assert_identical(result, results[0][1])


def test_python_threads_can_call_at_once():
    program, batches = jit(network_gradient), [normal(64, 32, 32, 3, seed=i) for i in range(6)]
    alone = [program(VARIABLES, images) for images in batches]
    with ThreadPoolExecutor(6) as pool:
        together = pool.map(lambda x: jax.device_get(program(VARIABLES, x)), batches * 3)
    assert_identical(list(together), alone * 3)


def test_inference_memory_does_not_grow_with_depth():
    def scratch_bytes(units):
        model, images = tiny_model(units=(units,), widths=(32,)), normal(64, 32, 32, 3)
        forward = jit(lambda v, x: model.apply(v, x, train=False))
        program = forward.lower(random_variables(model, images), images).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(9) < 1.2 * scratch_bytes(3)


def test_a_relu_keeps_nan():
    inputs = Inputs(jnp.full((1, 8, 8, 8), jnp.nan), jnp.ones((3, 3, 8, 8)))
    layer = Layer(SAME, relu="activation")
    assert np.isnan(conv_layer(layer, inputs).output).all()


def test_without_jit():
    case = CASES["norm"]
    with jax.disable_jit():
        assert_close(ours(case, case.inputs()), expected(case, case.inputs()))


@pytest.mark.parametrize(
    ("shape", "padding"), [((3, 9, 12, 19), 1), ((70, 32, 33, 5), 0), ((2, 1, 2, 32), 1)]
)
def test_max_pool_matches_lax_ties_included(shape, padding):
    def plain(x):
        x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")

    def results(f):
        return jit(lambda x: (f(x), TRANSFORMATIONS["jvp"](f)(x)[1], gradient(f)(x) * x.size))

    x = normal(*shape).round()
    assert_close(results(lambda x: max_pool(x, padding))(x), results(plain)(x))
