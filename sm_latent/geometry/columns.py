"""The geometry of a whole row, in the model's units: a product of blocks of columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sm_latent._numbers import static
from sm_latent.geometry.base import Geometry
from sm_latent.geometry.integers import Categories
from sm_latent.geometry.support import Support


def _blockwise(name: str) -> Callable[..., Any]:
    """The method of `Geometry` with this name, applied to each block of its arrays."""

    def method(self: "Columns", *arrays: Any, **options: Any) -> Any:
        if len(self.blocks) == 1:
            return getattr(self.blocks[0], name)(*arrays, **options)
        results = [
            getattr(block, name)(*(_take(array, places) for array in arrays), **options)
            for block, places in zip(self.blocks, self.places, strict=True)
        ]
        return jax.tree.map(self._join, *results)

    return method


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

    centre = property(lambda self: self._join(*(block.centre for block in self.blocks)))
    spread = property(lambda self: self._join(*(block.spread for block in self.blocks)))
    reach = property(lambda self: self._join(*(block.reach for block in self.blocks)))

    coordinates = property(lambda self: self._each("coordinates"))
    noun = property(lambda self: self._each("noun"))
    discrete = property(lambda self: self._each("discrete"))
    together = property(lambda self: self._each("together"))

    @property
    def categories(self) -> np.ndarray:
        """The discrete columns that have few values, as opposed to counts."""
        return np.array([self.support.geometry(i) is Categories for i in range(len(self.support.kind))])

    def neighbours(self, x: Any, xp: Any = jnp) -> tuple[np.ndarray, Any, Any]:
        """Those of all blocks, with columns counted in the whole row."""
        parts = []
        for block, places in zip(self.blocks, self.places, strict=True):
            column, *found = block.neighbours(_take(x, places), xp)
            parts.append((np.array(places)[column], *found))
        columns, values, exists = zip(*parts, strict=True)
        return np.concatenate(columns), xp.concatenate(values, -1), xp.concatenate(exists, -1)

    def values(self, column: int) -> np.ndarray:
        """All values of a discrete column. Those of a count end far beyond the largest row's."""
        return self.support.lower[column] + np.arange(self.reach[column])

    def complaint(self, x: np.ndarray, column: int) -> str | None:
        for block, places in zip(self.blocks, self.places, strict=True):
            if column in places:
                return block.complaint(_take(x, places), places.index(column))
        return None

    def _each(self, trait: str) -> np.ndarray:
        pairs = zip(self.blocks, self.places, strict=True)
        return self._join(*(np.full(len(places), getattr(one, trait)) for one, places in pairs))

    def _join(self, *parts: Any) -> Any:
        xp: Any = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
        return _take(xp.concatenate(parts, -1), np.argsort(np.concatenate(self.places)))


def _take(array: Any, places: Any) -> Any:
    """Columns of `array`. Neighbours are sliced, as a gather is slow to differentiate."""
    if array is None:
        return None
    if (np.diff(places) == 1).all():
        return array[..., places[0] : places[-1] + 1]
    return array[..., np.array(places)]
