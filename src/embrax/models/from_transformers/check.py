"""Holding a loaded model to what transformers computes, with no second copy of its weights."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

import embrax as ex
from embrax.core.processes import to_host
from embrax.interop.convert.check import difference, run_once
from embrax.interop.convert.reference import arrays_of
from embrax.interop.runtime.modules import to_numpy
from embrax.interop.runtime.trees import named_leaves
from embrax.models.from_transformers import examples
from embrax.models.from_transformers.convert import Conversion
from embrax.models.from_transformers.weights import as_torch

_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.15
_PADDING = 2


class _Borrowing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Hands each operator the model's array in place of the module's empty tensor."""

    def __init__(self, module: Any, record: Mapping[str, Any]) -> None:
        super().__init__()
        own = module.state_dict(keep_vars=True).items()
        self.paths = {id(x): path for path, x in own}
        self.fetch = functools.lru_cache(2)(lambda path: as_torch(to_host(record[path])))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def borrowed(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(borrowed, value))
            path = self.paths.get(id(value))
            return value if path is None else self.fetch(path).to(value.dtype)

        if getattr(getattr(func, "__self__", None), "__name__", "") in ("dtype", "device", "shape"):
            return func(*args)
        return func(*borrowed(args), **{key: borrowed(x) for key, x in (kwargs or {}).items()})


def _difference(ours: Any, theirs: Any) -> str | None:
    """In half precision a near tie between experts may fall either way, so most must agree."""
    if theirs.dtype.kind in "biu" or ours.shape != theirs.shape or ours.dtype.itemsize > 2:
        return difference(ours, theirs, _TOLERANCE)
    ours, theirs = ours.astype(float), theirs.astype(float)
    error, scale = np.median(np.abs(ours - theirs)), np.median(np.abs(theirs))
    return f"differs from PyTorch's by {error:.3g}" if error > _HALF_TOLERANCE * scale else None


def checked(model: Any, conversion: Conversion) -> Any:
    """The model, if it gives transformers' outputs. It may learn that it cannot generate."""
    module, example = conversion.module, conversion.example
    if not conversion.is_given:
        options = examples.examples_for(module, conversion.head, examples.CHECKED)
        other = list(options)[conversion.choice]
        is_free = conversion.inference.program.guards.broken([x.shape for x in other[0].values()])
        example = other if is_free is None or conversion.head == "causal_lm" else example
    tensors = {k: x.clone() for k, x in example.tensors.items() if k != "position_ids"}
    if example.tokens[1:] and example.tokens[1].endswith("mask"):
        tensors[example.tokens[1]][-1, -_PADDING:] = 0
    whole = model if ex.is_initialized(model) else model.init(jax.random.key(0))
    borrowing = _Borrowing(module, ex.to_record(whole))

    def theirs(**inputs: Any) -> dict[str, Any]:
        with torch.no_grad(), borrowing:
            return arrays_of(module(**inputs))

    expected = theirs(**tensors)
    with ex.autocast(None), jax.default_matmul_precision("highest"):
        arrays = {name: to_numpy(x) for name, x in tensors.items()}
        found = run_once(lambda model, inputs: model.outputs(**inputs), whole, arrays)
    for name, ours in named_leaves({"output": found}).items():
        if hasattr(ours, "shape"):
            pair = [to_host(ours), expected[name]]
            pair = [x[:, :-_PADDING] for x in pair] if example.tokens else pair
            is_half = min(x.element_size() for x in module.parameters()) < 4
            if text := _difference(*(x.astype(np.float16) if is_half else x for x in pair)):
                raise ex.ConfigError(
                    f"The conversion of {type(module).__name__} goes wrong: its {name} {text}."
                )
    if not example.tokens:
        return model
    refusal = _why_not_generate(module, tensors, example.tokens, theirs, expected)
    graph = conversion.graph
    decoding = graph.decoding._replace(refusal=refusal)
    changed = dataclasses.replace(graph, decoding=decoding, notes=graph.notes + refusal)
    return ex.replace(model, {"_graph": changed}) if refusal else model


def _why_not_generate(
    module: Any, tensors: Any, tokens: tuple[str, ...], theirs: Any, expected: Any
) -> str:
    ids = tensors[tokens[0]]
    if not module.config.is_encoder_decoder:
        prepared = module.prepare_inputs_for_generation(ids, use_cache=False)
        if prepared.get("input_ids") is None or prepared["input_ids"].shape != ids.shape:
            return "transformers adds tokens of its own to each step's."
    shorter = {name: x[:, :-_PADDING] if name in tokens else x for name, x in tensors.items()}
    logits = "output['logits']"
    if _difference(theirs(**shorter)[logits][-1], expected[logits][-1, :-_PADDING]):
        return "Its tokens see the padding after them."
    return ""
