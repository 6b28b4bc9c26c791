"""`fit`: a whole training run in one call."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic

import jax
from jax.typing import DTypeLike
from typing_extensions import TypeVar

from embrax.core.arrays import is_half
from embrax.core.checks import require_at_least, require_choice, require_positive
from embrax.core.errors import ConfigError, warn
from embrax.core.numerics import precision
from embrax.core.processes import exchange
from embrax.data.feed import Feed
from embrax.parallel.extras import as_extra
from embrax.records.atomic import PathLike
from embrax.records.compilation_cache import use_compilation_cache
from embrax.train.checkpoint.orbax import OrbaxFolder
from embrax.train.checkpoint.safetensors import SafetensorsFolder
from embrax.train.evaluate import require_batches
from embrax.train.fit.callbacks.base import Callback, Run, peek
from embrax.train.fit.history import History
from embrax.train.fit.identity import identity_of
from embrax.train.fit.journal import Journal, Settings
from embrax.train.fit.loop import Loop
from embrax.train.fit.monitor import Monitor
from embrax.train.fit.progress import Progress
from embrax.train.fit.replay import FirstSteps
from embrax.train.fit.saving import Checkpoints
from embrax.train.fit.validation import validator
from embrax.train.state import TrainState
from embrax.train.states import states_of
from embrax.train.step import make_train_step
from embrax.train.strategies.protocol import ONE_DEVICE_RULE, Strategy, require_strategy

S = TypeVar("S", default=TrainState)

_FORMATS = {"safetensors": SafetensorsFolder, "orbax": OrbaxFolder}


@dataclasses.dataclass(frozen=True)
class FitResult(Generic[S]):
    """`steps` is the run's total, and `final_loss` its last step's loss, or NaN without one.

    `stop_reason` is `"finished"`, `"stopped"` (by a callback) or `"empty"`.
    """

    state: S
    history: History
    steps: int
    final_loss: float
    stop_reason: str
    best_checkpoint: Path | None


def fit(
    state: S,
    loss_fn: Callable[..., Any] | None = None,
    loader: Iterable[Any] | None = None,
    epochs: int | None = None,
    *,
    steps: int | None = None,
    initial_epoch: int | None = None,
    train_step: Callable[..., Any] | None = None,
    extra: tuple[Any, ...] = (),
    strategy: Strategy | None = None,
    accumulate: int = 1,
    autocast: DTypeLike | None = None,
    report: Sequence[str] = (),
    max_skipped: int | None = 0,
    validation: Any = None,
    metric_fn: Callable[..., Any] | None = None,
    validate_every: int | None = None,
    checkpoint_dir: PathLike | None = None,
    checkpoint_every: int | None = None,
    checkpoint_format: str = "safetensors",
    save_frozen: bool = True,
    keep_last: int = 3,
    monitor: str = "val_loss",
    mode: str | None = None,
    resume: str = "same",
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    log_every: int = 50,
    compilation_cache: PathLike | None = None,
) -> FitResult[S]:
    """Trains a copy of `state` until it has had `epochs` or `steps` in all.

    Ctrl-C and SIGTERM save the run, and raise `KeyboardInterrupt` or `SystemExit(143)`. Those, and
    any error that ends the run, hold its last good state as `.state`.

    Args:
        state: A `TrainState`. With `train_step`, any pytree of them.
        loss_fn: As for `make_train_step`.
        loader: Any iterable of batches that can be iterated again for each epoch. Without one,
            each batch is `None`.
        epochs: The passes over `loader` to reach. Give this or `steps`.
        steps: The step count to reach.
        initial_epoch: The epoch of `loader` at which a trained state starts. 0 begins new data.
        train_step: Takes the place of `loss_fn`: any `(states, batch) -> (states, metrics)`.
            `metric_fn` then gets the same pytree with their models.
        extra: Further arguments for `loss_fn`, `metric_fn` and `train_step`, after the batch.
        strategy: How to use many devices, for training and validation.
        accumulate: As for `make_train_step`.
        autocast: The half-precision dtype of `ex.autocast`, for training and validation.
        report: As for `make_train_step`.
        max_skipped: As for `make_train_step`.
        validation: Batches to evaluate after each epoch and at the end. They give `val_loss`, and
            the metrics of `metric_fn` or else those of `loss_fn`, as `val_<name>`.
        metric_fn: As for `evaluate`.
        validate_every: Steps between validations, in place of one for each epoch.
        checkpoint_dir: Where to save, and to resume from if it holds this run's checkpoint.
        checkpoint_every: Steps between checkpoints. The default is one for each epoch.
        checkpoint_format: With `"orbax"`, each process writes its own shards, and
            `checkpoint_dir` may be a cloud URL. That needs the `orbax` extra.
        save_frozen: If false, checkpoints hold only a fingerprint of each frozen weight.
        keep_last: How many checkpoints to keep, besides the best.
        monitor: The metric by which a checkpoint is the best.
        mode: `"min"` or `"max"`. For a loss and for `ex.metrics` it follows from the name.
        resume: `"anyway"` goes on from a checkpoint of a run that differs, as in its rate.
        callbacks: Any of `ex.callbacks`, or your own.
        progress: Whether to show a bar in a terminal, or a line each minute in a log.
        log_every: Steps between reports. Other steps do not wait for the device.
        compilation_cache: A folder for `use_compilation_cache`.

    >>> import numpy as np, optax
    >>> state = TrainState.create({"mean": 0.0}, optax.sgd(0.25), jax.random.key(0))
    >>> def loss_fn(model, batch):
    ...     return ((model["mean"] - batch) ** 2).mean()
    >>> result = fit(state, loss_fn, [np.array([3.0, 5.0])], epochs=3, progress=False)
    >>> result.history["loss"], float(result.state.model["mean"])
    ([17.0, 5.0, 2.0], 3.5)
    """
    states = states_of(state, "fit")
    callbacks = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    settings = Settings(
        epochs=_optional("epochs", epochs, 0),
        steps=_optional("steps", steps, 0),
        checkpoint_every=_optional("checkpoint_every", checkpoint_every, 1),
        validate_every=_optional("validate_every", validate_every, 1),
        log_every=require_positive("log_every", log_every),
        max_skipped=_optional("max_skipped", max_skipped, 0),
        monitor=Monitor.of(monitor, mode),
    )
    monitors_validation = monitor != "val_loss" and monitor.startswith("val_") and not callbacks
    strangers = [x for x in callbacks if not isinstance(x, Callback)]
    for is_wrong, message in (
        (
            (epochs is None) == (steps is None),
            f"Pass exactly one of epochs and steps, but got epochs={epochs} and steps={steps}.",
        ),
        (
            loader is None and steps is None,
            "Without a loader there are no epochs. Pass loader=, or steps=.",
        ),
        (
            checkpoint_every and checkpoint_dir is None,
            "checkpoint_every needs a checkpoint_dir to save to.",
        ),
        (
            validation is None and validate_every,
            "validate_every needs validation=batches to evaluate.",
        ),
        (
            validation is None and metric_fn,
            "metric_fn is for validation. Pass validation=batches with it.",
        ),
        (
            validation is None and monitors_validation,
            f"monitor={monitor!r} is a validation metric. Pass validation= with it.",
        ),
        (strangers, f"A callback must be an ex.callbacks.Callback, but got {strangers}."),
    ):
        if is_wrong:
            raise ConfigError(message)
    anyway = require_choice("resume", resume, ("same", "anyway")) == "anyway"
    kind = _FORMATS[require_choice("checkpoint_format", checkpoint_format, tuple(_FORMATS))]
    keep_last, initial_epoch = (
        require_positive("keep_last", keep_last),
        _optional("initial_epoch", initial_epoch, 0),
    )
    extra, half = (
        as_extra(extra),
        precision.as_autocast_dtype(precision.autocast_dtype() if autocast is None else autocast),
    )
    step = _as_step(state, loss_fn, train_step, strategy, accumulate, half, report)
    loader = itertools.repeat(None) if loader is None else loader
    require_batches("loader", loader, strategy)
    if (feed := Feed(loader)).is_one_shot and (epochs or 0) - (initial_epoch or 0) > 1:
        raise ConfigError(
            f"The loader is a one-shot iterator, which would run dry in the second of {epochs} "
            "epochs. Pass something that can be iterated again, such as a list."
        )
    validate = None
    if validation is not None:
        validate = validator(validation, loss_fn, metric_fn, strategy, half, extra)
    if compilation_cache is not None:
        use_compilation_cache(compilation_cache)

    folder = None if checkpoint_dir is None else kind(checkpoint_dir, keep_last)
    run = Run(state, validate is not None, folder and folder.path)
    journal, checkpoints = Journal(run, settings, callbacks), None
    has_peers = strategy is not None and strategy.mesh.is_multi_process
    with contextlib.ExitStack() as stack:
        stack.callback(feed.close)
        if folder:
            stack.enter_context(folder.opened())
            rule = strategy.rule if strategy else ONE_DEVICE_RULE
            options = {"accumulate": accumulate, "autocast": half, "strategy": rule}
            data = {"training": loader, "validation": validation}
            identity = identity_of(state, extra, options, data)
            arrays = (x for each in states.values() for x in each.structure.arrays.values())
            is_rounded = half is not None or any(map(is_half, arrays))
            watched, layout = train_step or loss_fn, _layout(strategy, train_step is not None)
            first_steps = FirstSteps(step, watched, extra, settings.max_skipped, layout, is_rounded)
            checkpoints = Checkpoints(folder, journal, feed, identity, first_steps, save_frozen)
        given_step = run.step
        is_resumed = checkpoints is not None and checkpoints.resume(anyway)
        if not is_resumed or (anyway and initial_epoch is not None and run.step == given_step):
            _place(feed, run.step, settings, initial_epoch)
        if checkpoints and not is_resumed:
            checkpoints.first_steps.begin(peek(run), feed)
        if has_peers:
            place = None if feed.loader is None else feed.loader.state_dict()
            exchange("starting to fit", step_count_and_settings=settings, loader_state=place)
        loop, first = Loop(step, extra, feed, validate, journal, checkpoints, has_peers), run.step
        if loop.is_done() and not (anyway and is_resumed):
            _require_reached(loop, is_resumed)
        run.epoch = feed.epoch - any(journal.memory.owed_reviews)
        stack.enter_context(loop.signals.caught())
        for callback in callbacks:
            callback.on_start(run)
            stack.callback(callback.on_end, run)
        total = steps
        if epochs is not None and feed.length:
            total = first + (epochs - feed.epoch) * feed.length - feed.batch
        journal.progress = stack.enter_context(contextlib.closing(Progress(progress, first, total)))
        try:
            reason = loop.train(is_resumed)
            if loop.signals.number:
                raise loop.signals.error()
            if not is_resumed and journal.without_labels == run.step - first > 0:
                raise ConfigError(
                    "No label counted in any step, so nothing was trained. Check the labels, "
                    "their mask and ignore_index."
                )
        except BaseException as error:
            loop.add_what_is_left(error)
            raise
        finally:
            feed.leave_at(run.step)
    if journal.not_finite:
        warn(f"{journal.not_finite} steps were not finite, and changed nothing.")
    best = folder.path_of(journal.memory.best_step) if folder else None
    return FitResult(
        run.state, run.history, run.step, run.history.get("loss", [math.nan])[-1], reason, best
    )


def _optional(name: str, value: int | None, least: int) -> int | None:
    if value is None:
        return None
    return require_positive(name, value) if least else require_at_least(name, value, 0)


def _as_step(
    states: Any,
    loss_fn: Any,
    train_step: Any,
    strategy: Any,
    accumulate: int,
    half: Any,
    report: Any,
) -> Callable[..., Any]:
    if train_step is None:
        if not isinstance(states, TrainState):
            raise ConfigError(
                "A loss trains one TrainState. For several, pass train_step=, a function of "
                "(states, batch) that returns (states, metrics)."
            )
        return make_train_step(
            loss_fn, strategy, accumulate, autocast=half, donate=True, report=report
        )
    if not callable(train_step):
        raise ConfigError(
            f"train_step must be a function of (states, batch), but got {train_step!r}."
        )
    require_strategy(strategy)
    if accumulate != 1 or report:
        name = "report" if report else "accumulate"
        raise ConfigError(f"With train_step, give {name} to the ex.make_train_step inside it.")

    def under_autocast(*arguments: Any) -> Any:
        with precision.autocast(half):
            return train_step(*arguments)

    return train_step if half is None else under_autocast


def _layout(strategy: Strategy | None, is_own_step: bool) -> str:
    """The devices, where their count changes a step's loss, as by each one's own dropout."""
    engine = getattr(strategy, "engine", "jit")
    if not is_own_step and (
        strategy is None or (strategy.rule, engine) == (ONE_DEVICE_RULE, "jit")
    ):
        return ""
    count = strategy.num_devices if strategy else 1
    return f"{engine} on {count} of {jax.device_count() * is_own_step}"


def _place(feed: Feed, step: int, settings: Settings, initial_epoch: int | None) -> None:
    """Where no checkpoint says where in its loader the run is."""
    if initial_epoch is not None:
        feed.start_at(initial_epoch)
    elif step and settings.epochs and not feed.explains(step):
        raise ConfigError(
            f"The state is at step {step}, but nothing says where that is in this loader, and "
            f"epochs is a total. To train it for {settings.epochs} epochs of this data, pass "
            "initial_epoch=0. To go on with an earlier run, pass the epoch that it had reached."
        )
    else:
        feed.align(step)


def _require_reached(loop: Loop, is_resumed: bool) -> None:
    """A run with no step to take must be at its end: not past it, nor handed over there."""
    run, feed, (epochs, steps, *_) = loop.run, loop.feed, loop.settings
    asked = f"steps={steps}" if epochs is None else f"epochs={epochs}"
    if not is_resumed and (epochs or steps):
        raise ConfigError(
            f"fit would take no step: {asked} is one of its totals, and the state is at step "
            f"{run.step}, in epoch {feed.epoch}. Ask for more, or pass initial_epoch=0 with epochs."
        )
    if is_resumed and (
        run.step != steps if epochs is None else (feed.epoch, feed.batch) != (epochs, 0)
    ):
        raise ConfigError(
            f"The run in {run.checkpoint_dir} is at step {run.step}, which is past {asked}. Ask "
            'for more, use another checkpoint_dir, or pass resume="anyway" to get it as it is.'
        )
    if loop.checkpoints and loop.checkpoints.is_unchecked:
        warn(
            f"fit resumed {run.checkpoint_dir} with nothing left to train. An earlier release "
            "wrote it, so it may be another run's. For a new run, use another checkpoint_dir."
        )
