"""The rows of a conformance table."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """One module, one call of it, and what is claimed about that call.

    `make()` builds the module, lazy or initialised. `inputs` and `kwargs` are the arguments of the
    call. `reference(module, *inputs, **kwargs)` computes the output in NumPy, from a module whose
    leaves are float64 NumPy arrays. `modes_differ` says whether training and evaluation give
    different outputs (`None` claims nothing). With `random`, the reference holds in evaluation
    mode only.
    """

    name: str
    make: Callable[..., Any]
    inputs: tuple[Any, ...]
    reference: Callable[..., Any] | None = None
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    modes_differ: bool | None = False
    random: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class ErrorCase:
    """A mistake: `run()` must raise `error`, with a message that the regex `match` finds."""

    name: str
    run: Callable[[], object]
    error: type[BaseException]
    match: str
