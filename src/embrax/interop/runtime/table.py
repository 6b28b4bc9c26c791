"""The table of what each PyTorch operator does in JAX."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from embrax.core.errors import ConfigError

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(ConfigError):
    """A rule cannot give PyTorch's result for these arguments."""


class Rule(NamedTuple):
    function: Callable[..., Any]
    is_random: bool


class Mutated(NamedTuple):
    """A rule's result, and the new values of the positional arguments that the operator writes."""

    result: Any
    changes: Mapping[int, Any]


RULES: dict[str, Rule] = {}


def torch_rule(*operators: str, random: bool = False) -> Callable[[Function], Function]:
    """Makes the decorated function what `ex.from_torch` runs for these operators.

    `"aten.add"` covers every overload and the in-place form, and `"aten.add.Tensor"` one overload.
    The function gets all the arguments of the operator's schema, with JAX arrays for tensors. With
    `random=True` it also gets `rng=`, a function that gives a new key.
    """
    if not operators or not all(isinstance(x, str) and x.count(".") in (1, 2) for x in operators):
        raise ConfigError(
            f"torch_rule takes names such as 'aten.add' or 'aten.add.Tensor', but got {operators}."
        )

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(operators, Rule(function, random)))
        return function

    return register


def aten_rules(
    functions: Mapping[str, Callable[..., Any]],
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
    random: bool = False,
) -> None:
    """Registers `wrap` of each function, under the ATen names in its key: `"abs absolute"`."""
    for names, function in functions.items():
        torch_rule(*(f"aten.{name}" for name in names.split()), random=random)(wrap(function))


def rule_name(operator: str) -> str | None:
    """The key in `RULES` that covers an operator. In-place forms share the plain one."""
    space, name, overload = operator.split(".")
    plain = f"__{name[3:]}" if name.startswith("__i") else name
    plain = plain if plain.endswith("__") else plain.removesuffix("_")
    keys = (f"{space}.{x}{end}" for x in (name, plain) for end in (f".{overload}", ""))
    return next((key for key in keys if key in RULES), None)


def find_rule(operator: str) -> Rule | None:
    """The rule for a full name such as `"aten.add_.Tensor"`."""
    return RULES.get(rule_name(operator) or "")
