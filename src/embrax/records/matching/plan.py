"""Deciding, from names and shapes alone, which tensor of a source fills which leaf."""

from typing import Any, Generic, NamedTuple

import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import is_array
from embrax.core.errors import RecordError
from embrax.core.module.infer import size_from_shapes
from embrax.core.node import Leaf, N
from embrax.core.paths import select
from embrax.core.tracing import is_traced
from embrax.records.fingerprint import fingerprints
from embrax.records.matching.keys import (
    Patterns,
    Rules,
    apply_rules,
    as_patterns,
    as_prefix,
    collisions,
    move_classes,
    select_matrices,
)
from embrax.records.matching.mismatch import Mismatch
from embrax.records.record import class_names, layer_settings, saved_leaves
from embrax.records.source import Source

_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict", "Stack"}
"""These only hold layers, as a plain list or dict does, so each takes another's record."""


class Options(NamedTuple):
    strict: bool
    prefix: str | None
    rename: Rules
    ignore: Patterns
    transpose: Patterns
    check_types: bool


class Read(NamedTuple):
    key: str
    transposed: bool


class Plan(NamedTuple, Generic[N]):
    """A tied leaf may have several reads, and an absent batch counter has none."""

    model: N
    fills: list[tuple[Leaf, list[Read]]]
    warnings: list[str]


def make_plan(model: N, source: Source, options: Options) -> Plan[N]:
    """Raises one error that lists everything that does not fit."""
    prefix = as_prefix(options.prefix)
    names, idle = apply_rules({x: x.removeprefix(prefix) for x in source.shapes}, options.rename)
    faults = [("rename", f'r"{rule}" matches no key') for rule in idle]
    if prefix and not any(key.startswith(prefix) for key in source.shapes):
        faults.append(("prefix", f"no key starts with {prefix!r}"))
    known = dict.fromkeys([*saved_leaves(model), *names.values()])
    patterns = as_patterns("ignore", options.ignore)
    ignored = set(select(known, patterns, f"key of the model or of {source.label}"))
    names = {key: name for key, name in names.items() if name not in ignored}
    for key in names.keys() & source.unreadable.keys():
        raise RecordError(
            f"{source.label} holds {key} with the dtype {source.unreadable[key]}, which embrax "
            "cannot read. Use a copy in F32, F16 or BF16, or name it in ignore=[...]."
        )
    for name, keys in collisions(names).items():
        faults.append(("clash", f"{' and '.join(keys)} would both be {name}"))

    stored = {name: source.shapes[key] for key, name in names.items()}
    flipped = select_matrices(stored, options.transpose)
    shapes = {name: shape[::-1] if name in flipped else shape for name, shape in stored.items()}
    reads = {name: Read(key, name in flipped) for key, name in names.items()}
    model = size_from_shapes(model, shapes)
    targets = saved_leaves(model)

    fills: dict[str, tuple[Leaf, list[Read]]] = {}
    for name, leaf in targets.items():
        if name in reads:
            fills.setdefault(leaf.path, (leaf, []))[1].append(reads[name])
            faults += _shape_faults(name, leaf, shapes[name], name in flipped)
            faults += _dtype_faults(name, leaf, source.dtypes[reads[name].key])
    faults += _square_faults(targets, {x: shapes[x] for x in shapes if x not in flipped})
    changed = setting_faults(source, names, layer_settings(model))
    faults += [("setting", f"{x}  (build it with the record's)") for x in changed]
    omitted = {key.removeprefix(prefix): x for key, x in source.omitted.items()}
    kept = {x: targets[x].value for x in omitted if x in targets and x not in ignored}
    faults += _base_faults(kept, omitted)
    filled_owners = {path.rpartition(".")[0] for path in fills}
    for name, leaf in targets.items():
        if leaf.name == "num_batches_tracked" and name.rpartition(".")[0] in filled_owners:
            fills.setdefault(name, (leaf, []))
    if options.check_types:
        changed = class_faults(class_names(model), move_classes(source.classes, names))
        faults += [("class", f"{x}  (if that is meant, pass check_types=False)") for x in changed]

    mismatch = Mismatch(
        missing={
            leaf.path: leaf.value.shape
            for leaf in targets.values()
            if leaf.path not in fills and leaf.path not in ignored and leaf.path not in kept
        },
        unexpected={name: shape for name, shape in shapes.items() if name not in targets},
        faults=faults,
        loaded=[name for name in shapes if name in targets],
    )
    partial, owner = bool(mismatch.missing or mismatch.unexpected), type(model).__name__
    if faults or (partial and options.strict):
        advice = "\nTo leave tensors out, name them in ignore=[...]."
        raise RecordError(f"{source.label} does not fit {owner}:\n{mismatch.lines()}{advice}")
    warnings = []
    if partial:
        warnings.append(f"{source.label} was loaded into {owner} only in part:\n{mismatch.lines()}")
    return Plan(model, list(fills.values()), warnings)


