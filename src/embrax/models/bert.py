"""BERT, and RoBERTa and XLM-RoBERTa, which differ from it in their positions and heads."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.models import parts
from embrax.models.hub.bert import BertFormat
from embrax.models.hub.config import HubConfig
from embrax.models.hub.model import HubModel
from embrax.models.tokens import alongside, check_tokens, require_room

_TYPES = "bert", "roberta", "xlm-roberta"
_HEADS = "sequence", "token", "question_answering", "masked_lm", None


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig(HubConfig):
    """The defaults are BERT-base, without a head."""

    model_type: str = "bert"
    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    head: str | None = None
    num_labels: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        parts.require_one_of("model_type", self.model_type, _TYPES)
        parts.require_one_of("hidden_act", self.hidden_act, parts.ACTIVATIONS)
        parts.require_one_of("head", self.head, _HEADS)
        parts.require_divides(self, "num_attention_heads", "hidden_size")
        if self.model_type != "bert" and self.pad_token_id is None:
            raise ex.ConfigError("RoBERTa counts positions from its pad_token_id. Give one.")

    def linear(self, outputs: int | None = None, inputs: int | None = None) -> nn.Linear:
        width = self.hidden_size
        return parts.linear(inputs or width, outputs or width, self.initializer_range)

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.hidden_size, self.layer_norm_eps)


class Embeddings(ex.Module):
    """RoBERTa's positions skip its padding token, and start after that token's id."""

    word_embeddings: nn.Embedding
    position_embeddings: nn.Embedding
    token_type_embeddings: nn.Embedding
    LayerNorm: nn.LayerNorm
    dropout: nn.Dropout

    def __init__(self, config: BertConfig) -> None:
        sizes, pad = (config.hidden_size, config.initializer_range), config.pad_token_id
        skipped = None if config.model_type == "bert" else pad
        self.word_embeddings = parts.embedding(config.vocab_size, *sizes, pad)
        self.position_embeddings = parts.embedding(config.max_position_embeddings, *sizes, skipped)
        self.token_type_embeddings = parts.embedding(config.type_vocab_size, *sizes)
        self.LayerNorm, self.dropout = config.norm(), nn.Dropout(config.hidden_dropout_prob)

    def __call__(self, input_ids: Array, token_type_ids: Array, config: BertConfig) -> Array:
        pad = None if config.model_type == "bert" else config.pad_token_id
        rows = parts.rows_of(self.position_embeddings, config.max_position_embeddings)
        require_room(length := input_ids.shape[-1], rows if pad is None else rows - pad - 1)
        if pad is None:
            positions = jnp.arange(length).reshape((1,) * (input_ids.ndim - 1) + (length,))
        else:
            positions = pad + jnp.where(input_ids != pad, jnp.cumsum(input_ids != pad, -1), 0)
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(token_type_ids)
        return self.dropout(self.LayerNorm(x + self.position_embeddings(positions)))


class Output(ex.Module):
    """Ends a branch: projects it, adds the branch's input, and normalises."""

    dense: nn.Linear
    LayerNorm: nn.LayerNorm
    dropout: nn.Dropout

    def __init__(self, config: BertConfig, inputs: int) -> None:
        self.dense, self.LayerNorm = config.linear(inputs=inputs), config.norm()
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def __call__(self, branch: Array, input: Array) -> Array:
        return self.LayerNorm(input + self.dropout(self.dense(branch)))


class Block(ex.Module):
    attention: nn.ModuleDict
    intermediate: nn.Sequential
    output: Output

    def __init__(self, config: BertConfig) -> None:
        rate = nn.Dropout(config.attention_probs_dropout_prob).p
        query, key, value = (config.linear() for _ in range(3))
        heads = parts.SelfAttention(query, key, value, config.num_attention_heads, rate)
        self.attention = nn.ModuleDict(
            {"self": heads, "output": Output(config, config.hidden_size)}
        )
        dense, activation = (
            config.linear(config.intermediate_size),
            parts.Activation(config.hidden_act),
        )
        self.intermediate = nn.Sequential({"dense": dense, "activation": activation})
        self.output = Output(config, config.intermediate_size)

    def __call__(self, x: Array, visible: Array | None = None) -> Array:
        x = self.attention["output"](self.attention["self"](x, visible), x)
        return self.output(self.intermediate(x), x)


class MaskedHead(ex.Module):
    """`bias` is that of `decoder` too, unless the word embeddings are untied."""

    transform: nn.Sequential | None
    dense: nn.Linear | None
    layer_norm: nn.LayerNorm | None
    decoder: nn.Linear
    bias: Array = ex.param()

    def __init__(self, config: BertConfig) -> None:
        self.transform = self.dense = self.layer_norm = None
        if config.model_type == "bert":
            layers = {"dense": config.linear(), "activation": parts.Activation(config.hidden_act)}
            self.transform = nn.Sequential(layers | {"LayerNorm": config.norm()})
        else:
            self.dense, self.layer_norm = config.linear(), config.norm()
        self.decoder = config.linear(config.vocab_size)
        self.bias = ex.lazy((config.vocab_size,), nn.init.zeros())
        if config.tie_word_embeddings:
            ex.tie(self, "decoder.bias", to="bias")

    def __call__(self, x: Array) -> Array:
        if self.dense and self.layer_norm:
            x = self.layer_norm(nn.functional.gelu(self.dense(x)))
        return self.decoder(x if self.transform is None else self.transform(x))


