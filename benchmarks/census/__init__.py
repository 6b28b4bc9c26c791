"""Every model type of the installed transformers, tried at a tiny size."""