def _base_faults(kept: dict[str, Any], saved: dict[str, int]) -> list[tuple[str, str]]:
    """A checkpoint with `save_frozen=False` fits only a model that has the same frozen weights."""
    found = fingerprints({path: x for path, x in kept.items() if is_array(x) and not is_traced(x)})
    other = [path for path in kept if found.get(path) != saved[path]]
    text = "was left out with save_frozen=False, and the model lacks its values"
    hint = "(load into the model that was trained, with its base in the same dtype)"
    return [("frozen", f"{path} {text}  {hint}") for path in other]


def setting_faults(
    source: Source, names: dict[str, str], mine: dict[str, dict[str, Any]]
) -> list[str]:
    faults = {}
    for key, saved in source.settings.items():
        if (own := mine.get(names.get(key, ""), saved)) != saved:
            layer = names[key].rpartition(".")[0] or "the layer"
            faults[layer] = f"{layer} has {own} in the model, {saved} in the record"
    return list(faults.values())


def class_faults(mine: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [
        f"{path} is {name} in the model, {theirs[path]} in the record"
        for path, name in mine.items()
        if path and theirs.get(path, name) != name and not {name, theirs[path]} <= _CONTAINERS
    ]


def _shape_faults(
    name: str, leaf: Leaf, shape: tuple[int, ...], transposed: bool
) -> list[tuple[str, str]]:
    wanted = tuple(leaf.value.shape)
    if shape == wanted:
        return []
    text = f"{name} is {wanted} in the model, {shape} in the record"
    text += " once transposed" if transposed else ""
    if len(shape) == 2 and shape[::-1] == wanted:
        text += "  (take it out of transpose)" if transposed else f'  (pass transpose=["{name}"])'
    return [("shape", text)]


def _square_faults(
    targets: dict[str, Leaf], shapes: dict[str, tuple[int, ...]]
) -> list[tuple[str, str]]:
    """Where some matrices are stored transposed, the square ones that would load either way."""
    matrices = {name: x for name, x in shapes.items() if name in targets and len(x) == 2}
    fitting = {name: x for name, x in matrices.items() if x[::-1] == targets[name].value.shape}
    square = [name for name, (rows, columns) in fitting.items() if rows == columns > 1]
    if all(rows == columns for rows, columns in fitting.values()):
        return []
    hint = "  (if it is stored like the others, add it to transpose too)"
    return [("square", f"{name} fits either way round{hint}") for name in square]


def _dtype_faults(name: str, leaf: Leaf, stored: np.dtype[Any]) -> list[tuple[str, str]]:
    wanted = leaf.value.dtype
    text = f"{name} is {wanted} in the model, {stored} in the record"
    if stored.kind == "c" and wanted.kind != "c":
        return [("dtype", text)]
    inexact = jnp.issubdtype(stored, jnp.inexact)
    if stored != wanted and (stored.itemsize == 1 if inexact else leaf.kind == "param"):
        return [("dtype", text + "  (quantised weights need their scales: convert them first)")]
    return []
