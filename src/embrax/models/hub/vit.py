"""The folders of the Vision Transformer."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import embrax as ex
from embrax.models.hub.format import Format, Reading, Writing, construct
from embrax.models.hub.source import Pretrained

_HEADS = {"ForImageClassification": "image"}
_IN_MEMORY = {
    "encoder.layer.": "layers.",
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}
"""The names that transformers 5 gives its modules, by those that it writes to files."""


class ViTFormat(Format):
    heads = ("classifier",)
    dropouts: ClassVar[Mapping[str, str]] = {
        "hidden_dropout_prob": r"(embeddings|output)\.dropout$",
        "attention_probs_dropout_prob": r"\.attention\.attention$",
    }

    def build(
        self, cls: Any, source: Pretrained, num_labels: int | None, settings: Mapping[str, Any]
    ) -> Any:
        source.require("model_type", "vit")
        source.require("is_causal", None, False)
        read = source.fields(cls.config_type) | {"num_labels": num_labels or source.num_labels()}
        read["head"] = source.head(_HEADS, None, settings, num_labels and "image")
        return construct(cls, source, {**read, **settings})

    def reading(self, model: Any, source: Pretrained) -> tuple[Any, Reading]:
        has_pooler = model.pooler is not None and any("pooler." in key for key in source.tensors)
        unused = [r"\.mask_token$", r"^decoder\."] + [r"pooler\."] * (not has_pooler)
        unused += [r"^classifier\."] * (model.classifier is None)
        rename = {re.escape(theirs): ours for ours, theirs in _IN_MEMORY.items()}
        rename[r"^(vit\.)?(?=embeddings|encoder|layernorm|pooler)"] = "vit." if model.vit else ""
        model = model if has_pooler else ex.replace(model, {"pooler": None})
        return model, Reading(rename, "|".join(unused))

    def writing(self, model: Any) -> Writing:
        head = ex.params(model).get("classifier.weight")
        labels = None if head is None else head.shape[0]
        config = model.config.changed(self.edited_rates(model))
        content = config.to_json("ViTForImageClassification" if labels else "ViTModel", labels)
        return Writing({key: x for key, x in content.items() if key != "head_dim" or x})

    def torch_name(self, model: Any, path: str) -> str:
        for ours, theirs in _IN_MEMORY.items():
            path = path.replace(ours, theirs)
        return path
