import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.models import GPT2
from tests.support import KEY, assert_close, new_state, run_steps

GPT = GPT2(vocab_size=64, n_positions=8, n_embd=16, n_layer=2, n_head=2)
TOKENS = np.random.default_rng(0).integers(0, 64, (4, 8))


def shard_shapes(arrays):
    return {path: x.addressable_shards[0].data.shape for path, x in arrays.items()}


def trained(model, strategy):
    step = ex.make_train_step(lambda m, x: m.loss(x), strategy)
    return run_steps(step, new_state(model, optax.sgd(0.1, 0.9)), [TOKENS] * 2)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "up", "down"),
    [
        ({}, (16, 16), (16, 16)),
        ({"tensor": 2}, (32, 8), (8, 32)),
        ({"replicas": 2}, (32, 16), (16, 32)),
        ({"replicas": 2, "tensor": 2, "rules": {"*.mlp.c_fc.weight": -1}}, (64, 8), (16, 32)),
    ],
)
def test_gpt2_is_made_in_its_shards_and_trains_as_on_one_device(options, up, down):
    strategy = ex.Sharded(4, **options)
    model = strategy.place(GPT).init(KEY)
    state, expected = trained(model, strategy), trained(GPT.init(KEY), None)
    for arrays in (ex.params(model), ex.params(state.model), state.opt_state[0].trace):
        shapes = shard_shapes(arrays)
        assert (shapes["h.1.mlp.c_fc.weight"], shapes["h.1.mlp.c_proj.weight"]) == (up, down)
    assert_close((state.model, state.opt_state), (expected.model, expected.opt_state))


@pytest.mark.slow
def test_a_rule_follows_a_weight_under_its_adapter_and_through_a_tie():
    strategy = ex.Sharded(4, tensor=4, rules={"*.c_attn.weight": 1, "lm_head.weight": 1})
    shapes = shard_shapes(ex.params(strategy.place(nn.add_lora(GPT, "*.c_attn")).init(KEY)))
    assert (shapes["h.0.attn.c_attn.base_layer.weight"], shapes["wte.weight"]) == ((48, 4), (64, 4))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_stack_is_gathered_a_block_at_a_time(is_frozen):
    model = nn.Stack((nn.Linear(512, 512) for _ in range(16)), remat=True)
    model = nn.add_lora(model, rank=2) if is_frozen else model
    batch = jax.ShapeDtypeStruct((4, 512), jnp.float32)
    found = ex.estimate(model, optax.sgd(1), lambda m, x: m(x) ** 2, batch, ex.Sharded(4))
    # A device's own gradients are a quarter of the weights.
    assert found.temporary_bytes < (0.25 if is_frozen else 0.6) * 16 * 512 * 512 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor": 3}, "4 devices do not divide.*tensor=3"),
        ({"tensor": 2, "replicas": 4}, "multiple of 8"),
        ({"replicas": 0}, "replicas"),
        ({"rules": ["*.weight"]}, "rules maps a pattern to the axis"),
        ({"rules": {"*.weight": "tensor"}}, "rules maps a pattern to the axis"),
        ({"tensor": 2, "rules": {"*.q_proj.weight": 0}}, "q_proj.weight' matches no array"),
        ({"tensor": 2, "rules": {"weight": 2}}, r"axis 2 of weight.*\(3, 4\)"),
        ({"tensor": 2, "rules": {"weight": 0}}, r"axis 0 of weight over tensor=2.*\(3, 4\)"),
    ],
)
def test_a_mesh_or_a_rule_that_does_not_fit_is_refused(options, message):
    state = new_state(nn.Linear(4, 3).init(KEY))
    with pytest.raises(ex.ConfigError, match=message):
        ex.make_train_step(lambda m, x: m(x), ex.Sharded(4, **options))(state, np.ones((4, 4)))
