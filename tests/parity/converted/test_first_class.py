"""A converted model does what a hand-written one does, and refuses what it cannot."""

import json
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

import embrax as ex
from benchmarks.census.tiny import tiny_module
from embrax import nn
from tests.support import KEY

IDS = np.random.default_rng(0).integers(3, 90, (4, 10))
call = jax.jit(lambda model, *inputs: model(*inputs))


def load(folder, **options):
    return ex.models.from_pretrained(folder, progress=False, **options)


def close(ours, theirs, tolerance=1e-4):
    theirs = theirs.detach().float().numpy() if torch.is_tensor(theirs) else theirs
    np.testing.assert_allclose(np.asarray(ours, np.float32), theirs, rtol=0, atol=tolerance)


def assert_greedy(model, tokens, count):
    expected = call(model, tokens)[:, -count - 1 : -1].argmax(-1)
    np.testing.assert_array_equal(tokens[:, -count:], expected)


def test_packed_documents_have_the_loss_that_transformers_gives_each(olmo, saved):
    texts = [IDS[0], IDS[1, :4], IDS[2, :5]]
    theirs = [saved("olmo2")[0](x := torch.tensor(y)[None], labels=x).loss for y in texts]
    expected = sum(loss * (len(text) - 1) for loss, text in zip(theirs, texts, strict=True))
    total = jax.jit(lambda model, rows: model.loss(**rows, reduction="sum"))
    close(total(olmo, ex.pack(texts, 12)), expected, 1e-3)


def test_a_sharded_lora_run_with_remat_is_read_by_transformers_and_peft(saved, tmp_path):
    (_, folder), strategy = saved("olmo2", attention_dropout=0.1), ex.Sharded()
    model = load(folder, strategy=strategy, remat=True)
    assert model.model.layers.remat
    assert not model.lm_head.weight.is_fully_replicated
    model = nn.add_lora(model, "*.q_proj", "*.v_proj").init(KEY).train()
    state = ex.TrainState.create(model, optax.adam(0.02), KEY)
    result = ex.fit(state, lambda m, x: m.loss(x), [IDS], 4, strategy=strategy, progress=False)
    assert result.history["loss"][-1] < result.history["loss"][0]
    tuned = result.state.model.eval()
    tuned.save_pretrained(tmp_path / "merged")
    ex.models.save_adapter(tuned, tmp_path / "adapter")
    read = transformers.AutoModelForCausalLM.from_pretrained
    for theirs in (
        read(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(read(folder), tmp_path / "adapter"),
    ):
        close(call(tuned, IDS), theirs(torch.tensor(IDS)).logits)
    assert_greedy(tuned, tuned.generate(IDS, 3, stop_at_eos=False), 3)


class Reversing(ex.Module):
    """A block of the user's, which lets each token see the one before."""

    inner: ex.Module

    def __call__(self, x, *args, **kwargs):
        return self.inner(x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1], *args, **kwargs)


def test_blocks_are_captured_dropped_and_replaced(olmo, saved):
    module = saved("olmo2")[0]
    states = module(torch.tensor(IDS), output_hidden_states=True).hidden_states
    _, outputs = jax.jit(lambda m: ex.capture(m, "model.layers.1")(IDS))(olmo)
    close(outputs["model.layers.1"], states[2])
    shorter = ex.replace(olmo, {"model.layers": olmo.model.layers[:2]})
    close(call(shorter, IDS), module.lm_head(module.model.norm(states[2])))
    edited = ex.replace(olmo, {"model.layers.1": Reversing(olmo.model.layers[1])})
    assert "each token alone" in edited.why_uncached
    assert_greedy(edited, edited.generate(IDS, 4, stop_at_eos=False), 4)
    with pytest.raises(ex.ConfigError, match="could not rebuild"):
        shorter.save_pretrained("unused")


def test_a_graph_that_mixes_tokens_outside_attention_gets_no_cache(saved, monkeypatch):
    forward = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x + 1e-3 * x.cumsum(1)))
    model = load(saved("olmo2")[1])
    assert "cumsum" in model.why_uncached
    assert_greedy(model, model.generate(IDS, 4, stop_at_eos=False), 4)
    with pytest.raises(ex.ConfigError, match="no segment_ids"):
        model(IDS, segment_ids=IDS * 0)


