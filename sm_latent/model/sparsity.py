"""Which latents interact, as the derivatives at a few random points show.

Only frames rely on this, so a link that it misses costs efficiency and never gives a wrong answer.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from sm_latent._jax import Program, compiled, evaluate
from sm_latent._numbers import as_float
from sm_latent.model.description import Params
from sm_latent.model.discrete import Trials

_WIDEST = 16  # A row costs the square of its band's width.
_POINTS = 2
_AXES = 64  # Columns of the Hessian in one call.


@dataclass(frozen=True)
class Band:
    """An `order` of the latents in which only those at most `width` apart interact given x.

    Each column of x interacts only with the latents from its `first` place to `width` beyond it.
    """

    order: tuple[int, ...]
    width: int
    first: tuple[int, ...]

    @cached_property
    def places(self) -> np.ndarray:
        return np.argsort(self.order)

    def ordered(self, u: Array) -> Array:
        """u, along its last axis, in the band's order."""
        return u if self._natural else u[..., np.array(self.order)]

    def restored(self, ordered: Array) -> Array:
        return ordered if self._natural else ordered[..., self.places]

    @cached_property
    def _natural(self) -> bool:
        return self.order == tuple(range(len(self.order)))


def is_separable(program: Program, trials: Trials) -> bool:
    """Whether, at random points, half of the slopes in u ignore the other half of u."""

    def slopes(params: Params, x: Array, c: Array, u: Array, kept: Array) -> Array:
        pair = jnp.stack([u, u + 1 - kept])
        gradient = jax.grad(lambda u: program(params, x, u, jnp.ones_like(u), c))
        return kept * jax.vmap(gradient)(pair)

    params, x, c, u = trials()
    kept = np.random.default_rng(0).integers(2, size=u.shape)
    found = evaluate(jax.vmap(slopes), *as_float((params, x, c, u, kept)))
    return np.allclose(found[:, 0], found[:, 1], rtol=1e-3, atol=1e-4, equal_nan=True)


def find_band(program: Program, trials: Trials, incomplete: bool) -> Band | None:
    """A narrow band, if some order of the latents has one. It must suit any pattern of holes."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    params, x, c, u = jax.tree.map(lambda leaf: leaf[:_POINTS], trials())
    if incomplete:
        u = np.hstack([u, np.full_like(x, 0.5)])
        x[0] = np.nan
    size, blocks = u.shape[1], []
    for start in range(0, size, _AXES):
        axes = np.eye(_AXES, size, start)
        links = np.asarray(_links(program, params, x, c, u, axes))[: size - start]
        if (links[:, :size].sum(1) > 2 * _WIDEST + 1).any():
            return None
        blocks.append(sparse.csr_array(links))
    among, columns = (whole := sparse.vstack(blocks).tocsc())[:, :size], whole[:, size:]
    if (np.diff(columns.indptr) > _WIDEST + 1).any():
        return None
    graph = (among + among.T + columns @ columns.T).tocsr()
    rows, others = graph.nonzero()

    def width(order: np.ndarray) -> int:
        places = np.argsort(order)
        return int(np.abs(places[rows] - places[others]).max(initial=1))

    order = min(np.arange(size), reverse_cuthill_mckee(graph, symmetric_mode=True), key=width)
    first, (latents, touched) = np.full(x.shape[1], size - 1), columns.nonzero()
    np.minimum.at(first, touched, np.argsort(order)[latents])
    band = Band(tuple(order.tolist()), width(order), tuple(first.tolist()))
    return band if band.width <= _WIDEST else None


@compiled
def _links(program: Program, params: Params, x: Array, c: Array, u: Array, axes: Array) -> Array:
    """For each of the `axes` of u, the entries of (u, x) whose slopes change along it."""

    def at(params: Params, x: Array, c: Array, u: Array) -> Array:
        def slopes(u: Array) -> Array:
            return jnp.concatenate(jax.grad(program, (2, 1))(params, x, u, jnp.ones_like(u), c))

        return jax.vmap(lambda axis: jax.jvp(slopes, (u,), (axis,))[1])(axes)

    return (jnp.abs(jax.vmap(at)(params, x, c, u)) > 0).any(0)
