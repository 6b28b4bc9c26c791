"""Reading a model by path, and making changed copies of it."""
