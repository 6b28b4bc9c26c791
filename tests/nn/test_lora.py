import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((3, 4), np.float32)
run = jax.jit(lambda model, *inputs: model(*inputs))


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2))


def trained(model):
    rng = np.random.default_rng(1)
    new = {path: rng.standard_normal(x.shape) for path, x in ex.trainable(model).items()}
    return ex.replace(model, new)


def test_new_adapters_change_nothing_and_are_all_that_trains():
    base = mlp().init(KEY).eval()
    model = nn.add_lora(base, "0", "3", rank=2, dropout=0.5).init(KEY)
    np.testing.assert_array_equal(run(model, X), run(base, X))

    def loss(model):
        output, updated = ex.apply(model.train(), X, rng=KEY)
        return output.sum(), updated

    (_, updated), grads = jax.jit(ex.value_and_grad(loss, has_aux=True))(model)
    assert sorted(grads) == ["0.lora_A", "0.lora_B", "3.lora_A", "3.lora_B"]
    assert np.abs(grads["0.lora_B"]).min() > 0
    np.testing.assert_array_equal(updated[1].running_mean, 0)


def test_merging_gives_plain_layers_with_the_same_outputs():
    base = mlp().init(KEY).eval()
    model = trained(nn.add_lora(base, rank=2, alpha=5).init(KEY))
    merged = nn.merge_lora(model)
    update = 2.5 * np.asarray(model[0].lora_B) @ np.asarray(model[0].lora_A)
    np.testing.assert_allclose(merged[0].weight, np.asarray(base[0].weight) + update, atol=1e-5)
    np.testing.assert_allclose(run(merged, X), run(model, X), rtol=1e-4)
    assert jax.tree.structure(ex.unfreeze(merged)) == jax.tree.structure(base)


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_a_small_adapter_on_half_precision_is_merged_in_float32(half):
    base = ex.replace(nn.Linear(2, 1, bias=False), {"weight": jnp.array([[1, -1]], half)})
    arrays = {"lora_A": jnp.full((1, 2), 1e-4), "lora_B": jnp.ones((1, 1))}
    layer = ex.replace(nn.LoRA(base, 1), arrays)
    np.testing.assert_allclose(nn.merge_lora(layer).weight, [[1.0001, -0.9999]], atol=1e-7)
    assert nn.merge_lora(layer, dtype=half).weight.dtype == half


def test_a_merged_half_precision_model_generates_as_it_does_in_float32():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    base = ex.models.Llama(vocab_size=11, num_hidden_layers=1, initializer_range=0.5, **sizes)
    base = ex.cast(base, jnp.bfloat16).init(KEY).eval()
    model = trained(nn.add_lora(base, "*.v_proj", rank=1).init(KEY))
    merged, prompt = nn.merge_lora(model), np.array([[3, 1, 4]])
    assert {x.dtype.name for x in ex.params(merged).values()} == {"float32"}
    tokens = merged.generate(prompt, 4)
    likeliest = run(ex.cast(model, jnp.float32), tokens).argmax(-1)
    np.testing.assert_array_equal(tokens[:, 3:], likeliest[:, 2:-1])


def test_dropout_reaches_the_adapter_alone():
    base = nn.Linear(4, 2).init(KEY)
    model = trained(nn.LoRA(base, 2, dropout=1.0).init(KEY))
    output = jax.jit(lambda model: ex.apply(model, X, rng=KEY)[0])(model)
    np.testing.assert_allclose(output, run(base, X), atol=1e-6)
    assert not np.allclose(run(model.eval(), X), output)


@pytest.mark.parametrize("pattern", ["0", "1"])
def test_ties_survive_adapters_and_only_the_merged_weight_leaves(pattern):
    base = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    base = ex.tie(ex.tie(base, "1", to="0"), "2", to="0").init(KEY)
    model = trained(nn.add_lora(base, pattern, rank=1).init(KEY))
    assert ex.num_params(model) == 20 + 8
    assert list(ex.trainable(model)) == [f"{pattern}.lora_A", f"{pattern}.lora_B"]
    merged = nn.merge_lora(model)
    assert ex.num_params(merged) == 20 + 16
    assert not ex.trainable(merged)
    np.testing.assert_array_equal(merged[2].weight, base[0].weight)
    np.testing.assert_allclose(run(merged, X), run(model, X), atol=1e-5)


def test_attention_uses_the_adapter_on_its_output_projection():
    base = nn.MultiheadAttention(4, 2).init(KEY)
    model = trained(nn.add_lora(base, "out_proj", rank=2).init(KEY))
    plain, adapted, merged = (run(m, X, X, X)[0] for m in (base, model, nn.merge_lora(model)))
    assert not np.allclose(adapted, plain, atol=1e-2)
    np.testing.assert_allclose(adapted, merged, atol=1e-5)


def test_a_lazy_model_takes_adapters_and_loads_them(tmp_path):
    lazy = nn.add_lora(ex.cast(mlp(), jnp.bfloat16), "0", rank=2)
    assert repr(lazy[0].lora_A) == "lazy float32[2,4]"
    base = mlp().init(KEY).eval()
    model = trained(nn.add_lora(base, "0", rank=2).init(KEY))
    ex.save(model, tmp_path / "file")
    loaded = ex.load(nn.add_lora(mlp().eval(), "0", rank=2), tmp_path / "file")
    np.testing.assert_array_equal(run(loaded, X), run(model, X))


