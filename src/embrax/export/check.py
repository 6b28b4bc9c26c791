"""Running a written file in ONNX Runtime, and comparing its results with the model's."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.checks import import_extra
from embrax.export.inputs import Input

Arrays = dict[str, np.ndarray[Any, Any]]


def trial_inputs(inputs: Sequence[Input], sizes: Mapping[str, int], run: Any) -> list[Arrays]:
    """Arrays like the example's, at its sizes and at others that `run` takes."""

    def is_taken(sizes: Mapping[str, int]) -> bool:
        types = [x.as_traced(sizes) for x in inputs]
        try:
            jax.eval_shape(run, *types)
        except Exception:  # A model may refuse a size in any way, as by `assert`.
            return False
        return True

    # A larger size keeps lengths and indices valid, but a text may be as long as it can be.
    chosen = {name: size + 1 for name, size in sizes.items()}
    if not is_taken(chosen):
        chosen = dict(sizes)
        for name, size in sizes.items():
            others = (chosen | {name: n} for n in (size + 1, size - 1, 2 * size) if n)
            chosen = next(filter(is_taken, others), chosen)
    rng = np.random.default_rng(0)
    trials = [sizes] if chosen == sizes else [sizes, chosen]
    return [{x.name: _resized(x.example, x.shape(n), rng) for x in inputs} for n in trials]


def _resized(example: Any, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Repeating the example keeps ids and masks valid. Noise tells its rows apart."""
    for axis, size in enumerate(shape):
        example = example.take(range(size), axis, mode="wrap") if size else example
    if not jnp.issubdtype(example.dtype, jnp.floating):
        return example
    noisy = example * rng.uniform(0.9, 1, shape) if example.any() else rng.uniform(0, 1, shape)
    return np.asarray(noisy, example.dtype)


def run_file(path: str, trials: Sequence[Arrays]) -> list[Any]:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # What goes wrong is raised as well.
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [session.run(None, arrays) for arrays in trials]


def difference(actual: Any, expected: Any, tolerance: float) -> str | None:
    """How two results differ, if by more than `tolerance` times the largest expected value."""
    if actual.shape != expected.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    is_close = actual == expected
    if jnp.issubdtype(expected.dtype, jnp.floating):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.max(abs(expected), initial=0.01, where=np.isfinite(expected))
        is_close = np.isclose(actual, expected, 0, tolerance * scale, equal_nan=True)
    if np.all(is_close):
        return None
    index = tuple(np.argwhere(~np.asarray(is_close))[0].tolist())
    return f"has {actual[index]:.6g} at {index}, not {expected[index]:.6g}"
