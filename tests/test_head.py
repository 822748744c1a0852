import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, random_variables, tiny_model

from fcm_jax.models import FCMHead, Tap, aggregate


def literal_logits(model, variables, images):
    """Equations 6 to 8: bring every conv's output to the last unit's shape, add, then pool."""
    taps = model.apply(variables, images, train=False, method="taps")
    *_, output = model.apply(variables, images, train=False, method="features").values()
    head = variables["params"]["readout"]
    total = output if model.tap == "branch" else 0
    for tap in taps:
        if tap.value.shape == output.shape:
            total += tap.value
        else:
            kernel = head[f"project_{tap.name}"][None, None]
            conv = nn.Conv(output.shape[-1], (1, 1), tap.stride, "VALID", use_bias=False)
            total += conv.apply({"params": {"kernel": kernel}}, tap.value)
    pooled = nn.avg_pool(total, total.shape[1:3])[:, 0, 0]
    return nn.Dense(model.num_classes).apply({"params": head["classifier"]}, pooled)


@pytest.mark.parametrize(
    ("size", "fields"),
    [
        ((12, 12), {}),
        ((13, 9), {}),
        ((11, 10), {"downsample": "first", "tap": "unit"}),
        ((37, 37), {"unit": "he", "bottleneck": True, "stem": "imagenet", "units": (1, 1, 1)}),
    ],
)
def test_pooling_first_is_the_papers_head(size, fields):
    model, images = tiny_model(head_norm=False, **fields), normal(3, *size, 2)
    variables = random_variables(model, images)

    def logits_and_gradients(forward):
        def loss(variables):
            logits = forward(variables)
            return jnp.sin(logits).sum(), logits

        return jax.jit(jax.grad(loss, has_aux=True))(variables)

    ours = logits_and_gradients(lambda v: model.apply(v, images, train=False))
    paper = logits_and_gradients(lambda v: literal_logits(model, v, images))
    assert_close(ours[1], paper[1], 1e-5)
    assert_close(ours[0], paper[0], 1e-5)


def test_the_lean_head_averages_every_pixel_and_shares_projections():
    a, b, last = normal(2, 4, 4, 3), normal(2, 2, 2, 3, seed=1), normal(2, 2, 2, 5)
    taps = [Tap("a", a, 2), Tap("b", b), Tap("last", last)]
    head = FCMHead(7, norm=False, lean=True)
    params = head.init(jax.random.key(0), taps, train=False)["params"]
    assert params.keys() == {"project_3", "classifier"}
    pooled = (a.mean((1, 2)) + b.mean((1, 2))) @ params["project_3"] + last.mean((1, 2))
    assert_close(
        head.apply({"params": params}, taps, train=False), pooled @ params["classifier"]["kernel"]
    )


def test_the_head_gives_every_layer_of_a_foreign_backbone_gradient():
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            first = nn.Conv(4, (3, 3), name="first")(x)
            second = nn.Conv(6, (3, 3), 2, name="second")(jax.lax.stop_gradient(first))
            return FCMHead(3, norm=False)(
                [Tap("first", first, 2), Tap("second", second)], train=True
            )

    images = normal(2, 7, 7, 1)
    variables = jax.jit(Own().init)(jax.random.key(0), images)
    gradient = jax.jit(jax.grad(lambda v: Own().apply(v, images).sum()))(variables)
    assert np.abs(gradient["params"]["first"]["kernel"]).max() > 0


def test_taps_with_one_name_are_refused():
    taps = [Tap("a", normal(1, 2, 2, 2))] * 2
    with pytest.raises(ValueError, match="own name"):
        FCMHead(2).init(jax.random.key(0), taps, train=False)


@pytest.mark.parametrize("between", [(), (5,), (3, 4), (2, 3, 4)])
def test_every_axis_between_batch_and_channels_is_pooled(between):
    value = normal(6, *between, 7)
    assert_close(aggregate([Tap("a", value)], {}), value.reshape(6, -1, 7).mean(1))


@pytest.mark.parametrize("stride", [0, 1, 2, 8])
def test_a_stride_that_the_shapes_rule_out_is_refused(stride):
    def init(stride):
        taps = [Tap("early", normal(2, 16, 16, 3), stride), Tap("late", normal(2, 4, 4, 5))]
        return FCMHead(2).init(jax.random.key(0), taps, train=False)

    assert "project_early" in init(4)["params"]
    with pytest.raises(ValueError, match=f"'early'.* at stride {stride}"):
        init(stride)
