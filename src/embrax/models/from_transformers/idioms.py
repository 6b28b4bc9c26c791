"""Stand-ins for the habits of transformers' code that a plain export would not carry over."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from embrax.models.from_transformers.operators import define, files_of

_at_last_mark = define(
    "at_last_mark(Tensor states, Tensor marks) -> Tensor",
    lambda states, marks: states.new_empty(states.shape[0], states.shape[2]),
)
_own_backward = define(
    "own_backward(Tensor x, str name) -> Tensor", lambda x, _: x.new_empty(x.shape)
)
_FUNCTION = type(torch.autograd.Function)
_DERIVATIVES = "GeLUFunction", "XSoftmax", "XDropout", "SqrtBoundDerivative"
"""The hand-written backward passes that are the derivative of their forward pass, where finite."""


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


def _marking_backward(apply: Any, name: str, *args: Any) -> Any:
    def marked(x: Any) -> Any:
        return _own_backward(x, name) if torch.is_tensor(x) and x.is_floating_point() else x

    result = apply(*args)
    return tuple(map(marked, result)) if isinstance(result, tuple) else marked(result)


def _with_own_backward(module: Any) -> set[Any]:
    held = (x for file in files_of(module) for x in vars(file).values() if type(x) is _FUNCTION)
    return {x for x in held if x is not torch.autograd.Function and x.__name__ not in _DERIVATIVES}


@contextlib.contextmanager
def with_stand_ins(module: Any) -> Iterator[None]:
    """This changes `module`, which is about to be exported."""
    if classifies_at_eos(module):
        forward = module.forward

        def picking_last(**inputs: Any) -> Any:
            with _PickingLast():
                return forward(**inputs)

        module.forward = picking_last
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.jit, "is_tracing", _is_asked_about_positions))
        for cls in _with_own_backward(module):
            apply = functools.partial(_marking_backward, cls.apply, cls.__name__)
            stack.enter_context(mock.patch.object(cls, "apply", apply))
        yield
