"""Saying how a record differs from a model, and which options would make it fit."""

import collections
import dataclasses
import difflib
import re
from collections.abc import Iterator, Mapping

from embrax.records.record import ancestors

Shapes = Mapping[str, tuple[int, ...]]
_COMPARISONS = 20_000  # Keeps the search for look-alikes quick when nothing matches.
_MOST_LINES, _LONGEST_LINE = 16, 300

_NUMBER = re.compile(r"[0-9]+")


@dataclasses.dataclass
class Mismatch:
    """`faults` holds the kind and description of everything but missing and unexpected keys."""

    missing: Shapes
    unexpected: Shapes
    faults: list[tuple[str, str]]
    loaded: list[str]

    def lines(self) -> str:
        guesses = self._guesses(self._by_prefix())
        if self._reordering(guesses):
            guesses = self._guesses({})
        unsound = self._reordering(guesses)
        guesses = {key: guess for key, guess in guesses.items() if guess[1] not in unsound}
        rows = [("missing", path) for path in self.missing]
        for key in self.unexpected:
            hint = (
                f"  (did you mean {guesses[key][0]}? pass {guesses[key][1]})"
                if key in guesses
                else ""
            )
            rows.append(("unexpected", key + hint))
        by_kind = collections.defaultdict(list)
        for kind, text in [*rows, *self.faults]:
            by_kind[kind].append(text[:_LONGEST_LINE])
        for texts in by_kind.values():
            if len(texts) > _MOST_LINES:
                texts[_MOST_LINES:] = [f"and {len(texts) - _MOST_LINES:,} more"]
        return "\n".join(
            f"  {kind:<11} {text}" for kind, texts in by_kind.items() for text in texts
        )

    def _by_prefix(self) -> dict[str, tuple[str, str]]:
        guesses: dict[str, tuple[str, str]] = {}
        votes = collections.Counter(
            above + "."
            for key in self.unexpected
            for above in ancestors(key)
            if key[len(above) + 1 :] in self.missing
        )
        for prefix, _ in votes.most_common(1):
            if not any(key.startswith(prefix) for key in self.loaded):
                for key in self.unexpected:
                    if key.startswith(prefix) and key.removeprefix(prefix) in self.missing:
                        guesses[key] = key.removeprefix(prefix), f'prefix="{prefix}"'
        return guesses

    def _guesses(self, known: Mapping[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
        """For unexpected keys, the missing path that each may be, and the option that says so."""
        guesses = dict(known)
        old_series, new_series = _series(self.unexpected), _series(self.missing)
        taken = {path for path, _ in guesses.values()}
        left = {path: shape for path, shape in self.missing.items() if path not in taken}
        budget = _COMPARISONS
        for key, shape in self.unexpected.items():
            if key in guesses or budget < 0:
                continue
            budget -= len(left)
            path = _nearest(key, shape, left)
            if path is None:
                continue
            # Numbering may start at 0 or 1 and skip activations, so equal series pair in order.
            olds = [x for x in old_series[_form(key), shape] if x not in guesses]
            news = [x for x in new_series[_form(path), left[path]] if x in left]
            path = news[olds.index(key)] if len(olds) == len(news) else path
            regex, replacement = next(
                rule for rule in _rules(key, path) if self._is_safe(*rule, key, path)
            )
            for other in self.unexpected:
                new = re.sub(regex, replacement, other)
                if other not in guesses and left.pop(new, None) is not None:
                    guesses[other] = new, f'rename={{r"{regex}": "{replacement}"}}'
        return guesses

    def _reordering(self, guesses: Mapping[str, tuple[str, str]]) -> set[str]:
        """The options that would shuffle numbered layers, which may then load without an error."""
        moves = {key: key for key in self.loaded} | {key: x[0] for key, x in guesses.items()}
        groups = collections.defaultdict(list)
        for key in sorted(moves, key=_numbers):
            groups[_form(key), _form(moves[key])].append(key)
        return {
            guesses[key][1]
            for keys in groups.values()
            if keys != sorted(keys, key=lambda x: _numbers(moves[x]))
            for key in keys
            if key in guesses
        }

    def _is_safe(self, regex: str, replacement: str, key: str, path: str) -> bool:
        """Whether the rule gives `path`, and leaves alone the keys that fit already."""
        search = re.compile(regex).search
        return re.sub(regex, replacement, key) == path and not any(map(search, self.loaded))


def _form(name: str) -> str:
    return _NUMBER.sub("0", name)


def _numbers(name: str) -> list[tuple[int, str]]:
    return [(len(digits), digits) for digits in _NUMBER.findall(name)]


def _series(shapes: Shapes) -> dict[tuple[str, tuple[int, ...]], list[str]]:
    """The names, in order, grouped by shape and by what they are without their numbers."""
    groups = collections.defaultdict(list)
    for name in sorted(shapes, key=_numbers):
        groups[_form(name), shapes[name]].append(name)
    return groups


def _nearest(key: str, shape: tuple[int, ...], paths: Shapes) -> str | None:
    def likeness(path: str) -> tuple[bool, bool, float]:
        same_end = path.rpartition(".")[2] == key.rpartition(".")[2]
        return paths[path] == shape, same_end, difflib.SequenceMatcher(None, key, path).ratio()

    alike = [
        x for x in paths if "\\" not in x and sorted(map(str, paths[x])) == sorted(map(str, shape))
    ]
    best = max(alike, key=likeness, default=None)
    return best if best is not None and (likeness(best)[1] or likeness(best)[2] > 0.5) else None


def _rules(key: str, path: str) -> Iterator[tuple[str, str]]:
    """Rules that may turn `key` into `path`, from the widest to one for that key alone."""
    old, new = key.split("."), path.split(".")
    tail = head = 0
    while tail < min(len(old), len(new)) and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    while head + tail < min(len(old), len(new)) - 1 and old[head] == new[head]:
        head += 1

    def part(parts: list[str], start: int) -> str:
        inner = "".join(f"{x}." for x in parts[start : len(parts) - tail])
        return ("." if start else "") + (inner if tail else inner[:-1])

    for start in (head, 0):
        regex = ("" if start else "^") + re.escape(part(old, start)) + ("" if tail else "$")
        yield regex, part(new, start)
    yield f"^{re.escape(key)}$", path
