"""Direct preference optimisation with LoRA. The reference is the same model without its adapters.

Needs the transformers extra. MODEL names another language model.
"""

import os

import jax
import numpy as np
import optax
from transformers import AutoTokenizer

import embrax as ex

NAME, key = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), jax.random.key(0)
tokenizer, BETA = AutoTokenizer.from_pretrained(NAME), 0.1
PROMPTS = [f"Q: Can you {x}?\nA:" for x in ("help me", "explain it", "check this", "say more")]
CHOSEN, REJECTED = " Gladly, right away.", " No. Go away."


def answered(answer):
    """Each prompt with the answer, and 1 at the answer's tokens."""
    batch = tokenizer([x + answer for x in PROMPTS], padding=True, padding_side="right")
    mask = np.array(batch["attention_mask"])
    starts = np.array([len(tokenizer.encode(x)) for x in PROMPTS])
    is_answer = mask * (np.arange(mask.shape[1]) >= starts[:, None])
    return {"ids": np.array(batch["input_ids"]), "mask": mask, "is_answer": is_answer}


def reward(model, texts):
    """How much likelier the adapters make each answer."""
    inputs = texts["ids"], texts["mask"]
    gain = model.log_probs(*inputs) - ex.nn.without_lora(model).log_probs(*inputs)
    return BETA * (gain * texts["is_answer"][:, 1:]).sum(1)


def loss(model, pairs):
    margin = reward(model, pairs["chosen"]) - reward(model, pairs["rejected"])
    return -jax.nn.log_sigmoid(margin).mean()


model = ex.nn.add_lora(ex.models.from_pretrained(NAME), "*.q_proj", "*.v_proj").init(key)
state = ex.TrainState.create(model, optax.adamw(2e-3), key, training=False)
step, pairs = ex.make_train_step(loss), {"chosen": answered(CHOSEN), "rejected": answered(REJECTED)}
for _ in range(6):
    state, metrics = step(state, pairs)
    print(f"loss {metrics['loss']:.3f}")
assert metrics["loss"] < np.log(2) - 1e-3  # It starts there, with no preference.
