"""Details, streams, chats and hooks, held to whole forward passes of the same model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax.models import generate, stream
from tests.models.test_generation import fixed
from tests.models.tiny import built
from tests.support import KEY, assert_close

PROMPTS, MASK = np.array([[5, 6, 7, 8], [0, 0, 9, 3]]), np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
READ = []


class Counting(ex.Module):
    """Its next token is the number of tokens that it has read."""

    def empty_cache(self, batch_size, slots):
        return jnp.zeros(batch_size, jnp.int32)

    def __call__(self, input_ids, attention_mask, cache):
        jax.debug.callback(lambda mask: READ.append(int(mask.sum())), attention_mask)
        cache += attention_mask.sum(1, dtype=jnp.int32)
        return jax.nn.one_hot(cache, 300)[:, None], cache


def test_details_have_the_log_probabilities_of_a_whole_pass():
    model, options = built("llama"), {"attention_mask": MASK, "rng": KEY, "temperature": 0.7}
    stop = int(model.generate(PROMPTS, 6, **options)[0, 6])
    found = model.generate(PROMPTS, 6, **options, eos_token_id=stop, details=True)
    end = found.tokens[0, 4:].tolist().index(stop) + 5
    assert found.mask[0].tolist() == [True] * end + [False] * (10 - end)
    logits = jax.nn.log_softmax(model(found.tokens, found.mask))
    expected = np.take_along_axis(logits[:, :-1], found.tokens[:, 1:, None], 2)[..., 0]
    expected = (expected * found.mask[:, 1:])[:, 3:]
    assert_close(found.log_probs[:, 4:], expected, 1e-4)
    assert_close(model.log_probs(found.tokens, found.mask)[:, 3:], expected, 1e-4)
    assert not found.log_probs[:, :4].any()

    steps = list(model.stream(PROMPTS, 6, **options, eos_token_id=stop))
    for name in ("tokens", "mask", "log_probs"):
        streamed = np.stack([getattr(step, name) for step in steps], 1)
        np.testing.assert_allclose(streamed, getattr(found, name)[:, 4 : 4 + len(steps)], 1e-5)


@pytest.mark.parametrize("which", [-1, 1], ids=["last step", "spent cache"])
def test_a_chat_goes_on_as_the_whole_text_would(which):
    model, turn = built("llama"), np.arange(100).reshape(2, 50) % 11
    turn_mask = np.arange(50) >= np.array([[7], [0]])
    steps = list(model.stream(PROMPTS, 5, attention_mask=MASK))
    reply = np.stack([step.tokens for step in steps[: which % 5 + 1]], 1)
    text, mask = np.hstack([PROMPTS, reply, turn]), np.hstack([MASK, reply * 0 + 1, turn_mask])
    expected = model.generate(text, 9, attention_mask=mask, details=True)
    for _ in range(2):
        second = list(model.stream(turn, 9, steps[which].cache, attention_mask=turn_mask))
        assert_close(np.stack([x.log_probs for x in second], 1), expected.log_probs[:, -9:], 1e-4)


def test_a_second_turn_reads_only_its_new_tokens_also_when_the_cache_grows():
    first = generate(Counting(), [[1] * 40], 3, details=True)
    READ.clear()
    second = [int(x.tokens[0]) for x in stream(Counting(), [[1] * 100], 2, cache=first.cache)]
    jax.effects_barrier()
    assert second == [143, 144]
    assert sum(READ) == 1 + 100 + 1


def test_a_hook_sees_the_prompts_as_given_and_the_tokens_so_far():
    def one_more(logits, tokens, step):
        return jax.nn.one_hot(tokens[:, 2 + step] + tokens[:, 0], logits.shape[1])

    found = generate(fixed(), [[2, 0, 10], [3, 0, 1]], 3, process_logits=one_more)
    assert found[:, 3:].tolist() == [[12, 14, 16], [4, 7, 10]]
    with pytest.raises(ex.ShapeError, match="process_logits must give"):
        generate(fixed(), [[2]], 3, process_logits=lambda logits, *_: logits[0])


def test_numeric_settings_may_be_traced():
    settings = {"temperature": 0.01, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.5}

    def drawn(settings):
        return generate(fixed(), np.ones((20, 1), int), 4, rng=KEY, **settings)

    np.testing.assert_array_equal(jax.jit(drawn)(settings), drawn(settings))
    assert (jax.jit(drawn)(settings | {"top_p": 2.0})[:, 1:] == -1).all()
    with pytest.raises(ex.ConfigError, match="top_p must be"):
        ex.jit(drawn)(settings | {"top_p": 2.0})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"typical_p": 0.5}, "does not support typical_p"),
        ({"temprature": 1}, "no setting 'temprature'.*temperature"),
        ({"num_beams": 2, "rng": KEY}, "does not sample"),
        ({"num_return_sequences": 2}, "needs as many num_beams"),
        ({"decoder_input_ids": [[1]]}, "for an encoder-decoder"),
        ({"cache": ()}, "cache= takes"),
    ],
)
def test_a_setting_that_cannot_be_met_is_named(settings, message):
    with pytest.raises(ex.ConfigError, match=message):
        generate(fixed(), [[1]], 2, **settings)


class Echo(ex.Module):
    """An encoder-decoder that writes its input backwards."""

    generation_config: dict

    def encode(self, inputs, attention_mask):
        return inputs[:, ::-1].T  # The rows need not be on the first axis.

    def empty_cache(self, batch_size, slots, encoded):
        return jnp.zeros(batch_size, jnp.int32)

    def decode(self, input_ids, attention_mask, cache, encoded):
        cache += attention_mask.sum(1, dtype=jnp.int32)
        return 9 * jax.nn.one_hot(jnp.take_along_axis(encoded.T, cache[:, None] - 1, 1), 9), cache


@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_decoder_of_the_users_generates(beams):
    found = generate(
        Echo({"decoder_start_token_id": 8}), [[1, 2, 3], [4, 5, 6]], 3, num_beams=beams
    )
    assert found.tolist() == [[8, 3, 2, 1], [8, 6, 5, 4]]


def test_packed_rows_have_the_loss_of_their_samples():
    rng, model = np.random.default_rng(0), built("llama")
    texts = [rng.integers(1, 11, n) for n in (9, 2, 5, 16, 1, 7, 0)]
    samples = [{"input_ids": x, "assistant_masks": np.arange(len(x)) > 2} for x in texts]
    rows = ex.pack(samples, 16)
    assert rows["input_ids"].shape == (3, 16)
    padded = np.stack([np.pad(x, (0, 16 - len(x))) for x in texts])
    logits = jax.nn.log_softmax(model(padded))
    terms = [-logits[i, t - 1, x[t]] for i, x in enumerate(texts) for t in range(3, len(x))]
    assert_close(model.loss(**rows), np.mean(terms), 1e-5)
    assert_close(model.loss(**rows, reduction="sum"), np.sum(terms), 1e-4)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([[1], [1] * 5], "Sample 1 has 5 tokens"),
        (["hello"], "Tokenise"),
        ([{"input_ids": [1, 2], "labels": [1]}], "needs labels"),
        ([[]], "no tokens"),
    ],
)
def test_pack_refuses_what_it_would_lose(samples, message):
    with pytest.raises(ex.EmbraxError, match=message):
        ex.pack(samples, 4)
