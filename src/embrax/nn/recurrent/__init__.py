"""Recurrent layers and their cells."""

from embrax.nn.recurrent.cells import GRUCell, LSTMCell, RNNCell
from embrax.nn.recurrent.layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]
