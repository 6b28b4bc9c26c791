"""Every form of attention against its definition. Pallas's kernels run in interpret mode."""

import functools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import embrax as ex
from embrax import nn
from embrax.kernels import select
from embrax.kernels.cuda import cudnn, flash
from embrax.kernels.portable.attention import blockwise, blockwise_backward
from embrax.kernels.tpu import splash
from embrax.nn.functional import scaled_dot_product_attention as attention
from tests.kernels.attention_cases import NAMES, assert_follows_the_definition, problem, read
from tests.kernels.forms import lowered

LONG = 300


@pytest.fixture
def use(monkeypatch):
    """Makes a kernel the CPU's, and gives the passes of it that are lowered from then on."""

    def install(module, **options):
        ran = []

        def call(name, *args):
            ran.append(name)
            return getattr(module, name)(*args, **options)

        passes = {name: functools.partial(call, name) for name in ("forward", "backward")}
        kernel = types.SimpleNamespace(**passes)
        monkeypatch.setattr(select, "_attention_kernel", lambda *_: kernel)
        jax.clear_caches()
        return ran

    yield install
    jax.clear_caches()


@pytest.fixture
def stand_in(monkeypatch):
    """For cuDNN. Like it, this has a reverse rule only, which reads the output and log-sum-exp."""

    def kernel(*operands, scale, implementation, is_causal=False, mask=True, **options):
        assert implementation == "cudnn"
        i, j = np.arange(operands[0].shape[1])[:, None], np.arange(operands[1].shape[1])
        seen = mask & ((j <= i) | (not is_causal))
        if "key_value_seq_lengths" in options:
            seen = seen & (j < options.pop("key_value_seq_lengths")[:, None, None, None])
        if "local_window_size" in options:
            seen = seen & (j >= i - options.pop("local_window_size")[0])
        assert not options
        assert mask is True or not (len(i) % 2 or len(j) % 2)
        repeats = operands[0].shape[2] // operands[1].shape[2]

        def scores(q, k):
            return jnp.einsum("nlhe,nshe->nhls", q, k.repeat(repeats, 2)).astype("float32") * scale

        def mix(weights, v):
            return jnp.einsum("nhls,nshe->nlhe", weights.astype(v.dtype), v.repeat(repeats, 2))

        def forward(q, k, v, seen):
            masked = jnp.where(seen, scores(q, k), -jnp.inf)
            sums = jax.nn.logsumexp(masked, 3)
            output = jnp.flip(jnp.flip(mix(jnp.exp(masked - sums[..., None]), v), 1) + 0, 1)
            return output, (q, k, v, seen, sums, output)

        def backward(saved, cotangent):
            q, k, v, seen, sums, output = saved
            raw, pull_scores = jax.vjp(scores, q, k)
            weights = jnp.where(seen, jnp.exp(raw - sums[..., None]), 0)
            slopes, of_value = jax.vjp(mix, weights, v)[1](cotangent)
            drift = jnp.einsum("nlhe,nlhe->nhl", output, cotangent)[..., None]
            return *pull_scores(weights * (slopes - drift)), of_value, None

        call = jax.custom_vjp(lambda *args: forward(*args)[0])
        call.defvjp(forward, backward)
        return call(*operands, jnp.asarray(seen))

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    monkeypatch.setattr(cudnn, "compute_capability", lambda: 8.0)
    monkeypatch.delenv(cudnn.SWITCH, raising=False)


def fitting(kernel):
    """The cases that a kernel takes. The tests list them, so that none drops out unseen."""
    return [x for x in NAMES if kernel.fits(*read(*problem(x, 64, dtype=jnp.bfloat16)))]


