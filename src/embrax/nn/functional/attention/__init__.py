"""Attention, and the rotary position embedding."""

from embrax.nn.functional.attention.dot_product import scaled_dot_product_attention
from embrax.nn.functional.attention.multihead import multi_head_attention_forward
from embrax.nn.functional.attention.rotary import rotary_embedding

__all__ = ["multi_head_attention_forward", "rotary_embedding", "scaled_dot_product_attention"]
