"""Loss functions."""

from embrax.nn.functional.losses.categorical import cross_entropy, nll_loss
from embrax.nn.functional.losses.regression import huber_loss, l1_loss, mse_loss, smooth_l1_loss

__all__ = ["cross_entropy", "huber_loss", "l1_loss", "mse_loss", "nll_loss", "smooth_l1_loss"]
