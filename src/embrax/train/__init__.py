"""Train steps, evaluation, checkpoints and the training loop."""
