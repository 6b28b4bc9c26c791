"""Converting a model of transformers, from its config alone. Only this package needs torch."""
