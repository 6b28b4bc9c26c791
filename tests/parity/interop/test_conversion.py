"""What a conversion keeps, and what it refuses."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch import nn as T

import embrax as ex
from embrax import nn
from embrax.interop.runtime.table import RULES
from tests.parity.interop.support import KEY, Around, Part, close, run


def without_gradient(self, x):
    with torch.no_grad():
        scale = x.abs().sum(1, keepdim=True)
        clipped = x.clone()
    return x * scale + x.detach() * x + clipped * x.data


def unseen_write(self, x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(-0.3, 0.3)
    return y**2


def through_views(self, x):
    y = torch.zeros_like(x)
    early = y.t()
    y[:, 1:3] = x[:, :2]
    y.view(-1)[::3] += 1
    counts = torch.ones_like(x, dtype=torch.long)
    counts.chunk(2, 1)[1].mul_(3)
    y[x > 0.5] = 3.0
    return early.t() * x + counts * x


def in_place_layer(self, x):
    y = x * 2
    return self.relu(y) + y


def branching(self, x):
    return torch.cond(x.sum() > 0, lambda x: self.one(x).sin(), lambda x: x.cos(), (x,))


def attending(self, x):
    mask = T.Transformer.generate_square_subsequent_mask(len(x))
    y = self.encoder(x[None], mask)
    return self.attention(y, y, y)[0][0]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain, ctx.x = gain, x.clone()
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.gain(2 * ctx.x * grad), None


def encoder():
    return T.TransformerEncoder(T.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)


KEPT = {
    "no_grad": lambda: Around(without_gradient),
    "unseen-write": lambda: Around(unseen_write),
    "views": lambda: Around(through_views),
    "in-place-layer": lambda: Around(in_place_layer, relu=T.ReLU(inplace=True)),
    "cond": lambda: Around(branching, one=T.Linear(4, 4)),
    "item": lambda: Around(lambda _, x: x / (x.abs().max().item() + 1)),
    "sizes": lambda: Around(
        lambda _, x: x[: (len(x) + 1) // 2 + 1] * len(x[0]) / x.shape[0] ** 0.5
    ),
    "len": lambda: Around(lambda _, x: x.view(len(x), 2, 2).sum(1) / len(x)),
    "parts-of-a-sequence": lambda: Around(
        lambda m, x: m.both(x) + m.both[1](x), both=T.Sequential(T.Tanh(), T.Linear(4, 4))
    ),
    "true-backward": lambda: Around(lambda _, x: Square.apply(x, lambda grad: grad)),
    "weight-norm": lambda: Around(
        lambda m, x: m.layer(x), layer=T.utils.parametrizations.weight_norm(T.Linear(4, 3))
    ),
    "transformer": lambda: Around(
        attending, encoder=encoder(), attention=T.MultiheadAttention(4, 2, batch_first=True)
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_values_and_gradients_are_kept(name):
    theirs = KEPT[name]().eval()
    ours = ex.from_torch(theirs, torch.randn(4, 4))
    x = torch.randn(7, 4)
    (expected := theirs(x)).sin().sum().backward()
    close(run(ours, x.numpy()), expected)
    grads = jax.jit(ex.grad(lambda model: jnp.sin(model(x.numpy())).sum()))(ours)
    for path, weight in theirs.named_parameters():
        close(grads[path], 0 * weight if weight.grad is None else weight.grad)


def counting(self, x):
    self.step += 1
    return x * min(self.step / 1000, 1)


def remembering(self, x):
    self.last = x + self.last
    return self.last


def starting(self, x):
    if not self.done:
        self.done = self.mean.copy_(x.detach().mean(0)) is not None
    return x - self.mean


def hooked(self, x):
    if x.requires_grad:
        x.register_hook(lambda grad: -grad)
    return x


def written(self, x):
    self.weight.data.mul_(0.5)
    return x * self.weight


@pytest.mark.parametrize(
    ("fn", "parts", "message"),
    [
        (
            lambda _, x: x if x.sum() > 0 else -x,
            {},
            r"inner \(Part\), control flow .* torch\.where",
        ),
        (lambda _, x: x[x > 0], {}, r"aten\.index.*depends on values.*in inner"),
        (lambda _, x: x * np.random.rand(), {}, r"inner \(Part\) draws random numbers from NumPy"),
        (lambda _, x: x * (random.random() < 2), {}, "draws random numbers"),
        (
            lambda m, x: x * m.rng.random(),
            {"rng": np.random.default_rng()},
            r"inner \(Part\) draws",
        ),
        (remembering, {"last": 0}, r"inner \(Part\) keeps state"),
        (counting, {"step": 0}, r"changes inner\.step"),
        (written, {"weight": T.Parameter(torch.ones(4))}, "changes a parameter"),
        (lambda _, x: Square.apply(x, torch.neg), {}, "backward pass of Square in inner"),
        (lambda _, x: Square.apply(x, lambda g: g.clamp(-99, 99)), {}, "backward pass of Square"),
        (starting, {"done": False, "mean": torch.zeros(4)}, r"inner \(Part\) keeps state"),
        (hooked, {}, "gradient hook in inner"),
        (lambda _, x: x + torch.compiler.is_exporting(), {}, r"goes wrong in inner \(Part\)"),
        (lambda _, x: x * (str(x.shape[0]) == "4"), {}, r"goes wrong in inner \(Part\)"),
        (lambda _, x: (x, object()), {}, "returns a object"),
        (lambda _, x: x[:, 9], {}, "fails on the example in PyTorch"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_a_graph_would_get_wrong_is_refused(fn, parts, message):
    with pytest.raises(ex.ConfigError, match=message):
        ex.from_torch(Around(fn, **parts), torch.randn(3, 4))


def test_only_the_mode_that_cannot_be_converted_is_refused():
    theirs = Around(lambda m, x: x * np.random.rand() if m.training else x).eval()
    ours = ex.from_torch(theirs, x := torch.randn(3, 4))
    close(ours(x), theirs(x))
    with pytest.raises(ex.ConfigError, match=r"no training mode\. inner \(Part\) draws random"):
        ex.apply(ours.train(), x.numpy(), rng=KEY)


def test_a_modules_own_train_method_is_followed():
    class Steady(Around):
        def train(self, mode=True):
            super().train(mode)
            self.inner.norm.eval()
            return self

    theirs = Steady(lambda m, x: m.norm(x), norm=T.BatchNorm1d(4)).eval()
    ours = ex.from_torch(theirs, x := torch.randn(3, 4))
    close(ex.apply(ours.train(), x.numpy())[0], theirs.train()(x))


def test_missing_operators_are_listed_at_once_and_a_user_can_add_them(monkeypatch):
    @torch.library.custom_op("tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda _, grad: 2 * grad)
    monkeypatch.delitem(RULES, "aten.sinh")
    theirs = Around(lambda m, x: m.last(double(x)), last=Part(lambda _, x: x.sinh()))
    lines = r"tests\.double\.default, in inner\n  aten\.sinh\.default, in inner\.last\n"
    with pytest.raises(ex.ConfigError, match=lines):
        ex.from_torch(theirs, x := torch.randn(3, 4))
    monkeypatch.setitem(RULES, "tests.double", None)  # So that it is taken out afterwards.
    ex.torch_rule("tests.double")(lambda x: 2 * x)
    ex.torch_rule("aten.sinh")(jnp.cosh)
    with pytest.raises(ex.ConfigError, match=r"goes wrong in inner\.last"):
        ex.from_torch(theirs, x)
    ex.torch_rule("aten.sinh")(jnp.sinh)
    close(ex.from_torch(theirs, x)(x), theirs(x))


def averaging(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    self.count = self.count + 1
    return x - self.mean


def one_norm_twice():
    norm = T.BatchNorm1d(4, momentum=None)
    return Around(lambda m, x: m.b(m.a(x)), a=T.Sequential(T.Tanh(), norm), b=T.Sequential(norm))


STATEFUL = {
    "assigned": lambda: Around(averaging, mean=torch.zeros(4), count=torch.tensor(0)),
    "shared-norm": one_norm_twice,
    "spectral-norm": lambda: Around(
        lambda m, x: m.layer(x), layer=T.utils.parametrizations.spectral_norm(T.Linear(4, 3))
    ),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_buffers_move_as_in_pytorch(name):
    theirs = STATEFUL[name]()
    ours, call = ex.from_torch(theirs, torch.randn(3, 4)), jax.jit(ex.apply)
    for x in torch.randn(3, 5, 4):
        output, ours = call(ours, x.numpy())
        close(output, theirs(x))
    for path, value in theirs.state_dict().items():
        close(ex.to_record(ours)[path], value)


def test_an_edit_that_the_graph_would_ignore_is_refused():
    layer, x = T.Linear(4, 4), np.ones((3, 4), "f4")
    theirs = Around(lambda m, x: m.act(m.b(x)), a=layer, b=layer, act=Part(lambda _, x: x.sin()))
    ours = ex.from_torch(theirs, x)
    with pytest.raises(ex.ConfigError, match=r"inner\.act was replaced, but its code is part"):
        ex.replace(ours, {"inner.act": nn.Tanh()})(x)
    with pytest.raises(ex.ConfigError, match=r"inner\.b was changed, .* name for inner\.a"):
        nn.add_lora(ours, "inner.b").init(KEY)(x)
    for adapted in (nn.add_lora(ours, "inner.a"), nn.add_lora(ours)):
        close(adapted.init(KEY)(x), theirs(torch.tensor(x)))


def test_an_attribute_that_is_a_view_of_a_weight_is_refused():
    theirs = Around(lambda m, x: x @ m.turned)
    theirs.inner.turned = theirs.fc.weight.t()
    with pytest.raises(ex.ConfigError, match=r"inner\.turned, an attribute computed from a param"):
        ex.from_torch(theirs, torch.randn(3, 4))


def test_a_bfloat16_module_draws_from_a_distribution():
    theirs = Around(lambda _, x: torch.distributions.Normal(0 * x + 3, 0.5).rsample()).bfloat16()
    ours = ex.from_torch(theirs, jnp.ones((2, 4), jnp.bfloat16))
    samples = ex.apply(ours, torch.ones(500, 4, dtype=torch.bfloat16), rng=KEY)[0]
    assert samples.dtype == jnp.bfloat16
    np.testing.assert_allclose([samples.mean(dtype="f4"), samples.std(dtype="f4")], [3, 0.5], 0.05)


@pytest.mark.parametrize("rows", [1, 2])
def test_bert_with_a_mask_takes_any_batch_whatever_the_example_has(rows):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    module, ids = transformers.BertModel(config).eval(), torch.randint(20, (3, 7))
    mask = (torch.arange(7) < torch.tensor([[5], [7], [2]])).long()
    model = ex.from_torch(module, ids[:rows, :6], torch.ones(rows, 6, dtype=torch.long))
    for count in (1, 3):
        found = run(model, ids[:count].numpy(), mask[:count].numpy())
        close(found.last_hidden_state, module(ids[:count], mask[:count]).last_hidden_state)
