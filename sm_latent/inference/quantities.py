"""Any JAX function of the user's parameters, as a flat function of θ."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy import sparse

from sm_latent._jax import evaluate, in_batches, stage
from sm_latent.errors import ModelError
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import LAST_DIGITS, ROUNDING
from sm_latent.model import Params

_BATCH, _BATCH_NUMBERS = 64, 2**22  # The most points, and numbers, in one call.
_NUDGE = 0.01  # A relative move that leaves any coincidence behind, and little else.
_PATH = np.arange(1, 5) / 4  # The points on each side that an interval covers.
_FAR = np.geomspace(0.5, 100, 8)  # The sizes of random points, from typical to extreme.
# How far a search goes past the place at which a straight line would cross zero, as a share.
_OVERSHOOTS = np.geomspace(1e-3, 1e3, 13)


class Quantities:
    """The entries of `function(params)`, or of the parameters, in the order of `flatten(like)`.

    `like` is a dict with their shapes, in the user's order.
    """

    def __init__(self, bound: BoundModel, function: Callable[[Params], Any] | None = None) -> None:
        description, self.inputs = bound.description, len(bound.space.owners)
        self.like: dict[Any, Any] = {}

        def entries(own: Params) -> Array:
            params = description.export(own)
            params = {name: params[name] for name in description.params}
            found = params if function is None else _call(function, params)
            self.like = {name: jax.tree.map(_blank, value) for name, value in found.items()}
            return jnp.concatenate(list(map(jnp.ravel, jax.tree.leaves(found))), dtype=float)

        def with_rates(pair: Array) -> Array:
            return jnp.stack(jax.jvp(self._entries, (pair[0],), (pair[1],)))

        # The user's code is traced alone, as it may have to be traced in single precision.
        program, constrain = stage(entries, description.params), bound.space.constrain
        self._entries = stage(lambda theta: program(constrain(theta)), np.zeros(self.inputs))
        self.size = self._entries.shapes.size
        self._tangent = np.random.default_rng(1).normal(size=self.inputs)
        self._batch = int(np.clip(_BATCH_NUMBERS // (self.inputs + self.size), 1, _BATCH))
        self._along = in_batches(with_rates, self._batch, (2, self.inputs))

    def along(self, points: np.ndarray, tangents: ArrayLike) -> np.ndarray:
        """Two arrays: the entries at each point, and their derivatives along each tangent."""
        pairs = np.stack(np.broadcast_arrays(np.atleast_2d(points), tangents), 1)
        return self._along(pairs).swapaxes(0, 1)

    def at(self, points: np.ndarray) -> np.ndarray:
        return self.along(points, 0)[0]

    def slopes(self, theta: np.ndarray, backwards: bool = False) -> sparse.csr_array:
        """The Jacobian, entries × θ. `backwards` is quicker if the entries are much fewer."""
        if backwards:
            return sparse.csr_array(evaluate(jax.jacrev(self._entries), theta))
        axes = (np.equal.outer(part, np.arange(self.inputs)) for part in self._parts(self.inputs))
        slopes = sparse.vstack([sparse.csr_array(self.along(theta, one)[1]) for one in axes])
        slopes = slopes.T.tocsr()
        largest = np.repeat(abs(slopes).max(1).toarray(), np.diff(slopes.indptr))
        slopes.data[np.abs(slopes.data) < np.finfo(float).eps * largest] = 0
        return slopes

    def moved_by(self, theta: np.ndarray, marks: np.ndarray) -> np.ndarray:
        """Which entries depend on the marked ones of θ, at a point that is near it but in general
        position."""
        noise = np.random.default_rng(0).normal(size=(2, self.inputs))
        point = theta + _NUDGE * noise[0] * np.where(theta == 0, 1, theta)
        (values,), (rates,) = self.along(point, marks * noise[1] * np.maximum(np.abs(theta), 1))
        return marks.any() & ~(np.abs(rates) <= LAST_DIGITS * np.abs(values))

    def constant(self, theta: np.ndarray) -> np.ndarray:
        """Which entries are the same everywhere, as the diagonal of a correlation matrix is."""
        return np.isclose(self._far[0][:: len(_FAR)], self.at(theta), ROUNDING, LAST_DIGITS).all(0)

    def span(self, theta: np.ndarray, moves: sparse.csr_array, reach: np.ndarray) -> np.ndarray:
        """The least and the greatest value of each entry, as θ goes both ways along its move.

        To first order a row of `moves` changes its entry by 1, and it is followed for `reach`.
        """
        centre = self.at(theta)[0]
        ends = centre + np.outer([-1, 1], reach)
        rates = np.vstack([self._far[1], self.along(theta, self._tangent)[1]])
        curved = np.flatnonzero(~np.isclose(rates, rates[-1], ROUNDING, 0).all(0) & (reach > 0))
        values = self.follow(theta, moves, curved, np.outer(np.append(-_PATH, _PATH), reach))
        # Where the function is not defined that far, the straight line stands in for it.
        straight = np.repeat(ends[:, curved], len(_PATH), axis=0)
        values = np.vstack([np.where(np.isnan(values), straight, values), centre[curved]])
        ends[:, curved] = values.min(0), values.max(0)
        return ends

    def follow(
        self, theta: np.ndarray, moves: sparse.csr_array, entries: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """Each of the `entries` after its own move, for each row of lengths."""
        values = np.empty((len(lengths), len(entries)))
        for part in self._parts(values.size):
            rows, columns = np.unravel_index(part, values.shape)
            own = entries[columns]
            points = theta + lengths[rows, own, None] * moves[own].toarray()
            values[rows, columns] = self.at(points)[np.arange(len(part)), own]
        return values

    def changes_sign(self, theta: np.ndarray, moves: sparse.csr_array) -> np.ndarray:
        """Which entries can pass through zero, by a search along their moves and at random."""
        centre = self.at(theta)[0]
        lengths = -np.outer(1 + _OVERSHOOTS, centre)
        ahead = self.follow(theta, moves, np.arange(self.size), lengths)
        values, rounding = np.vstack([centre, ahead, self._far[0]]), ROUNDING * np.abs(centre)
        return (values > rounding).any(0) & (values < -rounding).any(0)

    @cached_property
    def _far(self) -> np.ndarray:
        """The entries and their derivatives at pairs of opposite points, all over θ-space."""
        points = _FAR[:, None] * np.random.default_rng(2).normal(size=(len(_FAR), self.inputs))
        return self.along(np.vstack([points, -points]), self._tangent)

    def _parts(self, count: int) -> list[np.ndarray]:
        """Positions up to `count`, a batch at a time."""
        return [np.r_[at : min(at + self._batch, count)] for at in range(0, count, self._batch)]


def _call(function: Callable[[Params], Any], params: Params) -> dict[Any, Any]:
    """The function's result as a dict of floating arrays."""
    try:
        found = function(params)
    except KeyError as error:
        raise ModelError(
            f"`fn` asks for {error}, but the parameters are {list(params)}."
        ) from error
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ModelError(
            "JAX cannot differentiate `fn`. Write it with jax.numpy in place of NumPy or `math`, "
            "and with no `if` or `float` on a parameter."
        ) from error
    found = dict(found) if isinstance(found, Mapping) else {"value": found}
    leaves = jax.tree.leaves(found)
    kinds = {np.dtype(getattr(leaf, "dtype", type(leaf))).kind for leaf in leaves}
    if not (kinds <= set("fi") and any(np.size(leaf) for leaf in leaves)):
        raise ModelError(
            "`fn` must return a real number, an array or a dict of them. For a hypothesis such as "
            "a == b, return a - b."
        )
    return found


def _blank(leaf: Array) -> np.ndarray:
    return np.broadcast_to(0.0, np.shape(leaf))
