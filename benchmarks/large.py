"""Whether steps of Llama's shapes fit hardware that is not here. It only compiles.

python -m benchmarks.large [TOPOLOGY] [--size 70b] [--tokens 512] [--tensor 1 4]

Run it where the compilers are installed, as in the environment that `make compile` builds.
"""

import argparse
import time
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

import embrax as ex
from embrax import nn
from embrax.nn import functional as F

HEAD, VOCABULARY = 128, 32000
SIZES = {"7b": (32, 4096, 11008, 32), "70b": (80, 8192, 28672, 8)}
"""Blocks, width, the MLP's width, and the heads of keys."""


class Block(ex.Module):
    tensor_rules: ClassVar = {"layers.[qkv]": 0, "layers.gate": 0, "layers.up": 0}
    tensor_rules |= {"layers.out": 1, "layers.down": 1}

    layers: nn.ModuleDict
    norms: list

    def __init__(self, width, inner, groups):
        sizes = {"q": width, "k": groups * HEAD, "v": groups * HEAD, "out": width}
        sizes |= {"gate": inner, "up": inner}
        layers = {name: nn.Linear(width, size, bias=False) for name, size in sizes.items()}
        self.layers = nn.ModuleDict(layers | {"down": nn.Linear(inner, width, bias=False)})
        self.norms = [nn.RMSNorm(width), nn.RMSNorm(width)]

    def __call__(self, x):
        layers, normed = self.layers, self.norms[0](x)
        q, k, v = (layers[name](normed).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
        q, k = (F.rotary_embedding(part.swapaxes(1, 2)) for part in (q, k))
        heads = F.scaled_dot_product_attention(
            q, k, v.swapaxes(1, 2), is_causal=True, enable_gqa=True
        )
        x = x + layers.out(heads.swapaxes(1, 2).reshape(x.shape))
        normed = self.norms[1](x)
        return x + layers.down(F.silu(layers.gate(normed)) * layers.up(normed))


def loss_fn(model, ids):
    features = model.norm(model.blocks(model.words(ids)))
    return F.linear_cross_entropy(features, model.head.weight, jnp.roll(ids, -1, 1))


def estimate(size, strategy, tokens):
    """AdamW with autocast and remat, on `tokens` tokens for each device."""
    depth, width, *rest = SIZES[size]
    blocks = nn.Stack((Block(width, *rest) for _ in range(depth)), remat=True)
    layers = {"words": nn.Embedding(VOCABULARY, width), "blocks": blocks, "norm": nn.RMSNorm(width)}
    model = nn.ModuleDict(layers | {"head": nn.Linear(width, VOCABULARY, bias=False)})
    ids = jax.ShapeDtypeStruct((strategy.num_devices, tokens), jnp.int32)
    return ex.estimate(model, optax.adamw(1e-4), loss_fn, ids, strategy, autocast=jnp.bfloat16)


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