def test_a_block_that_reads_its_index_repeats_no_other(saved, monkeypatch):
    cls = transformers.models.olmo2.modeling_olmo2.Olmo2DecoderLayer
    forward = cls.forward
    scaled = lambda self, *x, **y: forward(self, *x, **y) * (1 + self.self_attn.layer_idx)  # noqa: E731
    monkeypatch.setattr(cls, "forward", scaled)
    module, folder = saved("olmo2")
    lazy = ex.models.from_config(folder)
    close(call(ex.load(lazy, folder).eval(), IDS), module(torch.tensor(IDS)).logits)


def test_it_generates_from_a_pickle_without_torch(olmo, tmp_path):
    model = nn.quantize(olmo)
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    script = f"""
import pickle, sys
sys.modules["torch"] = sys.modules["transformers"] = None
model = pickle.loads(open("model", "rb").read())
model.save_pretrained("saved")
print(model.generate({IDS.tolist()}, 3, stop_at_eos=False).tolist())"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    assert_greedy(model, np.array(json.loads(done.stdout)), 3)


def test_half_precision_and_a_capped_head_give_transformers_log_probabilities(saved):
    module, folder = saved("gemma2", depth=2, final_logit_softcapping=0.5)
    model = load(folder, dtype=jnp.bfloat16)
    assert {x.dtype for x in ex.params(model).values()} == {jnp.dtype("bfloat16")}
    ids = torch.tensor(IDS)
    expected = module(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    close(jax.jit(lambda m: m.log_probs(IDS))(model), expected, 0.06)


@pytest.mark.parametrize("head", ["causal_lm", "sequence"])
def test_positions_that_adapt_to_the_length_hold_up_to_their_first_context(head, tmp_path):
    factors = {"short_factor": [1.0, 1.2, 1.4, 1.6], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 16}
    module = tiny_module("phi3", head, depth=1, **settings)
    module.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert head != "causal_lm" or not model.why_uncached
    close(call(model, IDS), module(torch.tensor(IDS)).logits)
    with pytest.raises(ex.ShapeError, match="16"):
        model(np.tile(IDS, 2))


def test_a_new_classifier_is_lazy_and_is_saved(saved, tmp_path):
    model = load(saved("distilbert", "masked_lm", depth=1)[1], num_labels=3)
    assert not ex.is_initialized(model)
    model = model.init(KEY)
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    found = jax.jit(lambda m: m(input_ids=IDS, token_type_ids=IDS * 0))(model)
    close(found, theirs(torch.tensor(IDS)).logits)


def test_an_encoder_decoder_has_transformers_loss_and_beams(saved):
    module, folder = saved("bart", "seq2seq", depth=1)
    model, labels = load(folder), np.where(np.arange(6) < 4, IDS[:, :6], -100)
    expected = module(torch.tensor(IDS), labels=torch.tensor(labels)).loss
    close(jax.jit(lambda m: m.loss(IDS, labels=labels))(model), expected)
    settings = {"num_beams": 2, "max_new_tokens": 5, "min_length": 6, "forced_bos_token_id": 7}
    expected = module.generate(torch.tensor(IDS), **settings)
    np.testing.assert_array_equal(model.generate(IDS, **settings), expected)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "new", "auto_map": {"AutoModel": "a.B"}}, {}, "never runs the remote code"),
        ({"model_type": "new"}, {}, "has no such type"),
        ({"num_hidden_layers": 10**9}, {}, "1,000,000,000 blocks"),
        ({}, {"hiden_size": 3}, "no setting 'hiden_size'.*hidden_size"),
        ({}, {"head": "image"}, "no olmo2 with head='image'"),
        ({"hidden_size": "wide"}, {}, "cannot build"),
    ],
)
def test_a_config_is_refused_before_its_weights_are_needed(
    saved, tmp_path, config, options, message
):
    content = json.loads((saved("olmo2")[1] / "config.json").read_text()) | config
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(ex.ConfigError, match=message):
        load(tmp_path, **options)


def test_a_shape_that_depends_on_data_is_refused_without_a_printed_graph(saved, monkeypatch, capfd):
    folder = saved("olmo2")[1]
    capfd.readouterr()
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: x if x.sum() > 0 else -x)
    with pytest.raises(ex.ConfigError, match=r"layers\.0\.mlp .* depends on the values"):
        load(folder)
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_is_named(saved, monkeypatch):
    folder = saved("olmo2")[1]
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ex.ConfigError, match=r"pip install 'embrax\[transformers\]'"):
        load(folder)


def test_weights_of_a_deeper_model_are_refused(saved):
    with pytest.raises(ex.RecordError, match=r"unexpected .*layers\.2"):
        load(saved("olmo2")[1], num_hidden_layers=2)
