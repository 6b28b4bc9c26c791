"""The metric by which a run is judged, and in which direction it improves."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from embrax.core.checks import require_choice
from embrax.core.errors import ConfigError

_ENDINGS = {"min": "loss|cross_entropy|perplexity", "max": "accuracy|auc|f1|precision|recall"}


class Monitor(NamedTuple):
    name: str
    mode: str

    @classmethod
    def of(cls, name: str, mode: str | None) -> "Monitor":
        if mode is not None:
            return cls(name, require_choice("mode", mode, tuple(_ENDINGS)))
        words = re.sub("[^a-z0-9]", "_", str(name).lower())
        is_turned = re.search("(^|_)(neg|negative|minus|inverse)_", words)
        for mode, endings in _ENDINGS.items():
            if re.search(f"(^|_)({endings})$", words) and not is_turned:
                return cls(name, mode)
        raise ConfigError(
            f"The name of monitor={name!r} does not say whether lower or higher is better. "
            'Pass mode="min" or mode="max" with it.'
        )

    def __str__(self) -> str:
        return f"{self.mode} {self.name}"

    def score(self, metrics: Mapping[str, float]) -> float:
        """The metric as a number for which lower is better. NaN is the worst."""
        if self.name not in metrics:
            raise ConfigError(
                f"monitor={self.name!r} is not among the metrics {list(metrics)}. Name one of "
                "those, or pass validation= to get the val_ ones. With validate_every, a callback "
                "must add its metric in on_validation."
            )
        score = metrics[self.name] * (1 if self.mode == "min" else -1)
        return math.inf if math.isnan(score) else score
