"""Functional neural networks on JAX, with PyTorch's layers and checkpoints."""

from embrax import nn as nn
from embrax.core.apply import apply as apply
from embrax.core.edit import (
    cast as cast,
    freeze as freeze,
    map_params as map_params,
    replace as replace,
    to_device as to_device,
    unfreeze as unfreeze,
)
from embrax.core.errors import (
    ConfigError as ConfigError,
    EmbraxError as EmbraxError,
    NonFiniteError as NonFiniteError,
    RecordError as RecordError,
    ShapeError as ShapeError,
    WorkerTimeout as WorkerTimeout,
)
from embrax.core.fields import buffer as buffer, param as param, skip as skip
from embrax.core.grad import (
    Gradients as Gradients,
    add_grads as add_grads,
    grad as grad,
    value_and_grad as value_and_grad,
)
from embrax.core.lazy import lazy as lazy
from embrax.core.lift import cond as cond, remat as remat, scan as scan, vmap as vmap
from embrax.core.mean import Mean as Mean
from embrax.core.module import Module as Module
from embrax.core.query import (
    buffers as buffers,
    is_initialized as is_initialized,
    num_params as num_params,
    params as params,
    trainable as trainable,
)
from embrax.core.replicas import REPLICA_AXIS as REPLICA_AXIS, all_reduce as all_reduce
from embrax.core.scope import next_key as next_key, update_buffer as update_buffer
from embrax.core.summary import summary as summary
from embrax.core.tie import tie as tie
from embrax.data import *  # noqa: F403
from embrax.parallel.data_parallel import DataParallel as DataParallel
from embrax.parallel.pmap import (
    check_replicas as check_replicas,
    replicate as replicate,
    split_batch as split_batch,
    unreplicate as unreplicate,
)
from embrax.parallel.pool import WorkerPool as WorkerPool
from embrax.parallel.reduce import reduce_grads as reduce_grads
from embrax.parallel.startup import init_processes as init_processes
from embrax.parallel.strategies import (
    Asynchronous as Asynchronous,
    LocalSGD as LocalSGD,
    Sharded as Sharded,
    Strategy as Strategy,
    Synchronous as Synchronous,
)
from embrax.records import *  # noqa: F403
from embrax.train import callbacks as callbacks, metrics as metrics
from embrax.train.cache import use_compilation_cache as use_compilation_cache
from embrax.train.checkpoint import load_state as load_state, save_state as save_state
from embrax.train.decay import decay_mask as decay_mask
from embrax.train.evaluation import evaluate as evaluate
from embrax.train.fitting import FitResult as FitResult, fit as fit
from embrax.train.history import History as History
from embrax.train.state import TrainState as TrainState
from embrax.train.step import make_train_step as make_train_step

from embrax import models as models  # isort: skip
