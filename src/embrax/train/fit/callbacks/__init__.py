"""Hooks into `fit`: early stopping, the learning rate, an average of the weights, and logs."""

from embrax.train.fit.callbacks.average import MovingAverage
from embrax.train.fit.callbacks.base import Callback, Run
from embrax.train.fit.callbacks.logs import JSONLines, TensorBoard
from embrax.train.fit.callbacks.rate import LearningRate
from embrax.train.fit.callbacks.stopping import EarlyStopping

__all__ = [
    "Callback",
    "EarlyStopping",
    "JSONLines",
    "LearningRate",
    "MovingAverage",
    "Run",
    "TensorBoard",
]
