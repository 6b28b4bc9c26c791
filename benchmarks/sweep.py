"""AdamW steps of ordinary MLPs: embrax beside plain JAX that is flattened by hand.

python -m benchmarks.sweep [DEPTH,WIDTH,BATCH ...]
"""

import sys

import jax
import numpy as np

from benchmarks import timing, workloads
from benchmarks.contestants import plain_jax, with_embrax
from benchmarks.contestants.jax_common import device_batch

SHAPES = [
    *((2, 32, 16), (2, 128, 64), (8, 64, 32), (36, 32, 32), (36, 40, 24), (36, 64, 64)),
    *((12, 128, 8), (12, 128, 256), (4, 256, 128), (6, 512, 32), (3, 1024, 256), (2, 2048, 16)),
]


def flattened(workload, model):
    step, state = plain_jax.step_and_state(workload, model)
    (arrays, structure), batch = jax.tree.flatten(state), device_batch(workload)

    @jax.jit(donate_argnums=0)
    def flat(arrays, *batch):
        state, loss = step(jax.tree.unflatten(structure, arrays), *batch)
        return jax.tree.leaves(state), loss

    def train():
        nonlocal arrays
        arrays, loss = flat(arrays, *batch)
        return loss

    return train


def main():
    print(timing.machine(), "\n")
    rows = [("depth", "width", "batch", "step ms", "speed-up over plain JAX")]
    for shape in [tuple(map(int, x.split(","))) for x in sys.argv[1:]] or SHAPES:
        workload = workloads.mlp(*shape)
        weights = with_embrax.first_weights(workload)
        ours = with_embrax.trainer(workload, with_embrax.init(workload, 0.0, weights))
        theirs = flattened(workload, plain_jax.init(workload, 0.0, weights))
        np.testing.assert_allclose(*([float(x()) for _ in range(3)] for x in (ours, theirs)), 1e-3)
        times = timing.interleaved({"embrax": ours, "jax": theirs}, seconds=0.15)
        speed_up = timing.ratio(times["jax"], times["embrax"])
        rows.append((*shape, timing.milliseconds(times["embrax"]), speed_up))
    timing.print_table(*rows)


if __name__ == "__main__":
    main()
