"""Records, and the files that hold them."""

from embrax.records.loading import list_tensors, load, load_record
from embrax.records.record import Record, to_record
from embrax.records.saving import save

__all__ = ["Record", "list_tensors", "load", "load_record", "save", "to_record"]
