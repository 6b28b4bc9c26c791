"""The Transformer and its parts."""

from embrax.nn.transformer.layers import TransformerDecoderLayer, TransformerEncoderLayer
from embrax.nn.transformer.stacks import Transformer, TransformerDecoder, TransformerEncoder

__all__ = [
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
