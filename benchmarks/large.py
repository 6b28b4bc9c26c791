"""Whether steps of Llama's shapes fit hardware that is not here. It only compiles.

python -m benchmarks.large [TOPOLOGY] [--size 70b] [--tokens 512] [--tensor 1 4]

Run it where the compilers are installed, as in the environment that `make compile` builds.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import optax

import embrax as ex
from embrax.models import Llama

SIZES = {
    "7b": {},
    "70b": {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672},
}
SIZES["70b"] |= {"num_attention_heads": 64, "num_key_value_heads": 8}


def estimate(size, strategy, tokens):
    """AdamW with autocast and remat, on `tokens` tokens for each device."""
    ids = jax.ShapeDtypeStruct((strategy.num_devices, tokens), jnp.int32)
    model, optimizer = Llama(**SIZES[size], remat=True), optax.adamw(1e-4)
    return ex.estimate(model, optimizer, Llama.loss, ids, strategy, autocast=jnp.bfloat16)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("topology", nargs="?", default="v5e:16x16")
    parser.add_argument("--size", choices=SIZES, default="70b")
    parser.add_argument("--tokens", type=int, default=512, help="for each device")
    parser.add_argument("--tensor", type=int, nargs="+", default=[1, 4])
    options = parser.parse_args()
    for tensor in options.tensor:
        start, devices = time.perf_counter(), ex.virtual_devices(options.topology)
        found = estimate(options.size, ex.Sharded(devices, tensor=tensor), options.tokens)
        print(f"{options.size}, tensor={tensor}, in {time.perf_counter() - start:.0f} s\n{found}\n")


if __name__ == "__main__":
    main()
