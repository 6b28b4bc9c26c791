import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close, examples, new_state, regress, run_steps

MODEL = nn.Sequential(*(nn.Linear(3, 3) for _ in range(11))).init(KEY)
MODEL = ex.map_params(MODEL, lambda path, x: 1.5 * x)
SOME = {path: path[0] in "127" for path in ex.trainable(MODEL)}

OPTIMIZERS = {
    "adamw": optax.adamw(optax.cosine_decay_schedule(0.01, 5)),
    "lamb": optax.lamb(0.01),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=2),
    "global clipping": optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(0.1, 0.9)),
    "unit clipping": optax.chain(optax.adaptive_grad_clip(0.01), optax.sgd(0.1)),
    "masked decay": optax.adamw(0.01, weight_decay=0.5, mask=SOME),
    "partition": optax.partition({True: optax.adam(0.01), False: optax.sgd(0.1, 0.9)}, SOME),
    "multi steps": optax.MultiSteps(optax.adam(0.01), 2),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1, 0.9),
    "noise": optax.noisy_sgd(0.01, key=jax.random.key(3)),
    "flattened": optax.flatten(optax.adam(0.01)),
    "polyak": optax.polyak_sgd(0.1),
    "lbfgs": optax.lbfgs(memory_size=2, linesearch=optax.scale_by_backtracking_linesearch(3)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimiser_gives_what_it_gives_leaf_by_leaf(name):
    optimizer, batch = OPTIMIZERS[name], examples(4)

    def loss(params):
        return regress(
            jax.tree.unflatten(jax.tree.structure(MODEL), [params[p] for p in SOME]), batch
        )

    @jax.jit
    def by_leaf(params, opt_state):
        value, grads = jax.value_and_grad(loss)(params)
        extra = (
            {"value": value, "grad": grads, "value_fn": loss} if name in ("polyak", "lbfgs") else {}
        )
        updates, opt_state = optimizer.update(grads, opt_state, params, **extra)
        return optax.apply_updates(params, updates), opt_state

    expected = ex.trainable(MODEL), optimizer.init(ex.trainable(MODEL))
    for _ in range(3):
        expected = by_leaf(*expected)
    state, _ = run_steps(ex.make_train_step(regress), new_state(MODEL, optimizer), [batch] * 3)
    assert len(state.packed.variables.weights) == 2
    plain = jax.tree.map(lambda x: x, state.opt_state)  # Injected values are held read-only.
    assert jax.tree.structure(plain) == jax.tree.structure(expected[1])
    actual = ex.trainable(state.model), state.opt_state
    assert_close(*optax.tree.unwrap_random_key_data((actual, expected)))


def test_the_update_does_not_grow_with_the_number_of_layers():
    def roots(depth):
        state = new_state(
            nn.Sequential(*(nn.Linear(3, 3) for _ in range(depth))).init(KEY), optax.adam(1)
        )
        return (
            ex.make_train_step(regress).lower(state, examples(4)).as_text().count("stablehlo.sqrt")
        )

    assert roots(4) == roots(12) == 3  # Two stacks, and the trial on the smaller one.


def test_apply_gradients_is_one_optimiser_update():
    state = new_state(MODEL).apply_gradients(jax.tree.map(jnp.ones_like, ex.trainable(MODEL)))
    assert_close(state.model, jax.tree.map(lambda x: np.asarray(x) - 0.1, MODEL))
    assert state.step == 1


def test_a_synchronous_step_is_the_reduction_and_then_one_update():
    state, batch = new_state(MODEL, optax.sgd(0.1, 0.9)), examples(4)
    halves = [{name: x[rows] for name, x in batch.items()} for rows in (slice(2), slice(2, 4))]
    grads = ex.reduce_grads([jax.jit(ex.grad(regress))(MODEL, half) for half in halves], "sum")
    stepped, _ = ex.make_train_step(regress, ex.Synchronous("sum", 2))(state, batch)
    assert_close(stepped, state.apply_gradients(grads))


def test_apply_gradients_refuses_wrong_paths_and_shapes_and_skips_nan():
    state = new_state(Weight(jnp.ones(3)))
    with pytest.raises(
        ex.ShapeError, match=r"w is \(3,\) in the model and \(1,\).*v is not trainable"
    ):
        state.apply_gradients({"w": jnp.ones(1), "v": jnp.ones(1)})
    assert state.apply_gradients(
        {"w": jnp.array([1, 1, np.nan])}, max_skipped=1
    ).model.w.tolist() == [1, 1, 1]


def test_eval_mode_keeps_the_optimiser_state():
    state, _ = ex.make_train_step(regress)(new_state(MODEL, optax.adam(0.1)), examples(4))
    assert_close(state.replace(model=state.model.eval()).opt_state, state.opt_state, 0)
