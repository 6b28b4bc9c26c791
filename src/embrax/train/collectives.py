"""What a compiled program sends between devices, read from the text that XLA prints of it."""

import collections
import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

# How many times its operands each device sends, in a ring of so many devices.
_SENT: dict[str, Callable[[int], float]] = {
    "all-reduce": lambda devices: 2 * (devices - 1) / devices,
    "all-gather": lambda devices: devices - 1,
    "reduce-scatter": lambda devices: (devices - 1) / devices,
    "all-to-all": lambda devices: (devices - 1) / devices,
    "collective-permute": lambda devices: 1,
}
_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r"%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_CALLED = re.compile(r"(?:calls|to_apply|body|_computations?)=(\{.*?\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")


class Traffic(NamedTuple):
    """How often each collective runs, and the bytes that one device sends in them all."""

    runs: collections.Counter[str]
    sent_bytes: float


def traffic_of(text: str, devices: int) -> Traffic:
    """A loop counts for each of its turns, or once if their number is not known."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    @functools.cache
    def inside(name: str) -> Traffic:
        operations, runs, sent = _OPERATION.findall(bodies[name]), collections.Counter[str](), 0.0
        types = {result: shape for result, shape, *_ in operations}
        for _, _, opcode, operands, settings in operations:
            if (kind := opcode.removesuffix("-start")) in _SENT:
                size = sum(_bytes_of(types[operand]) for operand in _NAME.findall(operands))
                runs[kind] += 1
                sent += size * _SENT[kind](_group_size(settings) or devices)
            elif not opcode.endswith(("-done", "-update")):
                turns = _turns(settings, bodies) if opcode == "while" else 1
                for inner in map(inside, _NAME.findall(" ".join(_CALLED.findall(settings)))):
                    runs.update({kind: turns * count for kind, count in inner.runs.items()})
                    sent += turns * inner.sent_bytes
        return Traffic(runs, sent)

    return inside(next(name for is_entry, name, _ in computations if is_entry))


def _bytes_of(shape: str) -> float:
    arrays = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) / 8 * math.prod(map(int, re.findall(r"\d+", x))) for bits, x in arrays
    )


def _group_size(settings: str) -> int | None:
    """XLA writes the groups as a list, as a reshaped range, or as axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", settings):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", settings):
        return int(shaped[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", settings):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return None


def _turns(settings: str, bodies: dict[str, str]) -> int:
    """As XLA notes it, or else the one bound in the loop's condition."""
    if noted := re.search(r'"known_trip_count":\{"n":"(\d+)"', settings):
        return int(noted[1])
    (condition,) = re.findall(r"condition=%([\w.-]+)", settings)
    bounds = re.findall(r"s32\[\]\S* constant\((\d+)\)", bodies[condition])
    return int(bounds[0]) if len(bounds) == 1 else 1
