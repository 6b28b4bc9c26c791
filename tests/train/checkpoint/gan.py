"""A GAN's run, which a test kills and starts again: `gan.py FOLDER FORMAT`."""

import sys
import warnings
from pathlib import Path

import jax
import optax

import embrax as ex
from embrax import nn
from tests.support import KEY, examples, new_state

STEPS = 150


def fake(generator, key, like):
    return generator(jax.random.normal(key, like.shape))


def critic_loss(critic, batch, generator):
    made = fake(generator.eval(), ex.next_key(critic), batch["x"])
    return (jax.nn.softplus(critic(made)) + jax.nn.softplus(-critic(batch["x"]))).mean()


def generator_loss(generator, batch, critic):
    return jax.nn.softplus(-critic.eval()(fake(generator, ex.next_key(generator), batch["x"])))


def new_states():
    generator = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3)).init(KEY)
    critic = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1)).init(KEY)
    return {
        "g": new_state(generator, optax.adam(0.01)),
        "d": new_state(critic, optax.adam(0.01), 2),
    }


def train(folder, steps=STEPS, strategy=None, callbacks=(), **options):
    critic_step = ex.make_train_step(critic_loss, strategy, donate=True)
    generator_step = ex.make_train_step(generator_loss, strategy, donate=True)

    def train_step(states, batch):
        d, d_metrics = critic_step(states["d"], batch, states["g"].model)
        g, g_metrics = generator_step(states["g"], batch, d.model)
        return {"g": g, "d": d}, {"d": d_metrics, "g": g_metrics}

    average = ex.callbacks.MovingAverage(0.9, of="g")
    result = ex.fit(
        new_states(),
        loader=ex.DataLoader(examples(40), 8, shuffle=True),
        train_step=train_step,
        steps=steps,
        strategy=strategy,
        checkpoint_dir=folder,
        callbacks=[average, *callbacks],
        progress=False,
        **options,
    )
    return result, average.model


class Announce(ex.callbacks.Callback):
    def on_step(self, run):
        print(run.step, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("error", ex.EmbraxWarning)
    options = {"checkpoint_every": 1, "keep_last": 1, "checkpoint_format": sys.argv[2]}
    train(Path(sys.argv[1]), callbacks=[Announce()], **options)
