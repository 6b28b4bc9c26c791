"""`fit`: a whole training run in one call."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

from embrax.core.checks import require_at_least, require_choice, require_positive
from embrax.core.errors import ConfigError, warn
from embrax.core.processes import exchange
from embrax.data.loader import fingerprint_of
from embrax.records.atomic import PathLike
from embrax.train.checkpoint.folder import CheckpointFolder
from embrax.train.evaluation import Measurer, measure, require_batches
from embrax.train.loop.cache import use_compilation_cache
from embrax.train.loop.callbacks import Callback, Run
from embrax.train.loop.diagnose import warn_of_eval_mode
from embrax.train.loop.feed import Feed
from embrax.train.loop.history import History
from embrax.train.loop.interrupts import catching_signals
from embrax.train.loop.loop import Loop, Settings
from embrax.train.loop.progress import Progress
from embrax.train.state.packed import Packed
from embrax.train.state.state import TrainState, packed_of
from embrax.train.stepper import Stepper
from embrax.train.strategies.protocol import Strategy


@dataclasses.dataclass(frozen=True)
class FitResult:
    """`steps` is the run's total, and `final_loss` its last step's loss, or NaN without one.

    `stop_reason` is `"finished"`, `"stopped"` (by a callback), `"interrupted"` or `"empty"`.
    """

    state: TrainState
    history: History
    steps: int
    final_loss: float
    stop_reason: str
    best_checkpoint: Path | None


def _validator(
    validation: Any,
    loss_fn: Callable[..., Any],
    metric_fn: Any,
    strategy: Strategy | None,
    autocast: DTypeLike | None,
) -> Callable[[Packed], dict[str, float]] | None:
    if validation is None:
        if metric_fn is not None:
            raise ConfigError("metric_fn is for validation. Pass validation=batches with it.")
        return None
    if isinstance(validation, tuple) and len(validation) == 2 and any(map(callable, validation)):
        metric_fn, validation = validation if callable(validation[0]) else validation[::-1]
    if metric_fn is not None and not callable(metric_fn):
        raise ConfigError(f"metric_fn must be a function of (model, batch), but got {metric_fn!r}.")
    require_batches("validation", validation, strategy)
    if isinstance(validation, Iterator):
        raise ConfigError(
            "validation is a one-shot iterator, but is read after every epoch. "
            "Pass a list or an ex.DataLoader."
        )
    if Feed(validation).length == 0:
        raise ConfigError("validation holds no batches. Pass some, or leave it out.")

    def both(model: Any, batch: Any) -> Any:
        metrics = metric_fn(model, batch)
        if isinstance(metrics, Mapping) and "loss" in metrics:
            return metrics["loss"], {name: x for name, x in metrics.items() if name != "loss"}
        output = loss_fn(model, batch)
        return output[0] if isinstance(output, tuple) else output, metrics

    program = Measurer(loss_fn if metric_fn is None else both, strategy, is_loss=True)

    def validate(state: Packed) -> dict[str, float]:
        found = measure(state.model_to_evaluate(), program, validation, autocast)
        return {name: value for name, value in found.items() if isinstance(value, float)}

    return validate


def fit(
    state: TrainState,
    loss_fn: Callable[..., Any],
    loader: Iterable[Any],
    epochs: int | None = None,
    steps: int | None = None,
    strategy: Strategy | None = None,
    validation: Any = None,
    checkpoint_dir: PathLike | None = None,
    checkpoint_every: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    *,
    metric_fn: Callable[..., Any] | None = None,
    accumulate: int = 1,
    autocast: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    keep_last: int = 3,
    monitor: str = "val_loss",
    mode: str = "min",
    log_every: int = 50,
    max_skipped: int = 10,
    compilation_cache: PathLike | None = None,
) -> FitResult:
    """Trains a copy of `state` until it has had `epochs` or `steps` in all.

    Args:
        loader: Any iterable of batches that can be iterated again for each epoch.
        validation: Batches to evaluate after each epoch and at the end. They give `val_loss`, and
            the metrics of `metric_fn(model, batch)` or else those of `loss_fn`.
        checkpoint_dir: Where to save, and to resume from if it holds a checkpoint. Ctrl-C and
            SIGTERM save there before they stop the run.
        checkpoint_every: Steps between checkpoints. The default is one for each epoch.
        autocast: The half-precision dtype of `ex.autocast`, for training and validation.
        keep_last: How many checkpoints to keep, besides the best by `monitor` and `mode`.
        log_every: Steps between reports. Other steps do not wait for the device.
        max_skipped: How many non-finite steps in a row end the run with a `NonFiniteError`.
        compilation_cache: A folder for `use_compilation_cache`.
    """
    warn_of_eval_mode(packed_of(state, "fit"))
    if (epochs is None) == (steps is None):
        raise ConfigError(
            f"Pass exactly one of epochs and steps, but got epochs={epochs} and steps={steps}."
        )
    if checkpoint_every is not None and checkpoint_dir is None:
        raise ConfigError("checkpoint_every needs a checkpoint_dir to save to.")
    if validation is None and monitor != "val_loss" and str(monitor).startswith("val_"):
        raise ConfigError(f"monitor={monitor!r} is a validation metric. Pass validation= with it.")
    callbacks = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(f"A callback must be an ex.callbacks.Callback, but got {callback!r}.")
    every = checkpoint_every
    settings = Settings(
        epochs=None if epochs is None else require_at_least("epochs", epochs, 0),
        steps=None if steps is None else require_at_least("steps", steps, 0),
        checkpoint_every=None if every is None else require_positive("checkpoint_every", every),
        log_every=require_positive("log_every", log_every),
        max_skipped=require_positive("max_skipped", max_skipped),
        monitor=monitor,
        mode=require_choice("mode", mode, ("min", "max")),
    )
    require_positive("keep_last", keep_last)
    stepper = Stepper(loss_fn, strategy, accumulate, compute_dtype, True, autocast)
    require_batches("loader", loader, strategy)
    validate, feed = _validator(validation, loss_fn, metric_fn, strategy, autocast), Feed(loader)
    if feed.is_one_shot and (epochs or 0) > 1:
        raise ConfigError(
            f"The loader is a one-shot iterator, which would run dry in the second of {epochs} "
            "epochs. Pass something that can be iterated again, such as a list or an ex.DataLoader."
        )
    if compilation_cache is not None:
        use_compilation_cache(compilation_cache)
    folder = None if checkpoint_dir is None else CheckpointFolder(checkpoint_dir, keep_last)

    run = Run(state, int(state.step), 0, History())
    given = {"training": loader, "validation": validation} if folder else {}
    data = {name: fingerprint_of(x) for name, x in given.items() if x is not None}
    loop = Loop(run, stepper, feed, settings, validate, folder, callbacks, data)
    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(folder.owned())
        is_resumed = loop.resume()
        if not is_resumed:
            feed.align(run.step)
        if loop.has_peers:
            place = None if feed.loader is None else feed.loader.state_dict()
            exchange("starting to fit", step_count_and_settings=settings, loader_state=place)
        first, run.epoch = run.step, feed.epoch
        signals = stack.enter_context(catching_signals())
        stack.callback(feed.close)
        for callback in callbacks:
            callback.on_start(run)
            stack.callback(callback.on_end, run)
        if not is_resumed:
            loop.note_start()
        total = steps if epochs is None else feed.length and epochs * feed.length
        bar = stack.enter_context(contextlib.closing(Progress(progress, first, total)))
        reason = loop.train(bar, signals)

    if reason == "interrupted":
        saved = (
            f"It is saved in {folder.path}" if folder else "There is no checkpoint_dir to save to"
        )
        warn(f"Training was interrupted after step {run.step}. {saved}.")
    if reason == "finished" and first == run.step and (epochs or steps) and not is_resumed:
        warn(
            f"fit took no step: epochs and steps are totals, and the state is at step {first}. "
            "Ask for more, or count afresh with state.replace(step=0)."
        )
    if is_resumed and first == run.step and reason != "interrupted":
        warn(
            f"fit resumed the run in {checkpoint_dir} at step {first}, and nothing was left to "
            "train, so this is that run's result. For a new run, use another checkpoint_dir."
        )
    if loop.skipped:
        warn(f"{loop.skipped} steps were not finite, and changed nothing.")
    at = loop.memory.best_step
    best = folder.file(at) if folder and at is not None else None
    return FitResult(
        state=run.state,
        history=run.history,
        steps=run.step,
        final_loss=run.history.get("loss", [math.nan])[-1],
        stop_reason=reason,
        best_checkpoint=best if best and best.exists() else None,
    )
