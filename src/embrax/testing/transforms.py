"""Checks that transforms and devices change no result."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from embrax.core.edit.edit import to_device
from embrax.core.node import leaves
from embrax.testing.compare import SINGLE, NotApplicable, assert_close, require, to_host
from embrax.testing.compile import quick_jit, quick_options
from embrax.testing.subject import Arrays, Subject

_AXIS = "lane"


def check_jit(subject: Subject) -> None:
    assert_close(subject.result, subject.eager_result, "jax.jit differs from the eager call")


def _lanes(subject: Subject, count: int) -> tuple[Arrays, Any]:
    """A stack of calls' arrays, and the results that the calls give one by one."""
    if not subject.arguments:
        raise NotApplicable("the call takes no array")
    first = {name: subject.values[name] for name in subject.arguments}
    # Shrinking keeps signs and probabilities valid, and shows when lanes get mixed.
    shrunk = {n: np.asarray(0.9 * x) for n, x in first.items() if n in subject.variables}
    lanes = [first, {**first, **shrunk}][:count]
    results = [to_host(subject.forward({**subject.values, **lane})) for lane in lanes]
    return jax.tree.map(lambda *xs: np.stack(xs), *lanes), jax.tree.map(
        lambda *xs: np.stack(xs), *results
    )


def _per_lane(subject: Subject) -> Any:
    return lambda lane, values: subject.run({**values, **lane})


def check_vmap(subject: Subject) -> None:
    lanes, expected = _lanes(subject, 2)
    result = quick_jit(jax.vmap(_per_lane(subject), (0, None)))(lanes, subject.values)
    assert_close(result, expected, "jax.vmap differs from separate calls")


def check_pmap(subject: Subject) -> None:
    lanes, expected = _lanes(subject, jax.local_device_count())
    lowered = jax.pmap(_per_lane(subject), _AXIS, in_axes=(0, None)).lower(lanes, subject.values)
    result = lowered.compile(quick_options())(lanes, subject.values)
    assert_close(result, expected, "jax.pmap differs from separate calls")


def check_shard_map(subject: Subject) -> None:
    devices = jax.local_devices()[:2]
    lanes, expected = _lanes(subject, len(devices))

    def sharded(fn: Any, check_vma: bool) -> Any:
        def body(block: Arrays, values: Arrays) -> Any:
            result = fn({**values, **{name: x[0] for name, x in block.items()}})
            return jax.tree.map(lambda x: jax.numpy.expand_dims(x, 0), result)

        split = PartitionSpec(_AXIS)
        return jax.shard_map(
            body,
            mesh=Mesh(devices, (_AXIS,)),
            in_specs=(split, PartitionSpec()),
            out_specs=split,
            check_vma=check_vma,
        )

    def gradient(values: Arrays) -> Any:
        output, pull = jax.vjp(
            lambda point: subject.floats(point, values), {n: values[n] for n in subject.variables}
        )
        return pull(output)

    # In one program XLA compiles what the two settings share only once.
    both = quick_jit(lambda *args: [sharded(subject.run, on)(*args) for on in (True, False)])
    for on, result in zip((True, False), both(lanes, subject.values), strict=True):
        assert_close(result, expected, f"check_vma={on} differs from separate calls")
    jax.eval_shape(sharded(gradient, True), lanes, subject.values)


def check_device_move(subject: Subject) -> None:
    home, *others = jax.local_devices()
    if not others:
        raise NotApplicable("there is only one device")
    moved = to_device(subject.real_model, others[-1])
    result = quick_jit(subject.call)(moved, jax.device_put(subject.values, others[-1]))
    assert_close(result, subject.result, f"the result differs on {others[-1]!r}")
    back = {leaf.path: leaf.value for leaf in leaves(to_device(moved, home))}
    for path, value in back.items():
        require(value.devices() == {home}, f"{path} is on {value.devices()}, not on {home!r}.")
    result = subject.forward({n: np.asarray(back.get(n, x)) for n, x in subject.values.items()})
    assert_close(result, subject.result, "the result differs after moving there and back")


def accelerator() -> Any:
    """A device that is not a CPU, or `None`."""
    return next((device for device in jax.local_devices() if device.platform != "cpu"), None)


def check_accelerator(subject: Subject) -> None:
    if (other := accelerator()) is None:
        raise NotApplicable("there is no accelerator")
    results = []
    for device in (other, jax.local_devices(backend="cpu")[0]):
        with jax.enable_x64(subject.ambient_x64), jax.default_device(device):
            single = subject.cast(np.float32)
            results.append({**single.result, "gradients": single.gradients})
    assert_close(results[0], results[1], f"{other!r} differs from the CPU", SINGLE)