@pytest.mark.parametrize("name", NAMES)
def test_plain_form_follows_the_definition(name):
    with ex.reference_kernels():
        assert_follows_the_definition(attention, *problem(name, 20), 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
def test_blockwise_form_follows_the_definition(name):
    assert_follows_the_definition(attention, *problem(name, 600, 4), 1e-5)


@pytest.mark.slow
def test_unseen_keys_are_found_among_many_queries():
    assert_follows_the_definition(attention, *problem("causal keys window", 2200, 2, batch=2), 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
def test_triton_kernel_follows_the_definition(use, name):
    ran = use(flash, interpret=True)
    assert_follows_the_definition(attention, *problem(name, LONG, 12), 1e-5)
    assert ran == ["forward", "backward"]


SPLASH = [x for x in NAMES if not {"dropout", "mask", "bias", "cross"} & set(x.split())]


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*SPLASH, "cross lengths", "causal segments window grouped"])
def test_splash_kernel_follows_the_definition(use, name):
    ran = use(splash, interpret=True)
    assert_follows_the_definition(attention, *problem(name, LONG, batch=2), 1e-5)
    assert ran == ["forward", "backward"]


CUDNN = ["none", "causal", "window", "lengths", "causal lengths grouped", "keys"]
CUDNN += ["segments", "window lengths", "mask", "causal mask keys"]


@pytest.mark.sampled
@pytest.mark.parametrize("name", CUDNN)
def test_cudnn_is_asked_for_what_the_definition_says(use, stand_in, name):
    ran = use(cudnn)
    assert_follows_the_definition(attention, *problem(name, LONG), 1e-5)
    assert ran == ["forward", "backward"]


@pytest.mark.parametrize("name", ["causal keys grouped", "causal segments window lengths"])
def test_cudnn_gets_even_lengths_with_a_mask(use, stand_in, name):
    ran = use(cudnn)
    assert_follows_the_definition(attention, *problem(name, LONG + 1), 1e-5)
    assert ran == ["forward", "backward"]


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(NAMES, key=len, reverse=True))
def test_an_accelerator_s_blockwise_backward_pass_follows_the_definition(use, name):
    forward = functools.partial(blockwise, nn.functional.attention.dot_product.plain)
    ran = use(types.SimpleNamespace(forward=forward, backward=blockwise_backward))
    assert_follows_the_definition(attention, *problem(name, 600, 4), 1e-5)
    assert ran == ["forward", "backward"]


def test_each_kernel_takes_the_masks_that_it_is_tested_on(stand_in):
    assert (fitting(cudnn), fitting(splash)) == (CUDNN, SPLASH)


def grad(form):
    return jax.grad(lambda *x: jnp.sin(form(*x)).sum(), (0, 1, 2))


def test_backward_pass_runs_no_second_forward_pass(use, stand_in):
    use(cudnn)
    arrays, _ = problem("none", LONG)
    text = jax.jit(grad(attention)).lower(*arrays).compile().as_text()
    assert text.count(" log(") == 1  # The stand-in's log-sum-exp.


def on_two(form, **options):
    mesh = Mesh(jax.devices()[:2], "i")
    return jax.shard_map(grad(form), mesh=mesh, in_specs=P("i"), out_specs=P("i"), **options)


def scanned(form):
    def loop(q, k, v):
        return jax.lax.scan(jax.checkpoint(lambda q, _: (form(q, k, v), None)), q, length=2)[0]

    return grad(loop)


TRANSFORMS = {
    "gradient of one": lambda form: jax.grad(lambda *x: jnp.sin(form(*x)).sum(), 1),
    "forward mode": lambda form: lambda *x: jax.jvp(form, x, x),
    "forward over reverse": lambda form: lambda *x: jax.jvp(grad(form), x, x),
    "reverse over reverse": lambda form: lambda *x: jax.vjp(grad(form), *x)[1](x),
    "reverse over forward": lambda form: grad(lambda *x: jax.jvp(form, x, x)[1]),
    "vmap of grad": lambda form: lambda q, *x: jax.vmap(grad(form), (0, None, None))(q[None], *x),
    "grad of vmap": lambda form: grad(lambda q, *x: jax.vmap(form, (0, None, None))(q[None], *x)),
    "many cotangents": lambda form: lambda *x: jax.vmap(jax.vjp(form, *x)[1])(jnp.stack(x[:1] * 2)),
    "scan and remat": scanned,
    "shard_map": on_two,
    "pmap": functools.partial(on_two, check_vma=False),
}


@pytest.mark.sampled
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_the_plain_form_s_results(use, stand_in, transform):
    use(cudnn)
    arrays, options = problem("causal grouped", LONG, 8, batch=2)
    form = functools.partial(attention, **options)
    actual = jax.jit(transform(form))(*arrays)
    with ex.reference_kernels():
        expected = jax.jit(transform(form))(*arrays)
    chex.assert_trees_all_close(actual, expected, atol=3e-4, rtol=1e-4)


