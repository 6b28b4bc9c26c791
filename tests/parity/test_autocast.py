"""Each parameter's gradient under autocast: within 2% of float32's, or twice PyTorch's error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

import embrax as ex
from embrax import nn
from embrax.models import GPT2, ResNet
from tests.parity.models.test_gpt2_and_resnet import resnet18_in_torch
from tests.support import KEY

RNG = np.random.default_rng(0)
IMAGES, ROWS = (RNG.standard_normal(x, np.float32) for x in [(8, 8, 32, 32), (16, 96, 32)])
IDS = RNG.integers(0, 4, (16, 512))


def after_conv(n, *layers):
    return n.Sequential(n.Conv2d(8, 8, 3), *layers)


def after_linear(n, *layers):
    return n.Sequential(n.Linear(32, 32), *layers)


def attention(n, **options):
    return n.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True, **options)


FAMILIES = {
    "linear": (lambda n: after_linear(n, n.Tanh(), n.Linear(32, 8)), ROWS),
    "bilinear": (lambda n: n.Bilinear(32, 32, 4), ROWS, ROWS[::-1].copy()),
    "embedding": (lambda n: n.Sequential(n.Embedding(4, 8), n.Linear(8, 8)), IDS),
    "conv1d": (lambda n: n.Conv1d(96, 8, 3, padding=1, padding_mode="reflect"), ROWS),
    "conv2d": (lambda n: after_conv(n, n.Conv2d(8, 8, 3, groups=8), n.Conv2d(8, 4, 1)), IMAGES),
    "conv3d": (lambda n: n.Conv3d(1, 2, 3), IMAGES[:, None]),
    "transposed": (lambda n: n.ConvTranspose2d(8, 4, 3, 2), IMAGES),
    "batch norm": (lambda n: n.Sequential(n.Conv2d(8, 8, 1, bias=False), n.BatchNorm2d(8)), IMAGES),
    "group norm": (lambda n: after_conv(n, n.GroupNorm(2, 8)), IMAGES),
    "instance norm": (lambda n: after_conv(n, n.Tanh(), n.InstanceNorm2d(8, affine=True)), IMAGES),
    "layer norms": (lambda n: after_linear(n, n.LayerNorm(32), n.Tanh(), n.RMSNorm(32)), ROWS),
    "activations": (lambda n: after_conv(n, n.PReLU(8), n.GELU(), n.Softplus(), n.Mish()), IMAGES),
    "softmax": (lambda n: after_linear(n, n.LogSoftmax(-1), n.Softmax(1)), ROWS),
    "pooling": (lambda n: after_conv(n, n.MaxPool2d(2), n.AdaptiveAvgPool2d(2)), IMAGES),
    "shapes": (lambda n: after_conv(n, n.ReplicationPad2d(2), n.Upsample(50)), IMAGES),
    "rnn": (lambda n: n.RNN(32, 16, batch_first=True), ROWS),
    "gru": (lambda n: n.GRU(32, 16, batch_first=True, bidirectional=True), ROWS),
    "lstm": (lambda n: n.LSTM(32, 16, 2, batch_first=True, proj_size=8), ROWS),
    "cell": (lambda n: n.GRUCell(32, 32), ROWS[0], ROWS[1]),
    "encoder": (lambda n: n.TransformerEncoder(attention(n), 2), ROWS),
    "decoder": (lambda n: n.TransformerDecoderLayer(32, 4, 64, 0.0, batch_first=True), ROWS, ROWS),
}


def ours(model, loss_fn, batch):
    """The gradients in float32, and under autocast."""
    keeps_gradients = optax.chain(optax.trace(0.0), optax.set_to_zero())
    state = ex.TrainState.create(model, keeps_gradients, KEY, training=model.training)
    steps = (ex.make_train_step(loss_fn, autocast=x) for x in (None, jnp.bfloat16))
    return [step(state, batch)[0].opt_state[0].trace for step in steps]


def theirs(parameters, loss_fn):
    def gradients(is_half):
        with torch.autocast("cpu", torch.bfloat16, is_half):
            loss = loss_fn()
        return dict(zip(parameters, torch.autograd.grad(loss, parameters.values()), strict=True))

    return gradients(False), gradients(True)


def errors(exact, rough):
    pairs = ((path, np.asarray(exact[path]), np.asarray(rough[path])) for path in exact)
    return {path: np.linalg.norm(a - b) / np.linalg.norm(a) for path, a, b in pairs}


def assert_as_good(our_gradients, their_gradients):
    """PyTorch's bfloat16 is slow on most CPUs, so it runs only where it is needed."""
    if large := {path: x for path, x in errors(*our_gradients).items() if not x <= 0.02}:
        allowed = errors(*their_gradients())
        assert {k: (x, allowed[k]) for k, x in large.items() if not x <= 2 * allowed[k]} == {}


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("family", FAMILIES)
def test_layers(family):
    make, *inputs = FAMILIES[family]
    twin = make(torch.nn)
    model = ex.load_record(make(nn), {k: x.numpy() for k, x in twin.state_dict().items()})
    shape = first(twin(*map(torch.from_numpy, inputs))).shape
    target = 1 + np.random.default_rng(1).standard_normal(shape, np.float32)

    def loss_fn(model, batch):
        return nn.functional.mse_loss(first(model(*batch[1:])), batch[0])

    def their_loss():
        output = first(twin(*map(torch.from_numpy, inputs)))
        return torch.nn.functional.mse_loss(output.float(), torch.from_numpy(target))

    parameters = dict(twin.named_parameters())
    assert_as_good(ours(model, loss_fn, (target, *inputs)), lambda: theirs(parameters, their_loss))


