import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import embrax as ex
from tests.support import Weight, assert_close, batchnorm_net, classify, examples

GRAPHS = {
    "product": lambda m, x: (m.w @ x).sum(),
    "used twice": lambda m, x: (m.w @ x + m.w).sum(),
    "relu": lambda m, x: jax.nn.relu(m.w @ x + m.w).sum(),
    "joined": lambda m, x: jnp.concatenate([m.w @ (2 * x), m.w @ jnp.exp(x)]).sum(),
}


def on_devices(fn, runner, axis="i"):
    """`fn(shared, own)` on each device, with results along a leading axis."""
    if runner == "pmap":
        return jax.pmap(fn, axis_name=axis, in_axes=(None, 0))
    if runner == "vmap":
        return jax.jit(jax.vmap(fn, axis_name=axis, in_axes=(None, 0)))

    def body(shared, own):
        return jax.tree.map(lambda x: x[None], fn(shared, jax.tree.map(lambda x: x[0], own)))

    specs = {"in_specs": (PartitionSpec(), PartitionSpec(axis)), "out_specs": PartitionSpec(axis)}
    mesh = Mesh(jax.devices(), (axis,))
    return jax.jit(jax.shard_map(body, mesh=mesh, check_vma=runner == "checked", **specs))


RUNNERS = pytest.mark.parametrize("runner", ["pmap", "checked", "unchecked"])


@pytest.mark.sampled
@RUNNERS
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_synced_gradient_is_the_reduction_of_each_devices_own(graph, reduce, runner):
    rng, fn = np.random.default_rng(0), GRAPHS[graph]
    synced = on_devices(ex.grad(fn, axis_name="i", reduce=reduce), runner)
    alone = jax.jit(jax.grad(fn))
    for _ in range(100):
        model = Weight(rng.normal(size=(3, 3)))
        inputs = rng.normal(size=(jax.device_count(), 3, 3)).astype(np.float32)
        expected = getattr(np, reduce)([alone(model, x).w for x in inputs], axis=0)
        assert_close(list(np.asarray(synced(model, inputs)["w"])), [expected] * len(inputs))


@pytest.mark.sampled
@pytest.mark.parametrize("runner", ["pmap", "checked", "unchecked", "vmap"])
def test_the_replica_axis_gives_a_users_pmap_the_one_device_answer(runner):
    def loss(model, batch):
        return ex.apply(model, batch, method=classify)

    model, batch = batchnorm_net(), examples(2 * jax.device_count())
    batch["y"][:3] = -100
    synced = ex.value_and_grad(loss, has_aux=True, axis_name=ex.REPLICA_AXIS)
    result = on_devices(synced, runner, ex.REPLICA_AXIS)(
        model, ex.split_batch(batch, jax.device_count())
    )
    ex.check_replicas(result)
    assert_close(
        ex.unreplicate(result), jax.jit(ex.value_and_grad(loss, has_aux=True))(model, batch)
    )


@RUNNERS
def test_a_loss_that_the_user_averaged_or_a_mean_is_still_reduced_once(runner):
    counts = np.arange(jax.device_count(), dtype=np.float32)

    def both(model, n):
        averaged = ex.grad(lambda m: jax.lax.pmean(m(n), "i"), axis_name="i")(model)
        return averaged, ex.grad(lambda m: ex.Mean(m(n * n), n), axis_name="i")(model)

    averaged, weighted = on_devices(both, runner)(Weight(jnp.ones(())), counts)
    assert_close(
        [averaged["w"][0], weighted["w"][0]], [counts.mean(), counts @ counts / counts.sum()]
    )


@RUNNERS
def test_all_reduce_does_not_overflow_half_precision_or_small_integers(runner):
    n = jax.device_count()
    values = np.full(n, 30000, np.float16), np.full(n, 100, np.int8)
    reduce = on_devices(
        lambda _, x: (ex.all_reduce(x[0], "i"), ex.all_reduce(x[1], "i", "sum")), runner
    )
    mean, total = reduce(0, values)
    assert (mean.dtype, mean[0], total[0]) == (jnp.float16, 30000, 100 * n)


def test_gradients_are_a_plain_dict_that_can_be_read_removed_and_accumulated():
    grads = ex.grad(lambda m: m(2.0) + m(3.0))(Weight(jnp.ones(())))
    assert type(grads) is ex.Gradients
    assert ex.add_grads(grads, {"w": jnp.array(1.0), "v": jnp.array(2.0)}) == {"w": 6, "v": 2}
    assert grads.pop("w") == 5
    with pytest.raises(ex.ShapeError, match=r"w have shapes \(1,\) and \(3,\)"):
        ex.add_grads({"w": jnp.ones(1)}, {"w": jnp.ones(3)})


def test_grad_works_on_a_module_with_an_integer_buffer():
    class Counted(Weight):
        count: jax.Array = ex.buffer()

    assert ex.grad(lambda m: m(m.count))(Counted(jnp.ones(()), jnp.array(3))) == {"w": 3}


def test_an_unknown_reduction_or_axis_is_refused():
    with pytest.raises(ex.ConfigError, match="'sum', 'mean', but got 'max'"):
        ex.grad(lambda m: 0.0, axis_name="i", reduce="max")
    with pytest.raises(ex.ConfigError, match="'sum', 'mean', but got 'avg'"):
        ex.all_reduce(1.0, "i", "avg")
    with pytest.raises(ex.ConfigError, match="no axis named 'i'"):
        ex.all_reduce(1.0, "i")
