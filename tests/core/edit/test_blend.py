import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close, batchnorm_net, examples


def test_a_frozen_target_in_eval_mode_follows_weights_and_statistics_and_copies_counters():
    old = ex.freeze(batchnorm_net()).eval()
    new = ex.apply(ex.map_params(batchnorm_net(), lambda _, x: x + 1), examples(4)["x"])[1]
    found = jax.jit(ex.incremental_update)(new, old, 0.25)
    assert jax.tree.structure(found) == jax.tree.structure(old)
    goal, start = ex.to_record(new), ex.to_record(old)
    expected = {
        path: 0.25 * np.asarray(goal[path]) + 0.75 * np.asarray(start[path]) for path in goal
    }
    assert_close(dict(ex.to_record(found)), expected | {"1.num_batches_tracked": 1})


class WithTable(Weight):
    table: jax.Array = ex.skip()


def test_shared_values_and_the_ends_of_the_range_are_exact_and_constants_stay():
    values = np.random.default_rng(0).normal(size=(2, 100)).astype(np.float32)
    new, old = (WithTable(jnp.array(x), jnp.array(x)) for x in values)
    for goal, rate, expected in [(old, 0.005, old), (new, 0, old), (new, 1, new)]:
        assert_close(ex.incremental_update(goal, old, rate), [expected.w, old.table], 0)
    assert ex.incremental_update(new, ex.cast(old, jnp.bfloat16), 0.5).w.dtype == jnp.bfloat16


def test_a_tied_weight_is_followed_at_each_of_its_paths():
    old = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).init(KEY)
    new = ex.tie(old, "1.weight", to="0.weight")
    assert_close(
        ex.incremental_update(new, old, 0.5)[1].weight, (old[0].weight + old[1].weight) / 2
    )


@pytest.mark.parametrize(
    ("new", "rate", "message"),
    [
        (nn.Linear(2, 1), 0.1, r"weight has shape \(1, 2\) in the new one and has shape \(2, 2\)"),
        (nn.Linear(2, 2, bias=False), 0.1, "bias is missing in the new one"),
        (nn.Linear(2, 2), 1.5, "rate must be between 0 and 1"),
        (nn.Linear(2, 2), np.ones(2), "rate must be one number"),
    ],
)
def test_other_arrays_or_a_wrong_rate_are_refused(new, rate, message):
    with pytest.raises(ex.EmbraxError, match=message):
        ex.incremental_update(new.init(KEY), nn.Linear(2, 2).init(KEY), rate)
