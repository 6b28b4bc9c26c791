import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec as P

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from embrax.train.collectives import traffic_of
from tests.support import KEY, assert_close


def test_collectives_count_for_each_turn_and_by_their_group():
    def program(x):
        x = jax.lax.scan(lambda x, _: (jnp.sin(jax.lax.psum(x, "a")), None), x, length=5)[0]
        return jax.lax.all_gather(x.astype(jnp.int8), ("a", "b"))

    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    mapped = jax.shard_map(
        program, mesh=mesh, in_specs=P(("a", "b")), out_specs=P(), check_vma=False
    )
    runs, sent = traffic_of(jax.jit(mapped).lower(jnp.ones(400)).compile().as_text(), 4)
    assert (runs, sent) == ({"all-reduce": 5, "all-gather": 1}, 5 * 400 + 3 * 100)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_fused_loss_sends_no_more_for_more_chunks_and_is_right(reduction):
    def loss(head, batch):
        return F.linear_cross_entropy(*batch[:1], head.weight, batch[1], reduction=reduction).mean()

    def batch(rows):
        rng = np.random.default_rng(0)
        return rng.normal(size=(rows, 16)).astype(np.float32), rng.integers(0, 512, rows)

    head, strategy = nn.Linear(16, 512, False).init(KEY), ex.Sharded(4)
    few, many = (ex.estimate(head, optax.sgd(1), loss, batch(n), strategy) for n in (1024, 4096))
    assert few.sent_bytes == many.sent_bytes > head.weight.nbytes
    state = ex.TrainState.create(head, optax.sgd(1), KEY)
    x, labels = batch(1100)
    new = ex.make_train_step(loss, strategy)(state, (x, labels))[0].model
    slopes = jax.nn.softmax(x @ head.weight.T) - np.eye(512)[labels]
    assert_close(new.weight, head.weight - slopes.T @ x / 1100, 1e-6)
