"""Finds the diffusivity `nu` of the heat equation `u_t = nu * u_xx` from 40 measurements.

Adam gets near the answer, and L-BFGS makes it precise.
"""

import jax
import jax.numpy as jnp
import optax

import embrax as ex
from embrax import nn

TRUE_NU = 0.1


def true_temperature(points):
    t, x = points.T
    return jnp.exp(-TRUE_NU * jnp.pi**2 * t) * jnp.sin(jnp.pi * x)


def temperature(net, points):
    """The factor keeps both ends of the rod, at 0 and 1, cold."""
    x = points[:, 1]
    return x * (1 - x) * net(points)[:, 0]


def residuals(net, nu, points):
    """How far from the equation the network is at each point."""
    # No point depends on another, so the gradient of the sum holds each one's (u_t, u_x).
    slopes = ex.grad(lambda points: temperature(net, points).sum())
    along_x = jnp.zeros_like(points).at[:, 1].set(1)
    first, second = ex.jvp(slopes, (points,), (along_x,))
    u_t, u_xx = first[:, 0], second[:, 1]
    return u_t - nu * u_xx


keys = jax.random.split(jax.random.key(0), 4)
sensors = jax.random.uniform(keys[0], (40, 2))  # Each row is a time and a place.
readings = true_temperature(sensors)
# L-BFGS needs the same loss in each step, so these points are drawn once.
collocation = jax.random.uniform(keys[1], (256, 2))


def loss_fn(model, _):
    net, nu = model["net"], model["nu"]
    misfit = ((temperature(net, sensors) - readings) ** 2).mean()
    return misfit + (residuals(net, nu, collocation) ** 2).mean(), {"nu": nu}


layers = nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
model = {"net": nn.Sequential(*layers).init(keys[2]), "nu": 0.5}
state = ex.TrainState.create(model, optax.adam(0.01), keys[3])

rough = ex.fit(state, loss_fn, steps=500)
# `steps` is the total, so these are 500 more.
precise = ex.fit(rough.state.replace(optimizer=optax.lbfgs()), loss_fn, steps=1000)

nu = precise.state.model["nu"]
print(f"loss: {rough.final_loss:.1e} after Adam, {precise.final_loss:.1e} after L-BFGS")
print(f"nu: {rough.state.model['nu']:.4f}, then {nu:.4f}, and truly {TRUE_NU}")
assert precise.final_loss < rough.final_loss / 10
assert abs(nu - TRUE_NU) < 0.001
