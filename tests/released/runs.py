"""Small runs, and a script that saves them in every way that a release can.

With a release's `src` on the path: `python -m tests.released.runs tests/released/COMMIT.zip`.
"""

import contextlib
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import optax

import embrax as ex
from embrax import nn
from tests.support import KEY, classify, examples, new_state, run_steps

BATCHES = [examples(8, seed) for seed in range(5)]
SAVED_AFTER = 3


def network():
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4)) for _ in range(3))
    return nn.Sequential(nn.Linear(3, 4), nn.Stack(blocks), nn.Linear(4, 3)).init(KEY)


def adapted(dtype="float32"):
    return nn.add_lora(ex.cast(network(), dtype), "1.*.0", rank=2).init(KEY)


def partly_frozen():
    return ex.freeze(network(), "1.0")


RUNS = {
    "plain": (network, {}),
    "float16": (network, {"autocast": jnp.float16}),
    "synchronous": (network, {"strategy": ex.Synchronous(devices=2)}),
    "sharded": (network, {"strategy": ex.Sharded(2)}),
    "local": (network, {"strategy": ex.LocalSGD(2, 2)}),
    "asynchronous": (network, {"strategy": ex.Asynchronous(2, devices=2)}),
    "adapted": (adapted, {}),
    "partly-frozen": (partly_frozen, {}),
    "bfloat16": (lambda: ex.cast(network(), "bfloat16"), {}),
    "bfloat16-local": (lambda: ex.cast(network(), "bfloat16"), {"strategy": ex.LocalSGD(2, 2)}),
    "bfloat16-adapted": (lambda: adapted("bfloat16"), {}),
}


def start(name):
    make, options = RUNS[name]
    return ex.make_train_step(classify, **options), new_state(make(), optax.sgd(0.05, 0.9))


def models():
    """Lazy and initialised models of every exported layer, and the larger ones."""
    from tests.nn.tables import CASES

    found = {"stack": network(), "adapted": adapted(), "partly-frozen": partly_frozen()}
    found["gpt2"] = ex.models.GPT2(11, 8, 4, 3, 2).init(KEY)
    found["lazy gpt2"] = ex.models.GPT2(11, 8, 4, 3, 2)
    found["lazy resnet"] = ex.models.ResNet(18)
    for case in CASES:
        model = case.make()
        if type(model).__module__.startswith("embrax."):
            found.setdefault(f"lazy {type(model).__name__}", model)
    return found


def write(folder):
    import orbax.checkpoint as orbax

    for name in RUNS:
        step, state = start(name)
        state, _ = run_steps(step, state, BATCHES[:SAVED_AFTER])
        ex.save_state(folder / f"{name}.safetensors", state)
        with orbax.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / f"{name}.orbax", state)
        state, _ = run_steps(step, state, BATCHES[SAVED_AFTER:])
        ex.save(state.model, folder / f"{name}.final.safetensors")
    for name, model in models().items():
        with contextlib.suppress(pickle.PicklingError, AttributeError):  # It holds a lambda.
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", folder)
