"""PyTorch's layers: the same names, arguments, defaults, weight layouts and numbers."""

from embrax.nn import functional as functional, init as init, utils as utils
from embrax.nn.activation import *  # noqa: F403
from embrax.nn.attention import *  # noqa: F403
from embrax.nn.cache import *  # noqa: F403
from embrax.nn.container import (
    ModuleDict as ModuleDict,
    ModuleList as ModuleList,
    Sequential as Sequential,
)
from embrax.nn.conv import *  # noqa: F403
from embrax.nn.dropout import *  # noqa: F403
from embrax.nn.embedding import *  # noqa: F403
from embrax.nn.linear import *  # noqa: F403
from embrax.nn.lora import *  # noqa: F403
from embrax.nn.loss import *  # noqa: F403
from embrax.nn.norm import *  # noqa: F403
from embrax.nn.padding import *  # noqa: F403
from embrax.nn.pooling import *  # noqa: F403
from embrax.nn.quantized import *  # noqa: F403
from embrax.nn.recurrent import *  # noqa: F403
from embrax.nn.reshape import *  # noqa: F403
from embrax.nn.stack import *  # noqa: F403
from embrax.nn.transformer import *  # noqa: F403

# help() lists imported names only from __all__, and type checkers cannot read a computed one.
globals()["__all__"] = [name for name in dir() if not name.startswith("_")]