LABELS = RNG.integers(0, 32, (16, 96))
LOSSES = {
    "cross_entropy": lambda f, x, y: f.cross_entropy(x.swapaxes(1, 2), y, label_smoothing=0.1),
    "binary": lambda f, x, y: f.binary_cross_entropy_with_logits(x[..., 0], y / 32),
    "huber": lambda f, x, y: f.huber_loss(x[..., 0], y / 32),
    "margin": lambda f, x, y: f.multi_margin_loss(x.reshape(-1, 32), y.reshape(-1)),
    "ctc": lambda f, x, y: f.ctc_loss(
        f.log_softmax(x, -1).swapaxes(0, 1), 1 + y[:, :9] % 31, (96,) * 16, (9,) * 16
    ),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_losses(loss):
    twin = torch.nn.Linear(32, 32)
    model = ex.load_record(nn.Linear(32, 32), {k: x.numpy() for k, x in twin.state_dict().items()})

    def their_loss():
        return loss(torch.nn.functional, twin(torch.from_numpy(ROWS)), torch.from_numpy(LABELS))

    found = ours(model, lambda m, b: loss(nn.functional, m(b[0]), b[1]), (ROWS, LABELS))
    assert_as_good(found, lambda: theirs(dict(twin.named_parameters()), their_loss))


def test_pretrained_resnet18():
    model = ResNet.from_pretrained("timm/resnet18.a1_in1k")
    images, labels = RNG.standard_normal((4, 3, 64, 64), np.float32), np.arange(4)
    weights = {k: torch.tensor(np.asarray(x)) for k, x in ex.to_record(model).items()}
    parameters = {path: weights[path].requires_grad_() for path in ex.params(model)}

    def their_loss():
        logits = resnet18_in_torch(weights, torch.from_numpy(images))
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))

    found = ours(model, lambda m, b: nn.functional.cross_entropy(m(b[0]), b[1]), (images, labels))
    assert_as_good(found, lambda: theirs(parameters, their_loss))


def test_pretrained_distilgpt2():
    name, ids = "distilbert/distilgpt2", np.asarray(jax.random.randint(KEY, (1, 16), 250, 5000))
    twin, tokens = transformers.GPT2LMHeadModel.from_pretrained(name), torch.tensor(ids).long()
    parameters = dict(twin.transformer.named_parameters())
    found = ours(GPT2.from_pretrained(name), lambda model, ids: model.loss(ids), ids)
    assert_as_good(found, lambda: theirs(parameters, lambda: twin(tokens, labels=tokens).loss))
