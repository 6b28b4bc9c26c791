"""A dict of arrays and `jax.jit`, with images channels last."""

import jax
import jax.numpy as jnp
import optax

from benchmarks.contestants.jax_common import OPTIMIZER, Functions, device_batch

IDIOMS = ["default"]


def _shapes(kind, a, b=None, kernel=None, stride=None, groups=None):
    if kind == "conv":
        return {"weight": (kernel, kernel, a // groups, b)}
    if kind == "lstm":
        biases = {"bias_ih_l0": (4 * b,), "bias_hh_l0": (4 * b,)}
        return {"weight_ih_l0": (a, 4 * b), "weight_hh_l0": (b, 4 * b), **biases}
    if kind == "embedding":
        return {"weight": (a, b)}
    return {"weight": (a, b), "bias": (b,)} if kind == "linear" else {"weight": (a,), "bias": (a,)}


def init(workload, dropout, weights=None):
    params, statistics, key = {}, {}, jax.random.key(0)
    for name, (kind, *sizes) in workload.layers.items():
        params[name] = {}
        for field, shape in _shapes(kind, *sizes).items():
            if weights is None:
                key, own = jax.random.split(key)
                value = jnp.ones(shape) if "norm" in kind else 0.05 * jax.random.normal(own, shape)
            else:
                value = weights[f"{name}.{field}"]
                value = value if kind == "embedding" else value.T
                value = value.swapaxes(0, 1) if kind == "conv" else value
            params[name][field] = jnp.array(value)
        if kind == "batch_norm":
            statistics[name] = jnp.zeros(sizes[0]), jnp.ones(sizes[0])
    return params, statistics, dropout


class Net(Functions):
    spatial_axes = (1, 2)

    def __init__(self, workload, params, statistics, rate, key):
        self.layers, self.params, self.statistics = workload.layers, params, dict(statistics)
        self.rate, self.key = rate, key

    def __call__(self, name, x):
        (kind, *sizes), p = self.layers[name], self.params[name]
        if kind == "linear":
            return x @ p["weight"] + p["bias"]
        if kind == "embedding":
            return p["weight"][x]
        if kind == "conv":
            _, _, kernel, stride, groups = sizes
            options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
            padding = [(kernel // 2,) * 2] * 2
            return jax.lax.conv_general_dilated(x, p["weight"], (stride,) * 2, padding, **options)
        if kind == "lstm":
            return self.lstm(p, x)
        axes = (0, 1, 2) if kind == "batch_norm" else -1
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        if kind == "batch_norm":
            pairs = zip(self.statistics[name], (mean, variance), strict=True)
            self.statistics[name] = tuple(0.9 * old + 0.1 * new.ravel() for old, new in pairs)
        return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * p["weight"] + p["bias"]

    def lstm(self, p, xs):
        def cell(carry, x):
            h, c = carry
            gates = (
                x @ p["weight_ih_l0"] + h @ p["weight_hh_l0"] + p["bias_ih_l0"] + p["bias_hh_l0"]
            )
            i, f, g, o = jnp.split(gates, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((len(xs), len(p["weight_hh_l0"])))
        return jax.lax.scan(cell, (zeros, zeros), xs.swapaxes(0, 1))[1].swapaxes(0, 1)

    def table(self, name):
        return self.params[name]["weight"]

    def max_pool(self, x):
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def dropout(self, x):
        if not self.rate:
            return x
        self.key, own = jax.random.split(self.key)
        return jnp.where(jax.random.bernoulli(own, 1 - self.rate, x.shape), x / (1 - self.rate), 0)


def step_and_state(workload, model, axis_name=None):
    params, statistics, rate = model

    def step(state, x, y):
        params, statistics, opt_state, key = state

        def loss_fn(params):
            net = Net(workload, params, statistics, rate, key)
            return workload.loss(net, x, y), (net.statistics, net.key)

        (loss, (statistics, key)), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        if axis_name:
            loss, grads = jax.tree.map(lambda g: jax.lax.pmean(g, axis_name), (loss, grads))
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), statistics, opt_state, key), loss

    return step, (params, statistics, OPTIMIZER.init(params), jax.random.PRNGKey(1))


def trainer(workload, model, idiom="default"):
    step, state = step_and_state(workload, model)
    step, batch = jax.jit(step, donate_argnums=0), device_batch(workload, channels_last=True)

    def train():
        nonlocal state
        state, loss = step(state, *batch)
        return loss

    return train
