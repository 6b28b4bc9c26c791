"""The random generators that other people's loaders, samplers and datasets draw from.

Putting them back as they were when an epoch began repeats that epoch's shuffle.
"""

import json
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from embrax.data.parts import attributes, parts_of


def generators_of(source: Any) -> dict[str, Any]:
    """By name: the global generators, and those that `source` and its parts hold."""
    found: dict[str, Any] = {"np.random": np.random, "random.random": random}
    kinds: tuple[type, ...] = np.random.Generator, np.random.RandomState, random.Random
    if (torch := sys.modules.get("torch")) is not None:
        found["torch.random"], kinds = torch.default_generator, (*kinds, torch.Generator)
    for path, part in parts_of(source).items():
        for name, value in attributes(part).items():
            if isinstance(value, kinds) and not isinstance(value, random.SystemRandom):
                found[path + name] = value
    return found


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state().numpy().tobytes().hex()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(sys.modules["torch"].ByteTensor(list(bytes.fromhex(state))))


def states_of(source: Any) -> dict[str, str]:
    return {
        name: json.dumps(_state(generator), default=lambda array: array.tolist())
        for name, generator in generators_of(source).items()
    }


def used_since(source: Any, states: Mapping[str, str]) -> dict[str, str]:
    """Those of the earlier `states` whose generators have been drawn from since."""
    now = states_of(source)
    return {name: state for name, state in states.items() if now.get(name, state) != state}


def rewind(source: Any, states: Mapping[str, str]) -> None:
    for name, generator in generators_of(source).items():
        if name in states:
            _set_state(generator, json.loads(states[name]))


def reseed(generators: list[Any], seeds: np.random.SeedSequence) -> None:
    for generator, seed in zip(
        generators, seeds.generate_state(len(generators)).tolist(), strict=True
    ):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            getattr(generator, "manual_seed", generator.seed)(seed)
