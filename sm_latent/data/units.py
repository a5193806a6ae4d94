"""The change of variables between a user's columns and those that the model sees."""

from dataclasses import dataclass

import numpy as np

from sm_latent._types import Transform
from sm_latent.data.table import Layout, Table
from sm_latent.errors import ModelError

_TRANSFORMS = (None, "log", "standardize", "log-standardize")


def transform_names(transform: Transform, layout: Layout) -> list[str | None]:
    """Each column's transform, from one name, one for each column, or a dict."""
    names = layout.each(transform, None, "transform")
    if any(name not in _TRANSFORMS for name in names):
        raise ModelError(f"`transform` takes one of {_TRANSFORMS} a column, not {transform!r}.")
    return names


def mean_and_spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation over its present values; 0 and 1 if undefined."""
    present = np.ma.masked_invalid(rows)
    spread = present.std(axis=0).filled(0.0)
    return present.mean(axis=0).filled(0.0), np.where(spread > 0, spread, 1.0)


@dataclass(frozen=True)
class Units:
    """y = (x - shift) / scale, with log x for x in the `logged` columns, in double precision.

    `seam` is where an angle's turn starts for the user, 0 or -π, and NaN for other columns.
    The model sees angles in [-π, π).
    """

    logged: np.ndarray
    shift: np.ndarray
    scale: np.ndarray
    seam: np.ndarray

    @classmethod
    def learn(cls, names: list[str | None], sample: Table) -> "Units":
        logged = np.array(["log" in str(name) for name in names])
        scaled = np.array(["standardize" in str(name) for name in names])
        zeros, seam = np.zeros(len(names)), np.full(len(names), np.nan)
        unscaled = cls(logged, zeros, zeros + 1, seam)
        unscaled.check(sample)
        mean, spread = mean_and_spread(unscaled.encode(sample.rows()))
        return cls(logged, np.where(scaled, mean, 0), np.where(scaled, spread, 1), seam)

    def check(self, table: Table) -> None:
        """Refuse values that `encode` cannot take."""
        table.refuse(lambda x: self.logged & (x <= 0), "which has no logarithm.")
        table.refuse(
            lambda x: np.isfinite(self.seam) & (np.abs(x) > 2 * np.pi + 1e-5),
            "which is more than a turn. Give angles in radians.",
        )

    def encode(self, x: np.ndarray) -> np.ndarray:
        y = np.array(x, float)
        if self.logged.any():
            np.log(y, out=y, where=self.logged)
        y -= self.shift
        y /= self.scale
        return _wrap(y, 0 * self.seam - np.pi)

    def decode(self, y: np.ndarray) -> np.ndarray:
        return self.turn(self.unscale(y))

    def unscale(self, y: np.ndarray) -> np.ndarray:
        """`decode`, with angles left on whatever turn they are."""
        x = y * self.scale + self.shift
        return np.exp(x, out=x, where=self.logged)

    def turn(self, x: np.ndarray) -> np.ndarray:
        """Rows in the user's units, with their angles on the user's turn."""
        return _wrap(np.array(x, float), self.seam)

    def slope(self, x: np.ndarray) -> np.ndarray:
        """dy/dx in each cell."""
        return 1 / (self.scale * np.where(self.logged, x, 1))

    def decode_score(self, x: np.ndarray, score: np.ndarray) -> np.ndarray:
        """The score in x, from the score in y."""
        return (score - self.logged * self.scale) * self.slope(x)


def _wrap(x: np.ndarray, seam: np.ndarray) -> np.ndarray:
    angular = np.isfinite(seam)
    if angular.any():
        x[..., angular] = (x[..., angular] - seam[angular]) % (2 * np.pi) + seam[angular]
    return x
