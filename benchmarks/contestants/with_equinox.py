import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.contestants.jax_common import OPTIMIZER, Functions, device_batch

IDIOMS = ["filter_jit", "flattened"]
LAYERS = {
    "linear": eqx.nn.Linear,
    "conv": lambda i, o, k, s, groups, key: eqx.nn.Conv2d(
        i, o, k, s, k // 2, 1, groups, False, key=key
    ),
    "batch_norm": lambda n, key: eqx.nn.BatchNorm(n, "batch", momentum=0.9, mode="batch"),
    "layer_norm": lambda n, key: eqx.nn.LayerNorm(n),
    "embedding": eqx.nn.Embedding,
    "lstm": eqx.nn.LSTMCell,
}


def _loaded(layer, name, weights):
    if isinstance(layer, eqx.nn.LSTMCell):
        values = {x: weights[f"{name}.{x}_l0"] for x in ("weight_ih", "weight_hh")}
        values["bias"] = weights[f"{name}.bias_ih_l0"] + weights[f"{name}.bias_hh_l0"]
    else:
        values = {x: weights[f"{name}.{x}"] for x in ("weight", "bias") if f"{name}.{x}" in weights}
    return eqx.tree_at(
        lambda x: [getattr(x, k) for k in values], layer, list(map(jnp.array, values.values()))
    )


def init(workload, dropout, weights=None):
    def make():
        keys = jax.random.split(jax.random.key(0), len(workload.layers))
        items = zip(workload.layers.items(), keys, strict=True)
        layers = {name: LAYERS[kind](*sizes, key=key) for (name, (kind, *sizes)), key in items}
        if weights is not None:
            layers = {name: _loaded(layer, name, weights) for name, layer in layers.items()}
        return layers | {"dropout": eqx.nn.Dropout(dropout)}

    return eqx.nn.make_with_state(make)()


class Net(Functions):
    spatial_axes = (2, 3)

    def __init__(self, layers, state, key):
        self.layers, self.state, self.key = layers, state, key

    def __call__(self, name, x):
        layer = self.layers[name]
        if isinstance(layer, eqx.nn.BatchNorm):
            x, self.state = jax.vmap(layer, (0, None), (0, None), "batch")(x, self.state)
            return x
        if isinstance(layer, eqx.nn.LSTMCell):

            def cell(carry, x):
                carry = layer(x, carry)
                return carry, carry[0]

            zeros = jnp.zeros(layer.hidden_size)
            return jax.vmap(lambda xs: jax.lax.scan(cell, (zeros, zeros), xs)[1])(x)
        per_token = x.ndim == 3 or isinstance(layer, eqx.nn.Embedding)
        return jax.vmap(jax.vmap(layer) if per_token else layer)(x)

    def table(self, name):
        return self.layers[name].weight

    def max_pool(self, x):
        return jax.vmap(eqx.nn.MaxPool2d(2, 2))(x)

    def dropout(self, x):
        self.key, own = jax.random.split(self.key)
        return self.layers["dropout"](x, key=own)


def trainer(workload, model, idiom):
    layers, statistics = model
    batch = device_batch(workload)
    state = (
        layers,
        statistics,
        OPTIMIZER.init(eqx.filter(layers, eqx.is_inexact_array)),
        jax.random.key(1),
    )

    def step(batch, state):
        layers, statistics, opt_state, key = state

        def loss_fn(layers):
            net = Net(layers, statistics, key)
            return workload.loss(net, *batch), (net.state, net.key)

        (loss, (statistics, key)), grads = eqx.filter_value_and_grad(loss_fn, has_aux=True)(layers)
        updates, opt_state = OPTIMIZER.update(
            grads, opt_state, eqx.filter(layers, eqx.is_inexact_array)
        )
        return (eqx.apply_updates(layers, updates), statistics, opt_state, key), loss

    if idiom == "flattened":
        arrays, static = eqx.partition(state, eqx.is_array)
        state, structure = jax.tree.flatten(arrays)

        def flat_step(batch, leaves):
            new, loss = step(batch, eqx.combine(jax.tree.unflatten(structure, leaves), static))
            return jax.tree.leaves(eqx.filter(new, eqx.is_array)), loss

        compiled = jax.jit(flat_step, donate_argnums=1)
    else:
        compiled = eqx.filter_jit(step, donate="all-except-first")

    def train():
        nonlocal state
        state, loss = compiled(batch, state)
        return loss

    return train
