"""`fit`: a whole training run in one call."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic

from jax.typing import DTypeLike
from typing_extensions import TypeVar

from embrax.core.checks import require_at_least, require_choice, require_positive
from embrax.core.errors import ConfigError, warn
from embrax.core.numerics import precision
from embrax.core.processes import exchange
from embrax.data.feed import Feed
from embrax.data.identity import data_fingerprint
from embrax.parallel.extras import as_extra
from embrax.records.atomic import PathLike
from embrax.train.checkpoint.files import FileFolder
from embrax.train.checkpoint.orbax import OrbaxFolder
from embrax.train.evaluation import require_batches
from embrax.train.loop.cache import use_compilation_cache
from embrax.train.loop.diagnose import warn_of_eval_mode
from embrax.train.loop.drivers import Driver, LossDriver, OwnDriver
from embrax.train.loop.history import History
from embrax.train.loop.interrupts import catching_signals
from embrax.train.loop.journal import Journal, Settings
from embrax.train.loop.keeper import Keeper
from embrax.train.loop.loop import Loop
from embrax.train.loop.progress import Progress
from embrax.train.loop.run import Callback, Run, peek
from embrax.train.loop.validation import validator
from embrax.train.state.state import TrainState
from embrax.train.state.trees import states_of, step_of
from embrax.train.stepper import Stepper
from embrax.train.strategies.protocol import Strategy, require_strategy

S = TypeVar("S", default=TrainState)

_FORMATS = {"safetensors": FileFolder, "orbax": OrbaxFolder}


@dataclasses.dataclass(frozen=True)
class FitResult(Generic[S]):
    """`steps` is the run's total, and `final_loss` its last step's loss, or NaN without one.

    `stop_reason` is `"finished"`, `"stopped"` (by a callback), `"interrupted"` or `"empty"`.
    """

    state: S
    history: History
    steps: int
    final_loss: float
    stop_reason: str
    best_checkpoint: Path | None


def _driver(
    states: Any, loss_fn: Any, train_step: Any, extra: Any, strategy: Any, **options: Any
) -> Driver:
    if train_step is None:
        if not isinstance(states, TrainState):
            raise ConfigError(
                "A loss trains one TrainState. For several, pass train_step=, a function of "
                "(states, batch) that returns (states, metrics)."
            )
        return LossDriver(Stepper(loss_fn, strategy, donate=True, **options), extra)
    if not callable(train_step):
        raise ConfigError(
            f"train_step must be a function of (states, batch), but got {train_step!r}."
        )
    require_strategy(strategy)
    for name, default in (("accumulate", 1), ("compute_dtype", None), ("report", ())):
        if options[name] != default:
            raise ConfigError(f"With train_step, give {name} to the ex.make_train_step inside it.")
    return OwnDriver(_under_autocast(train_step, options["autocast"]), extra, states)


def _under_autocast(train_step: Callable[..., Any], dtype: DTypeLike | None) -> Callable[..., Any]:
    def step(*arguments: Any) -> Any:
        with precision.autocast(dtype):
            return train_step(*arguments)

    return train_step if dtype is None else step


def _optional(name: str, value: int | None, least: int) -> int | None:
    if value is None:
        return None
    return require_positive(name, value) if least else require_at_least(name, value, 0)


def fit(
    state: S,
    loss_fn: Callable[..., Any] | None = None,
    loader: Iterable[Any] | None = None,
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
    train_step: Callable[..., Any] | None = None,
    extra: tuple[Any, ...] = (),
    report: Sequence[str] = (),
    validate_every: int | None = None,
    save_frozen: bool = True,
    checkpoint_format: str = "safetensors",
    accumulate: int = 1,
    autocast: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    keep_last: int = 3,
    monitor: str = "val_loss",
    mode: str = "min",
    log_every: int = 50,
    max_skipped: int = 10,
    compilation_cache: PathLike | None = None,
) -> FitResult[S]:
    """Trains a copy of `state` until it has had `epochs` or `steps` in all.

    Args:
        loader: Any iterable of batches that can be iterated again for each epoch.
        validation: Batches to evaluate after each epoch and at the end. They give `val_loss`, and
            the metrics of `metric_fn(model, batch)` or else those of `loss_fn`.
        checkpoint_dir: Where to save, and to resume from if it holds a checkpoint. Ctrl-C and
            SIGTERM save there before they stop the run.
        checkpoint_every: Steps between checkpoints. The default is one for each epoch.
        train_step: Takes the place of `loss_fn`: any `(states, batch) -> (states, metrics)`, where
            `state` is any pytree of states. `metric_fn` gets that pytree with their models.
        extra: Further arguments for `loss_fn`, `metric_fn` and `train_step`, after the batch.
        report: Further metrics, as for `make_train_step`.
        validate_every: Steps between validations, in place of one for each epoch.
        save_frozen: If false, checkpoints hold only a fingerprint of each frozen weight.
        checkpoint_format: With `"orbax"`, each process writes its own shards, and
            `checkpoint_dir` may be a cloud URL. That needs the `orbax` extra.
        autocast: The half-precision dtype of `ex.autocast`, for training and validation.
        keep_last: How many checkpoints to keep, besides the best by `monitor` and `mode`.
        log_every: Steps between reports. Other steps do not wait for the device.
        max_skipped: How many non-finite steps in a row end the run with a `NonFiniteError`.
        compilation_cache: A folder for `use_compilation_cache`.
    """
    for packed in states_of(state, "fit").values():
        warn_of_eval_mode(packed)
    if (epochs is None) == (steps is None):
        raise ConfigError(
            f"Pass exactly one of epochs and steps, but got epochs={epochs} and steps={steps}."
        )
    if checkpoint_every is not None and checkpoint_dir is None:
        raise ConfigError("checkpoint_every needs a checkpoint_dir to save to.")
    if validation is None and validate_every is not None:
        raise ConfigError("validate_every needs validation=batches to evaluate.")
    callbacks = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(f"A callback must be an ex.callbacks.Callback, but got {callback!r}.")
    is_of_validation = monitor != "val_loss" and str(monitor).startswith("val_")
    if is_of_validation and validation is None and not callbacks:
        raise ConfigError(f"monitor={monitor!r} is a validation metric. Pass validation= with it.")
    settings = Settings(
        epochs=_optional("epochs", epochs, 0),
        steps=_optional("steps", steps, 0),
        checkpoint_every=_optional("checkpoint_every", checkpoint_every, 1),
        validate_every=_optional("validate_every", validate_every, 1),
        log_every=require_positive("log_every", log_every),
        max_skipped=require_positive("max_skipped", max_skipped),
        monitor=monitor,
        mode=require_choice("mode", mode, ("min", "max")),
        save_frozen=bool(save_frozen),
    )
    require_positive("keep_last", keep_last)
    kind = _FORMATS[require_choice("checkpoint_format", checkpoint_format, tuple(_FORMATS))]
    options = {"accumulate": accumulate, "compute_dtype": compute_dtype, "autocast": autocast}
    extra = as_extra(extra)
    driver = _driver(state, loss_fn, train_step, extra, strategy, report=report, **options)
    require_batches("loader", loader, strategy)
    validate = validator(validation, loss_fn, metric_fn, strategy, autocast, extra, callbacks)
    feed = Feed(loader)
    if feed.is_one_shot and (epochs or 0) > 1:
        raise ConfigError(
            f"The loader is a one-shot iterator, which would run dry in the second of {epochs} "
            "epochs. Pass something that can be iterated again, such as a list."
        )
    if compilation_cache is not None:
        use_compilation_cache(compilation_cache)
    folder = None if checkpoint_dir is None else kind(checkpoint_dir, keep_last)

    run = Run(state, step_of(state), 0, History(), settings.validate_every)
    journal, keeper = Journal(run, driver, settings, validate, callbacks), None
    has_peers = strategy is not None and strategy.mesh.is_multi_process
    with contextlib.ExitStack() as stack:
        if folder:
            given = {"training": loader, "validation": validation}
            data = {name: data_fingerprint(x) or "" for name, x in given.items() if x is not None}
            stack.enter_context(folder.owned())
            keeper = Keeper(folder, journal, feed, data)
        is_resumed = keeper is not None and keeper.resume()
        if not is_resumed:
            feed.align(run.step)
        if has_peers:
            place = None if feed.loader is None else feed.loader.state_dict()
            exchange("starting to fit", step_count_and_settings=settings, loader_state=place)
        first, run.epoch = run.step, feed.epoch
        signals = stack.enter_context(catching_signals())
        stack.callback(feed.close)
        for callback in callbacks:
            callback.on_start(run)
            stack.callback(callback.on_end, run)
        if keeper:
            keeper.folder.expect(peek(run))
            if not is_resumed:
                keeper.note_start()
        total = steps if epochs is None else feed.length and epochs * feed.length
        journal.progress = stack.enter_context(contextlib.closing(Progress(progress, first, total)))
        reason = Loop(journal, feed, keeper, has_peers).train(signals, is_resumed)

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
    if journal.skipped:
        warn(f"{journal.skipped} steps were not finite, and changed nothing.")
    at = journal.memory.best_step
    best = folder.file(at) if folder and at is not None else None
    return FitResult(
        state=run.state,
        history=run.history,
        steps=run.step,
        final_loss=run.history.get("loss", [math.nan])[-1],
        stop_reason=reason,
        best_checkpoint=best if best and best.exists() else None,
    )
