"""What a generation is given, what it has so far, and how it calls the model."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax.models.generation.choice import Choice
from embrax.models.generation.constraints import Constraints


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


class Reader(NamedTuple):
    """A model, and for an encoder-decoder what its `encode` gave, as `{"encoded": ...}`."""

    model: Any
    context: dict[str, Any]

    def empty_cache(self, batch_size: int, slots: int) -> Any:
        return self.model.empty_cache(batch_size, slots, **self.context)

    def read(self, ids: Array, mask: Array, cache: Any) -> tuple[Array, Any]:
        """The logits after these tokens, and the cache with them."""
        call = self.model.decode if self.context else self.model
        result = call(ids, mask, cache=cache, **self.context)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ex.ConfigError(
                f"Called with cache=, {type(self.model).__name__} must return (logits, cache), "
                f"but gave {type(result).__name__}."
            )
        logits, cache = result
        return logits[:, -1].astype(jnp.promote_types(logits.dtype, jnp.float32)), cache


class Stops(NamedTuple):
    """A row ends at one of `tokens`, or after `count` steps, and is then filled with `filler`."""

    tokens: Any
    filler: Any
    count: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hook:
    """The user's `process_logits`, which sees the prompts as they were given."""

    function: Any
    prompts: Any
    count: int = _static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Search:
    """transformers' settings of a beam search."""

    length_penalty: Any
    early_stopping: bool | str = _static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """What stays the same while one batch of prompts is continued.

    The slots from `first` to `start` are read in chunks. Each prompt's last token is at `start`.
    """

    reader: Reader
    first: Any
    start: Any
    stops: Stops
    constraints: Constraints
    hook: Hook | None
    search: Search | None
    rng: Array | None
    choice: Choice
    top_k: int | None = _static()
    chunk_size: int = _static()


class Rows(NamedTuple):
    """Each is `(batch, slots)`. `mask` is false at padding, and where nothing is written yet."""

    tokens: Any
    mask: Any
    log_probs: Any

    def with_column(self, at: Any, *column: Array) -> "Rows":
        return Rows(*(x.at[:, at].set(new) for x, new in zip(self, column, strict=True)))

    def taken(self, index: Any) -> "Rows":
        return Rows(*(x[index] for x in self))


class Progress(NamedTuple):
    """The rows after `step` new tokens, those that have ended or failed, and a search's beams."""

    step: Any
    rows: Rows
    ended: Any
    failed: Any
    beams: Any


def take_rows(tree: Any, other: Any, index: Any, count: int) -> Any:
    """Rows of a pytree that has `count`. Its shapes for `other` rows tell where each has them."""

    def take(x: Array, like: Any) -> Array:
        axes = [i for i, size in enumerate(x.shape) if size != like.shape[i]]
        for axis in axes:  # A row may take several places of the axis, as one for each head.
            split = x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])
            x = jax.lax.collapse(jnp.take(split, index, axis, mode="clip"), axis, axis + 2)
        return x

    return jax.tree.map(take, tree, other)