@pytest.mark.parametrize(
    ("part", "prefix"),
    [
        (lambda model: model, None),
        (lambda model: jax.device_get(ex.to_record(model)), None),
        (lambda model: {"net": pickle.loads(pickle.dumps(ex.to_record(model)))}, "net"),
    ],
    ids=["model", "record on the host", "nested record"],
)
def test_a_file_knows_its_own_alpha_and_refuses_another(part, prefix, tmp_path):
    model = trained(nn.add_lora(mlp().init(KEY), "0", rank=1, alpha=4).init(KEY)).eval()
    other = ex.replace(model, {"0.alpha": 9.0})
    saved = part(model)
    ex.num_params(other)  # It shares the arrays.
    ex.save(saved, tmp_path / "file")
    message = r"0 has {'alpha': 9\.0} in the model, {'alpha': 4\.0} in the record"
    with pytest.raises(ex.RecordError, match=message):
        ex.load(other, tmp_path / "file", prefix=prefix, strict=False)
    with pytest.raises(ex.RecordError, match=message):
        ex.load_record(other, ex.to_record(model) if saved is model else saved, prefix=prefix)
    same = nn.add_lora(mlp().eval(), "0", rank=1, alpha=4)
    loaded = ex.load(same, tmp_path / "file", prefix=prefix)
    np.testing.assert_array_equal(run(loaded, X), run(model, X))


def test_a_record_that_was_pickled_without_settings_still_loads():
    record = ex.to_record(mlp().init(KEY))
    del record.__dict__["settings"]
    loaded = ex.load_record(mlp(), jax.device_get(pickle.loads(pickle.dumps(record))))
    np.testing.assert_array_equal(loaded[0].weight, record["0.weight"])


def test_a_second_call_keeps_the_first_adapters_training():
    model = nn.add_lora(nn.add_lora(mlp(), "0"))
    assert list(ex.trainable(model)) == [f"{i}.lora_{x}" for i in (0, 2, 3) for x in "AB"]
    with pytest.raises(ex.ConfigError, match="no Linear of Sequential that has no adapter"):
        nn.add_lora(model)


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 4}
    return ex.models.Bert(**sizes, head="sequence", num_labels=3)


def beside_adapters(model):
    return [path for path in ex.trainable(model) if ".lora_" not in path]


@pytest.mark.parametrize("patterns", [(), ("*.query",)], ids=["all", "query"])
@pytest.mark.parametrize("prepare", [lambda x: x, nn.quantize], ids=["plain", "quantised"])
@pytest.mark.parametrize("fill", [lambda x: x, lambda x: x.init(KEY)], ids=["lazy", "filled"])
def test_a_classifier_trains_in_full_beside_the_adapters(fill, prepare, patterns):
    model = nn.add_lora(prepare(fill(bert())), *patterns).init(KEY)
    assert beside_adapters(model) == ["classifier.weight", "classifier.bias"]
    np.testing.assert_allclose(
        model.classifier.weight, bert().init(KEY).classifier.weight, atol=1e-3
    )


def test_a_classifier_that_was_frozen_is_like_any_other_layer():
    model = nn.add_lora(ex.freeze(bert(), "classifier"))
    assert isinstance(model.classifier, nn.LoRA)
    assert beside_adapters(model) == []


def test_a_new_layer_beside_loaded_ones_trains_also_after_a_second_call():
    model = ex.replace(mlp().init(KEY), {"3": nn.Linear(4, 5)})
    model = nn.add_lora(model, "0").init(KEY)
    assert beside_adapters(model) == ["3.weight", "3.bias"]
    assert beside_adapters(nn.add_lora(model, "2")) == ["3.weight", "3.bias"]


def test_a_part_that_had_no_adapters_is_frozen_by_the_second_call():
    other = nn.quantize(nn.Sequential(nn.Linear(2, 2, bias=False), nn.LayerNorm(2)))
    model = nn.add_lora(nn.Sequential(nn.add_lora(mlp()), other), "1.0")
    assert beside_adapters(model) == []


def test_without_lora_gives_the_base_with_its_ties():
    base = ex.tie(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "1", to="0").init(KEY)
    again = nn.without_lora(trained(nn.add_lora(base).init(KEY)))
    assert jax.tree.structure(ex.unfreeze(again)) == jax.tree.structure(base)
    assert again[1].weight is base[0].weight


def test_mistakes_are_refused():
    class Squared(nn.Linear):
        def __call__(self, input):
            return super().__call__(input) ** 2

    with pytest.raises(ex.ConfigError, match="'1' matches no Linear"):
        nn.add_lora(mlp(), "1")
    with pytest.raises(ex.ConfigError, match=r"Cannot adapt 0: .* got a Squared"):
        nn.add_lora(nn.Sequential(Squared(2, 2)))
    with pytest.raises(ex.ConfigError, match="no LoRA to merge"):
        nn.merge_lora(mlp().init(KEY))
    with pytest.raises(ex.ConfigError, match="has no values yet"):
        nn.merge_lora(nn.add_lora(mlp()))
