"""Generation's settings, on a model whose logits are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax.models import GPT2, generate
from embrax.models.generation.choice import _lowest_of_nucleus
from tests.models.tiny import built
from tests.support import KEY


class Fixed(ex.Module):
    """Gives `scores`, moved along by one place for each token that it has been shown."""

    scores: jax.Array = ex.param()
    generation_config: dict | None = None
    max_positions: int = 30

    def empty_cache(self, batch_size, slots):
        return jnp.zeros(batch_size, jnp.int32)

    def __call__(self, input_ids, attention_mask, cache):
        cache += attention_mask.sum(1, dtype=jnp.int32)
        return jax.vmap(jnp.roll, (None, 0))(self.scores, cache)[:, None], cache


def fixed(scores=None, **config):
    return Fixed(-jnp.arange(100.0) / 1000 if scores is None else jnp.array(scores), config)


@pytest.mark.parametrize(
    ("config", "keywords", "seen"),
    [
        ({"pad_token_id": 0, "eos_token_id": 9}, {}, 2),
        ({}, {"pad_token_id": 0}, 2),
        ({"pad_token_id": 0, "eos_token_id": [9, 0]}, {}, 5),
        ({"pad_token_id": 0}, {"attention_mask": [[1] * 5]}, 5),
    ],
)
def test_a_pad_that_is_no_stop_token_is_masked_unless_a_mask_is_given(config, keywords, seen):
    assert generate(fixed(**config), [[0, 0, 0, 5, 6]], 1, **keywords)[0, -1] == seen


@pytest.mark.parametrize("pad", ["<pad>", 1.5, [0, 1]], ids=str)
def test_a_pad_that_is_no_token_id_is_refused(pad):
    with pytest.raises(ex.ConfigError, match="pad_token_id must be a token id"):
        built("llama").generate([[5, 6]], 2, eos_token_id=3, pad_token_id=pad)


def test_a_new_model_has_the_special_tokens_of_its_config():
    plain = built("gpt2")
    expected = plain.generate([[5, 6]], 2)[0, 2:].tolist()
    model = GPT2(plain.config, pad_token_id=0, eos_token_id=expected[0]).init(KEY)
    assert model.generate([[0, 0, 0, 5, 6]], 2)[0, 5:].tolist() == [expected[0], 0]


def test_a_file_that_asks_for_sampling_needs_a_key_or_a_no():
    with pytest.raises(ex.ConfigError, match=r"asks for sampling.*rng=.*do_sample=False"):
        generate(fixed(do_sample=True), [[7]], 1)
    assert generate(fixed(do_sample=True), [[7]], 1, do_sample=False).tolist() == [[7, 1]]


def test_do_sample_keeps_the_fifty_likeliest_wherever_it_is_said():
    def drawn(model, **keywords):
        return set(generate(model, np.ones((900, 1), int), 1, rng=KEY, **keywords)[:, 1].tolist())

    assert drawn(fixed(), do_sample=True) == drawn(fixed(do_sample=True)) == set(range(1, 51))
    assert len(drawn(fixed(), do_sample=True, top_k=0)) > 90


@pytest.mark.parametrize(
    "setting", [{"temperature": 1e-40}, {"temperature": 2e-38}, {"top_p": 1e-50}], ids=str
)
def test_the_limit_of_a_sampling_setting_is_the_likeliest_token(setting):
    tokens = generate(fixed([20.0, 50, 40, 30, 10]), [[0]], 3, rng=KEY, **setting)
    assert tokens.tolist() == [[0, 2, 3, 4]]


@pytest.mark.parametrize("scores", [[0, np.nan, 1], [np.inf, 0, np.inf], [-np.inf] * 3], ids=str)
def test_logits_that_choose_no_token_are_an_error(scores):
    with pytest.raises(ex.NonFiniteError, match="NaN or infinite"):
        generate(fixed(scores), [[0]], 2)
    assert generate(fixed([np.inf, 0, -np.inf]), [[0]], 2).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("config", [{}, {"max_length": 99}, {"max_new_tokens": 10**9}], ids=str)
def test_a_length_that_the_call_does_not_give_ends_with_the_context(config):
    assert generate(fixed(**config), [[1] * 25]).shape == (1, 30)
    with pytest.raises(ex.ShapeError, match="30 positions"):
        generate(fixed(**config), [[1] * 30])


@pytest.mark.parametrize("share", [1e-6, 0.3, 0.9, 0.999])
def test_the_nucleus_is_that_of_the_sorted_scores(share):
    scores = np.random.default_rng(0).normal(size=(6, 300)).round(1).astype(np.float32) * 3
    scores[:, ::7] = -np.inf
    scores -= scores.max(1, keepdims=True)
    ordered = -np.sort(-scores.astype(np.float64))
    shares = np.exp(ordered) / np.exp(ordered).sum(1, keepdims=True)
    lowest = ordered.min(1, where=shares.cumsum(1) - shares < share, initial=0)
    np.testing.assert_array_equal(_lowest_of_nucleus(scores, share)[:, 0], lowest)
