"""Reading the demo's images, and setting a test set aside."""

import zipfile
import zlib
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embrax import RecordError


class Dataset(NamedTuple):
    train: dict[str, Any]
    test: dict[str, Any]
    classes: int


def _arrays(path: Path | None) -> tuple[Any, Any]:
    source = path or resources.files("embrax.demo") / "digits.npz"
    with source.open("rb") as stream:
        try:
            with np.lib.npyio.NpzFile(stream) as file:
                if {"x", "y"} <= set(file):
                    return file["x"], file["y"]
                problem = f"it holds {list(file)}"
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            problem = f"it cannot be read ({error})"
    raise RecordError(f"{source} must hold arrays x and y, but {problem}. Use np.savez(f, x=, y=).")


def _as_images(x: Any) -> Any:
    """`(rows, channels, height, width)`, from that, channels last, one channel or flat squares."""
    if x.ndim == 2:
        side = round(x.shape[1] ** 0.5)
        x = x.reshape(len(x), side, side) if side**2 == x.shape[1] else x[:, None]
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if x.shape[3] <= 4 < x.shape[1] else x


def load_dataset(path: Path | None) -> Dataset:
    """Standardised images, with a fixed fifth of them for testing."""
    x, y = _arrays(path)
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if not 2 <= x.ndim <= 4 or y.shape != x.shape[:1] or len(y) < 5 or not x.size:
        raise RecordError(
            f"{path} must hold at least 5 images x and a label y for each, "
            f"but their shapes are {x.shape} and {y.shape}."
        )
    if x.dtype.kind not in "buif" or not np.isfinite(x).all():
        raise RecordError(f"x in {path} must be finite numbers. Remove NaN, infinity and text.")
    if y.dtype.kind == "f" and (y != np.floor(y)).any():
        raise RecordError(f"y in {path} must be class labels, but has fractions or NaN.")
    names, labels = np.unique(y, return_inverse=True)
    order = np.random.RandomState(0).permutation(len(y))
    test, train = order[: len(y) // 5], order[len(y) // 5 :]
    images = _as_images(x).astype(np.float32)
    images = (images - images[train].mean()) / (images[train].std() or 1)
    parts = ({"x": images[rows], "y": labels[rows].astype(np.int32)} for rows in (train, test))
    return Dataset(next(parts), next(parts), len(names))
