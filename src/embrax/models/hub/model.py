"""The base of the models that transformers also has."""

import os
from typing import Any, ClassVar, Self

from jax.typing import DTypeLike

import embrax as ex
from embrax.models.hub.format import Format
from embrax.models.hub.loading import load
from embrax.models.hub.shards import save_model
from embrax.models.hub.source import Pretrained


class HubModel(ex.Module):
    """A family of models with transformers' configuration and keys."""

    hub_format: ClassVar[Format]
    """Reads and writes the family's folders."""
    model_types: ClassVar[tuple[str, ...]] = ()
    classifiers: ClassVar[tuple[str, ...]] = ()
    """The paths of the heads whose size is `num_labels`."""

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        device: Any = None,
        strategy: ex.Strategy | None = None,
        revision: str | None = None,
        num_labels: int | None = None,
        adapter: bool | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> Self:
        """As `ex.models.from_pretrained`, for a model of this class."""
        source = Pretrained(name_or_folder, revision)
        options = dtype, device, strategy, num_labels, adapter, progress
        model: Self = load(cls, source, settings, *options)
        return model

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        max_shard_size: int | str = "5GB",
        dtype: DTypeLike | None = None,
    ) -> None:
        """Writes a folder that transformers loads, with the tokenizer that came with the model.

        Adapters are merged and quantised weights expanded, both in float32 so that nothing is
        lost. Other weights keep their dtype. With `dtype`, all are stored in that.
        """
        save_model(self, folder, max_shard_size, dtype)

    def torch_name(self, path: str) -> str:
        """What transformers calls the module or parameter at `path`."""
        return self.hub_format.torch_name(self, path)
