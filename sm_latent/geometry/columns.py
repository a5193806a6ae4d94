"""The geometry of a whole row, in the model's units: a product of blocks of columns."""

from collections.abc import Callable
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


def _blockwise(name: str) -> Callable[..., Any]:
    """The method of `Geometry` with this name, applied to each block of its arrays."""

    def method(self: "Columns", *arrays: Numbers, **options: object) -> Any:
        if len(self.blocks) == 1:
            return getattr(self.blocks[0], name)(*arrays, **options)
        results = [
            getattr(block, name)(*jax.tree.map(partial(take, places=places), arrays), **options)
            for block, places in zip(self.blocks, self.places, strict=True)
        ]
        return jax.tree.map(self._join, *results)

    return method


def _by_column(name: str) -> Any:
    """The attribute of `Geometry` with this name, as an array with an entry for each column."""

    def each(self: "Columns") -> Numbers:
        parts = [getattr(block, name) for block in self.blocks]
        if np.isscalar(parts[0]):  # It belongs to the class, and so to all of a block's columns.
            parts = list(map(np.full, map(len, self.places), parts))
        return self._join(*parts)

    return property(each)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns:
    """Block i covers the columns at `places[i]`. `Geometry` describes the methods."""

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

    constrain = _blockwise("constrain")
    from_free = _blockwise("from_free")
    to_free = _blockwise("to_free")
    natural = _blockwise("natural")
    unresolved = _blockwise("unresolved")
    spare_log_density = _blockwise("spare_log_density")
    embed = _blockwise("embed")
    project = _blockwise("project")
    outside = _blockwise("outside")
    interior = _blockwise("interior")
    snap = _blockwise("snap")
    step = _blockwise("step")
    tangent = _blockwise("tangent")
    weight = _blockwise("weight")

    centre = _by_column("centre")
    spread = _by_column("spread")
    reach = _by_column("reach")
    coordinates = _by_column("coordinates")
    noun = _by_column("noun")
    discrete = _by_column("discrete")
    together = _by_column("together")
    categories = _by_column("categories")

    def neighbours(self, x: Numbers, xp: ModuleType = jnp) -> Neighbourhood:
        """Those of all blocks, with columns counted in the whole row."""
        parts = []
        for block, places in zip(self.blocks, self.places, strict=True):
            column, *found = block.neighbours(take(x, places), xp)
            parts.append((np.array(places)[column], *found))
        columns, values, exists = zip(*parts, strict=True)
        return np.concatenate(columns), xp.concatenate(values, -1), xp.concatenate(exists, -1)

    def values(self, column: int) -> np.ndarray:
        """All values of a discrete column. Those of a count end far beyond the largest row's."""
        return self.support.lower[column] + np.arange(self.reach[column])

    def complaint(self, x: np.ndarray, column: int) -> str | None:
        for block, places in zip(self.blocks, self.places, strict=True):
            if column in places:
                return block.complaint(x[list(places)], places.index(column))
        return None

    def _join(self, *parts: Numbers) -> Numbers:
        xp: ModuleType = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
        return take(xp.concatenate(parts, -1), np.argsort(np.concatenate(self.places)).tolist())