def test_a_bias_gets_its_gradient(use):
    use(flash, interpret=True)
    arrays, options = problem("bias", LONG, 8)
    of_bias = jax.jit(jax.grad(lambda bias: jnp.sin(attention(*arrays, bias)).sum()))
    actual = of_bias(options["attn_mask"])
    with ex.reference_kernels():
        np.testing.assert_allclose(actual, of_bias(options["attn_mask"]), atol=1e-5)
    assert np.abs(actual).max() > 0.01


@pytest.mark.sampled
@pytest.mark.parametrize(("batch", "is_split"), [(4, True), (2, True), (3, False)])
def test_on_a_mesh_a_kernel_gets_each_device_s_examples_and_heads(use, batch, is_split):
    ran = use(flash, interpret=True)
    arrays, options = problem("causal lengths grouped dropout", LONG, batch=batch)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    gradient = jax.jit(grad(functools.partial(attention, **options)))
    actual = gradient(*jax.device_put(arrays, NamedSharding(mesh, P())))
    assert ran == ["forward", "backward"] * is_split
    with ex.reference_kernels():
        chex.assert_trees_all_close(actual, gradient(*arrays), atol=1e-4)


def test_a_batch_that_is_split_on_an_explicit_mesh_works():
    arrays, options = problem("causal", LONG, 4, batch=2)
    mesh = jax.make_mesh((2,), ("i",), devices=jax.devices()[:2])
    gradient = jax.jit(grad(functools.partial(attention, **options)))
    expected = gradient(*arrays)
    with jax.set_mesh(mesh):
        actual = gradient(*jax.device_put(arrays, P("i")))
    chex.assert_trees_all_close(jax.device_get(actual), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("capability", "length", "size", "dtype", "name", "expected"),
    [
        (8.0, 64, 128, jnp.bfloat16, "causal grouped", True),
        (8.0, 64, 8, jnp.float16, "cross", True),
        (9.0, 64, 256, jnp.bfloat16, "none", True),
        (8.0, 65, 8, jnp.bfloat16, "causal", True),
        (8.0, 65, 8, jnp.bfloat16, "mask", True),
        (8.0, 8194, 8, jnp.bfloat16, "segments", False),
        (7.5, 64, 8, jnp.bfloat16, "none", False),
        (8.0, 64, 136, jnp.bfloat16, "none", False),
        (8.0, 64, 12, jnp.bfloat16, "none", False),
        (8.0, 64, 8, jnp.float32, "none", False),
    ],
)
def test_limits_of_cudnn(stand_in, monkeypatch, capability, length, size, dtype, name, expected):
    monkeypatch.setattr(cudnn, "compute_capability", lambda: capability)
    assert cudnn.fits(*read(*problem(name, length, size, dtype))) == expected


def test_environment_turns_cudnn_off(stand_in, monkeypatch):
    monkeypatch.setenv("EMBRAX_CUDNN_ATTENTION", "0")
    assert fitting(cudnn) == []


@pytest.mark.parametrize(("reported", "expected"), [(["9.0", "8.6"], 8.6), (["gfx90a"], 0)])
def test_compute_capability_is_that_of_the_oldest_nvidia_card(monkeypatch, reported, expected):
    devices = [types.SimpleNamespace(compute_capability=name) for name in reported]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    assert cudnn.compute_capability() == expected


@pytest.mark.sampled
@pytest.mark.parametrize("name", SPLASH)
def test_code_for_a_tpu_holds_the_three_splash_kernels(name):
    arrays, options = problem(name, 256, 64, jnp.bfloat16)
    text = lowered(grad(functools.partial(attention, **options)), "tpu", *arrays)
    assert text.count("@tpu_custom_call") == 3


def test_an_export_holds_no_kernel():
    arrays, _ = problem("none", 128, dtype=jnp.bfloat16)
    for platform in ("cuda", "tpu"):
        exported = jax.export.export(jax.jit(grad(attention)), platforms=[platform])(*arrays)
        assert "custom_call" not in exported.mlir_module()
