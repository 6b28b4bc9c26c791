"""The rules of the operators that `from_transformers/idioms.py` puts into a graph."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax.core.forward.faults import require_valid
from embrax.interop.runtime.table import torch_rule


@torch_rule("embrax.at_last_mark")
def _at_last_mark(states: Array, marks: Array) -> Array:
    """Each row's state at its last end-of-text token. Shapes: `(batch, tokens, width)`."""
    last = jnp.where(marks, jnp.arange(marks.shape[1])[None], -1).max(1)
    message = "Row {} has no eos_token_id, at which this model classifies. End each text with it."
    require_valid(last >= 0, jnp.arange(marks.shape[0]), message)
    picked = jnp.take_along_axis(states, last[:, None, None], 1)[:, 0]
    return jnp.where(last[:, None] >= 0, picked, jnp.nan)


@torch_rule("embrax.own_backward")
def _own_backward(x: Array, name: str) -> Array:
    def refuse(primals: Any, tangents: Any) -> Any:
        raise ex.ConfigError(
            f"In transformers, {name} has a backward pass of its own, which is not converted, so "
            "there is no gradient through it. Freeze the layers before it, or train in PyTorch."
        )

    unchanged = jax.custom_jvp(lambda x: x)
    unchanged.defjvp(refuse)
    return unchanged(x)  # type: ignore[no-any-return]
