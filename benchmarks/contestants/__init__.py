"""Each module has `IDIOMS` and two functions.

`init(workload, dropout, weights=None)` builds the model, with PyTorch-layout `weights` if given.
`trainer(workload, model, idiom)` gives a function that takes one AdamW step and returns the loss.
"""
