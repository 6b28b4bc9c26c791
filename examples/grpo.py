"""Rounds of GRPO: sample a group of answers to each prompt, and move towards each group's best.

Needs the transformers extra. MODEL names another language model. Only the first round compiles.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
from transformers import AutoTokenizer

import embrax as ex

NAME, key = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), jax.random.key(0)
tokenizer, GROUP, NEW = AutoTokenizer.from_pretrained(NAME), 4, 8
prompts = tokenizer(["My lucky number is", "Count:"], padding=True, return_tensors="np")


def reward(text):
    """Short texts, and digits."""
    return sum(map(str.isdigit, text)) - len(text) / 20


def loss(model, batch):
    """The clipped objective, for each new token."""
    now = model.log_probs(batch["tokens"], batch["mask"])[:, -NEW:]
    ratio, advantage = jnp.exp(now - batch["old"]), batch["advantage"][:, None]
    gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    counted = batch["mask"][:, -NEW:]
    return ex.Mean(-(gain * counted).sum(), counted.sum())


def one_round(state, key):
    options = {"rng": key, "num_return_sequences": GROUP, "details": True}
    drawn = state.model.generate(**prompts, max_new_tokens=NEW, **options)
    tokens, mask, log_probs = map(np.asarray, drawn[:3])
    texts = tokenizer.batch_decode(tokens[:, -NEW:], skip_special_tokens=True)
    rewards = np.reshape([reward(text) for text in texts], (-1, GROUP))
    advantage = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    batch = {"tokens": tokens, "mask": mask, "old": log_probs[:, -NEW:]}
    losses = []
    for _ in range(2):
        state, metrics = step(state, batch | {"advantage": advantage.ravel().astype(np.float32)})
        losses.append(float(metrics["loss"]))
    print(f"mean reward {rewards.mean():.2f}, loss {losses[0]:.3f} -> {losses[1]:.3f}")
    return state, losses


model = ex.nn.add_lora(ex.models.from_pretrained(NAME), "*.q_proj", "*.v_proj").init(key)
state = ex.TrainState.create(model, optax.adamw(3e-4), key, training=False)
step, keys = ex.make_train_step(loss), list(jax.random.split(key, 2))
state, losses = one_round(state, keys[0])
assert losses[1] < losses[0]
