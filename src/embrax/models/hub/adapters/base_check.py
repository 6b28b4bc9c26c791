"""Refusing an adapter that was trained on other weights."""

import contextlib
import json
import os
import re
from collections.abc import Collection
from pathlib import Path

import embrax as ex
from embrax.core.lazy import Placeholder
from embrax.core.tracing import is_traced
from embrax.models.hub.adapters import names
from embrax.models.hub.adapters.fingerprint import (
    first_difference,
    is_weight,
    mark_of,
    mark_of_array,
)
from embrax.models.hub.adapters.names import Tensor, in_body
from embrax.models.hub.source import Pretrained, folder_at_hand
from embrax.records.formats.opening import open_weights

_MOST_COMPARED = 48
_HUB_NAME = re.compile(
    r"\w[\w.-]*/[\w.-]+"
    # The oldest models also go by a name without an owner.
    r"|(distil)?gpt2(-medium|-large|-xl)?|(bert|(distil|xlm-)?roberta)-(base|large)[a-z-]*"
)


def _other_weights(source: Pretrained, detail: str) -> ex.ConfigError:
    base = source.config.get("base_model_name_or_path")
    return ex.ConfigError(
        f"{source.name} is an adapter for other weights: {detail}. Load the base model"
        f"{f' {base}' if base else ''} as it was in training, with any earlier merge or edit. "
        "To use the adapter on these weights all the same, pass check_base=False."
    )


def check_fingerprint(
    source: Pretrained, fingerprint: str, tensors: dict[str, Tensor], paths: names.Paths
) -> None:
    """`tensors` are those that the adapter's file does not replace."""
    saved = json.loads(fingerprint)
    tensors = {path: x for path, x in tensors.items() if is_weight(x)}
    theirs = {paths.get(name) or name: mark for name, mark in saved.items()}
    # A whole part, such as a head or a pooler, may be on one side only.
    parts = [{in_body(path).partition(".")[0] for path in side} for side in (theirs, tensors)]
    for path in sorted(theirs.keys() ^ tensors.keys()):
        if all(in_body(path).partition(".")[0] in side for side in parts):
            raise _other_weights(source, f"only one of the two models has {path}")

    pairs, vocabulary = {}, names.vocabulary_of(tensors)
    for path, tensor in ((k, x) for k, x in tensors.items() if k in theirs):
        shape = tuple(theirs[path]["shape"])
        if isinstance(tensor.leaf.value, Placeholder) or is_traced(tensor.leaf.value):
            raise _other_weights(source, f"the model's {path} has no values yet")
        has_grown = path in vocabulary and shape[1:] == tensor.shape[1:] and shape < tensor.shape
        if shape != tensor.shape and not has_grown:
            raise _other_weights(source, f"{path} was {shape}, and is {tensor.shape} here")
        pairs[path] = theirs[path], mark_of(tensor, shape)
    if path := first_difference(pairs):
        raise _other_weights(source, f"{path} differs by more than rounding")


def check_name(source: Pretrained, base: ex.Module, replaced: Collection[str]) -> None:
    """For an adapter that has no fingerprint, but names its base."""
    theirs = source.get("base_model_name_or_path", str, None)
    ours = names.setting_of(base, "name_or_path")
    if not theirs or not ours or theirs == ours:
        return
    first, second = folder_at_hand(theirs), folder_at_hand(ours)
    is_other = _hold_other_weights([first, second], replaced) if first and second else None
    if is_other is None:
        is_other = _name_other_models(theirs, ours)
    if is_other:
        raise ex.ConfigError(
            f"{source.name} is an adapter for the base model {theirs}, but this model is {ours}. "
            "Load that base, or pass check_base=False if they have the same weights."
        )


def _name_other_models(*both: str) -> bool:
    """Only names on the Hub can tell: a folder may have been moved or renamed."""
    if not all(_HUB_NAME.fullmatch(x) and not os.path.isdir(x) for x in both):
        return False
    has_owners = all("/" in x for x in both)
    return len({x.lower() if has_owners else x.lower().rpartition("/")[2] for x in both}) > 1


def _hold_other_weights(folders: list[Path], replaced: Collection[str]) -> bool | None:
    """One may be a copy of the other, so some tensors are compared. `None` if none can be."""
    with contextlib.ExitStack() as stack:
        try:
            files = [stack.enter_context(open_weights(x, "")) for x in folders]
        except (ex.RecordError, OSError):
            return None
        keys = [{in_body(k): k for k in x.shapes if k not in x.unreadable} for x in files]
        common = sorted((keys[0].keys() & keys[1].keys()) - set(map(in_body, replaced)))
        count, pairs = min(len(common), _MOST_COMPARED), {}
        for name in (common[i * len(common) // count] for i in range(count)):
            first, second = (x.read(own[name]) for x, own in zip(files, keys, strict=True))
            if first.shape == second.shape and first.size:
                # A quantised weight was rounded by rows, which are columns in GPT-2's files.
                turn = bool(re.search(r"\.c_\w+\.weight$", name))
                pairs[name] = tuple(mark_of_array(x.T if turn else x) for x in (first, second))
    return first_difference(pairs) is not None if pairs else None
