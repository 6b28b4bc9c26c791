"""The exceptions that embrax raises, and its warning."""

import dataclasses
import inspect
import traceback
import warnings
from typing import Any

_LIBRARIES = "embrax", "jax", "optax", "contextlib", "functools"


class EmbraxError(Exception):
    """The base of every embrax error. One that ends training has the last good state."""

    state: Any = None


class ShapeError(EmbraxError, ValueError):
    """An array has the wrong rank, size or values for the place it was given to."""


class ConfigError(EmbraxError, ValueError):
    """An argument, a field or a combination of them cannot be honoured."""


class RecordError(EmbraxError, ValueError):
    """A file or record is damaged, unreadable or does not fit the model."""


class WorkerTimeout(EmbraxError, TimeoutError):
    """A worker gave no result in time."""


class NonFiniteError(EmbraxError, FloatingPointError):
    """A step's loss, gradient or update, or a prediction, was not finite."""


class FrozenError(ConfigError, dataclasses.FrozenInstanceError):
    """A field was assigned that is undeclared, or whose owner is already built."""


class DamagedError(RecordError):
    """A file cannot be read, or holds other values than were written."""


class UnwritableError(ConfigError, OSError):
    """A folder that training would write to cannot be written."""


class NewerFormatError(RecordError):
    """A file is whole, but a later release wrote it."""


class IndexRangeError(ShapeError, IndexError):
    """An index or a class label is out of range."""


class EmbraxWarning(UserWarning):
    """A likely mistake that does not stop the program. The message names the cause and the fix."""


def warn(message: str) -> None:
    """Issues an `EmbraxWarning` at the nearest line that is neither embrax's nor JAX's."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    level = next((i for i, name in enumerate(packages, 1) if name not in _LIBRARIES), 1)
    warnings.warn(message, EmbraxWarning, stacklevel=level)
