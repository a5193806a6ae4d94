"""What the Hessian of the log joint shows at random points: links, and whether it is constant.

Only frames rely on the links, so one that is missed costs efficiency and gives no wrong answer.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from sm_latent._jax import Program, compiled
from sm_latent._numbers import resolution
from sm_latent.model.description import Params
from sm_latent.model.discrete import Trials

if TYPE_CHECKING:
    from sm_latent.model.joint import Joint

SHARP = 1e-4  # With this bend, a positive latent is u itself from a hundred times that on.
_WIDEST = 16  # A row costs the square of its band's width.
_POINTS = 2
_AXES = 64  # Rows of the Hessian in one call.


class Links(NamedTuple):
    """Where the Hessian of ℓ is not zero: `among` the latents, and with the `columns` of x."""

    among: sparse.csc_array
    columns: sparse.csc_array

    @property
    def separable(self) -> bool:
        """Whether the latents are independent given x."""
        return self.among.nnz == self.among.diagonal().sum()


@dataclass(frozen=True)
class Band:
    """An `order` of the latents in which only those at most `width` apart interact given x.

    Each column of x interacts only with the latents from its `first` place to `width` beyond it.
    """

    order: tuple[int, ...]
    width: int
    first: tuple[int, ...]

    @property
    def colours(self) -> int:
        """Latents that are this many places apart have no neighbour in common."""
        return 2 * self.width + 1

    def windows(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places from each of `first` to `width` beyond it, and which of them exist."""
        places = first[:, None] + np.arange(self.width + 1)
        return places.clip(max=len(self.order) - 1), places < len(self.order)

    def ordered(self, u: Array) -> Array:
        """u, along its last axis, in the band's order."""
        return u[..., np.array(self.order)]

    def restored(self, ordered: Array) -> Array:
        return ordered[..., np.argsort(self.order)]


def find_links(program: Program, trials: Trials, incomplete: bool) -> Links | None:
    """Those under any pattern of holes, unless some latent has more than a band could hold."""
    params, x, c, u = jax.tree.map(lambda leaf: leaf[:_POINTS], trials())
    if incomplete:
        u = np.hstack([u, np.full_like(x, 0.5)])
        x[0] = np.nan
    size, blocks = u.shape[1], []
    for start in range(0, size, _AXES):
        axes = np.eye(_AXES, size + x.shape[1], start)
        found = _hessian_products(program, params, x, c, u, 1.0, axes)
        sizes = np.abs(np.nan_to_num(found, posinf=0, neginf=0))[:, : size - start]
        # Terms that cancel leave their rounding, which is no link.
        links = (sizes > resolution() * sizes.max(2, keepdims=True)).any(0)
        if (links[:, :size].sum(1) > 2 * _WIDEST + 1).any():
            return None
        blocks.append(sparse.csr_array(links))
    whole = sparse.vstack(blocks).tocsc()
    return Links(whole[:, :size], whole[:, size:])


def find_band(links: Links) -> Band | None:
    """A narrow band, if some order of the latents has one."""
    among, columns = links
    if (np.diff(columns.indptr) > _WIDEST + 1).any():
        return None
    # Latents that share a column count as linked, so that the column's window holds them all.
    graph = (among + among.T + columns @ columns.T).tocsr()
    (rows, others), (size, count) = graph.nonzero(), columns.shape

    def width(order: np.ndarray) -> int:
        places = np.argsort(order)
        return int(np.abs(places[rows] - places[others]).max(initial=1))

    order = min(np.arange(size), reverse_cuthill_mckee(graph, symmetric_mode=True), key=width)
    first, (latents, touched) = np.full(count, size - 1), columns.nonzero()
    np.minimum.at(first, touched, np.argsort(order)[latents])
    band = Band(tuple(order.tolist()), width(order), tuple(first.tolist()))
    return band if band.width <= _WIDEST else None


def is_quadratic(joint: "Joint", trials: Trials, c: np.ndarray) -> bool:
    """Whether ℓ has one Hessian in the latents and x, from near zero to far beyond the rows.

    That is tried at each of the covariates c, and at one random θ, which no coincidence makes
    simpler than the rest.
    """
    params, x, _, u = trials()
    first = jax.tree.map(lambda leaf: np.broadcast_to(leaf[0], leaf.shape), params)
    rng, scales = np.random.default_rng(0), np.geomspace(1 / 16, 1024, len(x))[:, None]
    x = x + scales * x.std(0) * rng.normal(size=x.shape)
    u = np.where(joint.bent, 100 * SHARP + scales * abs(u), scales * u)
    direction, c = rng.normal(size=(1, joint.size + x.shape[1])), np.unique(c, axis=0)
    batches = np.resize(c, (-(-len(c) // len(x)), len(x), c.shape[1]))
    each = [_hessian_products(joint.program, first, x, one, u, SHARP, direction) for one in batches]
    found = np.concatenate(each)
    return np.allclose(found, found[0], 0, resolution() * np.abs(found).max())


@compiled
@partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, None, None))
def _hessian_products(
    program: Program, params: Params, x: Array, c: Array, u: Array, bend: float, vectors: Array
) -> Array:
    """The Hessian of ℓ in (u, x), times each of the `vectors`, at each of some stacked points."""

    def log_joint(both: Array) -> Array:
        return program(params, both[len(u) :], both[: len(u)], jnp.full_like(u, bend), c)

    return jax.vmap(jax.linearize(jax.grad(log_joint), jnp.append(u, x))[1])(vectors)
