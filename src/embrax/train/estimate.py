"""Whether a train step fits its devices, from the compiler and without allocating anything."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax

from embrax.core.checks import require_module
from embrax.core.errors import ConfigError
from embrax.core.module.base import Module
from embrax.core.node import Leaf, rebuild
from embrax.parallel.virtual import is_virtual
from embrax.train.collectives import traffic_of
from embrax.train.state import TrainState
from embrax.train.step import make_train_step
from embrax.train.strategies.protocol import Strategy

_GPU_SHARE = 0.75  # Of a GPU's memory, JAX takes this much unless it is told otherwise.


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """What one device needs for a step.

    `collectives` counts how often each runs in a step, and `sent_bytes` what a device sends in
    them all, if the devices form rings.

    A TPU's compiler refuses a step that is too large. Then `compiled` and `temporary_bytes` are
    `None`, and `refusal` has its words.
    """

    device: str
    state_bytes: int
    temporary_bytes: int | None
    device_bytes: int
    fits: bool
    collectives: dict[str, int]
    compiled: Any
    refusal: str | None = None
    sent_bytes: int = 0

    def __repr__(self) -> str:
        def size(count: int | None) -> str:
            if count is None:
                return "unknown"
            return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"

        rows = {
            "device": self.device,
            "state": size(self.state_bytes),
            "temporaries": size(self.temporary_bytes),
            "device memory": size(self.device_bytes),
            "fits": "yes" if self.fits else f"no{f' ({self.refusal})' if self.refusal else ''}",
            "collectives": ", ".join(f"{n} {x}" for x, n in self.collectives.items()) or "none",
            "sent": size(self.sent_bytes),
        }
        return "\n".join(f"{name:<15}{value}" for name, value in rows.items())


def _memory(device: Any) -> int:
    if is_virtual(device):
        given = os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        share = 1 if device.platform == "tpu" else float(given or _GPU_SHARE)
        return int(share * device.device_memory_bytes_limit)
    if stats := device.memory_stats():
        return int(stats["bytes_limit"])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _described(leaf: Leaf) -> Any:
    if None in leaf.value.shape:
        raise ConfigError(
            f"The size of {leaf.path} is still to be inferred. Pass "
            "jax.eval_shape(lambda: model.init(key, example_input)) as the model."
        )
    return jax.ShapeDtypeStruct(leaf.value.shape, leaf.value.dtype)


def estimate(
    model: Module,
    optimizer: Any,
    loss_fn: Callable[..., Any],
    batch: Any,
    strategy: Strategy | None = None,
    *,
    master_weights: bool = True,
    extra: tuple[Any, ...] = (),
    **step_options: Any,
) -> Estimate:
    """Compiles the train step of a model that may be lazy, and reports each device's memory.

    `batch` holds arrays or `jax.ShapeDtypeStruct`s. For other hardware, give the strategy
    `devices=ex.virtual_devices(...)`. `step_options` are those of `make_train_step`, and the state
    is donated unless they say otherwise, as in `fit`.
    """
    require_module("ex.estimate", model)
    step = make_train_step(loss_fn, strategy, **{"donate": True, **step_options})

    def create(model: Module) -> TrainState:
        options: Any = {
            "master_weights": master_weights,
            "training": None if model.training else False,
        }
        return TrainState.create(model, optimizer, jax.random.key(0), **options)

    state = jax.eval_shape(create, rebuild(model, _described))
    program, arguments = step.describe(state, batch, extra)
    state_bytes = sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(arguments[1:3])
    )
    devices = jax.local_devices()[:1] if strategy is None else strategy.devices
    device = next((x for x in devices if x.process_index == jax.process_index()), devices[0])
    name, room = f"{device.device_kind}, one of {len(devices)}", _memory(device)
    try:
        compiled = program.lower(*arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        if error.error_code_string != "RESOURCE_EXHAUSTED":
            raise
        refusal = error.error_message.splitlines()[0]
        return Estimate(name, state_bytes, None, room, False, {}, None, refusal)
    used = compiled.memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    # That a TPU's compiler accepts a program is the proof that it fits.
    fits = device.platform == "tpu" or held + used.temp_size_in_bytes <= room
    runs, sent = traffic_of(compiled.as_text(), len(devices))
    sizes = state_bytes, used.temp_size_in_bytes, room
    return Estimate(name, *sizes, fits, dict(runs), compiled, sent_bytes=round(sent))
