"""Padding and layers of the user's own, against the plain model on rows that have no padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import embrax as ex
from embrax import nn
from embrax.models import GPT2, Bert, Llama
from tests.models.tiny import IDS, LLAMA, SIZES, built, close, run
from tests.support import KEY

BOTH = pytest.mark.parametrize("name", ["llama", "gpt2"])
MASK = np.array([[1, 1, 0, 0, 0, 1, 1, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 0]], bool)
ROWS = IDS[:2, :8]
loss = jax.jit(lambda m, ids, **named: m.loss(ids, **named, reduction="none"))


def spread(rows, filler):
    padded = np.full(MASK.shape, filler)
    padded[MASK] = np.ravel(rows)
    return padded


def losses_of(logits, ids):
    scores = log_softmax(np.asarray(logits, float), -1)[:, :-1]
    return -np.take_along_axis(scores, ids[:, 1:, None], -1)[..., 0]


@BOTH
def test_padding_anywhere_changes_no_logit_and_no_loss(name):
    model, padded = built(name), spread(ROWS, 99)
    expected = np.asarray(run(model, ROWS))
    close(np.asarray(run(model, padded, MASK))[MASK], expected.reshape(16, -1))
    cached = run(model, padded, MASK, cache=model.empty_cache(2, 12))[0]
    close(np.asarray(cached)[MASK], expected.reshape(16, -1))
    each = np.pad(losses_of(expected, ROWS), ((0, 0), (1, 0)))
    close(loss(model, padded, attention_mask=MASK), spread(each, 0.0)[:, 1:])


@BOTH
def test_padding_of_any_segment_id_splits_no_document(name):
    model, segments = built(name), spread(np.tile([1] * 7 + [2], (2, 1)), 0)
    each = np.pad(losses_of(run(model, ROWS), ROWS)[:, :-1], ((0, 0), (1, 1)))
    found = loss(model, spread(ROWS, 0), attention_mask=MASK, segment_ids=segments)
    close(found, spread(each, 0.0)[:, 1:])


def test_padding_changes_no_class_and_takes_no_room_in_the_context():
    sizes = LLAMA | {"max_position_embeddings": 8}
    model = Llama(**sizes, model_type="mistral", sliding_window=3, head="sequence").init(KEY)
    close(jax.jit(lambda m: m(spread(ROWS, 0), MASK))(model), run(model, ROWS))
    with pytest.raises(ex.ConfigError, match="one answer for a whole row"):
        model(ROWS, segment_ids=ROWS)


def test_a_mask_cannot_be_mistaken_for_labels():
    with pytest.raises(TypeError, match="positional"):
        built("llama").loss(IDS, np.ones_like(IDS))


class Halved(ex.Module):
    inner: ex.Module

    def __call__(self, x):
        return self.inner(x) / 2


class HalvedLinear(nn.Linear):
    def __call__(self, input):
        return super().__call__(input) / 2


class HalvedLogits(Llama):
    def logits(self, features, input_ids, attention_mask):
        return super().logits(features, input_ids, attention_mask) / 2


class HalvedCall(Llama):
    def __call__(self, input_ids):
        return {"logits": super().__call__(input_ids) / 2}


class Scored(Llama):
    def __call__(self, input_ids):
        return self.loss(input_ids, reduction="none")


def as_a(cls):
    return ex.load_record(cls(built("llama").config), dict(ex.to_record(built("llama")))).eval()


@pytest.mark.parametrize("kind", ["wrapper", "subclass", "logits", "call"])
def test_the_loss_is_that_of_the_logits_that_the_model_gives(kind):
    plain = built("llama")
    head = ex.load_record(HalvedLinear(16, 24, bias=False), {"weight": plain.lm_head.weight})
    model = {
        "wrapper": lambda: ex.replace(plain, {"lm_head": Halved(plain.lm_head)}),
        "subclass": lambda: ex.replace(plain, {"lm_head": head}),
        "logits": lambda: as_a(HalvedLogits),
        "call": lambda: as_a(HalvedCall),
    }[kind]()
    expected = run(plain, ROWS) / 2
    close(loss(model, ROWS), losses_of(expected, ROWS))
    if kind == "logits":
        close(run(model, ROWS, cache=model.empty_cache(2, 8))[0], expected)


def test_a_subclass_s_own_call_is_never_passed_over():
    with pytest.raises(ex.ConfigError, match=r"HalvedCall\.__call__\(.*cache="):
        as_a(HalvedCall).generate(ROWS, 2)
    with pytest.raises(ex.ConfigError, match=r"HalvedCall\.__call__\(input_ids, attention_mask"):
        as_a(HalvedCall).loss(ROWS, attention_mask=ROWS > 0)
    close(run(as_a(Scored), ROWS), losses_of(run(built("llama"), ROWS), ROWS))


def test_an_adapter_on_the_head_keeps_its_dropout_in_the_loss():
    model = nn.add_lora(built("llama"), "lm_head", rank=2, alpha=5, dropout=1.0).init(KEY)
    model = ex.replace(model, {"lm_head.lora_B": jax.random.normal(KEY, (24, 2))})
    close(loss(model, ROWS), losses_of(run(model, ROWS), ROWS))
    dropped = jax.jit(lambda m: ex.apply(m.train(), ROWS, rng=KEY, method=Llama.loss)[0])(model)
    close(dropped, losses_of(run(built("llama"), ROWS), ROWS).mean())


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("llama", ["model.embed_tokens"]),
        ("gpt2", ["wpe"]),
        ("bert", ["embeddings.position_embeddings"]),
    ],
)
def test_a_wrapped_embedding_is_called(name, paths):
    plain = Bert(**SIZES, vocab_size=24).init(KEY).eval() if name == "bert" else built(name)
    layers = ex.modules(plain)
    wrapped = ex.replace(plain, {path: Halved(layers[path]) for path in paths})
    expected = run(ex.replace(plain, {f"{x}.weight": layers[x].weight / 2 for x in paths}), ROWS)
    cache = {} if name == "bert" else {"cache": wrapped.empty_cache(2, 8)}
    close(jax.tree.leaves(run(wrapped, ROWS, **cache))[0], expected)


def test_the_cache_is_as_wide_as_what_the_layers_give():
    model = ex.cast(built("llama"), jnp.bfloat16)
    assert model.empty_cache(1, 4)[0].keys.dtype == jnp.bfloat16
    wide = {"model.layers": built("llama").model.layers}
    assert ex.replace(model, wide).empty_cache(1, 4)[0].keys.dtype == jnp.float32


def test_gpt2_takes_a_config_or_sizes_and_recomputes_on_request():
    plain = built("gpt2")
    model = GPT2(plain.config, remat=True).init(KEY).eval()
    assert (model.h.remat, plain.h.remat) == (True, False)
    close(run(model, ROWS), run(plain, ROWS))
    config = GPT2(11, 8, 4, 1, 2, dropout=0.0, attn_dropout=0.3, gelu_approximation="none").config
    rates = config.resid_pdrop, config.embd_pdrop, config.attn_pdrop
    assert (rates, config.activation_function, config.n_head) == ((0, 0, 0.3), "gelu", 2)
    with pytest.raises(ex.ConfigError, match="each once"):
        GPT2(11, vocab_size=12)
