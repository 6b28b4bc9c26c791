"""ResNet-18, distilgpt2 and a BERT of 4 layers, with random weights: embrax beside PyTorch.

python -m benchmarks.real_size [PART ...] [--eager]

The parts are resnet-inference, resnet-predict and gpt-inference, and for each of resnet, gpt and
bert a -step in float32 and an -autocast step in bfloat16. `--eager` leaves out `torch.compile`,
which takes minutes to start.
"""

import functools
import sys

import jax
import numpy as np
import torch
import transformers
from torch.nn import functional as T

import embrax as ex
from benchmarks import timing
from benchmarks.contestants.jax_common import OPTIMIZER
from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY
from embrax.nn import functional as F

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
IMAGES, LABELS = RNG.standard_normal((8, 3, 224, 224), np.float32), np.arange(8)
IDS = RNG.integers(0, 50257, (4, 128))
BATCHES = 8  # For one call of ex.predict, whose tracing is timed too.


class TorchResNet(torch.nn.Module):
    def __init__(self, record, layout):
        super().__init__()
        self.layout, self.w = layout, {k: torch.tensor(np.array(x)) for k, x in record.items()}
        self.w |= {k: x.contiguous(memory_format=layout) for k, x in self.w.items() if x.ndim == 4}
        trained = {
            k: torch.nn.Parameter(x) for k, x in self.w.items() if k[-4:] in ("ight", "bias")
        }
        self.w, self.held = self.w | trained, torch.nn.ParameterList(trained.values())

    def unit(self, x, conv, norm, stride):
        kernel = self.w[f"{conv}.weight"]
        x = T.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return T.batch_norm(x, *(self.w[f"{norm}.{name}"] for name in names), self.training)

    def forward(self, x):
        x = self.unit(x.contiguous(memory_format=self.layout), "conv1", "bn1", 2)
        x = T.max_pool2d(x.relu_(), 3, 2, 1)
        for at in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
            halves = f"{at}.downsample.0.weight" in self.w
            y = self.unit(x, f"{at}.conv1", f"{at}.bn1", 1 + halves).relu_()
            x = self.unit(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if halves else x
            x = (x + self.unit(y, f"{at}.conv2", f"{at}.bn2", 1)).relu_()
        return T.linear(x.mean((2, 3)), self.w["fc.weight"], self.w["fc.bias"])


def resnets():
    model = ex.models.ResNet(18).init(KEY)
    twin = functools.partial(TorchResNet, ex.to_record(model))
    first, last = (
        functools.partial(twin, x) for x in (torch.contiguous_format, torch.channels_last)
    )
    return model, {"torch": first, "torch channels_last": last, "torch.compile": last}


def gpts():
    def twin():
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=6, use_cache=False)
        return transformers.GPT2LMHeadModel(config)

    lazy, record = ex.models.GPT2(n_layer=6), twin().transformer.state_dict()
    model = ex.load_record(lazy, record, transpose=["h.*.c_*.weight"])
    return model, {"torch": twin, "torch.compile": twin}


def berts():
    def twin():
        torch.manual_seed(0)
        config = transformers.BertConfig(num_hidden_layers=4)
        return transformers.BertForSequenceClassification(config)

    model = ex.load_record(
        ex.models.Bert(num_hidden_layers=4, head="sequence"), twin().state_dict()
    )
    return model, {"torch": twin, "torch.compile": twin}


def inference(models, x, predicts=False):
    (model, twins), tensor = models, torch.from_numpy(x)
    ours = functools.partial(ex.jit(lambda m, x: m(x)), model.eval(), jax.device_put(x))

    def theirs(twin):
        @torch.inference_mode()
        def call():
            output = twin(tensor)
            return getattr(output, "logits", output)

        np.testing.assert_allclose(call(), ours(), atol=1e-3 * np.abs(ours()).max())
        return call

    found = {"embrax": ours} | {name: theirs(twin.eval()) for name, twin in built(twins)}
    if not predicts:
        return found
    del found["embrax"]
    repeated = {k: lambda f=f: [f() for _ in range(BATCHES)] for k, f in found.items()}
    return {"embrax": lambda: ex.predict(model, [x] * BATCHES)} | repeated


def steps(models, batch, our_loss, their_loss, autocast=False):
    (model, twins), tensors = models, list(map(torch.from_numpy, batch))
    state = ex.TrainState.create(model, OPTIMIZER, KEY, training=model.training)
    batch = jax.device_put(batch)
    step = ex.make_train_step(
        lambda m, b: our_loss(m, *b), autocast="bfloat16" if autocast else None, donate=True
    )

    def ours():
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    def theirs(twin):
        options = {"weight_decay": WEIGHT_DECAY, "fused": True}
        optimizer = torch.optim.AdamW(twin.parameters(), LEARNING_RATE, **options)

        def train():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, autocast):
                loss = their_loss(twin, *tensors)
            loss.backward()
            optimizer.step()
            return loss.detach()

        np.testing.assert_allclose(train(), first, 0.01, 0.1)  # The dropout masks differ.
        return train

    first = float(ours())
    return {"embrax": ours} | {name: theirs(twin) for name, twin in built(twins)}


def built(twins):
    for name, make in twins.items():
        if name != "torch.compile":
            yield name, make()
        elif "--eager" not in sys.argv:
            yield name, torch.compile(make())


STEPS = {
    "resnet": lambda: (
        resnets(),
        (IMAGES, LABELS),
        lambda m, x, y: F.cross_entropy(m(x), y),
        lambda m, x, y: T.cross_entropy(m(x), y),
    ),
    "gpt": lambda: (gpts(), (IDS,), ex.models.GPT2.loss, lambda m, x: m(x, labels=x).loss),
    "bert": lambda: (
        berts(),
        (RNG.integers(3, 30000, (8, 128)), LABELS % 2),
        lambda m, x, y: F.cross_entropy(m(x), y),
        lambda m, x, y: m(x, labels=y).loss,
    ),
}
PARTS = {
    "resnet-inference": lambda: inference(resnets(), IMAGES),
    "resnet-predict": lambda: inference(resnets(), IMAGES, predicts=True),
    "gpt-inference": lambda: inference(gpts(), IDS[:1, :16]),
    **{f"{name}-step": lambda x=x: steps(*x()) for name, x in STEPS.items()},
    **{f"{name}-autocast": lambda x=x: steps(*x(), True) for name, x in STEPS.items()},
}


if __name__ == "__main__":
    timing.compare({x: PARTS[x] for x in [x for x in sys.argv[1:] if x != "--eager"] or PARTS})
