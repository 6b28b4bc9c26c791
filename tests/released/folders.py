"""The folders of `fit`, pretrained models and adapters, and a script that writes them.

With a release's `src` on the path, and the `parity` extra:
`python -m tests.released.folders tests/released/COMMIT-folders.zip`.
"""

import contextlib
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import optax

import embrax as ex
from embrax import nn
from tests.released.runs import adapted, network
from tests.support import KEY, classify, examples, new_state

IDS = np.array([[5, 9, 3, 10, 7, 2], [8, 8, 1, 4, 6, 3]])
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 8, 8), np.float32)
ROWS = np.random.default_rng(0).standard_normal((5, 3), np.float32)
STOPPED_AT, LAST_STEP = 6, 10

FITS = {
    "plain": (network, {}),
    "synchronous": (network, {"strategy": ex.Synchronous(devices=2)}),
    "sharded": (network, {"strategy": ex.Sharded(2)}),
    "local": (network, {"strategy": ex.LocalSGD(2, 2)}),
    "asynchronous": (network, {"strategy": ex.Asynchronous(2, devices=2)}),
    "without-frozen": (adapted, {"save_frozen": False}),
}
FORMATS = "safetensors", "orbax"


def fit(folder, name, checkpoint_format, steps):
    """A run that stops in the middle of its second epoch, with every callback that keeps state."""
    make, options = FITS[name]
    average = ex.callbacks.MovingAverage(0.5)
    callbacks = [ex.callbacks.EarlyStopping(patience=9), ex.callbacks.JSONLines(folder / "log")]
    result = ex.fit(
        new_state(make(), optax.sgd(0.05, 0.9)),
        classify,
        ex.DataLoader(examples(32), 8, shuffle=True),
        steps=steps,
        validation=[examples(8, 1)],
        checkpoint_dir=folder,
        checkpoint_format=checkpoint_format,
        callbacks=[average, *callbacks],
        keep_last=1,
        progress=False,
        **options,
    )
    return result, average


def write_fits(folder):
    for name in FITS:
        for checkpoint_format in FORMATS:
            fit(folder / f"fit-{name}-{checkpoint_format}", name, checkpoint_format, STOPPED_AT)
        with tempfile.TemporaryDirectory() as other:
            result, average = fit(Path(other), name, "safetensors", LAST_STEP)
        ex.save(result.state.model, folder / f"fit-{name}.final.safetensors")
        ex.save(average.model, folder / f"fit-{name}.average.safetensors")


def write_models(folder):
    """Each model's folder, its pickle, and what it gives."""
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.5}
    text = sizes | {"vocab_size": 11, "max_position_embeddings": 16}
    built = {
        "llama": ex.models.Llama(**text, num_key_value_heads=1, tie_word_embeddings=True),
        "gpt2": ex.models.GPT2(11, 16, 8, 2, 2, attn_dropout=0.2, eos_token_id=4),
        "bert": ex.models.Bert(**text, head="sequence", num_labels=3),
        "vit": ex.models.ViT(**sizes, image_size=8, patch_size=4, num_labels=3),
    }
    outputs = {}
    for name, lazy in built.items():
        lazy.init(KEY).save_pretrained(folder / name, 2000 if name == "llama" else "1GB")
        model = ex.models.from_pretrained(folder / name, progress=False)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
        outputs[name] = model(IMAGES if name == "vit" else IDS)
        if name in ("llama", "gpt2"):
            outputs[f"{name} tokens"] = model.generate(IDS, 6)
            tuned = nn.add_lora(model, "*.q_proj" if name == "llama" else "*.c_attn", rank=2)
            tuned = nn.add_lora(tuned, "*.mlp.up_proj" if name == "llama" else "*.c_fc", alpha=3)
            tuned = tuned.init(KEY)
            tuned = ex.replace(tuned, {k: x + 0.1 for k, x in ex.trainable(tuned).items()}).eval()
            ex.models.save_adapter(tuned, folder / f"{name}-adapter")
            (folder / f"{name}-adapted.pickle").write_bytes(pickle.dumps(tuned))
            outputs[f"{name}-adapted"] = tuned(IDS)
    return outputs


def write_converted(folder):
    import torch

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)
            self.gain = torch.nn.Parameter(torch.randn(2))

        def forward(self, x):
            value, gate = self.norm(self.linear(x)).chunk(2, -1)
            return {"y": (value * gate.sigmoid() * self.gain).reshape(x.shape[0], -1).cumsum(0)}

    torch.manual_seed(0)
    model = ex.from_torch(Gated().eval(), torch.randn(4, 3))
    (folder / "converted.pickle").write_bytes(pickle.dumps(model))
    return {"converted": model(ROWS)["y"]}


if __name__ == "__main__":
    archive = str(Path(sys.argv[1]).absolute()).removesuffix(".zip")
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        here = Path()  # Relative, since a model remembers the folder that it came from.
        write_fits(here)
        np.savez("outputs.npz", **write_models(here), **write_converted(here))
        shutil.make_archive(archive, "zip", name)
