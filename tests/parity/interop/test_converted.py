"""A converted model is an ordinary embrax model."""

import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import torch
from safetensors.torch import load_file
from torch import nn as T

import embrax as ex
from embrax import nn
from embrax.interop.runtime.table import RULES
from tests.parity.interop.architectures import ARCHITECTURES
from tests.parity.interop.support import KEY, Around, close, run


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
        state = ex.TrainState.create(tagger[0].eval(), optax.sgd(0.1), KEY, training=False)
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
