import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import log_softmax, softmax

import embrax as ex
from embrax import nn
from embrax.models import GPT2

SIZES = {"vocab_size": 11, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
CONFIG = {"model_type": "gpt2", **SIZES}
IDS = np.array([[1, 5, 2, 9, 0], [3, 3, 10, 4, 7]])
PADDED = np.array([[0, 0, 1, 5, 2], [3, 3, 10, 4, 0]])
MASK = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
run = jax.jit(lambda model, *inputs: model(*inputs))


def draw_weights():
    rng = np.random.default_rng(3)
    shapes = {path: x.shape for path, x in ex.params(GPT2(**SIZES)).items()}
    weights = {path: rng.standard_normal(shape, np.float32) for path, shape in shapes.items()}
    # With biases as large as the rest, the model would repeat one token whatever came before.
    return {path: x / 10 if path.endswith("bias") else x for path, x in weights.items()}


WEIGHTS = draw_weights()


@pytest.fixture(scope="module")
def model():
    return ex.load_record(GPT2(**SIZES), WEIGHTS).eval()


def reference(ids):
    """The logits of one sequence, in float64."""

    def dense(x, name):
        return x @ WEIGHTS[f"{name}.weight"].T + WEIGHTS[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    x = WEIGHTS["wte.weight"][ids].astype(float) + WEIGHTS["wpe.weight"][: len(ids)]
    future = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)
    for h in ("h.0", "h.1"):
        q0, q1, k0, k1, v0, v1 = np.split(dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 6, -1)
        heads = [softmax(q @ k.T / 2 + future, -1) @ v for q, k, v in ((q0, k0, v0), (q1, k1, v1))]
        x = x + dense(np.hstack(heads), f"{h}.attn.c_proj")
        y = dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + dense(y, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ WEIGHTS["wte.weight"].T


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def test_logits_match_the_definition_with_and_without_padding(model):
    np.testing.assert_allclose(run(model, IDS), [reference(row) for row in IDS], atol=2e-4)
    for logits, ids, real in zip(
        np.asarray(run(model, PADDED, MASK)), PADDED, MASK == 1, strict=True
    ):
        np.testing.assert_allclose(logits[real], reference(ids[real]), atol=2e-4)


def test_the_head_is_tied_unless_asked():
    assert "lm_head.weight" not in ex.params(GPT2(**SIZES))
    assert "lm_head.weight" in ex.params(GPT2(**SIZES, tie_word_embeddings=False))


def test_loss_counts_each_real_next_token_once(model):
    rows = [ids[real] for ids, real in zip(PADDED, MASK == 1, strict=True)]
    terms = [-log_softmax(reference(x), -1)[np.arange(len(x) - 1), x[1:]] for x in rows]
    loss = jax.jit(lambda model: model.loss(PADDED, attention_mask=MASK))(model)
    np.testing.assert_allclose(loss, np.concatenate(terms).mean(), rtol=1e-4)


def test_every_weight_gets_a_gradient_in_training(model):
    def loss(model, rng):
        return ex.apply(model.train(), IDS, rng=rng, method=GPT2.loss)[0]

    step = jax.jit(ex.value_and_grad(loss))
    (first, grads), (second, _) = (step(model, jax.random.key(seed)) for seed in (0, 1))
    assert first != second
    assert grads.keys() == WEIGHTS.keys()
    assert all(np.isfinite(x).all() and np.any(x) for x in jax.device_get(grads).values())


def test_cached_generation_equals_recomputing_and_compiles_once(model, monkeypatch):
    expected = [[*row, *greedy(row, 11)] for row in IDS]
    assert len(set(expected[0][5:] + expected[1][5:])) > 2
    assert model.train().generate(IDS, 11).tolist() == expected
    monkeypatch.setattr(GPT2, "decode", None)  # A second trace would fail.
    assert model.generate(IDS[:, :2], 3).tolist() == [[*x, *greedy(x, 3)] for x in IDS[:, :2]]
    assert model.generate(IDS, 0).tolist() == IDS.tolist()
    new = model.generate(PADDED, 6, attention_mask=MASK).tolist()
    assert [row[5:] for row in new] == [greedy([1, 5, 2], 6), greedy([3, 3, 10, 4], 6)]


def test_a_finished_row_is_filled_with_the_end_token(model):
    rows = [greedy(row, 8) for row in IDS]
    eos = next(row[i] for row in rows for i in range(7) if row[i] != row[i + 1])
    expected = [[eos if eos in row[:i] else row[i] for i in range(8)] for row in rows]
    ending = ex.replace(model, {"generation_config": {"eos_token_id": eos}})
    assert np.asarray(ending.generate(IDS, 8))[:, 5:].tolist() == expected != rows


def test_samples_follow_the_tempered_top_k_distribution(model):
    prompts = np.tile(IDS[0], (600, 1))
    tokens = model.generate(prompts, 1, rng=jax.random.key(0), temperature=3.0, top_k=3)
    logits = reference(IDS[0])[-1]
    expected = softmax(np.where(logits >= np.sort(logits)[-3], logits / 3, -np.inf))
    shares = np.bincount(np.asarray(tokens)[:, -1], minlength=11) / 600
    np.testing.assert_allclose(shares, expected, atol=0.06)
    assert not shares[expected == 0].any()


def test_adapters_on_the_tied_head_reach_the_loss(model):
    adapted = nn.add_lora(model, "lm_head", rank=1).init(jax.random.key(0))
    grads = jax.jit(ex.grad(lambda model: model.loss(IDS)))(adapted)
    assert list(grads) == ["lm_head.lora_A", "lm_head.lora_B"]
    assert np.any(grads["lm_head.lora_B"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(np.zeros((1, 17), int)), ex.ShapeError, "16 tokens at most, but got 17"),
        (lambda m: m(np.zeros((1, 3))), ex.ShapeError, "must be integers"),
        (lambda m: m(IDS, MASK[:, 1:]), ex.ShapeError, "attention_mask must have"),
        (lambda m: m(IDS, (1 - MASK) * -1e9), ex.ShapeError, "1 at tokens and 0 at padding"),
        (lambda m: m.loss(IDS, labels=IDS[:, 1:]), ex.ShapeError, "one shape"),
        (lambda m: m.generate(IDS, 12), ex.ShapeError, "exceed the model's 16 positions"),
        (lambda m: m.generate([11], 1), ex.ShapeError, "from 0 to 10, but got 11"),
        (lambda m: m.generate(IDS, 1, attention_mask=0 * MASK), ex.ShapeError, "all padding"),
        (lambda m: m.generate(IDS, -1), ex.ConfigError, "max_new_tokens"),
        (lambda m: m.generate(IDS, 1, temperature=0.7), ex.ConfigError, "needs a key"),
        (lambda m: GPT2(**SIZES).generate(IDS, 1), ex.ConfigError, "lazy"),
        (lambda m: GPT2(n_embd=10, n_head=4), ex.ConfigError, "must divide"),
    ],
)
def test_mistakes_are_refused(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_transformers_folder_loads_in_eval_mode(prefix, tmp_path):
    arrays = {k: v.T.copy() if ".c_" in k else v for k, v in WEIGHTS.items()}
    arrays["h.0.attn.bias"] = np.ones((1, 1, 16, 16), np.float32)
    save_file({prefix + k: v for k, v in arrays.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    loaded = GPT2.from_pretrained(tmp_path)
    assert not loaded.training
    np.testing.assert_equal(jax.device_get(ex.params(loaded)), WEIGHTS)


def test_our_own_file_loads_beside_a_config(model, tmp_path):
    ex.save(model, tmp_path / "model.safetensors")
    (tmp_path / "config.JSON").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    loaded = GPT2.from_pretrained(str(tmp_path), dtype="float16")
    expected = {path: value.astype(np.float16) for path, value in WEIGHTS.items()}
    np.testing.assert_equal(jax.device_get(ex.params(loaded)), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "llama"},
        {"activation_function": "silu"},
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False},
        {"add_cross_attention": True},
        {"quantization_config": {"bits": 4}},
        {"n_head": "2"},
        {"n_head": None},
        {"layer_norm_epsilon": None},
        {"layer_norm_epsilon": float("inf")},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused(change, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(ex.ConfigError, match=rf"config\.json .*{next(iter(change))}"):
        GPT2.from_pretrained(tmp_path)


def test_rows_of_different_lengths_are_refused_with_the_fix(model):
    with pytest.raises(ex.ShapeError, match=r"token ids differ in length\. Pad them"):
        model.generate([[1, 2], [3]], 2)
    with pytest.raises(ex.ShapeError, match="attention_mask differ in length"):
        model([[1, 2], [3, 4]], [[1, 1], [1]])


def test_labels_do_not_wrap_to_32_bits(model):
    with pytest.raises(ex.ShapeError, match="must fit 32 bits"):
        model.loss(PADDED, labels=PADDED + 2**32, attention_mask=MASK)
