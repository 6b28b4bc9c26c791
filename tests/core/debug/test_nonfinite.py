import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.support import KEY, classify, examples, new_state

BATCH, DEPTH = examples(8), 4


class Block(ex.Module):
    """With `offset=0` only its gradient is NaN, and with `offset=-1` its output is too."""

    fc: nn.Linear
    offset: jax.Array = ex.skip()

    def __call__(self, x):
        x = self.fc(x)
        return x + jnp.sqrt(x * 0 + self.offset)


def blocks(faulty=None, offset=0.0):
    offsets = (jnp.float32(offset if index == faulty else 1) for index in range(DEPTH))
    return [Block(nn.Linear(3, 3), x) for x in offsets]


class Called(ex.Module):
    """Calls a list of blocks through `call(block, x)`."""

    blocks: list[Block]
    call: object

    def __call__(self, x):
        x = x.reshape(len(x), -1)
        for block in self.blocks:
            x = self.call(block, x)
        return x


def plain(block, x):
    return block(x)


def stack(held, remat=False):
    return nn.Sequential({"blocks": nn.Stack(held, remat=remat)})


HOLDERS = {
    "stack": stack,
    "list": lambda held: Called(held, plain),
    "stack with remat": lambda held: stack(held, remat=True),
    "jit": lambda held: Called(held, jax.jit(plain)),
    "checkpoint": lambda held: Called(held, jax.checkpoint(plain)),
    "apply": lambda held: Called(held, lambda block, x: ex.apply(block, x)[0]),
    "vmap": lambda held: Called(held, lambda block, x: ex.vmap(block)(x)),
    "cond": lambda held: Called(held, lambda b, x: ex.cond(x.size > 0, b, lambda x: x, x)),
    "scan": lambda held: Called(
        held, lambda b, x: ex.scan(lambda _, row: (None, b(row)), None, x, reverse=True)[1]
    ),
    "devices": lambda held: ex.DataParallel(Called(held, plain)),
}


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("is_backward", [True, False])
def test_a_fault_in_each_block_in_turn_is_found(holder, is_backward):
    for index in range(DEPTH):
        model = HOLDERS[holder](blocks(index, 0 if is_backward else -1)).init(KEY)
        found = ex.find_nonfinite(classify, model, BATCH)
        assert (found.path, found.is_backward) == (f"blocks.{index}", is_backward)
    assert f"blocks.3 (Block), in the {'backward' if is_backward else 'forward'}" in str(found)
    assert ex.find_nonfinite(classify, HOLDERS[holder](blocks()).init(KEY), BATCH) is None


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["list", "stack", "stack with remat"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_bad_weight_or_field_is_named_with_the_first_layer_to_meet_it(holder, is_frozen):
    model = HOLDERS[holder](blocks()).init(KEY)
    model = ex.freeze(model, "*.bias") if is_frozen else model
    found = ex.find_nonfinite(classify, model, BATCH | {"x": BATCH["x"] * [1, np.inf, 1]})
    assert (found.path, found.source) == ("blocks.0.fc", "batch['x']")
    model = ex.replace(model, {"blocks.2.fc.bias": jnp.array([0, jnp.nan, 0])})
    found = ex.find_nonfinite(classify, model, BATCH)
    assert (found.path, found.source) == ("blocks.2.fc", "blocks.2.fc.bias")


class Masked(ex.Module):
    kernel: object

    def __call__(self, x, mask):
        return self.kernel(x, mask)


@jax.custom_vjp
def wrong_gradient(x):
    return x


wrong_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 0,))


def test_of_two_faults_the_one_that_runs_first_is_named():
    def path(first, second):
        layers = nn.Linear(3, 3), nn.Sequential(first), nn.Linear(3, 3), nn.Sequential(second)
        return ex.find_nonfinite(classify, nn.Sequential(*layers).init(KEY), BATCH).path

    assert path(jnp.log, jnp.log) == "1"
    assert path(wrong_gradient, wrong_gradient) == "3"
    assert path(wrong_gradient, jnp.log) == "3"


@pytest.mark.slow
def test_masks_and_missing_targets_that_do_no_harm_are_not_blamed():
    def loss_fn(model, batch):
        mask = jnp.where(jnp.arange(3) == 2, -jnp.inf, 0)
        target = jnp.where(jnp.isnan(batch["y"]), 0, batch["y"])
        return (F.softmax(mask + model(batch["x"]), -1)[:, 0] - target) ** 2, {"other": jnp.nan}

    batch = BATCH | {"y": np.where(BATCH["y"] == 0, np.nan, 1)}
    assert ex.find_nonfinite(loss_fn, stack(blocks()).init(KEY), batch) is None
    assert ex.find_nonfinite(loss_fn, stack(blocks(2, -1)).init(KEY), batch).path == "blocks.2"