class Bert(HubModel):
    """Gives hidden states, or the logits of its `head`. `settings` are the fields of `BertConfig`.

    With a head, the rest of the model is under `bert` or `roberta`, as in transformers' files.

    Shapes: `(..., tokens) -> (..., tokens, hidden_size)` without a head, `(..., num_labels)` for
    `"sequence"`, `(..., tokens, num_labels)` for `"token"`, `(..., tokens, 2)` for the starts and
    ends of `"question_answering"`, and `(..., tokens, vocab_size)` for `"masked_lm"`.

    >>> ex.num_params(Bert())
    109482240
    """

    hub_format = BertFormat()
    config_type = BertConfig
    model_types: ClassVar[tuple[str, ...]] = _TYPES
    classifiers: ClassVar[tuple[str, ...]] = ("classifier", "qa_outputs")
    tensor_rules: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("*.attention.self", "*.intermediate", "*.word_embeddings"), 0),
        "*.output.dense.weight": 1,
    }

    config: BertConfig
    embeddings: Embeddings | None = None
    encoder: nn.ModuleDict | None = None
    pooler: nn.Sequential | None = None
    bert: Any = None
    roberta: Any = None
    dropout: nn.Dropout | None = None
    classifier: Any = None
    qa_outputs: nn.Linear | None = None
    cls: nn.ModuleDict | None = None
    lm_head: MaskedHead | None = None

    def __init__(
        self, config: BertConfig | None = None, *, remat: bool = False, **settings: Any
    ) -> None:
        self.config = config = (config or BertConfig()).changed(settings)
        head, is_bert = config.head, config.model_type == "bert"
        if head is None:
            blocks = nn.Stack((Block(config) for _ in range(config.num_hidden_layers)), remat=remat)
            self.embeddings, self.encoder = Embeddings(config), nn.ModuleDict({"layer": blocks})
            self.pooler = nn.Sequential({"dense": config.linear(), "activation": nn.Tanh()})
            return
        body = Bert(config, remat=remat, head=None)
        body = body if is_bert and head == "sequence" else ex.replace(body, {"pooler": None})
        self.bert, self.roberta = (body, None) if is_bert else (None, body)
        rate = config.classifier_dropout
        rate = config.hidden_dropout_prob if rate is None else rate
        if head == "masked_lm":
            if is_bert:
                self.cls = nn.ModuleDict({"predictions": MaskedHead(config)})
            else:
                self.lm_head = MaskedHead(config)
            if config.tie_word_embeddings:
                words = f"{self.body_prefix}embeddings.word_embeddings.weight"
                ex.tie(self, f"{self.masked_head_path}.decoder.weight", to=words)
        elif head == "question_answering":
            self.qa_outputs = config.linear(2)
        else:
            self.dropout, self.classifier = nn.Dropout(rate), config.linear(config.num_labels)
            if head == "sequence" and not is_bert:
                first = {"dense": config.linear(), "activation": nn.Tanh()}
                last = {"dropout": nn.Dropout(rate), "out_proj": self.classifier}
                self.classifier = nn.Sequential(first | last)

    @property
    def body_prefix(self) -> str:
        return "bert." if self.bert else "roberta." if self.roberta else ""

    @property
    def masked_head_path(self) -> str:
        return "cls.predictions" if self.config.model_type == "bert" else "lm_head"

    def features(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        token_type_ids: Array | None = None,
    ) -> Array:
        """The last hidden states. `attention_mask` is 1 at tokens and 0 at padding."""
        body: Any = self.bert or self.roberta or self
        ids, mask = check_tokens(input_ids, attention_mask)
        types = jnp.zeros((1,) * ids.ndim, jnp.int32)
        types = (
            types if token_type_ids is None else alongside(ids, token_type_ids, "token_type_ids")
        )
        visible = None if mask is None else mask[..., None, None, :]
        x = body.embeddings(ids, types, self.config)
        return body.encoder["layer"](x, visible)  # type: ignore[no-any-return]

    def pool(self, features: Array) -> Array:
        """transformers' `pooler_output`. Shapes: `(..., tokens, width) -> (..., width)`."""
        if (pooler := (self.bert or self.roberta or self).pooler) is None:
            raise ex.ConfigError("This model has no pooler. Take features[..., 0, :], or a mean.")
        return pooler(features[..., 0, :])

    def __call__(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        token_type_ids: Array | None = None,
    ) -> Array:
        x = self.features(input_ids, attention_mask, token_type_ids)
        if self.config.head == "sequence":
            x = self.pool(x) if self.bert else x[..., 0, :]
        masked = None if self.cls is None else self.cls["predictions"]
        for layer in (self.dropout, self.classifier, self.qa_outputs, self.lm_head, masked):
            x = x if layer is None else layer(x)
        return x
