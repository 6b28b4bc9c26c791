"""The train step."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from embrax.core.errors import ConfigError
from embrax.core.tracing import is_in_loop, is_traced
from embrax.train.state.packed import Packed
from embrax.train.state.state import M, TrainState, packed_of
from embrax.train.stepper import Stepper
from embrax.train.strategies.protocol import Strategy

_NAME = "A train step"


def _additions(state: Packed) -> Any:
    return state.owner, bool(state.scaling)


class TrainStep:
    """A compiled `(state, batch, *extra) -> (state, metrics)`. `make_train_step` makes one."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def __call__(
        self, state: TrainState[M], batch: Any, *extra: Any
    ) -> tuple[TrainState[M], dict[str, Array]]:
        old = packed_of(state, _NAME)
        new, metrics, _ = self._stepper.run(old, batch, extra)
        if is_traced(old.step) and _additions(new) != _additions(old) and is_in_loop():
            raise ConfigError(
                "This step adds a loss scale or a strategy's arrays to the state, but a loop must "
                "keep its carry's structure. Call state = step.prepare(state) before the step."
            )
        return TrainState(new), metrics

    def prepare(self, state: TrainState[M]) -> TrainState[M]:
        """The state as a step returns it: on its devices, with all the arrays that it needs.

        A step does this itself. Call it before you carry a new state through `jax.lax.scan`.
        """
        return TrainState(self._stepper.prepare(packed_of(state, _NAME)))

    def lower(self, state: TrainState, batch: Any, *extra: Any) -> Any:
        """As `jax.jit(...).lower`, to inspect the program or its memory use.

        The state and the batch may come from `jax.eval_shape`. Nothing is allocated or moved.
        """
        program, arguments = self._stepper.describe(packed_of(state, _NAME), batch, extra)
        return program.lower(*arguments)


def make_train_step(
    loss_fn: Callable[..., Any],
    strategy: Strategy | None = None,
    accumulate: int = 1,
    compute_dtype: DTypeLike | None = None,
    donate: bool = False,
    *,
    autocast: DTypeLike | None = None,
    report: Sequence[str] = (),
) -> TrainStep:
    """A jitted `(state, batch, *extra) -> (state, metrics)` that places its arguments itself.

    `loss_fn(model, batch, *extra)` runs under `apply`. It returns a scalar mean, per-example losses
    or a `Mean`, alone or as `(loss, {name: metric})`. An extra, such as another model, is whole on
    every device and gets no gradient. `metrics` always has `"loss"` and `"skipped"`: a step whose
    loss or gradient is not finite only advances `state.step`. `report` adds any of `"grad_norm"`,
    `"param_norm"` and `"update_norm"`.

    `accumulate=k` runs the batch as k slices in turn, for one update. `autocast=jnp.bfloat16`
    runs the loss under `ex.autocast`. `compute_dtype` instead casts every parameter and floating
    input, targets too. With either, float16 brings dynamic loss scaling.
    `donate=True` reuses the old state's memory, after which that state cannot be used.
    """
    return TrainStep(
        Stepper(loss_fn, strategy, accumulate, compute_dtype, donate, autocast, report)
    )
