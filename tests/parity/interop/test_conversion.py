"""What a conversion keeps, what it refuses, and that its result is an ordinary model."""

import copy
import pickle
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from safetensors.torch import load_file
from torch import nn as T

import embrax as ex
from embrax import nn
from embrax.interop.table import RULES
from tests.parity.interop.architectures import ARCHITECTURES

KEY = jax.random.key(0)
run = jax.jit(lambda model, *inputs, **named: model(*inputs, **named))


class Around(T.Module):
    """A layer, and then `fn(self, output)` as the submodule `inner`."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fc, self.inner = T.Linear(4, 4), Part(fn, **parts)

    def forward(self, x):
        return self.inner(self.fc(x))


class Part(T.Module):
    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, x):
        return self.fn(self, x)


def close(ours, theirs):
    np.testing.assert_allclose(ours, torch.as_tensor(theirs).detach(), rtol=1e-4, atol=1e-5)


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


class Tagger(T.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = T.Embedding(9, 4), T.LSTM(4, 3, 2, bidirectional=True, dropout=0.2)
        self.norm, self.head = T.BatchNorm1d(6), T.Sequential(T.Linear(6, 4), T.Dropout(0.5))
        self.out = T.Linear(4, 9, bias=False)
        self.out.weight = self.words.weight
        self.norm.bias.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("table", torch.randn(9), persistent=False)

    def forward(self, ids, scale=1.0):
        x = self.lstm(self.words(ids).transpose(0, 1))[0].mean(0)
        if self.training:
            self.calls += 1
        x = T.functional.dropout(self.head(self.norm(x)), 0.1, self.training)
        return {"logits": scale * self.out(x) + self.table, "pooled": [x, None]}


@pytest.fixture(scope="module")
def tagger():
    theirs, example = Tagger(), torch.randint(9, (1, 5))
    before = copy.deepcopy(theirs.state_dict()), torch.get_rng_state(), np.random.get_state()[1]
    ours = ex.from_torch(theirs, example)
    torch.testing.assert_close(theirs.state_dict(), before[0], rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before[1])
    assert (np.random.get_state()[1] == before[2]).all()
    assert all(x.training and "forward" not in vars(x) for x in theirs.modules())
    return ours, theirs


IDS = np.random.default_rng(0).integers(0, 9, (8, 7))


def loss_fn(model, ids):
    return nn.functional.cross_entropy(model(ids)["logits"], ids[:, 0])


@pytest.mark.parametrize("shape", [(1, 1), (8, 7)])
def test_a_recurrent_model_takes_any_batch_and_length(tagger, shape):
    ours, theirs = tagger
    ids = IDS[: shape[0], : shape[1]]
    output = ours.eval()(ids=ids)
    close(output["logits"], copy.deepcopy(theirs).eval()(torch.tensor(ids))["logits"])
    assert output["pooled"][1] is None


def test_it_has_torchs_keys_ties_flags_and_embrax_layers(tagger, tmp_path):
    ours, theirs = tagger
    assert ours.training
    assert list(ex.trainable(ours)) == [k for k, x in theirs.named_parameters() if x.requires_grad]
    assert (type(ours.lstm), type(ours.head[0])) == (nn.LSTM, nn.Linear)
    ex.save(ours, tmp_path / "file")
    fresh = Tagger()
    fresh.load_state_dict(load_file(tmp_path / "file"))
    torch.testing.assert_close(fresh.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert np.any(jax.jit(jax.grad(loss_fn))(ours.eval(), IDS).words.weight)


def test_training_mode_draws_keys_and_updates_buffers(tagger):
    ours = ex.replace(tagger[0], {"lstm.dropout": 0.0})
    theirs = copy.deepcopy(tagger[1])
    theirs.lstm.dropout = 0.0
    theirs(torch.tensor(IDS))
    call = jax.jit(lambda model, key: ex.apply(model, IDS, rng=key))
    (first, after), (second, _) = (call(ours, jax.random.key(seed)) for seed in (0, 1))
    assert not np.allclose(first["logits"], second["logits"])
    assert 0.4 < np.mean(first["pooled"][0] == 0) < 0.75
    for path, value in theirs.state_dict().items():
        close(ex.to_record(after)[path], value)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": ex.Synchronous(engine="pmap")},
        {"strategy": ex.Sharded()},
        {"autocast": "bfloat16"},
    ],
    ids=["pmap", "sharded", "autocast"],
)
def test_it_trains_as_on_one_device(tagger, options):
    def trained(**options):
        state = ex.TrainState.create(tagger[0].eval(), optax.sgd(0.1), KEY)
        return ex.params(ex.make_train_step(loss_fn, **options)(state, IDS)[0].model)

    ours = trained(**options)
    for path, value in trained().items():
        np.testing.assert_allclose(ours[path], value, atol=3e-3 if "autocast" in options else 1e-6)


def test_it_takes_adapters_captures_and_new_layers(tagger):
    ours = tagger[0].eval()
    adapted = nn.add_lora(nn.quantize(ours, "head"), "head.0", "out").init(KEY)
    np.testing.assert_allclose(run(adapted, IDS)["logits"], run(ours, IDS)["logits"], atol=0.03)
    assert np.any(jax.jit(ex.grad(loss_fn))(adapted, IDS)["head.0.lora_B"])
    output, inner = jax.jit(ex.capture(ours, "head"))(IDS)
    np.testing.assert_array_equal(inner["head"], output["pooled"][0])
    new = ex.replace(ours, {"head": nn.Sequential(lambda x: 0 * x[:, :4])})
    close(run(new, IDS)["logits"][0], tagger[1].table)


def test_a_pickle_trains_where_torch_cannot_be_imported(tagger, tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(tagger[0]))
    script = f"""
