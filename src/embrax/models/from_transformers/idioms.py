"""Stand-ins for two habits of transformers' code that would tie a graph to one input."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from embrax.models.from_transformers.operators import define

_at_last_mark = define(
    "at_last_mark(Tensor states, Tensor marks) -> Tensor",
    lambda states, marks: states.new_empty(states.shape[0], states.shape[2]),
)


def classifies_at_eos(module: Any) -> bool:
    return bool(module.config.is_encoder_decoder) and hasattr(module, "classification_head")


class _PickingLast(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`states[is_eos, :]` has a row for each such token, of which a classifier keeps the last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and args[0].ndim == 3 and type(args[1]) is tuple:
            marks = args[1][0]
            if torch.is_tensor(marks) and marks.dtype == torch.bool and marks.ndim == 2:
                return _at_last_mark(args[0], marks)
        return func(*args, **(kwargs or {}))


def _is_asked_about_positions() -> bool:
    """A model that is told it is being traced resizes its table of positions for any image."""
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    assert caller is not None
    is_models = caller.f_globals["__name__"].startswith("transformers.models.")
    return is_models and "pos" in caller.f_code.co_name


@contextlib.contextmanager
def for_any_input(module: Any) -> Iterator[None]:
    """This changes `module`, which is about to be exported."""
    if classifies_at_eos(module):
        forward = module.forward

        def picking_last(**inputs: Any) -> Any:
            with _PickingLast():
                return forward(**inputs)

        module.forward = picking_last
    with mock.patch.object(torch.jit, "is_tracing", _is_asked_about_positions):
        yield
