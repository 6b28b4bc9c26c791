"""Supervised tuning on packed chats, with the loss on the assistant's tokens alone.

Needs the transformers extra. MODEL names another chat model.
"""

import os

import jax
import optax
from transformers import AutoTokenizer

import embrax as ex

NAME, key = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), jax.random.key(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
WORDS = "apple river stone cloud tiger paper night green music chair bread ocean".split()  # noqa: SIM905


def asked(word):
    return [{"role": "system", "content": "Shout."}, {"role": "user", "content": word}]


def tokens_of(chat, **options):
    return tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, **options))


def sample(word):
    """A label of -100 is not learnt."""
    prompt = tokens_of(asked(word), add_generation_prompt=True)
    whole = tokens_of([*asked(word), {"role": "assistant", "content": f"{word.upper()}!"}])
    return {"input_ids": whole, "labels": [-100] * len(prompt) + whole[len(prompt) :]}


rows, held_out = (ex.pack(map(sample, words), 64) for words in (WORDS[:10], WORDS[10:]))
model = ex.nn.add_lora(ex.models.from_pretrained(NAME), "*.v_proj", "*.down_proj").init(key)


def loss(model, batch):
    return model.loss(**batch)


state = ex.TrainState.create(model.train(), optax.adamw(3e-3), key)
tuned = ex.fit(state, loss, ex.DataLoader(rows, 2, shuffle=True, drop_last=True), 5).state.model
measure = ex.jit(loss)
before, after = (measure(x.eval(), held_out) for x in (model, tuned))
print(f"held-out loss: {before:.2f} -> {after:.2f}")
for step in tuned.stream(tokens_of(asked("ocean"), add_generation_prompt=True), 8):
    print(tokenizer.decode(step.tokens), end="", flush=True)
assert after < before
