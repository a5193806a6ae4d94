"""Small images as rows: patches of photographs, and handwritten digits.

The photographs are scikit-image's camera, grass and gravel (CC0). The digits are scikit-learn's
copy of the UCI optical digits (Alpaydin and Kaynak 1998).
"""

import numpy as np
from skimage import data
from sklearn.datasets import load_digits


def patches(train: int = 2000, test: int = 1000, side: int = 8) -> tuple[np.ndarray, np.ndarray]:
    """Raw patches, with one shift and one scale that give all pixels mean 0 and deviation 1."""
    rng, photos = np.random.default_rng(0), np.stack([data.camera(), data.grass(), data.gravel()])
    windows = np.lib.stride_tricks.sliding_window_view(photos, (side, side), (1, 2))
    places = rng.integers(windows.shape[:3], size=(train + test, 3))
    rows = windows[tuple(places.T)].reshape(train + test, -1).astype(float)
    rows = (rows - rows[:train].mean()) / rows[:train].std()
    return rows[:train], rows[train:]


def digits(test: int = 400) -> tuple[np.ndarray, np.ndarray]:
    """Each of the 17 grey levels is spread evenly over its share of [0, 1], to have a density."""
    rng, levels = np.random.default_rng(0), load_digits().data
    rows = rng.permutation((levels + rng.random(levels.shape)) / 17)
    return rows[test:], rows[:test]
