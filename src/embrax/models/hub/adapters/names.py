"""A model's layers and tensors, under the names that peft gives them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import embrax as ex
from embrax import nn
from embrax.core.node import Leaf, modules
from embrax.records.record import ancestors, saved_leaves

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
METADATA_KEY, FINGERPRINT_KEY = "embrax.adapter", "embrax.base"


class Tensor(NamedTuple):
    """A parameter or buffer of the base model. Tied ones share their `leaf`.

    For a quantised weight, `leaf` is its codes.
    """

    leaf: Leaf
    layer: Any
    layer_path: str

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.layer, nn.QuantizedLinear) and self.leaf.name == "codes"

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_quantized:
            return self.layer.out_features, self.layer.in_features
        return tuple(self.leaf.value.shape)

    @property
    def changes_in_training(self) -> bool:
        return not self.leaf.frozen and not self.is_quantized

    @property
    def is_resized(self) -> bool:
        """Whether it was given another number of rows than its layer was built with."""
        if isinstance(self.layer, nn.Embedding):
            return self.shape[:1] != (self.layer.num_embeddings,)
        is_own = isinstance(self.layer, nn.Linear) and self.leaf.name in ("weight", "bias")
        return is_own and self.shape[:1] != (self.layer.out_features,)


def tensors_of(base: ex.Module) -> dict[str, Tensor]:
    """By path, in a model without adapters."""
    layers, found = dict(modules(base)), {}
    for path, leaf in saved_leaves(base).items():
        above = next((x for x in ancestors(path) if x in layers), "")
        tensor = Tensor(leaf, layers[above], above)
        if tensor.is_quantized:
            found[path.removesuffix("codes") + "weight"] = tensor
        elif not isinstance(tensor.layer, nn.QuantizedLinear) or leaf.kind == "param":
            found[path] = tensor
    return found


def adapters_of(model: ex.Module) -> dict[str, nn.LoRA]:
    return {path: x for path, x in ex.modules(model).items() if isinstance(x, nn.LoRA)}


def vocabulary_of(tensors: dict[str, Tensor]) -> list[str]:
    """The tensors with a row for each token: the first embedding, and the head's."""
    words = [path for path, x in tensors.items() if isinstance(x.layer, nn.Embedding)][:1]
    head = re.compile(r"(lm_head|cls\.predictions)(\.decoder)?\.(weight|bias)")
    return words and words + [path for path in tensors if head.fullmatch(path)]


def torch_name(model: Any, path: str) -> str:
    """What transformers calls the module or parameter at `path`."""
    return str(model.torch_name(path)) if hasattr(type(model), "torch_name") else path


def in_body(name: str) -> str:
    """The name in the same model without its head."""
    return re.sub(r"^(model|transformer|bert|roberta|vit)\.", "", name)


def endings(name: str) -> Iterator[str]:
    """All that names this module in a list of peft's: `a.b.c`, `b.c` and `c`."""
    while name:
        yield name
        name = name.partition(".")[2]


def is_gpt2(model: ex.Module) -> bool:
    return "gpt2" in getattr(model, "model_types", ())


def is_transposed(model: ex.Module, name: str) -> bool:
    """transformers holds GPT-2's weights as `(in, out)`."""
    return is_gpt2(model) and bool(re.search(r"\.c_\w+(\.base_layer)?\.weight$", name))


def setting_of(model: ex.Module, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, None)


class Paths:
    """Finds a model's path by a name in a file, which may be of that model with another head."""

    def __init__(self, base: ex.Module, tensors: dict[str, Tensor]) -> None:
        paths = [*(path for path, _ in modules(base)), *tensors]
        names = {name: path for path in paths for name in (path, torch_name(base, path))}
        self._paths = {in_body(name): path for name, path in names.items()} | names

    def get(self, name: str) -> str | None:
        return self._paths.get(name, self._paths.get(in_body(name)))
