"""Functional neural networks on JAX, with PyTorch's layers and checkpoints."""

from embrax import nn
from embrax.core.apply import apply
from embrax.core.fields import buffer
from embrax.core.lazy import lazy
from embrax.core.lift import cond
from embrax.core.mean import Mean
from embrax.core.module import Module
from embrax.core.replicas import REPLICA_AXIS
from embrax.core.scope import next_key
from embrax.core.summary import summary
from embrax.core.tie import tie
from embrax.data import DataLoader, DistributedSampler
from embrax.parallel.data_parallel import DataParallel
from embrax.parallel.pool import WorkerPool
from embrax.parallel.reduce import reduce_grads
from embrax.parallel.startup import init_processes
from embrax.records import Record, list_tensors, load, load_record, save, to_record
from embrax.train import callbacks
from embrax.train.cache import use_compilation_cache
from embrax.train.checkpoint import load_state
from embrax.train.decay import decay_mask
from embrax.train.evaluation import evaluate
from embrax.train.fitting import FitResult
from embrax.train.history import History
from embrax.train.state import TrainState
from embrax.train.step import make_train_step

# The models are written with the names above.
from embrax import models  # isort: skip

__all__ = [
    "REPLICA_AXIS",
    "DataLoader",
    "DataParallel",
    "DistributedSampler",
    "FitResult",
    "History",
    "Mean",
    "Module",
    "Record",
    "TrainState",
    "WorkerPool",
    "apply",
    "buffer",
    "callbacks",
    "cond",
    "decay_mask",
    "evaluate",
    "init_processes",
    "lazy",
    "list_tensors",
    "load",
    "load_record",
    "load_state",
    "make_train_step",
    "models",
    "next_key",
    "nn",
    "reduce_grads",
    "save",
    "summary",
    "tie",
    "to_record",
    "use_compilation_cache",
]
