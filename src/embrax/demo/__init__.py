"""`python -m embrax.demo`: trains a small CNN on handwritten digits."""
