import jax
import numpy as np

import embrax as ex
from benchmarks.contestants.jax_common import OPTIMIZER, device_batch
from embrax import nn
from embrax.models import GPT2
from embrax.nn import functional as F

IDIOMS = ["default"]
LAYERS = {
    "linear": nn.Linear,
    "conv": lambda i, o, k, stride, groups: nn.Conv2d(i, o, k, stride, k // 2, 1, groups, False),
    "batch_norm": nn.BatchNorm2d,
    "lstm": lambda i, o: nn.LSTM(i, o, batch_first=True),
}


class Net:
    relu, cross_entropy, spatial_axes = staticmethod(F.relu), staticmethod(F.cross_entropy), (2, 3)

    def __init__(self, layers):
        self.layers = layers

    def __call__(self, name, x):
        output = self.layers[name](x)
        return output[0] if isinstance(output, tuple) else output

    def max_pool(self, x):
        return F.max_pool2d(x, 2)


def init(workload, dropout, weights=None):
    layers = workload.layers
    if "wte" in layers:
        depth = sum(name.endswith("ln_1") for name in layers)
        model = GPT2(layers["wte"][1], *layers["wpe"][1:], depth, 4, dropout=dropout)
    else:
        model = nn.ModuleDict(
            {name: LAYERS[kind](*sizes) for name, (kind, *sizes) in layers.items()}
        )
    return model.init(jax.random.key(0)) if weights is None else ex.load_record(model, weights)


def first_weights(workload):
    return {path: np.array(x) for path, x in ex.to_record(init(workload, 0.0)).items()}


def loss_fn(workload):
    def loss(model, batch):
        return (
            model.loss(batch[0]) if isinstance(model, GPT2) else workload.loss(Net(model), *batch)
        )

    return loss


def trainer(workload, model, idiom="default", batch=None, **options):
    state = ex.TrainState.create(model, OPTIMIZER, jax.random.key(1))
    step = ex.make_train_step(loss_fn(workload), donate=True, **options)
    batch = batch or device_batch(workload)

    def train():
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    return train
