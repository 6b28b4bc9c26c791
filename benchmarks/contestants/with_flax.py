import jax.numpy as jnp
from flax import nnx

from benchmarks.contestants.jax_common import OPTIMIZER, Functions, device_batch

IDIOMS = ["jit", "jit_partial"]


def _conv(inputs, outputs, kernel, stride, groups, rngs):
    options = {"padding": kernel // 2, "feature_group_count": groups, "use_bias": False}
    return nnx.Conv(inputs, outputs, (kernel, kernel), stride, rngs=rngs, **options)


LAYERS = {
    "linear": nnx.Linear,
    "conv": _conv,
    "batch_norm": lambda n, rngs: nnx.BatchNorm(n, momentum=0.9, rngs=rngs),
    "layer_norm": lambda n, rngs: nnx.LayerNorm(n, epsilon=1e-5, rngs=rngs),
    "embedding": nnx.Embed,
    "lstm": lambda i, o, rngs: nnx.RNN(nnx.OptimizedLSTMCell(i, o, rngs=rngs), rngs=False),
}


def _load(layer, kind, get):
    if kind == "lstm":
        layer.cell.dense_i.kernel[...] = get("weight_ih_l0").T
        layer.cell.dense_h.kernel[...] = get("weight_hh_l0").T
        layer.cell.dense_h.bias[...] = get("bias_ih_l0") + get("bias_hh_l0")
    elif kind == "embedding":
        layer.embedding[...] = get("weight")
    elif kind == "conv":
        layer.kernel[...] = get("weight").transpose(2, 3, 1, 0)
    else:
        (layer.kernel if kind == "linear" else layer.scale)[...] = get("weight").T
        layer.bias[...] = get("bias")


class Net(nnx.Module, Functions):
    spatial_axes = (1, 2)

    def __init__(self, workload, dropout, weights):
        rngs, self.layers = nnx.Rngs(0), nnx.Dict()
        for name, (kind, *sizes) in workload.layers.items():
            layer = self.layers[name] = LAYERS[kind](*sizes, rngs=rngs)
            if weights is not None:
                _load(layer, kind, lambda field, name=name: jnp.array(weights[f"{name}.{field}"]))
        if "wte" in workload.layers:
            self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, name, x):
        layer = self.layers[name]
        if isinstance(layer, nnx.RNN):
            zeros = jnp.zeros((len(x), layer.cell.hidden_features))
            return layer(x, initial_carry=(zeros, zeros))
        return layer(x)

    def table(self, name):
        return self.layers[name].embedding[...]

    def max_pool(self, x):
        return nnx.max_pool(x, (2, 2), (2, 2))


def init(workload, dropout, weights=None):
    return Net(workload, dropout, weights)


def trainer(workload, model, idiom):
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    batch = device_batch(workload, channels_last=True)

    def step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(workload.loss)(model, x, y)
        optimizer.update(model, grads)
        return loss

    if idiom == "jit_partial":
        bound = nnx.jit_partial(step, model, optimizer, graph=False, donate_argnums=0)
        return lambda: bound(*batch)
    compiled = nnx.jit(step, donate_argnums=(0, 1))
    return lambda: compiled(model, optimizer, *batch)