@pytest.mark.slow
def test_a_kernel_that_overflows_is_blamed_and_not_its_mask():
    def loss_fn(model, batch):
        return model(batch["x"], batch["mask"])

    kernel = jax.jit(lambda x, mask: F.softmax(x * x + mask, -1))
    model = nn.Stack([Masked(kernel)])
    batch = {"x": np.full(2, 1e30), "mask": np.array([0, -np.inf]), "names": np.array(["a", "b"])}
    found = ex.find_nonfinite(loss_fn, model, batch)
    assert (found.path, found.source) == ("0", None)
    found = ex.find_nonfinite(loss_fn, model, {"x": np.ones(2), "mask": np.full(2, -np.inf)})
    assert (found.path, found.source) == ("0", "batch['mask']")


@pytest.mark.slow
def test_the_loss_the_model_s_own_code_and_a_second_model_are_told_apart():
    model = stack(blocks()).init(KEY)
    found = ex.find_nonfinite(lambda m, x: jnp.log(m(x) * 0), model, BATCH["x"])
    assert (found.path, found.layer) == (None, "the loss function")
    own = Called(blocks(), lambda block, x: block(x) / 0).init(KEY)
    assert ex.find_nonfinite(classify, own, BATCH).path == ""
    teacher = stack(blocks(1, -1)).init(KEY)
    found = ex.find_nonfinite(lambda m, x, other: m(x) - other(x), model, BATCH["x"], teacher)
    assert found.path == "Sequential.blocks.1"


@pytest.mark.slow
def test_a_while_loop_is_entered():
    def loss_fn(model, x):
        loop = jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, model(s[1])), (0, x))
        return loop[1]

    model = ex.freeze(Called(blocks(2, -1), plain).init(KEY))
    assert ex.find_nonfinite(loss_fn, model, BATCH["x"]).path == "blocks.2"


def test_a_lazy_model_and_a_call_under_jit_are_refused():
    with pytest.raises(ex.ConfigError, match="lazy"):
        ex.find_nonfinite(classify, nn.Linear(3, 3), BATCH)
    with pytest.raises(ex.ConfigError, match="outside jit"):
        jax.jit(lambda batch: ex.find_nonfinite(classify, nn.ReLU(), batch))(BATCH)


def failure(model, batch, seed=1, **options):
    step = ex.make_train_step(classify, max_skipped=0, **options)
    with pytest.raises(ex.NonFiniteError) as caught:
        step(new_state(model, seed=seed), batch)[0].model  # noqa: B018
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate": 2, "autocast": "bfloat16"}, {"strategy": ex.Sharded()}],
    ids=["plain", "sliced", "sharded"],
)
def test_a_step_s_error_names_the_layer(options):
    text = failure(stack(blocks(2, 0)).init(KEY), BATCH, **options)
    assert "Not finite: the gradient of blocks.0.fc." in text
    assert "made by blocks.2 (Block), in the backward pass." in text


@pytest.mark.slow
def test_a_step_s_error_names_a_bad_weight_or_field_and_its_layer():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5))).init(KEY)
    text = failure(ex.replace(model, {"3.weight": jnp.full((3, 3), jnp.nan)}), BATCH)
    assert "the model's 3.weight (nan), then the loss (nan), then the gradient" in text
    assert "first met by 3 (Linear)" in text
    text = failure(Called(blocks(), plain).init(KEY), BATCH | {"x": BATCH["x"] * np.nan})
    assert "Not finite: batch['x'] (nan)" in text
    assert "first met by blocks.0.fc (Linear)" in text


class Unlucky(ex.Module):
    """Gives NaN on some draws, and notes which blocks have."""

    draw: jax.Array = ex.buffer()

    def __call__(self, x):
        draw = jax.random.uniform(ex.next_key(self)) - 0.3
        ex.update_buffer(self, "draw", draw)
        return x + jnp.sqrt(draw)


@pytest.mark.slow
def test_a_stack_draws_the_same_numbers_as_when_it_runs_as_a_loop():
    model, seen = nn.Stack(Unlucky(jnp.zeros(())) for _ in range(6)), set()
    for key in map(jax.random.key, range(4)):
        after = ex.apply(model, BATCH["x"], rng=key)[1]
        expected = next((str(i) for i, block in enumerate(after) if block.draw < 0), None)
        found = ex.find_nonfinite(classify, model, BATCH, rng=key)
        assert (found and found.path) == expected
        seen.add(expected)
    assert len(seen) > 1
