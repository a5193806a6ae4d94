"""The geometry of a whole row, in the model's units: a product of blocks of columns."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sm_latent._numbers import Numbers, static
from sm_latent.data.covariates import take
from sm_latent.geometry.base import Geometry, Neighbourhood
from sm_latent.geometry.support import Support


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns:
    """Block i covers the columns at `places[i]`.

    It has all the methods of a `Geometry`, such as `constrain`, `outside` and `weight`. They take
    whole rows, and give each block its own columns of every positional argument. It has the
    attributes too, such as `centre`, `reach` and `discrete`, with an entry for each column.
    """

    support: Support
    blocks: tuple[Geometry, ...]
    places: tuple[tuple[int, ...], ...] = static()

    @classmethod
    def measure(cls, rows: np.ndarray, support: Support) -> "Columns":
        members: dict[tuple[type[Geometry], int], list[int]] = {}
        for column, block in enumerate(support.block.tolist()):
            members.setdefault((support.geometry(column), block), []).append(column)
        blocks = tuple(
            kind(support.lower[own], support.upper[own]).measured(rows[:, own])
            for (kind, _), own in members.items()
        )
        return cls(support, blocks, tuple(map(tuple, members.values())))

    def __getattr__(self, name: str) -> Any:
        if callable(getattr(Geometry, name)):  # A name that it lacks too raises here.
            return partial(self._blockwise, name)
        parts = [getattr(block, name) for block in self.blocks]
        if np.isscalar(parts[0]):  # It belongs to the class, and so to all of a block's columns.
            parts = list(map(np.full, map(len, self.places), parts))
        return self._join(*parts)

    def neighbours(self, x: Numbers, xp: ModuleType = jnp) -> Neighbourhood:
        """Those of all blocks, with columns counted in the whole row."""
        parts = []
        for block, places in zip(self.blocks, self.places, strict=True):
            column, *found = block.neighbours(take(x, places))
            parts.append((np.array(places)[column], *found))
        columns, values, exists = zip(*parts, strict=True)
        return np.concatenate(columns), xp.concatenate(values, -1), xp.concatenate(exists, -1)

    def complaint(self, x: np.ndarray, column: int) -> str | None:
        for block, places in zip(self.blocks, self.places, strict=True):
            if column in places:
                return block.complaint(x[list(places)], places.index(column))
        return None

    def _blockwise(self, name: str, *arrays: Numbers, **options: object) -> Any:
        if len(self.blocks) == 1:
            return getattr(self.blocks[0], name)(*arrays, **options)
        results = [
            getattr(block, name)(*jax.tree.map(partial(take, places=places), arrays), **options)
            for block, places in zip(self.blocks, self.places, strict=True)
        ]
        return jax.tree.map(self._join, *results)

    def _join(self, *parts: Numbers) -> Numbers:
        xp: ModuleType = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
        return take(xp.concatenate(parts, -1), np.argsort(np.concatenate(self.places)).tolist())
