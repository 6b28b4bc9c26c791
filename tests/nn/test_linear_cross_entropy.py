"""The fused output-layer loss, against the plain form that holds all the logits."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

from embrax import nn
from embrax.core.errors import ShapeError
from embrax.core.forward.replicas import REPLICA_AXIS
from embrax.nn import functional as F

RNG = np.random.default_rng(0)
SMALL = nn.LinearCrossEntropyOptions(batch_chunk_size=3)

close = partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-6)


def draw(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def problem(rows, features=4, classes=6):
    labels = RNG.integers(0, classes, rows)
    labels[1::4] = -100
    return (draw(rows, features), draw(classes, features), draw(classes)), labels


def fused(arrays, labels, **kwargs):
    x, matrix, bias = arrays
    return F.linear_cross_entropy(x, matrix, labels, linear_bias=bias, **kwargs)


def plain(arrays, labels, reduction="mean"):
    x, matrix, bias = arrays
    log_probs = jax.nn.log_softmax(x @ matrix.T + bias)
    losses = jnp.where(labels < 0, 0, -log_probs[jnp.arange(len(x)), labels.clip(0)])
    return losses if reduction == "none" else losses.sum() / (labels >= 0).sum()


def both(transform, *args, **kwargs):
    return jax.jit(
        lambda *args: (transform(partial(fused, **kwargs))(*args), transform(plain)(*args))
    )(*args)


@pytest.mark.parametrize("rows", [1, 128, 131, 256])
def test_value_and_gradients_match_for_any_row_count(rows):
    close(*both(jax.value_and_grad, *problem(rows)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_forward_mode_and_second_derivatives_match(reduction):
    arrays, labels = problem(7)
    direction = jax.tree.map(lambda array: draw(*array.shape), arrays)

    def derivatives(loss):
        def scalar(arrays):
            return jnp.sin(loss(arrays, labels, reduction=reduction)).sum()

        return lambda arrays: (
            jax.jvp(scalar, (arrays,), (direction,)),
            jax.jvp(jax.grad(scalar), (arrays,), (direction,)),
            jax.grad(lambda arrays: (jax.grad(scalar)(arrays)[1] ** 2).sum())(arrays),
        )

    close(*both(derivatives, arrays, options=SMALL), atol=2e-5)


def test_ties_large_means_and_nan_match():
    (x, matrix, bias), labels = problem(7)
    spoiled = x.copy()
    spoiled[2] = np.nan
    variants = [
        (0 * x, matrix, 0 * bias),
        (x.round(), matrix.round(), 0 * bias + 1e6),
        (spoiled, matrix, bias),
    ]
    stacked = tuple(map(np.stack, zip(*variants, strict=True)))
    ours, expected = both(
        lambda loss: jax.vmap(jax.value_and_grad(loss), (0, None)), stacked, labels, options=SMALL
    )
    assert np.isnan(ours[0]).tolist() == [False, False, True]
    close(ours, expected)


def test_probabilities_get_a_gradient_and_padding_adds_no_loss():
    (x, matrix, _), probs = problem(7)[0], np.abs(draw(7, 6))

    def ours(probs):
        return F.linear_cross_entropy(x, matrix, probs, label_smoothing=0.2, options=SMALL)

    def expected(probs):
        return -((0.8 * probs + 0.2 / 6) * jax.nn.log_softmax(x @ matrix.T)).sum() / 7

    close(*jax.jit(lambda p: [jax.value_and_grad(loss)(p) for loss in (ours, expected)])(probs))


def test_batch_axes_are_kept_and_tokens_are_counted():
    (x, matrix, bias), labels = problem(8)
    batched = partial(fused, (x.reshape(2, 4, 4), matrix, bias), options=SMALL)
    each, mean, expected = jax.jit(
        lambda y: (
            batched(y.reshape(2, 4), reduction="none"),
            batched(y.reshape(2, 4), reduction="weighted"),
            plain((x, matrix, bias), y, "none").reshape(2, 4),
        )
    )(labels)
    close((each, mean.total, mean.count), (expected, expected.sum(), 6.0))


def test_half_precision_gradients_add_up_in_float32():
    arrays = (jnp.ones((900, 1), jnp.bfloat16), jnp.zeros((2, 1), jnp.bfloat16), None)
    loss = partial(fused, labels=np.zeros(900, int), options=SMALL)
    value, (_, slopes, _) = jax.jit(jax.value_and_grad(loss))(arrays)
    assert value.dtype == slopes.dtype == jnp.bfloat16
    assert slopes.tolist() == [[-0.5], [0.5]]


@pytest.mark.sampled
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_replicas_give_the_whole_batch(check_vma, reduction):
    (x, *layer), labels = problem(28)
    labels[:7] = -100

    def local(x, layer, labels):
        loss = fused((x, *layer), labels, reduction=reduction, options=SMALL)
        return jax.lax.pmean(loss, REPLICA_AXIS) if reduction == "mean" else loss

    rows = P(REPLICA_AXIS)
    sharded = jax.shard_map(
        local,
        mesh=Mesh(jax.devices()[:4], (REPLICA_AXIS,)),
        in_specs=(rows, P(), rows),
        out_specs=P() if reduction == "mean" else rows,
        check_vma=check_vma,
    )
    ours = jax.value_and_grad(lambda a: sharded(a[0], a[1:], labels).sum())
    expected = jax.value_and_grad(lambda a: plain(a, labels, reduction).sum())
    close(jax.jit(ours)((x, *layer)), jax.jit(expected)((x, *layer)), atol=1e-5)


def test_a_sharded_batch_is_not_gathered():
    (x, *layer), labels = problem(512)
    rows = NamedSharding(Mesh(jax.devices()[:4], ("data",)), P("data"))
    args = (jax.device_put(x, rows), *layer), jax.device_put(labels, rows)
    compiled = jax.jit(jax.value_and_grad(fused)).lower(*args).compile()
    assert "all-gather" not in compiled.as_text()
    close(compiled(*args), jax.jit(jax.value_and_grad(plain))((x, *layer), labels))


def lowered(fn, *args, platform="cpu"):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,))


def test_value_and_gradient_take_three_products_and_a_fraction_of_the_logits():
    program = lowered(jax.value_and_grad(fused), *problem(4096, 8, 1000))
    assert program.as_text().count("dot_general") == 3
    assert program.compile().memory_analysis().temp_size_in_bytes < 4096 * 1000 * 4 / 4


def test_a_frozen_layer_takes_two_products():
    (x, *layer), labels = problem(300)
    gradient = jax.value_and_grad(lambda x, layer: fused((x, *layer), labels))
    assert lowered(gradient, x, layer).as_text().count("dot_general") == 2


@pytest.mark.parametrize(
    ("platform", "options", "rows"),
    [
        ("cpu", {}, 128),
        ("tpu", {}, 4096),
        ("tpu", {"batch_chunk_size": 64}, 64),
        ("cpu", {"chunking_method": None}, 8192),
        ("cpu", {"chunking_method": "aspect_ratio:4"}, 1024),
    ],
)
def test_chunk_size_follows_the_platform_and_the_options(platform, options, rows):
    loss = partial(fused, options=nn.LinearCrossEntropyOptions(**options))
    text = lowered(loss, *problem(8192), platform=platform).as_text()
    (product,) = [line for line in text.splitlines() if "dot_general" in line]
    assert f"tensor<{rows}x4xf32>" in product


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, "bf16"), ({"acc_policy": "accurate"}, "f32"), ({"acc_dtype": jnp.float32}, "f32")],
)
def test_options_set_the_precision_of_the_product(options, dtype):
    arrays, labels = problem(2)
    arrays = [array.astype(jnp.bfloat16) for array in arrays]
    loss = partial(fused, options=nn.LinearCrossEntropyOptions(**options))
    text = lowered(loss, arrays, labels).as_text()
    (product,) = [line for line in text.splitlines() if "dot_general" in line]
    assert f"tensor<2x4x{dtype}>" in product


def test_wrong_shapes_are_refused():
    (x, matrix, bias), labels = problem(7)
    with pytest.raises(ShapeError, match=r"got \(7, 4\) and \(4, 6\)"):
        fused((x, matrix.T, bias), labels)
    with pytest.raises(ShapeError, match=r"linear_bias must have shape \(6,\), but got \(1,\)"):
        fused((x, matrix, bias[:1]), labels)
    with pytest.raises(ShapeError, match=r"labels of shape \(7,\) .* shape \(7, 1\)"):
        fused((x, matrix, bias), labels[:, None])
