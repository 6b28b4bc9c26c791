"""Tunes a network that knows the digits 0 to 4 on a few images of the digits 5 to 9.

The new head trains alone at first. Then a callback unfreezes the rest, at a lower rate.
"""

import importlib.resources

import jax
import numpy as np
import optax

import embrax as ex
from embrax import nn

digits = np.load(importlib.resources.files("embrax.demo") / "digits.npz")
images, labels = digits["x"].reshape(-1, 1, 8, 8).astype(np.float32) / 16, digits["y"]
old = {"image": images[labels < 5], "label": labels[labels < 5]}
new = {"image": images[labels >= 5], "label": labels[labels >= 5] - 5}
few = {name: column[:160] for name, column in new.items()}
held_out = {name: column[160:] for name, column in new.items()}


def augment(sample, rng):
    """Shifts the image by up to a pixel, and changes its contrast."""
    top, left = rng.integers(3, size=2)
    image = np.pad(sample["image"], [(0, 0), (1, 1), (1, 1)])[:, top : top + 8, left : left + 8]
    return sample | {"image": image * rng.uniform(0.8, 1.2)}


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def loss_fn(model, batch):
    logits = model(batch["image"])
    accuracy = ex.metrics.accuracy(logits, batch["label"])
    return nn.functional.cross_entropy(logits, batch["label"]), {"accuracy": accuracy}


class Unfreeze(ex.callbacks.Callback):
    """Adam keeps its moments for the head, and starts those of the backbone afresh."""

    def __init__(self, step, learning_rate):
        self.step, self.hyperparams = step, {"learning_rate": learning_rate}

    def on_step(self, run):
        if run.step == self.step:
            model = ex.unfreeze(run.state.model, "backbone")
            run.state = run.state.replace(model=model, hyperparams=self.hyperparams)


keys = jax.random.split(jax.random.key(0), 4)

# This stands in for a download, such as ex.models.from_pretrained("microsoft/resnet-18").
backbone = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten())
model = nn.Sequential({"backbone": backbone, "head": nn.Linear(128, 5)}).init(keys[0])
state = ex.TrainState.create(model, optax.adam(0.01), keys[1])
loader = ex.DataLoader(old, 32, shuffle=True, drop_last=True, transform=augment)
pretrained = ex.fit(state, loss_fn, loader, epochs=3).state.model

# A frozen BatchNorm also keeps its statistics.
model = ex.freeze(ex.replace(pretrained, {"head": nn.Linear(128, 5)}).init(keys[2]), "backbone")
state = ex.TrainState.create(model, optax.inject_hyperparams(optax.adam)(0.01), keys[3])
loader = ex.DataLoader(few, 32, shuffle=True, transform=augment, workers=2)
result = ex.fit(
    state,
    loss_fn,
    loader,
    epochs=30,
    validation=[held_out],
    callbacks=[Unfreeze(step=10 * len(loader), learning_rate=0.003)],
)

accuracies = result.history["val_accuracy"]
print(f"held-out accuracy: {accuracies[9]:.3f} with the head alone, then {accuracies[-1]:.3f}")
assert accuracies[-1] > max(0.9, accuracies[9])
