"""What `from_pretrained` gives for a model type without a hand-written class. It needs no torch."""
