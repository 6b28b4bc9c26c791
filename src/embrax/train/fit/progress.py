"""Telling the user how a run is going."""

import sys
import time
from collections.abc import Mapping

import jax
from tqdm.auto import tqdm

_LOG_INTERVAL = 60.0


class Progress:
    """A bar in a terminal or notebook. In a log file, a plain line each minute and at the end."""

    def __init__(self, enabled: bool, start: int, total: int | None) -> None:
        self._enabled = enabled and jax.process_index() == 0
        is_live = self._enabled and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar = (
            tqdm(initial=start, total=total, unit="step", dynamic_ncols=True) if is_live else None
        )
        self._total, self._samples, self._rate = total, 0, ""
        self._measured_at = self._printed_at = time.monotonic()
        self._shown: dict[str, float] = {}
        self._line = ""

    def advance(self, samples: int) -> None:
        self._samples += samples
        if self._bar is not None:
            self._bar.update()

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        """Call when the device has caught up, so that the rate is that of finished steps."""
        if not self._enabled:
            return
        now = time.monotonic()
        if self._samples and now > self._measured_at:
            self._rate = f"{self._samples / (now - self._measured_at):,.0f} samples/s"
        self._samples, self._measured_at = 0, now
        self._shown |= {name: x for name, x in metrics.items() if name != "skipped"}
        text = ", ".join([*(f"{name} {x:.4g}" for name, x in self._shown.items()), self._rate])
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            return
        self._line = f"step {step}{f'/{self._total}' if self._total else ''}: {text}"
        if now - self._printed_at >= _LOG_INTERVAL:
            self._print()

    def _print(self) -> None:
        if self._line:
            print(self._line, file=sys.stderr, flush=True)
        self._line, self._printed_at = "", time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._print()
