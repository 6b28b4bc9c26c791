"""The curves of a run."""

import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embrax.core.checks import import_extra
from embrax.core.errors import ConfigError
from embrax.records.atomic import PathLike, as_path, replacing


class History(Mapping[str, list[float]]):
    """Each metric's values in order: one for each step, or for each validation as `val_<name>`."""

    def __init__(self) -> None:
        self._curves: dict[str, tuple[array.array[int], array.array[float]]] = {}
        self._lists: dict[str, list[float]] = {}

    def __getitem__(self, name: str) -> list[float]:
        values, known = self._curves[name][1], self._lists.setdefault(name, [])
        known += values[
            len(known) :
        ]  # So a callback that reads it often takes no longer each time.
        return known

    def __contains__(self, name: object) -> bool:
        return name in self._curves

    def __iter__(self) -> Iterator[str]:
        return iter(self._curves)

    def __len__(self) -> int:
        return len(self._curves)

    def __repr__(self) -> str:
        sizes = (f"{name}: {len(steps)} values" for name, (steps, _) in self._curves.items())
        return f"History({', '.join(sizes)})"

    def steps(self, name: str) -> list[int]:
        """The step after which each value of a metric was taken, counted from 1."""
        return self._curves[name][0].tolist()

    def plot(self, path: PathLike | None = None) -> Any:
        """A matplotlib figure with a panel for each metric, also saved if `path` is given."""
        names = dict.fromkeys(name.removeprefix("val_") for name in self if name != "skipped")
        if not names:
            raise ConfigError("The history is empty, so there is nothing to plot. Train first.")
        options = {"figsize": (4.5 * len(names), 3.2), "layout": "constrained"}
        if path is None:
            figure = import_extra("matplotlib.pyplot", "plot").figure(**options)
        else:
            figure = import_extra("matplotlib.figure", "plot").Figure(**options)
        panels = figure.subplots(1, len(names), squeeze=False)[0]
        for panel, name in zip(panels, sorted(names, key=lambda x: x != "loss"), strict=True):
            for key, label, style in ((name, "training", "-"), (f"val_{name}", "validation", "o-")):
                if key in self:
                    panel.plot(self.steps(key), self[key], style, label=label, ms=3, linewidth=1)
            panel.set_title(name, parse_math=False)
            panel.set_xlabel("step")
            panel.legend()
        if path is not None:
            file = as_path(path)
            with replacing(file if file.suffix else file.with_suffix(".png")) as stream:
                figure.savefig(stream, format=file.suffix[1:] or "png", dpi=120)
        return figure


def extend(history: History, step: int, metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        steps, values = history._curves.setdefault(name, (array.array("q"), array.array("d")))
        steps.append(step)
        values.append(value)


def curves_as_arrays(history: History) -> dict[str, Any]:
    return {name: np.array(curve, np.float64) for name, curve in history._curves.items()}


def load_curves(history: History, arrays: Mapping[str, Any]) -> None:
    for name, (steps, values) in arrays.items():
        history._curves[name] = array.array("q", map(int, steps)), array.array("d", values)
