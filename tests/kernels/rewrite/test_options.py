import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.kernels.rewrite import options
from embrax.kernels.rewrite.options import compiler_options
from embrax.train import step as step_module
from tests.support import KEY, Weight, new_state

BLOCKS = "xla_multiheap_size_constraint_per_heap"


def options_for(megabytes):
    return compiler_options(jax.make_jaxpr(jax.jit(lambda: jnp.ones(megabytes << 18).sum()))())


def test_a_block_holds_the_largest_array_or_there_are_no_blocks():
    assert [options_for(size).get(BLOCKS) for size in (1, 20, 40)] == [16 << 20, 30 << 20, None]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jnp.matmul, [(4096, 8), (8, 2560)]),
        (nn.functional.scaled_dot_product_attention, [(2, 12, 2048, 8)] * 3),
        (lambda *x: nn.functional.conv1d(*x, groups=64), [(1, 128, 9), (64, 2, 3)]),
    ],
    ids=["a float32 copy", "attention's scores", "a grouped convolution"],
)
def test_buffers_that_the_jaxpr_does_not_show_count_too(function, shapes):
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    assert BLOCKS not in compiler_options(jax.make_jaxpr(function)(*arrays))


def test_the_users_flags_win(monkeypatch):
    options_for(1)
    monkeypatch.setenv("XLA_FLAGS", f"--{BLOCKS}=5")
    assert BLOCKS not in options_for(1)


def test_an_option_that_xla_lacks_is_told_from_one_that_it_has():
    assert options._is_known(BLOCKS, 1 << 20)
    assert not options._is_known("xla_cpu_no_such_option", 1)


def test_large_batches_reuse_memory_after_a_small_one():
    def loss(model, x):
        for _ in range(8):
            x = jnp.sort(x)
        return model(x.sum())

    step, state = ex.make_train_step(loss), new_state(Weight(jnp.ones(())))
    step(state, np.ones((1, 1024), np.float32))
    large = np.ones((10_000, 1024), np.float32)
    assert (
        step.lower(state, large).compile().memory_analysis().temp_size_in_bytes < 3 * large.nbytes
    )


def test_a_step_that_is_exported_for_a_gpu_has_no_cpu_form(monkeypatch):
    monkeypatch.setattr(step_module, "compiler_options", lambda _: pytest.fail("CPU options"))
    step = ex.make_train_step(lambda model, x: model(x).mean())
    state = new_state(nn.Conv2d(2, 3, 3).init(KEY))
    closed_over = jax.jit(lambda: step(state, np.ones((1, 2, 4, 4), np.float32))[1]["loss"])
    text = jax.export.export(closed_over, platforms=["cuda"])().mlir_module()
    assert "[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]" in text


def test_the_loss_sees_values_when_jit_is_disabled():
    seen = []
    step = ex.make_train_step(lambda m, x: seen.append(float(x[0])) or m(x).mean())
    with jax.disable_jit():
        step(new_state(Weight(jnp.ones(()))), np.full(2, 3.0))
    assert seen == [3]
