"""The geometry of a whole row, in the model's units: a product of blocks of columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sm_latent._numbers import static
from sm_latent.geometry.base import Geometry
from sm_latent.geometry.support import Support, geometry_of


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
        members: dict[type[Geometry], list[int]] = {}
        traits = np.isfinite(support.lower), np.isfinite(support.upper), support.circular
        for column, kind in enumerate(map(geometry_of, *traits)):
            members.setdefault(kind, []).append(column)
        blocks = tuple(
            kind(support.lower[own], support.upper[own]).measured(rows[:, own])
            for kind, own in members.items()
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
    weight = _blockwise("weight")

    centre = property(lambda self: self._join(*(block.centre for block in self.blocks)))
    spread = property(lambda self: self._join(*(block.spread for block in self.blocks)))
    reach = property(lambda self: self._join(*(block.reach for block in self.blocks)))

    @property
    def coordinates(self) -> np.ndarray:
        pairs = zip(self.blocks, self.places, strict=True)
        return self._join(*(np.full(len(places), block.coordinates) for block, places in pairs))

    def _join(self, *parts: Any) -> Any:
        xp: Any = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
        return _take(xp.concatenate(parts, -1), np.argsort(np.concatenate(self.places)))


def _take(array: Any, places: Any) -> Any:
    """Columns of `array`. Neighbours are sliced, as a gather is slow to differentiate."""
    if (np.diff(places) == 1).all():
        return array[..., places[0] : places[-1] + 1]
    return array[..., np.array(places)]
