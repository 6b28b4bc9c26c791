import jax
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY

IDIOMS = ["eager", "channels_last", "compile"]
LAYERS = {
    "linear": nn.Linear,
    "conv": lambda i, o, k, stride, groups: nn.Conv2d(i, o, k, stride, k // 2, 1, groups, False),
    "batch_norm": nn.BatchNorm2d,
    "layer_norm": nn.LayerNorm,
    "embedding": nn.Embedding,
    "lstm": lambda i, o: nn.LSTM(i, o, batch_first=True),
}


class Net:
    relu, cross_entropy, spatial_axes = staticmethod(F.relu), staticmethod(F.cross_entropy), (2, 3)

    def __init__(self, layers, rate):
        self.layers, self.rate = layers, rate

    def __call__(self, name, x):
        output = self.layers[name](x)
        return output[0] if isinstance(output, tuple) else output

    def table(self, name):
        return self.layers[name].weight

    def gelu(self, x):
        return F.gelu(x, approximate="tanh")

    def max_pool(self, x):
        return F.max_pool2d(x, 2)

    def dropout(self, x):
        return F.dropout(x, self.rate)

    def causal_attention(self, query, key, value):
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=self.rate, is_causal=True
        )


def init(workload, dropout, weights=None):
    layers = {name: LAYERS[kind](*sizes) for name, (kind, *sizes) in workload.layers.items()}
    for name, layer in layers.items() if weights is not None else ():
        layer.load_state_dict({k: torch.tensor(weights[f"{name}.{k}"]) for k in layer.state_dict()})
    return Net(layers, dropout)


def trainer(workload, model, idiom):
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    layers = nn.ModuleList(model.layers.values()).to(device)
    x, y = (torch.tensor(array, device=device) for array in (workload.x, workload.y))
    x, y = (array if array.is_floating_point() else array.long() for array in (x, y))
    if idiom != "eager" and x.ndim == 4:
        layers.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(layers.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    loss_fn = torch.compile(workload.loss) if idiom == "compile" else workload.loss

    def train():
        optimizer.zero_grad()
        loss = loss_fn(model, x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train
