"""Ending a run that has ceased to improve."""

import math
from collections.abc import Mapping
from typing import Any

from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError
from embrax.train.fit.callbacks.base import Callback, Run
from embrax.train.fit.monitor import Monitor


class EarlyStopping(Callback):
    """Stops after `patience` epochs in which `monitor` did not improve by more than `min_delta`.

    With `fit`'s `validate_every`, it counts validations instead of epochs. `mode` is as for `fit`.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        mode: str | None = None,
        min_delta: float = 0.0,
    ) -> None:
        self.monitor, self.mode = self._monitor = Monitor.of(monitor, mode)
        self.patience, self.min_delta = require_positive("patience", patience), min_delta
        if not min_delta >= 0:
            raise ConfigError(f"min_delta must be at least 0, but got {min_delta}.")
        self._best, self._waited, self._is_resumed = math.inf, 0, False

    def on_start(self, run: Run) -> None:
        if run.has_new_scores or not self._is_resumed:
            self._best, self._waited = math.inf, 0
        self._is_resumed = False
        run.should_stop |= self._waited >= self.patience

    def on_scored(self, run: Run, metrics: Mapping[str, float]) -> None:
        score = self._monitor.score(metrics)
        is_better = score < self._best - self.min_delta
        self._best, self._waited = (score, 0) if is_better else (self._best, self._waited + 1)
        run.should_stop |= self._waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited, "of": str(self._monitor)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]
        self._is_resumed = state.get("of", str(self._monitor)) == str(self._monitor)
