"""A model of transformers whose forward pass is a converted graph."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import embrax as ex
from embrax.core.node import ties
from embrax.core.static import FrozenDict
from embrax.interop.runtime.modules import Submodule, run_forward, to_numpy
from embrax.interop.runtime.program import Block, Program
from embrax.models.converted.blocks import Graph, ModelRun
from embrax.models.converted.reading import Reading, reading_as
from embrax.models.hub.companions import companions_to_write
from embrax.models.hub.config import HubConfig
from embrax.models.hub.format import Writing
from embrax.models.hub.shards import outline_of, require_described, with_plain_layers, write_model

_parsed = functools.lru_cache(32)(json.loads)


def _hidden(default: Any) -> Any:
    return dataclasses.field(default=default, repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertedConfig(HubConfig):
    """transformers' settings, with its defaults, as attributes. They are fixed in the graph.

    Attributes:
        resolved: The JSON of all those settings.
        saving: The JSON of the layers' `outline`, the `keys` that differ from their paths, the
            `tied` keys that a file may lack, and any `refusal` to save.
    """

    head: str | None = None
    resolved: str = _hidden("{}")
    saving: str = _hidden("{}")

    def __getattr__(self, name: str) -> Any:
        if name not in (settings := _parsed(vars(self).get("resolved", "{}"))):
            raise AttributeError(f"The config has no setting {name!r}.")
        return settings[name]


def constant(values: Any, key: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Starts a small parameter, such as a norm's weight, as transformers does."""
    return jnp.broadcast_to(jnp.asarray(values, dtype), shape)


class Default(NamedTuple):
    """An input that may be left out. It is all `value`, with these axes of the input `like`."""

    like: str
    axes: tuple[int, ...]
    value: int


class Decoding(NamedTuple):
    """How a graph reads tokens a few at a time.

    Attributes:
        encoder: What does not depend on the decoder's tokens. Its result is what `step` needs.
        step: The rest.
        head: From features to logits.
        longest: The most tokens that the model takes.
        uncached: Why each new token takes a pass over all, if it does.
        unpacked: Why a row cannot hold several documents, if it cannot.
        refusal: Why the model cannot generate, if it cannot.
    """

    encoder: Block
    step: Block
    head: Program
    longest: int
    uncached: str
    unpacked: str
    refusal: str


@dataclasses.dataclass(frozen=True, repr=False)
class ModelGraph(Graph):
    """`shown` names the outputs that a call gives. With none, it gives all.

    `ignored` names what a tokenizer gives, and transformers' model takes without reading it.
    """

    defaults: Mapping[str, Default] = _hidden(FrozenDict())
    ignored: tuple[str, ...] = _hidden(())
    shown: tuple[str, ...] = _hidden(())
    decoding: Decoding | None = dataclasses.field(default=None, repr=False, compare=False)
    notes: str = _hidden("")
    """Stands for `decoding` where graphs are compared."""


class ConvertedModel(Submodule):
    """Takes the tensors that the model of transformers takes, and gives its logits.

    Without a head it gives the last hidden states, and `outputs` has all else.
    """

    classifiers: ClassVar[tuple[str, ...]] = (
        *("score", "classifier", "pre_classifier", "classification_head", "qa_outputs"),
    )
    tensor_rules: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("*.[qkv]_proj", "*.gate_proj", "*.up_proj", "*.fc1", "lm_head"), 0),
        **dict.fromkeys(("*.o_proj.weight", "*.down_proj.weight", "*.fc2.weight"), 1),
    }

    _graph: ModelGraph = ex.skip()
    config: ConvertedConfig
    generation_config: Mapping[str, Any] | None

    @property
    def main_input_name(self) -> str:
        return self._graph.forward.interface.positional[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs, shown = self.outputs(*args, **kwargs), self._graph.shown
        if len(shown) > 1:
            return jnp.stack([outputs[name] for name in shown], -1)
        return outputs[shown[0]] if shown else outputs

    def outputs(self, *args: Any, **kwargs: Any) -> Any:
        """All that transformers' model gives, by attribute or key."""
        inputs, reading = self.completed(args, kwargs)
        with reading_as(reading):
            return run_forward(self, self._graph.forward, (), inputs, ModelRun)

    def completed(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Reading]:
        """A call's inputs by name, with those that it may leave out."""
        given = self._graph.forward.interface.flattened(args, {})
        for name in given.keys() & kwargs.keys():
            raise TypeError(f"The model got two values for {name}.")
        given |= {name: x for name, x in kwargs.items() if name not in self._graph.ignored}
        given = {name: _as_array(x) for name, x in given.items() if x is not None}
        has_padding = any(name.endswith("attention_mask") for name in given)
        for name, (like, axes, value) in self._graph.defaults.items():
            if name not in given and np.ndim(given.get(like, 0)) > max(axes):
                given[name] = jnp.full([given[like].shape[axis] for axis in axes], value, jnp.int32)
        return given, Reading(has_padding)

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        max_shard_size: int | str = "5GB",
        dtype: DTypeLike | None = None,
    ) -> None:
        """Writes a folder that transformers loads, with the tokenizer that came with the model."""
        model, saving = with_plain_layers(self), json.loads(self.config.saving)
        if saving["refusal"]:
            raise ex.ConfigError(f"{saving['refusal']} Use ex.save(model, path).")
        content, outline = json.loads(self.config.others), stored_outline(model)
        described = _with_vocabulary_of(outline, saving["outline"], content, self.config)
        require_described(outline, described)
        links = ties(model)
        tied = {*links, *links.values()}
        if untied := [path for path in saving["tied"] if path not in tied]:
            content["tie_word_embeddings"] = False
        keys = {path: path for path in links} | saving["keys"]
        keys |= {path: None for path in saving["tied"] if not untied}
        writing = Writing(content, self.generation_config, keys=keys)
        companions = companions_to_write(self.config, content)
        write_model(model, writing, folder, max_shard_size, dtype, companions)

    def torch_name(self, path: str) -> str:
        return path


def _as_array(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return np.asarray(value)
    return to_numpy(value) if hasattr(value, "detach") else value


def stored_outline(model: ex.Module) -> dict[str, Any]:
    """As it comes back from JSON, and with each tied parameter under all its paths."""
    outline = outline_of(model)
    outline |= {alias: outline[source] for alias, source in ties(model).items()}
    return dict(json.loads(json.dumps(outline)))


def _with_vocabulary_of(
    outline: Mapping[str, Any], described: dict[str, Any], content: dict[str, Any], config: Any
) -> dict[str, Any]:
    """What the config describes, once `content` has the size of a vocabulary that has grown."""
    old = getattr(config, "vocab_size", None)
    by_token = [k for k, x in described.items() if isinstance(x, list) and x[:1] == [old]]
    sizes = {outline[path][0] for path in by_token if path in outline}
    if len(sizes) != 1 or sizes == {old}:
        return described
    (content.get("text_config") or content)["vocab_size"] = new = sizes.pop()
    return described | {path: [new, *described[path][1:]] for path in by_token}
