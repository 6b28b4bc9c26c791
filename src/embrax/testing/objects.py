"""Checks of a module as an object: building, printing and copying it."""

import copy
import io
import pickle
from typing import Any

import jax
import jax.numpy as jnp

from embrax.core.arrays import is_floating
from embrax.core.module.base import Module
from embrax.core.node import leaves
from embrax.testing.compare import NotApplicable, assert_close, require
from embrax.testing.subject import Subject, accepts, construct, initialize


def check_dtype_argument(subject: Subject) -> None:
    if not accepts(subject.case, "dtype"):
        raise NotApplicable("make has no dtype argument")
    for dtype in map(jnp.dtype, (jnp.float64, jnp.bfloat16)):
        for leaf in leaves(subject.rebuilt(dtype)):
            if leaf.kind != "constant" and leaf.saved_as is None and is_floating(leaf.value):
                found = leaf.value.dtype
                require(found == dtype, f"{leaf.path} is {found}, though dtype={dtype} was given.")


def check_device_argument(subject: Subject) -> None:
    if not accepts(subject.case, "device"):
        raise NotApplicable("make has no device argument")
    device = jax.local_devices()[-1]
    for leaf in leaves(subject.rebuilt(device=device)):
        if leaf.kind != "constant":
            found = leaf.value.devices()
            require(found == {device}, f"{leaf.path} is on {found}, though device={device!r}.")


def check_repr(subject: Subject) -> None:
    for model in (construct(subject.case), subject.real_model):
        require(repr(model) and str(model), "repr or str is empty.")


def _pickled(model: Module) -> Any:
    """Pickles and unpickles. Module classes go by identity, so they may be local to a test."""
    classes: list[type] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if not (isinstance(obj, type) and issubclass(obj, Module)):
                return None
            classes.append(obj)
            return len(classes) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, pid: int) -> type:
            return classes[pid]

    stream = io.BytesIO()
    Writer(stream).dump(model)
    stream.seek(0)
    return Reader(stream).load()


def _check_copy(subject: Subject, duplicate: Any) -> None:
    result = subject.call(duplicate(subject.real_model), subject.on_device)
    assert_close(result, subject.eager_result, "the copy gives another result")
    with jax.enable_x64(subject.ambient_x64):
        fresh = construct(subject.case)
        copied, original = (initialize(subject.case, x) for x in (duplicate(fresh), fresh))
    assert_close(copied, original, "a copy made before init gets other values", 0)


def check_pickle(subject: Subject) -> None:
    _check_copy(subject, _pickled)


def check_deepcopy(subject: Subject) -> None:
    _check_copy(subject, copy.deepcopy)


def check_lazy_shapes(subject: Subject) -> None:
    case = subject.case
    with jax.enable_x64(subject.ambient_x64):
        fresh = construct(case)
        real = {leaf.path: leaf.value for leaf in leaves(initialize(case, fresh))}
        abstract = jax.eval_shape(
            lambda key: fresh.init(key, *case.inputs, **case.kwargs), jax.random.key(0)
        )
    for label, model in (("before init", fresh), ("under jax.eval_shape", abstract)):
        found = {leaf.path: leaf.value for leaf in leaves(model)}
        require(
            list(found) == list(real), f"the paths are {list(found)} {label}, not {list(real)}."
        )
        for path, value in found.items():
            shape, dtype = real[path].shape, real[path].dtype
            fits = len(value.shape) == len(shape) and all(
                size in (None, wanted) for size, wanted in zip(value.shape, shape, strict=True)
            )
            require(
                fits and value.dtype == dtype,
                f"{path} is {value.dtype}{list(value.shape)} {label}, "
                f"but {dtype}{list(shape)} after init.",
            )


def check_retrace(subject: Subject) -> None:
    traced: list[Any] = []
    count = jax.jit(lambda model: traced.append(jax.tree.structure(model)))
    for _ in range(2):
        count.trace(initialize(subject.case, construct(subject.case)))
    require(
        len(traced) == 1,
        "a second model built the same way makes jax.jit trace again. A field holds something "
        f"that is not equal to its twin, such as a new lambda: {traced[-1]}",
    )
