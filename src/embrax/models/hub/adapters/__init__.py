"""LoRA adapters in peft's folder format."""

from embrax.models.hub.adapters.load import load_adapter
from embrax.models.hub.adapters.save import save_adapter

__all__ = ["load_adapter", "save_adapter"]
