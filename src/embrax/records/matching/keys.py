"""The options that translate between a file's keys and a model's paths."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from embrax.core.errors import ConfigError
from embrax.core.paths import select
from embrax.records.record import ancestors

Patterns: TypeAlias = str | Iterable[str] | None
Rules: TypeAlias = Mapping[str, str] | Mapping[re.Pattern[str], str] | None


def as_patterns(option: str, patterns: Patterns) -> list[str]:
    if patterns is not None and not isinstance(patterns, Iterable):
        raise ConfigError(
            f"{option} takes a list of patterns such as ['head.*'], but got {patterns!r}."
        )
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def as_prefix(prefix: str | None) -> str:
    """The prefix, with the dot that a bare module name lacks."""
    if not isinstance(prefix, str | None):
        raise ConfigError(f"prefix must be a string such as 'transformer.', but got {prefix!r}.")
    return prefix + "." if prefix and prefix[-1].isalnum() else prefix or ""


def apply_rules(names: Mapping[str, str], rules: Rules) -> tuple[dict[str, str], list[str]]:
    """`names` with every rule applied in turn to its values, and the rules that found nothing."""
    if not isinstance(rules, Mapping | None):
        raise ConfigError(f"rename takes a dict of regex to replacement, but got {rules!r}.")
    result, idle = dict(names), []
    for rule, replacement in (rules or {}).items():
        try:
            regex = re.compile(rule)
            if not any(map(regex.search, result.values())):
                idle.append(regex.pattern)
            result = {key: regex.sub(replacement, name) for key, name in result.items()}
        except (re.error, TypeError, IndexError) as error:
            raise ConfigError(
                f"The rename rule {rule!r}: {replacement!r} is not a valid regex and "
                f"replacement for re.sub: {error}."
            ) from None
    return result, idle


def select_matrices(shapes: Mapping[str, tuple[int, ...]], patterns: Patterns) -> set[str]:
    """The matrices that `transpose` names. A bias under a named module is left as it is."""
    chosen = select(shapes, as_patterns("transpose", patterns), "tensor to transpose")
    for name in chosen:
        if len(shapes[name]) > 2:
            raise ConfigError(
                f"transpose swaps the two axes of a matrix, but {name} has shape {shapes[name]}. "
                "Narrow the pattern."
            )
    return {name for name in chosen if len(shapes[name]) == 2}


def collisions(names: Mapping[str, str]) -> dict[str, list[str]]:
    """Each new name that several old ones share."""
    groups: dict[str, list[str]] = {}
    for old, new in names.items():
        groups.setdefault(new, []).append(old)
    return {new: olds for new, olds in groups.items() if len(olds) > 1}


def move_classes(classes: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    """The class names after a renaming. A module moves with the tensors inside it.

    A path that tensors reach from modules of different classes has no class.
    """
    found: dict[str, set[str]] = {}
    for old, new in names.items():
        for above in ancestors(old):
            inside = old[len(above) :]
            if above in classes and new.endswith(inside):
                found.setdefault(new.removesuffix(inside), set()).add(str(classes[above]))
    return {path: kinds.pop() for path, kinds in found.items() if len(kinds) == 1}
