"""Tuned forms of what `nn.functional` defines. `select.py` chooses among them."""
