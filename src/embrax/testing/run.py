"""Running the checks over a case."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import jax

from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError
from embrax.core.module.base import Module
from embrax.testing import derivatives, export, objects, outputs, transforms
from embrax.testing.case import Case, ErrorCase
from embrax.testing.compare import NotApplicable
from embrax.testing.subject import Subject


class _Check(NamedTuple):
    """`repeat` says when to run again in eval mode: "new" is only if that is another program."""

    run: Callable[[Subject], None]
    repeat: Literal["never", "new", "always"]
    is_essential: bool = False


_CHECKS = {
    "forward": _Check(outputs.check_forward, "always", is_essential=True),
    "mutation": _Check(outputs.check_mutation, "always"),
    "reference": _Check(outputs.check_reference, "always"),
    "train_eval": _Check(outputs.check_train_eval, "never"),
    "inplace": _Check(outputs.check_inplace, "new"),
    "dtype_argument": _Check(objects.check_dtype_argument, "never"),
    "device_argument": _Check(objects.check_device_argument, "never"),
    "lazy_shapes": _Check(objects.check_lazy_shapes, "never"),
    "repr": _Check(objects.check_repr, "always"),
    "pickle": _Check(objects.check_pickle, "new"),
    "deepcopy": _Check(objects.check_deepcopy, "new"),
    "retrace": _Check(objects.check_retrace, "never"),
    "jit": _Check(transforms.check_jit, "new", is_essential=True),
    "dtypes": _Check(outputs.check_dtypes, "new"),
    "gradients": _Check(derivatives.check_gradients, "new"),
    "frozen_gradients": _Check(derivatives.check_frozen_gradients, "new"),
    "forward_mode": _Check(derivatives.check_forward_mode, "new"),
    "second_derivatives": _Check(derivatives.check_second_derivatives, "new"),
    "donation": _Check(derivatives.check_donation, "new"),
    "strides": _Check(outputs.check_strides, "new"),
    "channels_last": _Check(outputs.check_channels_last, "new"),
    "vmap": _Check(transforms.check_vmap, "new"),
    "pmap": _Check(transforms.check_pmap, "new"),
    "shard_map": _Check(transforms.check_shard_map, "new"),
    "export": _Check(export.check_export, "new"),
    "device_move": _Check(transforms.check_device_move, "new"),
    "accelerator": _Check(transforms.check_accelerator, "new"),
}

CHECKS = tuple(_CHECKS)
"""The names of the checks, in the order in which they run."""


@dataclasses.dataclass(frozen=True)
class Report:
    """The checks that passed, and for each of the others the reason why it did not run."""

    passed: tuple[str, ...]
    skipped: Mapping[str, str]


def _names(argument: str, given: Collection[str]) -> list[str]:
    names = [given] if isinstance(given, str) else given
    return [require_choice(f"Each name in {argument}", name, CHECKS) for name in names]


def _describe(error: Exception) -> str:
    return str(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"


def _same_program(first: Subject, second: Subject) -> bool:
    try:
        return first.program_text() == second.program_text()
    except Exception:  # The check that needs the program reports why there is none.
        return False


def check_case(
    case: Case, *, only: Collection[str] | None = None, skip: Collection[str] = ()
) -> Report:
    """Runs the checks on a case, in training and eval mode. See `check_module`."""
    wanted = set(CHECKS if only is None else _names("only", only)) - set(_names("skip", skip))
    try:
        training = Subject.create(case)
    except Exception as error:
        raise AssertionError(f"{case.name} failed the check 'init': {_describe(error)}") from error
    evaluating = training.having(model=training.model.eval())
    is_new = functools.cache(lambda: not _same_program(training, evaluating))
    reasons = dict.fromkeys(CHECKS, "it was left out")
    passed: set[str] = set()
    failures: dict[str, tuple[str, Exception]] = {}

    def attempt(name: str, subject: Subject) -> None:
        try:
            _CHECKS[name].run(subject)
        except NotApplicable as reason:
            reasons[name] = str(reason)
        except Exception as error:
            failures[name] = "training" if subject.model.training else "eval", error
        else:
            passed.add(name)

    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        for name, check in _CHECKS.items():
            if name not in wanted:
                continue
            attempt(name, training)
            if name not in failures and (
                check.repeat == "always" or (check.repeat == "new" and is_new())
            ):
                attempt(name, evaluating)
            if name in failures and check.is_essential:
                break
    if failures:
        lines = [
            f"{case.name} failed the check {name!r} in {mode} mode: {_describe(error)}"
            for name, (mode, error) in failures.items()
        ]
        raise AssertionError("\n".join(lines)) from next(iter(failures.values()))[1]
    return Report(
        tuple(name for name in CHECKS if name in passed),
        {name: reason for name, reason in reasons.items() if name not in passed},
    )


def check_module(
    make: Callable[..., Module],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    modes_differ: bool | None = None,
    random: bool = False,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
) -> Report:
    """Checks that `make()(*inputs, **kwargs)` behaves like a built-in layer.

    `make` is a class, a partial or any function that builds the module, lazy or initialised.
    `reference`, `modes_differ` and `random` are as in `Case`. `only` and `skip` take names from
    `CHECKS`. Raises an `AssertionError` that names each check that failed.

    >>> import numpy as np
    >>> from embrax import nn
    >>> check_module(lambda: nn.Linear(3, 2), np.ones((4, 3)), only=["pickle", "retrace"]).passed
    ('pickle', 'retrace')
    """
    if isinstance(make, Module) or not callable(make):
        raise ConfigError(
            "make must build the module, as a class or `lambda: Net(10)` does, "
            f"but got an instance of {type(make).__name__}."
        )
    name = getattr(getattr(make, "func", make), "__name__", "<lambda>")
    name = "The module" if name == "<lambda>" else name
    case = Case(name, make, inputs, reference, kwargs or {}, modes_differ, random)
    return check_case(case, only=only, skip=skip)


def check_error(case: ErrorCase) -> None:
    """Checks that `case.run()` raises the stated type and message."""
    failed = f"{case.name} failed the check 'errors': expected {case.error.__name__}"
    try:
        case.run()
    except case.error as error:
        if not re.search(case.match, str(error)):
            raise AssertionError(f"{failed} matching {case.match!r}, but got: {error}") from error
    except Exception as error:
        raise AssertionError(f"{failed}, but got {type(error).__name__}: {error}") from error
    else:
        raise AssertionError(f"{failed}, but nothing was raised.")
