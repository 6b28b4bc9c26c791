"""Caches, documents and generation, against the same model on whole, separate texts."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from embrax.models import Bert, Llama, ViT, from_config, from_pretrained, generate
from tests.models.tiny import IDS, LLAMA, SIZES, built, close, run
from tests.support import KEY

BOTH = pytest.mark.parametrize("name", ["llama", "gpt2"])


@BOTH
def test_a_cache_gives_the_logits_of_the_whole_text(name):
    model, mask = built(name), np.arange(12) >= np.array([[0], [2], [9], [0]])
    cache, pieces = model.empty_cache(4, 13), []
    for at in (slice(0, 7), slice(7, 8), slice(8, 12)):
        logits, cache = run(model, IDS[:, at], mask[:, at], cache=cache)
        pieces.append(logits)
    close(np.concatenate(pieces, 1)[mask], np.asarray(run(model, IDS, mask))[mask])
    with pytest.raises(ex.ShapeError, match="13 slots have no room for 4 more"):
        model(IDS[:, :4], cache=cache)
    assert np.isnan(run(model, IDS[:, :4], mask[:, 8:], cache=cache)[0]).all()


@BOTH
def test_packed_documents_are_as_if_alone(name):
    model, segments = built(name), np.tile(np.repeat([7, 3, 7], 4), (4, 1))
    close(run(model, IDS, segment_ids=segments), run(model, IDS.reshape(12, 4)).reshape(4, 12, -1))
    loss = jax.jit(type(model).loss)
    close(loss(model, IDS, segment_ids=segments), loss(model, IDS.reshape(12, 4)))


class Counting(ex.Module):
    """The next token is the sum of those before it. Its cache is no `KVCache`."""

    traces: object = ex.skip()

    def empty_cache(self, batch_size, slots):
        self.traces()
        return jnp.zeros((batch_size, 1), jnp.int32)

    def __call__(self, input_ids, attention_mask, cache):
        sums = cache + (input_ids * attention_mask).cumsum(1)
        return jax.nn.one_hot(sums % 11, 11), sums[:, -1:]


def test_any_model_generates_and_many_lengths_share_a_few_programs():
    traces = []
    model = Counting(lambda: traces.append(None))
    for length in range(1, 200, 3):
        tokens = [1 + index % 7 for index in range(length)]
        new = generate(model, [*tokens, 5], 3, attention_mask=[1] * length + [0]).tolist()
        assert new[-3:] == [sum(tokens) * 2**step % 11 for step in range(3)]
    assert len(traces) == 4


def test_the_loop_ends_once_every_row_has_stopped():
    calls = []

    class Noted(Counting):
        def __call__(self, input_ids, attention_mask, cache):
            jax.debug.callback(lambda: calls.append(None))
            return super().__call__(input_ids, attention_mask, cache)

    tokens = generate(Noted(int), [[1], [3]], 6, eos_token_id=[4, 6], pad_token_id=0)
    assert tokens.tolist() == [[1, 1, 2, 4, 0, 0, 0], [3, 3, 6, 0, 0, 0, 0]]
    assert len(calls) == 3


def test_generation_under_jit_and_on_shards_gives_the_same_tokens():
    model = built("llama")
    expected = model.generate(IDS, 5)
    assert (np.asarray(run(model, expected)).argmax(-1)[:, 11:-1] == expected[:, 12:]).all()
    np.testing.assert_array_equal(jax.jit(lambda m, x: m.generate(x, 5))(model, IDS), expected)
    np.testing.assert_array_equal(ex.Sharded(tensor=2).place(model).generate(IDS, 5), expected)


def test_a_generation_config_is_honoured_or_refused():
    def configured(**config):
        return ex.replace(built("llama"), {"generation_config": config})

    with pytest.raises(ex.ConfigError, match="typical_p"):
        configured(typical_p=0.5).generate(IDS)
    assert configured(max_length=15).generate(IDS).shape == (4, 15)
    with pytest.raises(ex.ShapeError, match="exceed the model's 300 positions"):
        built("llama").generate(IDS, 289)
    with pytest.raises(ex.ConfigError, match="empty_cache"):
        generate(nn.ReLU(), IDS)


FAMILIES = {
    "llama": (lambda: Llama(**LLAMA, tie_word_embeddings=True), IDS, "o_proj"),
    "bert": (lambda: Bert(**SIZES, vocab_size=24, head="masked_lm"), IDS, "output.dense"),
    "vit": (
        lambda: ViT(**SIZES, image_size=4, patch_size=2, head="image"),
        IDS[:, :12].reshape(4, 3, 2, 2).repeat(2, 2).repeat(2, 3) / 24,
        "output.dense",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_folder_loads_into_shards_and_trains_as_on_one_device(name, tmp_path):
    build, x, split = FAMILIES[name]
    model, strategy = build().init(KEY).eval(), ex.Sharded(tensor=2)
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    loaded = from_pretrained(tmp_path, strategy=strategy)
    weights = [value for path, value in ex.params(loaded).items() if f"{split}.weight" in path]
    assert {value.sharding.spec[1] for value in weights} == {"tensor"}

    def trained(model, strategy):
        step = ex.make_train_step(lambda m, x: jnp.sin(m(x)).mean(), strategy)
        state = ex.TrainState.create(model, optax.sgd(1), KEY, training=False)
        return ex.params(step(state, x)[0].model)

    ours = trained(loaded, strategy)
    for path, value in trained(model, None).items():
        np.testing.assert_allclose(ours[path], value, atol=1e-4)


def test_saving_replaces_older_shards_and_a_missing_one_is_named(tmp_path):
    built("gpt2").save_pretrained(tmp_path)
    built("llama").save_pretrained(tmp_path, max_shard_size=4000)
    close(run(from_pretrained(tmp_path), IDS), run(built("llama"), IDS))
    (shard := sorted(tmp_path.glob("model-*"))[1]).unlink()
    with pytest.raises(ex.RecordError, match=f"missing: '{shard.name}'"):
        from_pretrained(tmp_path)


def test_an_edit_that_a_config_cannot_hold_is_not_written(tmp_path):
    edited = ex.replace(built("llama"), {"model.layers.1.self_attn.window": 2})
    with pytest.raises(ex.ConfigError, match=r"could not rebuild .* model\.layers\.1\.self_attn"):
        edited.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("new", {}, r"only bert, gpt2, llama, .*\[transformers\]|has no such type"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ("llama", {"rope_parameters": {"mrope_section": [1]}}, "mrope_section"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act"),
        ("llama", {"hidden_size": "16"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"architectures": ["LlamaForQuestionAnswering"]}, "architectures"),
        ("mistral", {"num_key_value_heads": 2, "layer_types": ["linear_attention"]}, "layer_types"),
        ("qwen2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("vit", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(kind, change, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": kind} | change))
    with pytest.raises(ex.ConfigError, match=rf"config\.json.*{message}"):
        from_config(tmp_path)


def test_bert_leaves_a_decoder_to_the_conversion(tmp_path):
    content = SIZES | {"model_type": "roberta", "is_decoder": True}
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(ex.ConfigError, match=r"config\.json.*is_decoder"):
        ex.models.Bert.from_pretrained(tmp_path)
