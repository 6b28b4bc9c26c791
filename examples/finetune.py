"""Tunes SmolLM2 on Python's manual with LoRA. Needs the hub extra, and `pip install tokenizers`."""

from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import embrax as ex

NAME, key = "HuggingFaceTB/SmolLM2-135M-Instruct", jax.random.key(0)
tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
rows = np.reshape(tokenizer.encode(topics["specialnames"]).ids[: 88 * 64], (88, 64))
loader = ex.DataLoader(rows[:80], batch_size=4, shuffle=True)
held_out = ex.DataLoader(rows[80:], batch_size=4)

model = ex.models.from_pretrained(NAME)
model = ex.nn.add_lora(model, "*.q_proj", "*.v_proj", rank=8, alpha=16).init(key).train()


def held_out_loss(model):
    return ex.evaluate(model, lambda m, ids: {"loss": m.loss(ids)}, held_out)["loss"]


state = ex.TrainState.create(model, optax.adamw(2e-3), key)
tuned = ex.fit(state, ex.models.Llama.loss, loader, epochs=1).state.model
before, after = held_out_loss(model), held_out_loss(tuned)
print(f"held-out loss: {before:.3f} -> {after:.3f}")
tokens = tuned.generate(tokenizer.encode("A class can implement").ids, max_new_tokens=24)
print(tokenizer.decode(tokens.tolist()))
ex.models.save_adapter(tuned, "adapter")  # peft reads this folder.
tuned.save_pretrained("tuned")  # transformers reads this one: the merged model, and its tokenizer.
