"""The seconds to a first result, each in a new process with no compilation cache.

python -m benchmarks.startup [tokens] [depth] [convnext]
"""

import json
import sys
import time

import jax
import numpy as np
import optax

import embrax as ex
from benchmarks import timing
from benchmarks.workloads import NEW_TOKENS, SMOLLM2
from embrax import nn

KEY, PROMPT = jax.random.key(0), np.arange(3, 19)[None]


class ConvNeXtBlock(ex.Module):
    spatial: nn.Conv2d
    mixer: nn.Sequential

    def __init__(self, width):
        self.spatial = nn.Conv2d(width, width, 7, padding=3, groups=width)
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mixer = nn.Sequential(nn.LayerNorm(width), *layers)

    def __call__(self, x):
        return x + self.mixer(self.spatial(x).transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def first_step(is_reference):
    layers, before = [], 3
    for depth, width, stride in zip((3, 3, 9, 3), (96, 192, 384, 768), (4, 2, 2, 2), strict=True):
        layers += [nn.Conv2d(before, width, stride, stride), *map(ConvNeXtBlock, [width] * depth)]
        before = width
    state = ex.TrainState.create(nn.Sequential(*layers).init(KEY), optax.adamw(1e-4), KEY)
    step, images = ex.make_train_step(lambda m, x: (m(x) ** 2).mean()), np.ones((2, 3, 64, 64), "f")

    def call():
        with ex.reference_kernels(is_reference):
            return step(state, images)

    return call


def first_tokens(count, **changes):
    model = jax.block_until_ready(ex.models.Llama(**SMOLLM2 | changes).init(KEY))
    return lambda: model.generate(PROMPT, count)


def first_tokens_of_transformers():
    import torch
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2)).eval()
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return lambda: model.generate(torch.from_numpy(PROMPT), **lengths, pad_token_id=0)


PARTS = {
    "tokens": {
        f"transformers, {NEW_TOKENS} tokens": first_tokens_of_transformers,
        f"embrax, {NEW_TOKENS} tokens": lambda: first_tokens(NEW_TOKENS),
        "embrax, one token": lambda: first_tokens(1),
    },
    "depth": {
        f"one token, {n} blocks": lambda n=n: first_tokens(1, num_hidden_layers=n) for n in (3, 30)
    },
    "convnext": {"reference kernels": lambda: first_step(True), "tuned": lambda: first_step(False)},
}


def seconds_of(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def main():
    print(timing.machine(), "\n")
    for part in sys.argv[1:] or PARTS:
        times = {
            x: timing.in_new_process("benchmarks.startup", "--one", part, x) for x in PARTS[part]
        }
        base = next(iter(times.values()))[0]
        rows = ((k, f"{a:.1f}", f"{a / base:.2f}x", f"{b:.2f}") for k, (a, b) in times.items())
        timing.print_table((part, "first call, s", "over the first row's", "second call, s"), *rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        call = PARTS[sys.argv[2]][sys.argv[3]]()
        print(json.dumps([seconds_of(call), seconds_of(call)]))
    else:
        main()
