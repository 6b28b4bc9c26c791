"""`from_pretrained` and `from_config` for the model types that are converted."""

import contextlib
import dataclasses
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import torch
from tqdm.auto import tqdm

import embrax as ex
from embrax.core.arrays import as_dtype
from embrax.core.checks import require_positive
from embrax.core.lazy import Placeholder
from embrax.core.node import leaves, set_leaves, ties
from embrax.interop.convert.reference import undisturbed
from embrax.interop.runtime.program import needed
from embrax.models.converted.model import ConvertedConfig, stored_outline
from embrax.models.from_transformers import skeleton
from embrax.models.from_transformers.check import checked
from embrax.models.from_transformers.convert import PADDED_LENGTH, Conversion, resolved_settings
from embrax.models.from_transformers.weights import Names, Weights, unused_keys
from embrax.models.hub import loading
from embrax.models.hub.companions import read_companions
from embrax.models.hub.folder import require_one_save
from embrax.models.hub.generation import with_generation_config
from embrax.models.hub.source import Pretrained
from embrax.records.formats.opening import open_weights
from embrax.records.load import load_source
from embrax.records.matching.plan import Options

_OURS = "remat", "example", "padded_length"


@contextlib.contextmanager
def _working(source: Pretrained, progress: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows what is being done. PyTorch's own remarks are no news."""
    bar = tqdm(bar_format="{desc} [{elapsed}]", leave=False, disable=not progress)
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with bar, undisturbed(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch|transformers")
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            yield lambda doing: bar.set_description_str(f"Converting {source.name}: {doing}")
    finally:
        logging.disable(before)


class _Request:
    """The model that a call asks for, up to its weights."""

    def __init__(
        self, source: Pretrained, settings: Mapping[str, Any], num_labels: int | None, dtype: Any
    ) -> None:
        self.source, self.settings = source, settings
        theirs = {name: x for name, x in settings.items() if name not in _OURS}
        self.content = skeleton.content_of(source, theirs, num_labels)
        dtype = as_dtype(loading.dtype_for(source, dtype))
        if not jax.numpy.issubdtype(dtype, jax.numpy.floating):
            raise ex.ConfigError(f"dtype must be floating, such as jnp.bfloat16, but is {dtype}.")
        self.module = skeleton.module_of(source, self.content, dtype)

    def converted(self, tell: Callable[[str], None]) -> Conversion:
        length = self.settings.get("padded_length", PADDED_LENGTH)
        length = require_positive("padded_length", length)
        return Conversion(self.module, self.settings.get("example"), length, tell)

    def lazy_model(self, conversion: Conversion, names: Names, keys: Mapping[str, str]) -> Any:
        source, resolved = self.source, resolved_settings(self.module)
        config = ConvertedConfig(
            name_or_path=source.name,
            others=json.dumps(self.content, default=dict),
            companions=read_companions(source),
            head=conversion.head,
            resolved=json.dumps(resolved),
        )
        model = conversion.model(config, bool(self.settings.get("remat")))
        saving = json.dumps(names.saving(keys) | {"outline": stored_outline(model)})
        model = ex.replace(model, {"config": dataclasses.replace(config, saving=saving)})
        if not conversion.example.tokens:
            return model
        tokens = {name: x for name, x in resolved.items() if name.endswith("_token_id")}
        return with_generation_config(model, source.with_settings(tokens), self.settings, None)


def build(
    source: Pretrained, settings: Mapping[str, Any], num_labels: int | None, dtype: Any
) -> Any:
    loading.check_arguments(settings, num_labels)
    with _working(source, progress=False) as tell:
        request = _Request(source, settings, num_labels, dtype)
        return request.lazy_model(request.converted(tell), Names(request.module), {}).train()


def load(
    source: Pretrained,
    settings: Mapping[str, Any],
    dtype: Any,
    device: Any,
    strategy: ex.Strategy | None,
    num_labels: int | None,
    adapter: bool | None,
    progress: bool,
) -> Any:
    """What cannot be converted is refused before the weights are fetched."""
    loading.check_arguments(settings, num_labels, device, strategy)
    progress = progress and not jax.process_index()
    with _working(source, progress) as tell:
        tell("building it")
        request = _Request(source, settings, num_labels, dtype)
        loading.require_choice_of_adapter(source, adapter)
        conversion, module = request.converted(tell), request.module
        tell("reading its weights")
        require_one_save(source.config_file, source.config, source.weights)
        with open_weights(source.weights, "") as file:
            weights = Weights(file, names := Names(module))
            if "head" not in settings and _lacks_its_head(conversion, weights):
                headless = {**settings, "head": None}
                return load(source, headless, dtype, device, strategy, None, adapter, progress)
            if _untie_where_values_differ(module, weights):
                conversion = request.converted(tell)
            model = request.lazy_model(conversion, names, weights.keys)
            model = loading.placed(model, device, strategy)
            new = _new_head(model, weights) if num_labels or "head" in settings else []
            optional = _optional(model, conversion, weights)
            ignore = [*unused_keys(module, weights, conversion.lists), *new, *optional]
            model = load_source(
                model, weights, Options(True, None, None, ignore, None, False), progress
            )
        lazy = {x.path: x.value for x in leaves(model) if isinstance(x.value, Placeholder)}
        key = jax.random.key(0)
        model = set_leaves(model, {k: x.materialize(key) for k, x in lazy.items() if k in optional})
        tell("comparing it with PyTorch")
        model = checked(model, conversion)
    return loading.with_adapter(model, source) if adapter else model


def _lacks_its_head(conversion: Conversion, weights: Weights) -> bool:
    """sentence-transformers saves an encoder alone, under the config of a masked language model."""
    prefix = f"{conversion.module.base_model_prefix}."
    own = {name for name in conversion.module.state_dict() if not name.startswith(prefix)}
    has_prefix = any(key.startswith(prefix) for key in weights.keys.values())
    return conversion.head == "masked_lm" and not has_prefix and own.isdisjoint(weights.shapes)


def _untie_where_values_differ(module: Any, weights: Weights) -> bool:
    """transformers takes such a file's word over the config's."""
    tied = module.all_tied_weights_keys
    apart = [name for name, source in tied.items() if weights.differ(name, source)]
    for name in apart:
        owner, _, field = name.rpartition(".")
        own = torch.nn.Parameter(torch.empty_like(module.get_parameter(name)))
        own.is_drawn = True
        setattr(module.get_submodule(owner), field, own)
        del tied[name]
    return bool(apart)


def _absent(model: Any, weights: Weights) -> list[str]:
    """The model's arrays that the file has under none of their names."""
    links = ties(model)
    found = {links.get(name, name) for name in weights.shapes}
    return [x.path for x in leaves(model) if x.kind != "constant" and x.path not in found]


def _new_head(model: Any, weights: Weights) -> list[str]:
    """The classifier's layers that the file lacks, or has in another size. They stay lazy."""
    own = {path: x.shape for path, x in ex.params(model).items()}
    heads = tuple(f"{name}." for name in model.classifiers)
    paths = [path for path in own if path.startswith(heads) or "pooler." in path]
    unfit = {x.rpartition(".")[0] for x in paths if own[x] != weights.shapes.get(x)}
    return [path for path in paths if path.rpartition(".")[0] in unfit]


def _optional(model: Any, conversion: Conversion, weights: Weights) -> list[str]:
    """What the file may lack: transformers says so, it is not learnt, or no output needs it."""
    module = conversion.module
    declared = "|".join(["$^", *(getattr(module, "_keys_to_ignore_on_load_missing", None) or ())])
    programs = {"": conversion.inference.program} | {
        k: x[1] for k, x in conversion.inference.blocks.items()
    }
    read = {
        f"{path}.{step.args[0]}".lstrip(".")
        for path, program in [*programs.items(), ("", conversion.inference.head)]
        for step in (program.block.instructions if program else ())
        if step.operator == "read"
    }
    whole = conversion.inference.program.block
    called, heard = (
        {step.args[0] for step in block.instructions if step.operator == "layer"}
        for block in (whole, needed(*whole, has_effects=False))
    )
    layers = tuple(f"{path}." for path in conversion.tree.layers if path not in called - heard)
    fixed = {path for path, x in module.named_parameters() if not x.requires_grad}
    return [
        path
        for path in _absent(model, weights)
        if re.search(declared, path)
        or path in fixed
        or not (path in read or path.startswith(layers))
    ]
