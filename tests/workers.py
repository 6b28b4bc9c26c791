"""What the launcher's tests run in each worker: `workers.py SCENARIO FOLDER`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import embrax as ex

ex.init_processes()

from tests.support import batchnorm_net, classify, examples, new_state  # noqa: E402

RANK = jax.process_index()


class Logged:
    """A dataset that notes which samples were read."""

    def __init__(self):
        self.data, self.read = examples(19), []

    def __len__(self):
        return 19

    def __getitem__(self, index):
        self.read.append(int(index))
        return {name: x[index] for name, x in self.data.items()}


def hits(model, batch):
    return {"accuracy": ex.metrics.accuracy(model(batch["x"]), batch["y"])}


def train_all(folder):
    """The last batch has 3 rows, which neither the processes nor the devices divide."""
    dataset, scores = Logged(), {}
    runs = {
        "synchronous": (ex.Synchronous(devices=4, engine="pmap"), dataset),
        "tensor": (ex.Sharded(4, tensor=4, rules={"0.weight": 0}), examples(19)),
        "sharded": (ex.Sharded(4), examples(19)),
        "asynchronous": (ex.Asynchronous(devices=4), examples(19)),
        "local": (ex.LocalSGD(2, 4), examples(17)),
    }
    for name, (strategy, data) in runs.items():
        model = batchnorm_net() if name != "local" else batchnorm_net()[::3]
        options = {"strategy": strategy, "checkpoint_dir": folder / name, "progress": False}
        for steps in (2, 3):
            loader = ex.DataLoader(data, 8, shuffle=True, prefetch=0)
            result = ex.fit(
                new_state(model, optax.sgd(0.1, 0.9)), classify, loader, steps=steps, **options
            )
        ex.save(result.state.model, folder / f"{name}.safetensors")
        scores[name] = ex.evaluate(
            result.state.model, hits, ex.DataLoader(examples(9), 8), strategy
        )
    (folder / f"{RANK}.json").write_text(json.dumps({"read": dataset.read, "scores": scores}))


def sharded_run(folder, strategy, steps):
    blocks = ex.nn.Stack(ex.nn.Linear(4, 4) for _ in range(2))
    model = ex.nn.Sequential(ex.nn.Linear(3, 4), blocks, ex.nn.BatchNorm1d(4), ex.nn.Linear(4, 3))
    state = new_state(strategy.place(model).init(jax.random.key(0)), optax.sgd(0.1, 0.9))

    def distil(model, batch, teacher, scale):
        return classify(model, batch) + scale * (model(batch["x"]) * teacher(batch["x"])).mean()

    return ex.fit(
        state,
        distil,
        ex.DataLoader(examples(19), 8, shuffle=True, prefetch=0),
        steps=steps,
        strategy=strategy,
        extra=(batchnorm_net().eval(), 0.5),
        validation=ex.DataLoader(examples(9), 8),
        metric_fn=lambda m, b, *_: {"f1": ex.metrics.f1(m(b["x"]), b["y"])},
        checkpoint_dir=folder,
        checkpoint_format="orbax",
        callbacks=[ex.callbacks.MovingAverage(0.5), ex.callbacks.LearningRate(0.1)],
        progress=False,
    )


def share_shards(folder):
    from tests.train.checkpoint import gan

    strategy = ex.Sharded(4)
    for steps in (1, 2):
        model = sharded_run(folder / "run", strategy, steps).state.model
        result, average = gan.train(folder / "gan", steps, strategy)
    loader = ex.DataLoader(examples(11)["x"], 8)
    outputs = [ex.predict(x, loader, strategy=strategy) for x in (model, average)]
    ex.save(model, folder / "model.safetensors")
    np.savez(folder / f"{RANK}.npz", *outputs, result.history["g_loss"])


def disagree(folder):
    def attempt(name, fn):
        try:
            fn()
        except ex.ConfigError as error:
            print(f"{name}: {error}")

    step, state = ex.make_train_step(classify, ex.Synchronous()), new_state(batchnorm_net())
    narrow = {"x": np.ones((4, 3 - RANK), np.float32), "y": np.zeros(4, int)}
    other = batchnorm_net()[: 4 - RANK]
    shifted = ex.map_params(batchnorm_net(), lambda _, x: x + RANK)
    loader = ex.DataLoader(examples(8), 4)
    attempt("shape", lambda: step(state, narrow))
    attempt("model", lambda: step(new_state(other), examples(4)))
    attempt("weights", lambda: step(new_state(shifted), examples(4)))
    attempt(
        "steps", lambda: ex.fit(state, classify, loader, steps=1 + RANK, strategy=ex.Synchronous())
    )
    attempt("scores", lambda: ex.evaluate(shifted, hits, loader, ex.Synchronous()))
    attempt("rate", lambda: step(new_state(batchnorm_net(), optax.sgd(0.1 + RANK)), examples(4)))
    attempt("seed", lambda: step(new_state(batchnorm_net(), seed=RANK), examples(4)))
    attempt("init", lambda: ex.Sharded().place(ex.nn.Linear(4, 4)).init(jax.random.key(RANK)))
    shuffled = ex.DataLoader(examples(8), 4, shuffle=True, seed=RANK)
    attempt("order", lambda: ex.evaluate(batchnorm_net(), hits, shuffled, ex.Synchronous()))
    scaled = ex.make_train_step(lambda m, b, scale: scale * classify(m, b), ex.Synchronous())
    attempt("extra", lambda: scaled(state, examples(4), 1.0 + RANK))

    def train_on(batches):
        own = new_state(batchnorm_net())
        for batch in batches:
            own, _ = step(own, batch)

    samples = [{name: x[i] for name, x in examples(16).items()} for i in range(16)]
    attempt("sharded", lambda: list(ex.DataLoader(iter(samples[RANK::2]), 4)))
    noisy = (sample | {"x": sample["x"] + RANK, "id": i} for i, sample in enumerate(samples))
    print(f"augmented: {len(list(ex.DataLoader(noisy, 4)))} batches")
    peeked = ex.DataLoader(samples, 4, shuffle=True)
    if RANK:
        next(iter(peeked))
    attempt("peek", lambda: train_on(peeked))
    peeked.set_epoch(2)
    train_on(peeked)
    attempt("alone", lambda: ex.fit(state, classify, loader, steps=1))
    for _ in range(1 + RANK):
        state, _ = step(state, examples(4))


def survive(folder):
    class Kill(ex.callbacks.Callback):
        def on_step(self, run):
            if (RANK, run.step, os.environ["EMBRAX_RESTART"]) == (1, 8, "0"):
                print(f"killed at {time.time()}")
                os.kill(os.getpid(), signal.SIGKILL)

    class Terminate(ex.callbacks.Callback):
        def on_step(self, run):
            if (RANK, run.step) == (1, 3):
                os.kill(os.getpid(), signal.SIGTERM)

    class Slow(ex.callbacks.Callback):
        def on_step(self, run):
            time.sleep(2)

    def run(name, *callbacks, log_every=4):
        state = new_state(batchnorm_net(0.3), optax.adam(0.05))
        options = {"checkpoint_dir": folder / name, "checkpoint_every": 3, "callbacks": callbacks}
        loader = ex.DataLoader(examples(40), 8, shuffle=True)
        options |= {"strategy": ex.Synchronous(), "log_every": log_every}
        try:
            result = ex.fit(state, classify, loader, steps=12, **options)
            ex.save(result.state.model, folder / f"{name}.safetensors")
        except SystemExit as error:
            print(f"{name}: exit {error.code} at {error.state.step}")

    run("broken", Kill())
    run("unbroken")
    run("signalled", Terminate())
    run("slow", Terminate(), Slow(), log_every=50)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
