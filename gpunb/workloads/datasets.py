"""The data that comes with gpunb. `data/README.md` gives its sources and licences."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

__all__ = ["cmudict", "fashion_mnist"]

_PACKAGE = Path(__file__).parents[1]
FOLDER = (_PACKAGE if (_PACKAGE / "data").is_dir() else _PACKAGE.parent) / "data"


def fashion_mnist() -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """4,096 pictures of clothes, 28 by 28, and their classes from 0 to 9."""
    with np.load(FOLDER / "fashion_mnist.npz") as arrays:
        return arrays["images"], arrays["labels"].astype(np.int64)


def cmudict() -> list[tuple[str, list[str]]]:
    """English words with their sounds, such as `("cat", ["K", "AE1", "T"])`."""
    with (FOLDER / "cmudict.csv").open(encoding="utf-8", newline="") as file:
        return [(row["word"], row["phonemes"].split()) for row in csv.DictReader(file)]
