"""Generation on a CPU, where Python calls one compiled block for each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax.kernels.portable.blocks import call_blocks
from embrax.kernels.rewrite import stages
from tests.support import KEY, assert_close

SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}


def test_depth_adds_no_program_and_the_tokens_are_those_of_one_loop(monkeypatch):
    programs, compiled = [], stages._compiled
    monkeypatch.setattr(stages, "_compiled", lambda *x: programs.append(x) or compiled(*x))
    counts, prompt = [], np.arange(20).reshape(2, 10)
    for depth in (3, 12):
        model = ex.models.Llama(**SIZES, num_hidden_layers=depth, initializer_range=0.3).init(KEY)
        tokens = model.generate(prompt, 6)
        counts.append(len(programs))
    assert counts[1] == 2 * counts[0] > 0
    with ex.reference_kernels():
        np.testing.assert_array_equal(tokens, model.generate(prompt, 6))


def between_blocks(weights, x, held):
    def block(x, weight, own):
        return jnp.tanh(x * weight + own), own + x

    x, first = call_blocks(block, x + 1, list(zip(weights[:2], held[:2], strict=True)))
    x, second = call_blocks(block, x * first[0], [(weights[2], held[2] + first[1])])
    return x + held[0], first + second


def shared_results(weights, x, held):
    return x, [weights[0], doubled := 2 * (held[0] + held[1] + held[2]), doubled]


@pytest.mark.parametrize("turn", [between_blocks, shared_results])
def test_turns_give_the_function_s_results_and_use_up_no_weight(turn):
    weights = [jnp.full(3, 0.5 + i) for i in range(3)]
    ours, theirs = ((jnp.ones(3), [jnp.arange(3.0) + i for i in range(3)]) for _ in range(2))
    staged = stages.in_stages(turn)(weights, *ours)
    for _ in range(3):
        ours, theirs = staged(*ours), turn(weights, *theirs)
    assert_close(ours, theirs, 1e-5)


def test_a_block_writes_its_own_arrays_in_place():
    held = [jnp.zeros(3) + i for i in range(3)]
    arguments = [jnp.ones(3)] * 3, jnp.ones(3), held
    jax.block_until_ready(stages.in_stages(between_blocks)(*arguments)(*arguments[1:]))
    assert held[1].is_deleted()
