"""Tiny random models of transformers, with weights large enough for every part to show."""

import jax
import numpy as np
import torch
import transformers as T

run = jax.jit(lambda model, *inputs, **named: model(*inputs, **named))
IDS = np.array([[5, 9, 3, 30, 7, 11, 4, 19, 22, 6], [8, 8, 21, 4, 17, 12, 3, 1, 1, 1]])
MASK = (IDS != 1).astype(int)
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 8, 12), np.float32)
SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
TEXT = {"vocab_size": 37, "max_position_embeddings": 64}
DECODER = TEXT | {"num_key_value_heads": 2}
OWN = {
    **dict.fromkeys(("Llama", "Mistral", "Qwen2", "Qwen3"), DECODER),
    **dict.fromkeys(("Bert", "Roberta", "XLMRoberta"), TEXT | {"pad_token_id": 1}),
    "GPT2": {"vocab_size": 37, "eos_token_id": 2, "bos_token_id": 2},
    "ViT": {"image_size": (8, 12), "patch_size": 4},
}


def saved(folder, family, head, max_shard_size="1GB", **settings):
    config = getattr(T, f"{family}Config")(**SIZES | OWN[family] | settings)
    model = getattr(T, family + head)(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


def inputs(family):
    return (IMAGES,) if family == "ViT" else (IDS, MASK)


def output(model, *arrays, **named):
    names = ("pixel_values",) if arrays[0].ndim == 4 else ("input_ids", "attention_mask")
    with torch.no_grad():
        named |= dict(zip(names, arrays, strict=False))
        result = model(**{k: torch.tensor(x) if np.ndim(x) else x for k, x in named.items()})
    if "start_logits" in result:
        return torch.stack([result.start_logits, result.end_logits], -1).numpy()
    return result[0].numpy()


def assert_close(ours, theirs, mask=None):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    if mask is not None and theirs.shape[:2] == mask.shape:
        ours, theirs = ours[mask == 1], theirs[mask == 1]
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
