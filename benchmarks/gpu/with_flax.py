"""Flax NNX, split once under `jax.jit`, with cuDNN's attention wherever there is no dropout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.gpu.workloads import LEARNING_RATE, WEIGHT_DECAY, weight

OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
HALF = {"dtype": jnp.bfloat16}


class LSTM(nnx.Module):
    def __init__(self, inputs, hidden, rngs):
        cells = (nnx.OptimizedLSTMCell(x, hidden, rngs=rngs, **HALF) for x in (inputs, hidden))
        self.l0, self.l1 = cells

    def __call__(self, x):
        x = x.swapaxes(0, 1)
        for cell in (self.l0, self.l1):
            zeros = jnp.zeros((x.shape[1], cell.hidden_features))
            x = jax.lax.scan(lambda state, row, cell=cell: cell(state, row), (zeros, zeros), x)[1]
        return x.swapaxes(0, 1)


LAYERS = {
    "linear": functools.partial(nnx.Linear, **HALF),
    "conv": lambda i, o, k, stride, rngs: nnx.Conv(
        i, o, (k, k), stride, padding=k // 2, use_bias=False, rngs=rngs, **HALF
    ),
    "batch_norm": functools.partial(nnx.BatchNorm, momentum=0.9, **HALF),
    "layer_norm": functools.partial(nnx.LayerNorm, epsilon=1e-5, **HALF),
    "matrix": functools.partial(nnx.Linear, use_bias=False, **HALF),
    "rms_norm": functools.partial(nnx.RMSNorm, **HALF),
    "embedding": nnx.Embed,
    "lstm": LSTM,
}


class Net:
    relu, arange, spatial_axes = staticmethod(nnx.relu), staticmethod(jnp.arange), (1, 2)
    gelu, silu = staticmethod(nnx.gelu), staticmethod(nnx.silu)

    def __init__(self, layers, rate=0.0, key=None):
        self.layers, self.rate, self.rngs = layers, rate, nnx.Rngs(0 if key is None else key)

    def __call__(self, path, x):
        return self.layers[path](x)

    def tied(self, path, x):
        return x @ self.layers[path].embedding[...].astype(x.dtype).T

    def cos_and_sin(self, x):
        return jnp.cos(x), jnp.sin(x)

    def joined(self, parts, like):
        return jnp.concatenate(parts, -1).astype(like.dtype)

    def images(self, x):
        return x.transpose(0, 2, 3, 1)

    def max_pool(self, x):
        return nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    def dropout(self, x):
        return nnx.Dropout(self.rate, deterministic=False)(x, rngs=self.rngs)

    def attention(self, query, key, value, mask=None, is_causal=False):
        if not self.rate:
            form = "cudnn" if is_causal and jax.default_backend() == "gpu" else None
            return jax.nn.dot_product_attention(
                query, key, value, mask=mask, is_causal=is_causal, implementation=form
            )
        mask = jnp.tri(query.shape[1], dtype=bool)[None, None] if is_causal else mask
        dropout = {
            "dropout_rng": self.rngs(),
            "dropout_rate": self.rate,
            "broadcast_dropout": False,
        }
        return nnx.dot_product_attention(query, key, value, mask=mask, **dropout)

    def cross_entropy(self, logits, labels):
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits.astype("float32"), labels.clip(0)
        )
        return losses.mean(where=labels >= 0)


def _filled(keys, like):
    """Flax's array, from the weight that PyTorch holds in its place."""
    path, *inner, name = (key.key for key in keys if hasattr(key, "key"))
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.key(0)
    if name == "embedding":
        return weight(f"{path}.weight", like.shape)
    if name != "kernel":
        return np.full(like.shape, name in ("scale", "var"), like.dtype)
    own = f"weight_{inner[1][-1]}h_{inner[0]}" if inner else "weight"
    *space, inputs, outputs = like.shape
    return np.moveaxis(weight(f"{path}.{own}", (outputs, inputs, *space)), (0, 1), (-1, -2))


def _generate(workload, net, prompts):
    rows, length = prompts.shape
    table, depth, *heads = workload.cache
    shape = rows, 2 * length, *heads

    def extend(caches, ids, start):
        caches, positions = list(caches), start + jnp.arange(ids.shape[1])

        def attend(index, query, *new):
            pairs = zip(caches[index], new, strict=True)
            caches[index] = [jax.lax.dynamic_update_slice_in_dim(*x, start, 1) for x in pairs]
            mask = jnp.arange(2 * length) <= positions[:, None]
            return net.attention(query, *caches[index], mask=mask[None, None])

        features = workload.features(net, workload.sizes, ids, positions, attend)
        return caches, net.tied(table, features[:, -1]).argmax(-1, keepdims=True)

    def advance(state, position):
        state = extend(*state, position)
        return state, state[1][:, 0]

    state = extend([[jnp.zeros(shape, jnp.bfloat16)] * 2] * depth, prompts, 0)
    rest = jax.lax.scan(advance, state, jnp.arange(length, 2 * length - 1))[1]
    return jnp.concatenate([prompts, state[1], rest.T], 1)


def prepare(workload, idiom):
    def build():
        rngs, specs = nnx.Rngs(0), workload.layers.items()
        return nnx.Dict({path: LAYERS[kind](*sizes, rngs=rngs) for path, (kind, *sizes) in specs})

    trained = nnx.All(nnx.Param, lambda path, _: workload.trained in path[0])
    graph, *parts = nnx.split(nnx.eval_shape(build), trained, ...)
    params, rest = (jax.tree.map_with_path(_filled, part) for part in parts)
    if workload.trained:
        rest = jax.tree.map(lambda x: x.astype(jnp.bfloat16), rest)
    if workload.loss is None:
        params = jax.device_put(jax.tree.map(lambda x: x.astype(jnp.bfloat16), params))
        generate = jax.jit(lambda p, ids: _generate(workload, Net(nnx.merge(graph, p, rest)), ids))
        generate(params, workload.batch["ids"])
        return lambda: lambda: generate(params, workload.batch["ids"])

    def step(state, batch):
        params, rest, moments, key = state
        key, own = jax.random.split(key)

        def loss_fn(params):
            layers = nnx.merge(graph, params, rest, copy=True)
            loss = workload.loss(Net(layers, workload.dropout, own), batch)
            return loss, nnx.split(layers, trained, ...)[2]

        (loss, rest), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return (optax.apply_updates(params, updates), rest, moments, key), loss

    moments = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(OPTIMIZER.init, params)
    )
    first = params, rest, moments, jax.random.key(1)
    compiled = jax.jit(step, donate_argnums=0).lower(first, workload.batch).compile()

    def start():
        state, batch = jax.device_put((first, workload.batch))

        def train():
            nonlocal state
            state, loss = compiled(state, batch)
            return loss

        return train

    return start