import pickle, sys
sys.modules["torch"] = None
import jax, numpy as np, optax, embrax as ex
ids = np.array({IDS.tolist()})
loss = lambda m, ids: ex.nn.functional.cross_entropy(m(ids)["logits"], ids[:, 0])
model = pickle.load(open(sys.argv[1], "rb"))
state = ex.TrainState.create(model, optax.adam(0.05), jax.random.key(0))
step = ex.make_train_step(loss)
for _ in range(60):
    state, _ = step(state, ids)
before, after = (jax.jit(loss)(x.eval(), ids) for x in (model, state.model))
assert after < 0.5 * before, (before, after)
try:
    ex.from_torch(None)
except ex.ConfigError as error:
    print(error)
"""
    command = [sys.executable, "-c", script, tmp_path / "model"]
    assert "embrax[torch]" in subprocess.run(command, check=True, stdout=-1, text=True).stdout


def test_a_module_that_is_one_layer_becomes_that_layer():
    theirs, x = (
        T.Sequential(T.Conv1d(2, 3, 2), T.BatchNorm1d(3), T.ReLU()).eval(),
        torch.randn(1, 2, 5),
    )
    ours = ex.from_torch(theirs, x)
    assert type(ours) is nn.Sequential
    close(run(ours, x.numpy()), theirs(x))


def test_a_dense_causal_mask_reaches_attention_as_causal_and_padding(monkeypatch):
    build, inputs = ARCHITECTURES["llama"]
    ours, seen = ex.from_torch(build().eval(), **inputs(2, 6)), []
    rule = RULES["aten.scaled_dot_product_attention"]

    def noting(*args, **named):
        seen.append((args[3].shape, args[5]))
        return rule.function(*args, **named)

    monkeypatch.setitem(RULES, "aten.scaled_dot_product_attention", rule._replace(function=noting))
    output = jax.eval_shape(lambda b: ours(**b), {k: x.numpy() for k, x in inputs(3, 9).items()})
    assert seen == [((3, 1, 1, 9), True)]
    assert (output.logits, output.attentions) == (output[1], None)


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


def test_a_call_that_the_graph_does_not_cover_says_what_to_change(tagger):
    theirs = Around(lambda _, x: x * 2 if len(x[:, 0].shape) and x.shape[0] > 4 else x)
    ours = ex.from_torch(theirs, torch.randn(3, 4))
    with pytest.raises(ex.ShapeError, match=r"x\.shape\[0\] <= 4, but x\.shape\[0\] is 5\. Pad"):
        ours(np.ones((5, 4), "f4"))
    ours = tagger[0].eval()
    with pytest.raises(ex.ConfigError, match=r"scale=1\.0, which is fixed in its graph, but got 2"):
        ours(IDS, scale=2)
    with pytest.raises(ex.ConfigError, match="but got None"):
        ours(IDS, None)
    with pytest.raises(ex.ShapeError, match="ids must be integer with 2 axes"):
        ours(IDS[0])
    with pytest.raises(ex.ConfigError, match="lacks ids"):
        ours()
    with pytest.raises(ex.ConfigError, match=r"uses head, which the model no longer has"):
        ex.replace(ours, {"head": None})(IDS)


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
