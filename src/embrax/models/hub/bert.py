"""The folders of BERT, RoBERTa and XLM-RoBERTa."""

from collections.abc import Mapping
from typing import Any, ClassVar

import embrax as ex
from embrax.models.hub.format import Format, Reading, Writing, construct
from embrax.models.hub.source import Pretrained

_NAMES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_HEADS = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForQuestionAnswering": "question_answering",
    "ForMaskedLM": "masked_lm",
    "ForPreTraining": "masked_lm",
}


class BertFormat(Format):
    heads = "classifier", "qa_outputs", "cls", "lm_head"
    dropouts: ClassVar[Mapping[str, str]] = {
        "hidden_dropout_prob": r"(embeddings|output)\.dropout$",
        "attention_probs_dropout_prob": r"\.attention\.self$",
    }

    def build(
        self, cls: Any, source: Pretrained, num_labels: int | None, settings: Mapping[str, Any]
    ) -> Any:
        kind = source.require("model_type", *_NAMES)
        source.require("position_embedding_type", "absolute", None)
        source.require("is_decoder", False)
        source.require("is_causal", None, False)
        read: dict[str, Any] = {} if kind == "bert" else {"pad_token_id": 1}
        read |= {"vocab_size": 50265} if kind == "roberta" else {}
        read |= source.fields(cls.config_type) | {"num_labels": num_labels or source.num_labels()}
        read["head"] = source.head(_HEADS, None, settings, num_labels and "sequence")
        return construct(cls, source, {**read, **settings})

    def reading(self, model: Any, source: Pretrained) -> tuple[Any, Reading]:
        keys, masked = " ".join(source.tensors), model.masked_head_path
        rename = {
            r"^(bert\.|roberta\.)?(?=embeddings\.|encoder\.|pooler\.)": model.body_prefix,
            r"Norm\.gamma$": "Norm.weight",
            r"Norm\.beta$": "Norm.bias",
        }
        unused = [rf"^{name}\." for name in self.heads if getattr(model, name) is None]
        unused += [r"pooler\."] * ((model.bert or model.roberta or model).pooler is None)
        unused += [r"embeddings\.(position|token_type)_ids$", r"^cls\.seq_relationship"]
        if model.pooler is not None and "pooler.dense" not in keys:
            model = ex.replace(model, {"pooler": None})
        if model.config.head == "masked_lm" and "decoder.bias" not in keys:
            model = ex.tie(model, f"{masked}.decoder.bias", to=f"{masked}.bias")
        return model, Reading(rename, "|".join(unused))

    def writing(self, model: Any) -> Writing:
        params, head, found = ex.params(model), model.config.head, self.edited_rates(model)
        if (words := f"{model.body_prefix}embeddings.word_embeddings.weight") in params:
            found["vocab_size"] = params[words].shape[0]
        if head == "masked_lm":
            found["tie_word_embeddings"] = f"{model.masked_head_path}.decoder.weight" not in params
        config = model.config.changed(found)
        rate = config.classifier_dropout
        rate = config.hidden_dropout_prob if rate is None else rate
        if getattr(model.dropout, "p", rate) != rate:
            config = config.changed({"classifier_dropout": model.dropout.p})
        last = params.get("classifier.out_proj.weight", params.get("classifier.weight"))
        labels = 2 if head == "question_answering" else None if last is None else last.shape[0]
        ending = next((end for end, x in _HEADS.items() if x == head), "Model")
        return Writing(config.to_json(_NAMES[config.model_type] + ending, labels))
