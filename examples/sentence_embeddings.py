"""Tunes sentence embeddings with a contrastive loss, on a batch larger than one pass holds.

Needs the transformers extra. MODEL names another text encoder.
"""

import os

import jax
import jax.numpy as jnp
import optax
from transformers import AutoTokenizer

import embrax as ex
from embrax.nn import functional as F

NAME = os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2")
tokenizer, DAYS = AutoTokenizer.from_pretrained(NAME), ["Monday", "Tuesday", "Friday", "Sunday"]
TASKS = {"cooks": "the kitchen", "swims": "the pool", "reads": "the library", "prays": "the church"}
questions = [f"Who {task} on {day}?" for task in TASKS for day in DAYS]
answers = [f"Kim is in {place} each {day}." for place in TASKS.values() for day in DAYS]


def tokenised(texts):
    batch = tokenizer(texts, padding=True, return_tensors="np")
    return batch["input_ids"], batch["attention_mask"]


def embed(model, ids, mask):
    return F.normalize((model(ids, mask) * mask[..., None]).sum(1))


def loss(model, batch):
    """Each question's own answer against all the others, with four rows' activations held."""
    left, right = (ex.chunked(embed, 4)(model, *side) for side in batch)
    return F.cross_entropy(20 * left @ right.T, jnp.arange(len(left)))


model = ex.models.from_pretrained(NAME, head=None)
state = ex.TrainState.create(model, optax.adamw(5e-5), jax.random.key(0), training=False)
step, batch, losses = ex.make_train_step(loss), (tokenised(questions), tokenised(answers)), []
for _ in range(4):
    state, metrics = step(state, batch)
    losses.append(float(metrics["loss"]))
print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0]
