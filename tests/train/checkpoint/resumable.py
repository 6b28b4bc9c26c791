"""A small run under every strategy. As a script, it finishes those saved in a folder."""

import sys
from pathlib import Path

import jax.numpy as jnp
import optax

import embrax as ex
from embrax import nn
from tests.support import KEY, classify, examples, new_state

RUNS = {
    "none": {},
    "float16": {"autocast": jnp.float16},
    "synchronous": {"strategy": ex.Synchronous(devices=2, engine="pmap")},
    "sharded": {"strategy": ex.Sharded(2)},
    "local": {"strategy": ex.LocalSGD(3, 2)},
    "asynchronous": {"strategy": ex.Asynchronous(2, devices=2)},
}
STEPS = 9


def fresh():
    # The norms' weights and biases are enough to be held in a stack.
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.LayerNorm(4), nn.Linear(4, 3)
    state = new_state(nn.Sequential(*layers).init(KEY), optax.adam(0.05))
    return state, ex.DataLoader(examples(24), 8, shuffle=True)


def train(step, state, loader, until):
    while state.step < until:
        for batch in loader:
            state, _ = step(state, batch)
            if state.step == until:
                break
    return state


if __name__ == "__main__":
    for name, options in RUNS.items():
        state, loader = fresh()
        state = ex.load_state(Path(sys.argv[1], name), state, loader)
        state = train(ex.make_train_step(classify, **options), state, loader, STEPS)
        ex.save_state(Path(sys.argv[1], name + ".resumed"), state, loader)
