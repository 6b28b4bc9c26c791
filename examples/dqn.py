"""Learns to catch a falling ball with DQN. Acting, replay and learning run in one `lax.scan`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import embrax as ex
from embrax import nn

SIZE, GAMES, MEMORY, BATCH, STEPS, DISCOUNT = 5, 16, 256, 64, 2000, 0.9


class Game(NamedTuple):
    """Many games at once: each field has a number for each."""

    height: jax.Array
    ball: jax.Array
    paddle: jax.Array


def new_games(key, count):
    ball, paddle = jax.random.randint(key, (2, count), 0, SIZE)
    return Game(jnp.full_like(ball, SIZE - 1), ball, paddle)


def play(game, action):
    """The paddle goes left, stays or goes right. At height 0, a catch earns 1 and a miss -1."""
    game = Game(game.height - 1, game.ball, jnp.clip(game.paddle + action - 1, 0, SIZE - 1))
    return game, (game.height == 0) * jnp.where(game.paddle == game.ball, 1.0, -1.0)


def action_values(net, game):
    return net(jnp.concatenate([jax.nn.one_hot(x, SIZE) for x in game], -1))


def loss_fn(net, batch, target_net):
    game, action, reward, after = batch
    future = jnp.where(after.height == 0, 0, action_values(target_net, after).max(-1))
    value = action_values(net, game)[jnp.arange(BATCH), action]
    return nn.functional.huber_loss(value, reward + DISCOUNT * future)


def act(net, game, key, exploration):
    """The games after one move, with finished ones begun again, and the move to remember."""
    keys = jax.random.split(key, 3)
    explores = jax.random.bernoulli(keys[0], exploration, (GAMES,))
    guess = jax.random.randint(keys[1], (GAMES,), 0, 3)
    action = jnp.where(explores, guess, action_values(net, game).argmax(-1))
    after, reward = play(game, action)
    fresh = new_games(keys[2], GAMES)
    going_on = jax.tree.map(lambda new, old: jnp.where(after.height == 0, new, old), fresh, after)
    return going_on, (game, action, reward, after)


train_step = ex.make_train_step(loss_fn)


def act_and_learn(carry, key):
    state, target_net, game, memory = carry
    act_key, time_key, game_key = jax.random.split(key, 3)
    exploration = jnp.maximum(0.1, 1 - 2 * state.step / STEPS)
    game, move = act(state.model, game, act_key, exploration)
    memory = jax.tree.map(lambda old, new: old.at[state.step % MEMORY].set(new), memory, move)

    times = jax.random.randint(time_key, (BATCH,), 0, jnp.minimum(state.step + 1, MEMORY))
    games = jax.random.randint(game_key, (BATCH,), 0, GAMES)
    state, metrics = train_step(state, jax.tree.map(lambda x: x[times, games], memory), target_net)
    target_net = ex.incremental_update(state.model, target_net, 0.05)
    return (state, target_net, game, memory), metrics


def catch_rate(net):
    game = new_games(jax.random.key(1), 500)
    for _ in range(SIZE - 1):
        game, reward = play(game, action_values(net, game).argmax(-1))
    return (reward == 1).mean()


keys = jax.random.split(jax.random.key(0), 4)
net = nn.Sequential(nn.Linear(3 * SIZE, 128), nn.ReLU(), nn.Linear(128, 3)).init(keys[0])
# `prepare` gives the state the form that a step returns, as the carry of a scan needs.
state = train_step.prepare(ex.TrainState.create(net, optax.adam(3e-3), keys[1]))
game = new_games(keys[2], GAMES)
_, move = jax.eval_shape(act, net, game, keys[2], 1.0)
memory = jax.tree.map(lambda x: jnp.zeros((MEMORY, *x.shape), x.dtype), move)

carry = state, net, game, memory
(state, *_), metrics = jax.lax.scan(act_and_learn, carry, jax.random.split(keys[3], STEPS))
# Inside a scan, a step that is not finite cannot raise an error. It is skipped.
assert not metrics["skipped"].any()

before, after = catch_rate(net), catch_rate(state.model)
print(f"balls caught: {before:.0%} before, {after:.0%} after")
assert after > 0.95
