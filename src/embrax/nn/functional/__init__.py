"""The mathematics of the layers, as plain functions under PyTorch's names."""

from embrax.nn.functional.activations import *  # noqa: F403
from embrax.nn.functional.affine import *  # noqa: F403
from embrax.nn.functional.attention import *  # noqa: F403
from embrax.nn.functional.bags import *  # noqa: F403
from embrax.nn.functional.convolution import *  # noqa: F403
from embrax.nn.functional.dropouts import *  # noqa: F403
from embrax.nn.functional.embeddings import *  # noqa: F403
from embrax.nn.functional.losses import *  # noqa: F403
from embrax.nn.functional.normalization import *  # noqa: F403
from embrax.nn.functional.padding import *  # noqa: F403
from embrax.nn.functional.pooling import *  # noqa: F403
from embrax.nn.functional.resample import *  # noqa: F403
from embrax.nn.functional.vectors import *  # noqa: F403
from embrax.nn.functional.warping import *  # noqa: F403

# help() lists imported names only from __all__, and type checkers cannot read a computed one.
globals()["__all__"] = [name for name in dir() if not name.startswith("_")]
