"""Dotted paths, and the glob patterns that select them."""

import difflib
import fnmatch
import hashlib
from collections.abc import Collection, Iterable

from embrax.core.errors import ConfigError


def join(*parts: object) -> str:
    """Joins path parts with dots, leaving out empty ones."""
    return ".".join(text for text in map(str, parts) if text)


def is_under(path: str, prefix: str) -> bool:
    """Whether `path` is `prefix` or lies below it."""
    return not prefix or path == prefix or path.startswith(prefix + ".")


def matches(path: str, pattern: str) -> bool:
    """Whether the glob matches the whole path, or a module above it."""
    return (
        is_under(path, pattern)
        or fnmatch.fnmatchcase(path, pattern)
        or fnmatch.fnmatchcase(path, pattern + ".*")
    ) and bool(pattern)


def suggest(wrong: str, paths: Iterable[str]) -> str:
    """A sentence that names the paths, or modules above them, that are nearest to `wrong`."""
    known: dict[str, None] = {}
    for path in paths:
        parts = path.split(".")
        known.update((".".join(parts[:end]), None) for end in range(len(parts), 0, -1))
    known.pop("", None)
    if not known:
        return "There are none."
    endings = [path for path in known if path.endswith("." + wrong)]
    nearest = endings[:3] or difflib.get_close_matches(wrong, known, n=3, cutoff=0)
    return f"The nearest paths are: {', '.join(nearest)}."


def select(paths: Collection[str], patterns: Iterable[str], what: str) -> list[str]:
    """The paths that any pattern matches. A pattern that matches none is an error."""
    chosen: set[str] = set()
    below: dict[str, list[str]] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ConfigError(
                f"A pattern is a string such as 'blocks.*.bias', but got {pattern!r}. "
                "Pass each pattern as an argument of its own."
            )
        if any(sign in pattern for sign in "*?["):
            found = [path for path in paths if matches(path, pattern)]
        else:  # A plain path is looked up, since a caller may name every layer of a deep model.
            for path in () if below else paths:
                above = path
                while above:
                    below.setdefault(above, []).append(path)
                    above = above.rpartition(".")[0]
            found = below.get(pattern, [])
        if not found:
            raise ConfigError(f"{pattern!r} matches no {what}. {suggest(pattern, paths)}")
        chosen.update(found)
    return [path for path in paths if path in chosen]


def stable_hash(text: str) -> tuple[int, int]:
    """Two 32-bit words that depend on `text` alone, in every process and release."""
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")
