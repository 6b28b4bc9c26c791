import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from tests.support import KEY, Weight, assert_close, batchnorm_net


def test_replicate_puts_one_copy_on_each_device_and_unreplicate_undoes_it():
    model, devices = batchnorm_net(), jax.devices()[:2]
    copies, keys = ex.replicate((model, KEY), devices)
    assert [shard.device for shard in copies[0].weight.addressable_shards] == devices
    back, key = ex.unreplicate(jax.pmap(lambda x: x, devices=devices)((copies, keys)))
    assert_close(back, model, 0)
    assert key == KEY


def test_donating_the_copies_spares_the_original():
    model = Weight(jnp.ones(2))
    jax.pmap(lambda m: jax.tree.map(jnp.negative, m), donate_argnums=0)(ex.replicate(model))
    assert model.w.tolist() == [1, 1]


def test_split_batch_refuses_a_size_that_does_not_divide():
    with pytest.raises(ex.ShapeError, match=r"7 rows.*4 equal parts.*drop_last"):
        ex.split_batch({"x": np.ones(7)}, 4)


def test_check_replicas_names_the_leaf_and_the_replica_that_drifted():
    drifted = {"net": Weight(np.array([[1.0, np.nan], [1.0, np.nan], [1.5, np.nan]]))}
    ex.check_replicas(drifted, atol=0.6)
    with pytest.raises(ex.ConfigError, match=r"net\.w differs between replicas 0 and 2"):
        ex.check_replicas(drifted)
