"""What the JAX peers share: the optimiser, and the usual functions between layers."""

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY

OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def device_batch(workload, channels_last=False):
    x = workload.x.transpose(0, 2, 3, 1) if channels_last and workload.x.ndim == 4 else workload.x
    return jax.device_put((x.copy(), workload.y))


class Functions:
    relu = staticmethod(jax.nn.relu)
    gelu = staticmethod(jax.nn.gelu)

    def cross_entropy(self, logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def causal_attention(self, query, key, value):
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, key) * query.shape[-1] ** -0.5
        scores = jnp.where(jnp.tri(query.shape[2], dtype=bool), scores, -jnp.inf)
        return jnp.einsum("bhqk,bhkd->bhqd", self.dropout(jax.nn.softmax(scores)), value)
