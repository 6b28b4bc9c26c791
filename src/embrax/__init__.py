"""Functional neural networks on JAX, with PyTorch's layers and checkpoints."""

from embrax import nn
from embrax.core.debug.summary import summary
from embrax.core.edit.blend import incremental_update
from embrax.core.edit.edit import cast, freeze, map_params, replace, to_device, unfreeze
from embrax.core.edit.query import buffers, is_initialized, num_params, params, trainable
from embrax.core.edit.submodules import map_modules, modules
from embrax.core.errors import (
    ConfigError,
    EmbraxError,
    EmbraxWarning,
    IndexRangeError,
    NonFiniteError,
    RecordError,
    ShapeError,
    WorkerTimeout,
)
from embrax.core.forward.apply import apply
from embrax.core.forward.capture import capture
from embrax.core.forward.chunked import chunked
from embrax.core.forward.lift import cond, jvp, remat, scan, vjp, vmap
from embrax.core.forward.replicas import REPLICA_AXIS, all_reduce
from embrax.core.forward.scope import current_step, next_key, update_buffer
from embrax.core.lazy import lazy
from embrax.core.module.base import Module
from embrax.core.module.fields import buffer, param, skip
from embrax.core.module.tie import tie
from embrax.core.numerics.grad import Gradients, add_grads, grad, value_and_grad
from embrax.core.numerics.mean import Mean, PerExample, Sum
from embrax.core.numerics.precision import autocast
from embrax.data import DataLoader, DistributedSampler, pack
from embrax.export.to_onnx import to_onnx
from embrax.interop.from_torch import from_torch
from embrax.interop.runtime.table import torch_rule
from embrax.kernels.jit import jit
from embrax.kernels.switch import reference_kernels
from embrax.parallel.data_parallel import DataParallel
from embrax.parallel.pmap import check_replicas, replicate, split_batch, unreplicate
from embrax.parallel.pool import WorkerPool
from embrax.parallel.reduce import reduce_grads
from embrax.parallel.startup import init_processes
from embrax.parallel.virtual import virtual_devices
from embrax.records.compilation_cache import use_compilation_cache
from embrax.records.load import list_tensors, load, load_record
from embrax.records.record import Record, to_record
from embrax.records.save import save
from embrax.train import metrics
from embrax.train.checkpoint.save import load_state, save_state
from embrax.train.decay import decay_mask
from embrax.train.diagnose import find_nonfinite
from embrax.train.estimate import estimate
from embrax.train.evaluate import evaluate, predict
from embrax.train.fit import callbacks
from embrax.train.fit.fit import FitResult, fit
from embrax.train.fit.history import History
from embrax.train.state import TrainState
from embrax.train.step import make_train_step
from embrax.train.strategies.asynchronous import Asynchronous
from embrax.train.strategies.local_sgd import LocalSGD
from embrax.train.strategies.protocol import Strategy
from embrax.train.strategies.sharded import Sharded
from embrax.train.strategies.synchronous import Synchronous

# The models are written with the names above.
from embrax import models  # isort: skip

__all__ = [
    "REPLICA_AXIS",
    "Asynchronous",
    "ConfigError",
    "DataLoader",
    "DataParallel",
    "DistributedSampler",
    "EmbraxError",
    "EmbraxWarning",
    "FitResult",
    "Gradients",
    "History",
    "IndexRangeError",
    "LocalSGD",
    "Mean",
    "Module",
    "NonFiniteError",
    "PerExample",
    "Record",
    "RecordError",
    "ShapeError",
    "Sharded",
    "Strategy",
    "Sum",
    "Synchronous",
    "TrainState",
    "WorkerPool",
    "WorkerTimeout",
    "add_grads",
    "all_reduce",
    "apply",
    "autocast",
    "buffer",
    "buffers",
    "callbacks",
    "capture",
    "cast",
    "check_replicas",
    "chunked",
    "cond",
    "current_step",
    "decay_mask",
    "estimate",
    "evaluate",
    "find_nonfinite",
    "fit",
    "freeze",
    "from_torch",
    "grad",
    "incremental_update",
    "init_processes",
    "is_initialized",
    "jit",
    "jvp",
    "lazy",
    "list_tensors",
    "load",
    "load_record",
    "load_state",
    "make_train_step",
    "map_modules",
    "map_params",
    "metrics",
    "models",
    "modules",
    "next_key",
    "nn",
    "num_params",
    "pack",
    "param",
    "params",
    "predict",
    "reduce_grads",
    "reference_kernels",
    "remat",
    "replace",
    "replicate",
    "save",
    "save_state",
    "scan",
    "skip",
    "split_batch",
    "summary",
    "tie",
    "to_device",
    "to_onnx",
    "to_record",
    "torch_rule",
    "trainable",
    "unfreeze",
    "unreplicate",
    "update_buffer",
    "use_compilation_cache",
    "value_and_grad",
    "virtual_devices",
    "vjp",
    "vmap",
]
