"""The folders of timm's and transformers' ResNets."""

import inspect
from collections.abc import Mapping
from typing import Any

import embrax as ex
from embrax.models.hub.format import Format, Reading
from embrax.models.hub.source import Pretrained


class ResNetFormat(Format):
    def depth(self, source: Pretrained) -> tuple[str, int]:
        return "depths", sum(max(x, 0) for x in source.get("depths", tuple[int, ...], ()))

    def build(
        self, cls: Any, source: Pretrained, num_labels: int | None, settings: Mapping[str, Any]
    ) -> Any:
        is_timm = "architecture" in source.config
        arguments = _read_timm(source) if is_timm else _read_transformers(source)
        arguments |= {"num_classes": num_labels or arguments["num_classes"], **settings}
        try:
            inspect.signature(cls).bind(**arguments)
        except TypeError as error:
            raise ex.ConfigError(
                f"{cls.__name__} {error}. Its settings are the arguments of its constructor, such "
                "as num_classes=0 for no head."
            ) from None
        return cls(**arguments)

    def reading(self, model: Any, source: Pretrained) -> tuple[Any, Reading]:
        is_ours = any(key.endswith("conv1.weight") for key in source.tensors)
        unused = "$^" if "fc.weight" in ex.params(model) else r"^fc\."
        return model, Reading({} if is_ours else _transformers_rules(model), unused)


def _read_timm(source: Pretrained) -> dict[str, Any]:
    name = source.require("architecture", *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)))
    source.require("global_pool", "avg")
    source.require("model_args", None, {})
    return {
        "depth": int(name.removeprefix("resnet")),
        "num_classes": source.get("num_classes", int, 1000),
        "in_channels": (source.get("pretrained_cfg", dict, {}).get("input_size") or [3])[0],
    }


def _read_transformers(source: Pretrained) -> dict[str, Any]:
    source.get("model_type", str)
    source.require("model_type", "resnet")
    source.require("hidden_act", "relu")
    source.require("downsample_in_first_stage", False)
    source.require("downsample_in_bottleneck", False)
    kinds = source.require("architectures", ["ResNetForImageClassification"], ["ResNetModel"], None)
    return {
        "depth": 18 if source.require("layer_type", "bottleneck", "basic") == "basic" else 50,
        "num_classes": 0 if kinds == ["ResNetModel"] else source.num_labels(),
        "in_channels": source.get("num_channels", int, 3),
        "stem_channels": source.get("embedding_size", int, 64),
        "blocks": source.get("depths", list, [3, 4, 6, 3]),
        "channels": source.get("hidden_sizes", list, [256, 512, 1024, 2048]),
    }


def _transformers_rules(model: Any) -> dict[str, str]:
    rules = {
        r"^(resnet\.)?embedder\.embedder\.": "layer.0.",
        r"shortcut\.convolution": "downsample.0",
        r"shortcut\.normalization": "downsample.1",
    }
    for stage in range(4):
        rules[rf"^(resnet\.)?encoder\.stages\.{stage}\.layers"] = f"layer{stage + 1}"
    for index in range(3 if hasattr(model.layer1[0], "conv3") else 2):
        rules[rf"layer\.{index}\.convolution"] = f"conv{index + 1}"
        rules[rf"layer\.{index}\.normalization"] = f"bn{index + 1}"
    return rules | {r"^classifier\.1": "fc"}
