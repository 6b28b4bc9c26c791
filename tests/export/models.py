"""Small models of each kind that people ship, and calls of them at any batch size and length."""

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import onnxruntime

import embrax as ex
from embrax import nn
from embrax.demo.model import DigitNet
from embrax.models import Bert, Llama, ResNet, ViT
from tests.models.tiny import LLAMA, SIZES, run
from tests.support import KEY


class Shipped(NamedTuple):
    """`inputs(batch, size)` gives arrays by name. `dynamic` has the axes that follow `size`."""

    make: Callable[[], ex.Module]
    inputs: Callable[[int, int], dict[str, Any]]
    dynamic: dict[int, str]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def text(batch, length):
    """As a tokenizer gives it: in int64, with padding."""
    ids = np.random.default_rng(batch).integers(0, 24, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def as_if_trained(model):
    """Fresh zeros and ones would hide a misplaced bias, statistic or adapter."""
    rng, held = np.random.default_rng(0), ex.params(model) | ex.buffers(model)
    flat = {k: np.asarray(x) for k, x in held.items() if x.ndim and np.ptp(np.asarray(x)) == 0}
    noise = {k: rng.uniform(-0.2, 0.2, x.shape).astype(x.dtype) for k, x in flat.items()}
    return ex.replace(model, {k: x + noise[k] for k, x in flat.items()})


MODELS = {
    "cnn": Shipped(lambda: DigitNet(1, 14, 10), lambda n, _: {"x": normal(n, 1, 14, 14)}, {}),
    "resnet18": Shipped(
        lambda: ResNet(18, 10),
        lambda n, size: {"images": normal(n, 3, 4 * size + 1, 5 * size)},
        {2: "height", 3: "width"},
    ),
    "bert": Shipped(lambda: Bert(vocab_size=24, **SIZES), text, {1: "length"}),
    "vit": Shipped(
        lambda: ViT(**SIZES, image_size=16, patch_size=4, head="image"),
        lambda n, _: {"pixel_values": normal(n, 3, 16, 16)},
        {},
    ),
    "lstm": Shipped(
        lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True),
        lambda n, size: {"input": normal(n, size, 3)},
        {1: "length"},
    ),
    "llama-lora": Shipped(
        lambda: nn.add_lora(Llama(**LLAMA), "*.q_proj", "*.v_proj"), text, {1: "length"}
    ),
    "mistral": Shipped(
        lambda: Llama(**LLAMA, model_type="mistral", sliding_window=7), text, {1: "length"}
    ),
}


@functools.cache
def built(name):
    """In training mode, as after `fit`."""
    return as_if_trained(MODELS[name].make().init(KEY, *MODELS[name].inputs(2, 6).values())).train()


def expected(model, inputs):
    return jax.tree.leaves(run(model.eval(), *inputs.values()))


def assert_matches(actual, wanted):
    """Within 1e-4 of the largest value, or of 1."""
    for ours, theirs in zip(actual, wanted, strict=True):
        assert ours.shape == theirs.shape
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max(initial=1))


def session_of(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def symbolic(inputs, dynamic):
    """The inputs' types, with a free batch size and the axes that `dynamic` names."""
    names = {0: "batch", **dynamic}
    shapes = [", ".join(names.get(i, "_") for i in range(x.ndim)) for x in inputs.values()]
    return jax.export.symbolic_args_specs(list(inputs.values()), shapes)


READER = """
import sys
import jax, numpy as np
from pathlib import Path
for path in Path(sys.argv[1]).glob("*.jax"):
    call = jax.export.deserialize(bytearray(path.read_bytes())).call
    outputs = call(*np.load(path.with_suffix(".in.npz")).values())
    np.savez(path.with_suffix(".out.npz"), *jax.tree.leaves(outputs))
assert not any(name.startswith("embrax") for name in sys.modules)
"""


def run_without_embrax(folder, calls):
    """Runs each `name: (exported, inputs)` in a new process, and gives the outputs by name."""
    for name, (exported, inputs) in calls.items():
        (folder / f"{name}.jax").write_bytes(exported.serialize())
        np.savez(folder / f"{name}.in.npz", **inputs)
    subprocess.run([sys.executable, "-I", "-c", READER, folder], check=True, timeout=300)
    return {name: list(np.load(folder / f"{name}.out.npz").values()) for name in calls}
