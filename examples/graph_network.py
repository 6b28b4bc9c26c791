"""Sorts the nodes of a graph into communities, from ten labels each, with graph convolutions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import embrax as ex
from embrax import nn
from embrax.nn import functional as F

NODES, FEATURES, COMMUNITIES, UNKNOWN = 600, 16, 4, -100


def make_graph(rng):
    """Most edges stay inside a community. A node's own features say little about which."""
    community = np.arange(NODES) % COMMUNITIES
    chance = np.where(community[:, None] == community, 0.06, 0.004)
    linked = np.triu(rng.random((NODES, NODES)) < chance)
    senders, receivers = np.nonzero(linked | linked.T | np.eye(NODES, dtype=bool))
    features = np.eye(FEATURES)[community] + rng.normal(size=(NODES, FEATURES))
    graph = {"features": features.astype(np.float32), "senders": senders, "receivers": receivers}
    return graph, community


class GraphConv(ex.Module):
    """Gives each node the mean of what its neighbours send it."""

    message: nn.Linear

    def __call__(self, x, senders, receivers):
        total = jax.ops.segment_sum(self.message(x)[senders], receivers, len(x))
        return total / jnp.bincount(receivers, length=len(x))[:, None]


class GraphNetwork(ex.Module):
    first: GraphConv
    dropout: nn.Dropout
    second: GraphConv

    def __init__(self, width):
        self.first = GraphConv(nn.Linear(FEATURES, width))
        self.dropout = nn.Dropout(0.5)
        self.second = GraphConv(nn.Linear(width, COMMUNITIES))

    def __call__(self, graph):
        edges = graph["senders"], graph["receivers"]
        hidden = F.relu(self.first(graph["features"], *edges))
        return self.second(self.dropout(hidden), *edges)


def loss_fn(model, batch):
    graph, labels = batch
    logits = model(graph)
    return F.cross_entropy(logits, labels), {"accuracy": ex.metrics.accuracy(logits, labels)}


graph, community = make_graph(np.random.default_rng(0))
is_known = np.arange(NODES) < 10 * COMMUNITIES
# A batch is any pytree: here the whole graph. Losses and metrics pass over labels of -100.
train = [(graph, np.where(is_known, community, UNKNOWN))]
held_out = [(graph, np.where(is_known, UNKNOWN, community))]

model_key, train_key = jax.random.split(jax.random.key(0))
state = ex.TrainState.create(GraphNetwork(32).init(model_key), optax.adamw(0.01), train_key)
result = ex.fit(state, loss_fn, train, steps=100, validation=held_out, validate_every=25)

accuracy = result.history["val_accuracy"][-1]
without_edges = (graph["features"][:, :COMMUNITIES].argmax(1) == community).mean()
print(f"accuracy on the other nodes: {accuracy:.2f}, and at best {without_edges:.2f} without edges")
assert accuracy > 0.9
