"""Learns a damped pendulum's equation from its trajectories. Needs `pip install diffrax`."""

import diffrax
import jax
import jax.numpy as jnp
import optax

import embrax as ex
from embrax import nn

TIMES = jnp.linspace(0, 2, 11)


def solve(velocity, starts, times):
    """The paths `(batch, times, 2)` from starting angles and speeds `(batch, 2)`."""
    term = diffrax.ODETerm(lambda t, y, args: velocity(y))
    saved = diffrax.SaveAt(ts=times)
    solution = diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, times[-1], 0.25, starts, saveat=saved, max_steps=64
    )
    return solution.ys.swapaxes(0, 1)


def pendulum(y):
    angle, speed = y.T
    return jnp.stack([speed, -jnp.sin(angle) - 0.2 * speed], 1)


class NeuralODE(ex.Module):
    """Shapes: `(batch, 2), (times,) -> (batch, times, 2)`."""

    velocity: nn.Sequential

    def __init__(self, width):
        self.velocity = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))

    def __call__(self, starts, times):
        return solve(self.velocity, starts, times)


def loss_fn(model, paths):
    return nn.functional.mse_loss(model(paths[:, 0], TIMES), paths)


data_key, model_key, train_key = jax.random.split(jax.random.key(0), 3)
starts = jax.random.uniform(data_key, (256, 2), minval=-1.5, maxval=1.5)
paths = solve(pendulum, starts, TIMES)

optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1000))
state = ex.TrainState.create(NeuralODE(32).init(model_key), optimizer, train_key)
model = ex.fit(state, loss_fn, ex.DataLoader(paths, 32, shuffle=True), steps=1000).state.model

# A new start, followed five times as long as any path in the data.
start, times = jnp.array([[1.2, 0.0]]), jnp.linspace(0, 10, 51)
error = abs(model(start, times) - solve(pendulum, start, times)).max()
print(f"largest error on a new path: {error:.3f}")
assert error < 0.05
