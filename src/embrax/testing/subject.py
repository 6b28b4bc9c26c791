"""A case in one mode and one dtype, as pure functions of a flat dict of arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import is_array, is_floating
from embrax.core.edit.query import buffers
from embrax.core.forward.apply import apply
from embrax.core.module.base import Module
from embrax.core.node import Leaf, leaves, set_leaves
from embrax.testing.case import Case
from embrax.testing.compare import by_name, is_close, is_key, require, to_host
from embrax.testing.compile import quick_jit

Arrays: TypeAlias = dict[str, Any]

RNG = "<rng>"


def accepts(case: Case, name: str) -> bool:
    """Whether `case.make` has an argument of that name."""
    try:
        return name in inspect.signature(case.make).parameters
    except ValueError:
        return False


def construct(case: Case, **options: Any) -> Module:
    model: Module = case.make(**options)
    found = type(model).__name__
    require(isinstance(model, Module), f"make() must return an ex.Module, but gave {found}.")
    return model


def initialize(case: Case, model: Module) -> Module:
    return model.init(jax.random.key(0), *case.inputs, **case.kwargs)


def _perturbed(leaf: Leaf, rng: np.random.Generator) -> Any:
    """Fresh zeros and ones would hide a misplaced bias, scale or statistic."""
    value = np.asarray(leaf.value)
    if not is_floating(value) or leaf.saved_as is not None or not value.size:
        return value
    value = value.astype(np.float64)
    is_flat = (value == value.flat[0]).all()
    if leaf.kind == "param":
        spread = 1.0 if is_flat else np.std(np.where(np.isfinite(value), value, 0))
        return np.asarray(value + spread * rng.uniform(-0.2, 0.2, value.shape))
    if leaf.kind == "buffer" and is_flat:  # Other buffers may be masks or tables.
        noise = rng.uniform(0.05, 0.3, value.shape)
        return np.where(value == 0, noise, value * (1 - noise))
    return value


def _arguments(case: Case) -> Arrays:
    return {**by_name(tuple(case.inputs), "inputs"), **by_name(dict(case.kwargs), "kwargs")}


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """`values` holds, in NumPy, the model's leaves by path, the call's arrays and the key.

    Each compiled program is made once, and serves every check that needs it.
    """

    case: Case
    model: Module
    values: Arrays
    ambient_x64: bool

    @classmethod
    def create(cls, case: Case) -> "Subject":
        """The case in float64 and training mode, with perturbed weights."""
        model, rng = initialize(case, construct(case)).train(), np.random.default_rng(0)
        values = {x.path: _perturbed(x, rng) for x in leaves(model) if not is_key(x.value)}
        for name, value in _arguments(case).items():
            if (is_array(value) or isinstance(value, np.floating)) and not is_key(value):
                values[name] = np.array(value, order="C")
        values[RNG] = np.asarray(jax.random.key_data(jax.random.key(1)))
        subject = cls(case, model, values, jax.dtypes.canonicalize_dtype(float) == np.float64)
        with jax.enable_x64():
            return subject.cast(np.float64)

    def having(self, **changes: Any) -> "Subject":
        return dataclasses.replace(self, **changes)

    def rebuilt(self, dtype: Any = np.float64, **options: Any) -> Module:
        """A new model in this mode, from further constructor arguments."""
        if accepts(self.case, "dtype"):
            options["dtype"] = dtype
        return initialize(self.case, construct(self.case, **options)).train(self.model.training)

    def cast(self, dtype: Any) -> "Subject":
        counters = {leaf.path for leaf in leaves(self.model) if leaf.saved_as is not None}
        with np.errstate(over="ignore"):
            values = {
                name: x.astype(dtype) if is_floating(x) and name not in counters else x
                for name, x in self.values.items()
            }
        model = self.rebuilt(dtype) if accepts(self.case, "dtype") else self.model
        return self.having(model=model, values=values)

    @functools.cached_property
    def arguments(self) -> list[str]:
        """The names of the call's arrays."""
        return [name for name in _arguments(self.case) if name in self.values]

    @functools.cached_property
    def variables(self) -> Arrays:
        """What is differentiated: trainable parameters and floating positional inputs."""
        names = [leaf.path for leaf in leaves(self.model) if leaf.trainable]
        names += [name for name in self.arguments if name.startswith("inputs")]
        return {name: self.values[name] for name in names if is_floating(self.values[name])}

    def call_arguments(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        structure = jax.tree.structure((tuple(self.case.inputs), dict(self.case.kwargs)))
        items = [values.get(name, x) for name, x in _arguments(self.case).items()]
        return jax.tree.unflatten(structure, items)  # type: ignore[no-any-return]

    def call(self, model: Module, values: Arrays) -> dict[str, Any]:
        """The output and the new buffers of `model`, which keeps its own leaves."""
        args, kwargs = self.call_arguments(values)
        output, after = apply(model, rng=values[RNG], method=lambda m: m(*args, **kwargs))
        return {"output": output, "buffers": buffers(after)}

    def run(self, values: Arrays) -> dict[str, Any]:
        return self.call(set_leaves(self.model, values), values)

    def floats(self, variables: Arrays, values: Arrays) -> list[Any]:
        """The floating arrays of the output."""
        output = jax.tree.leaves(self.run({**values, **variables})["output"])
        return [x for x in map(jnp.asarray, output) if is_floating(x)]

    def pull_back(self, variables: Arrays, values: Arrays, cotangent: Any) -> tuple[Any, Arrays]:
        output, pull = jax.vjp(lambda point: self.floats(point, values), variables)
        return output, pull(cotangent)[0]

    @functools.cached_property
    def forward(self) -> Any:
        return quick_jit(self.run)

    @functools.cached_property
    def backward(self) -> Any:
        return quick_jit(self.pull_back)

    @functools.cached_property
    def on_device(self) -> Arrays:
        return jax.device_put(to_host(self.values))  # type: ignore[no-any-return]

    @functools.cached_property
    def real_model(self) -> Module:
        """The model as a user holds it."""
        return set_leaves(self.model, self.on_device)

    @functools.cached_property
    def eager_result(self) -> Any:
        return to_host(self.call(self.real_model, self.on_device))

    @functools.cached_property
    def result(self) -> Any:
        return to_host(self.forward(self.values))

    @functools.cached_property
    def cotangent(self) -> list[Any]:
        """Random weights for the floating outputs. An infinite output gets none."""
        rng = np.random.default_rng(1)
        output = filter(is_floating, jax.tree.leaves(self.result["output"]))
        return [
            np.where(np.isinf(x), 0, rng.standard_normal(x.shape)).astype(x.dtype) for x in output
        ]

    @functools.cached_property
    def gradients(self) -> Arrays:
        return to_host(self.backward(self.variables, self.values, self.cotangent)[1])  # type: ignore[no-any-return]

    @functools.cached_property
    def is_random(self) -> bool:
        keys = (self.values[RNG] + np.uint32(step) for step in range(1, 9))
        return not all(is_close(self.forward({**self.values, RNG: k}), self.result) for k in keys)

    def program_text(self) -> tuple[str, str]:
        """Equal for two subjects that compute the same outputs, buffers and gradients."""
        return (
            self.forward.lower(self.values).as_text(),
            self.backward.lower(self.variables, self.values, self.cotangent).as_text(),
        )
