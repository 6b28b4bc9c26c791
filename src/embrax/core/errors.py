"""The exceptions that embrax raises."""

import dataclasses


class EmbraxError(Exception):
    """The base of every embrax error."""


class ShapeError(EmbraxError, ValueError):
    """An array has the wrong rank, size or values for the place it was given to."""


class ConfigError(EmbraxError, ValueError):
    """An argument, a field or a combination of them cannot be honoured."""


class RecordError(EmbraxError, ValueError):
    """A file or record is damaged, unreadable or does not fit the model."""


class WorkerTimeout(EmbraxError, TimeoutError):
    """A worker gave no result in time."""


class NonFiniteError(EmbraxError, FloatingPointError):
    """Training stopped after a run of steps whose loss or gradient was not finite."""


class FrozenError(ConfigError, dataclasses.FrozenInstanceError):
    """A field was assigned that is undeclared, or whose owner is already built."""


class IndexRangeError(ShapeError, IndexError):
    """An index or a class label is out of range."""
