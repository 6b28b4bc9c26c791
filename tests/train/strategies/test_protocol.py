import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import embrax as ex
from tests.support import Weight, assert_close, new_state, run_steps


class Optimistic(ex.Strategy):
    """Steps along twice the gradient, less the one before."""

    def partition(self, path, shape):
        return PartitionSpec(ex.REPLICA_AXIS) if path == "w" else PartitionSpec()

    def init(self, weights):
        return {"last": jax.tree.map(jnp.zeros_like, weights), "more": ({"n": jnp.zeros(())},)}

    def update(self, step, variables):
        found = step.gradients(variables)
        ahead = jax.tree.map(lambda g, last: 2 * g - last, found.grads, variables.own["last"])
        variables = step.optimize(variables, found._replace(grads=ahead))
        return variables._replace(own=variables.own | {"last": found.grads}), found


def test_a_user_s_strategy_places_steps_skips_and_resumes(tmp_path):
    step, fresh = (
        ex.make_train_step(lambda m, x: m(x).sum(), Optimistic(), max_skipped=1),
        new_state(Weight(np.zeros(4))),
    )
    state, _ = run_steps(step, fresh, np.float32([1, np.nan, 3]).reshape(3, 1, 1))
    ex.save_state(tmp_path / "run", state)
    state, _ = step(ex.load_state(tmp_path / "run", fresh), np.full((1, 1), 4.0))
    assert_close(state.model.w, np.full(4, -0.1 * (2 + 5 + 5)))
    assert state.model.w.addressable_shards[0].data.shape == (1,)
    with pytest.raises(ex.ConfigError, match=r"arrays of Optimistic.*state\.replace\(\)"):
        ex.make_train_step(lambda m, x: m(x), ex.Synchronous())(state, np.ones((4, 1)))
