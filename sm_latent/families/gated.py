"""The Gaussian whose mean and covariance are gated by binary units."""

import itertools
from dataclasses import KW_ONLY, dataclass

import numpy as np
from jax import Array
from numpyro.distributions import constraints

from sm_latent.data import Layout
from sm_latent.errors import require_count
from sm_latent.families._shared import Form, array_module
from sm_latent.frontends import Model
from sm_latent.model import Description, Latent, Params
from sm_latent.objectives import Implicit

_MOST_UNITS_SUMMED = 10  # Each state of the units costs a Cholesky factor.


@dataclass(frozen=True)
class GatedGaussian(Model):
    """A Gaussian that each of `hidden` binary units h moves and narrows while it is on.

    With y = x - mean and q = yᵀ precision y,

        log p̃(x, h) = -½ q + Σⱼ hⱼ (cⱼ + Wⱼᵀy - ½ gammaⱼ q - ½ ‖Fⱼᵀy‖²)

    It is a mixture of 2^hidden Gaussians with full covariances, from parameters that grow only
    linearly with `hidden`. `W` (columns × hidden) makes clusters and skew. `gamma` narrows all
    directions alike, which makes heavy tails. `F` (columns × hidden × rank) narrows a few, as in
    Ranzato and Hinton (2010). Fit it with `Likelihood()`, which sees the weights of the clusters.
    With up to 10 units the normaliser is exact.

    Args:
        hidden: The number of binary units.
        rank: The number of directions of its own that each unit narrows.

    >>> GatedGaussian(3)
    GatedGaussian(hidden=3, rank=1)
    """

    hidden: int
    _: KW_ONLY
    rank: int = 1
    _objective = Implicit(scale="data")
    _restarts = 8

    def __post_init__(self) -> None:
        require_count("hidden", self.hidden)
        require_count("rank", self.rank)

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        form = _Form.of(rows)
        return form.describe(
            self._start,
            {"h": Latent((self.hidden,), constraints.boolean)},
            {"precision": constraints.lower_cholesky, "gamma": constraints.positive},
            shown={"precision": constraints.positive_definite},
            log_normaliser=form.log_normaliser if self.hidden <= _MOST_UNITS_SUMMED else None,
        )

    def _start(self, data: Form, rng: np.random.Generator) -> Params:
        """Each unit is on for the half of the rows that lie nearest to one of them."""
        width, white = len(data.unit), data.rows * data.unit @ data.whiten
        F = rng.normal(size=(width, self.hidden, self.rank)) / np.sqrt(width * self.hidden)
        gamma, r = np.full(self.hidden, 1 / self.hidden), white / np.sqrt(2)
        params = {"W": gamma * rng.choice(r, self.hidden).T, "F": F, "gamma": gamma, "c": 0 * gamma}
        params["c"] = -np.median([_inputs(params, row) for row in r], axis=0)
        return params | {"mean": np.zeros(width), "precision": np.eye(width) / np.sqrt(2)}


class _Form(Form):
    """The model on white rows, (x - origin) @ `whiten`.

    Here "precision" holds its Cholesky factor L, and the units see r = Lᵀy. "mean" and L then move
    and stretch the mixture without changing its weights.
    """

    def log_joint(self, params: Params, x: Array, latents: dict) -> Array:
        r = (x @ self.whiten - params["mean"]) @ params["precision"]
        return -0.5 * (r**2).sum() + (_inputs(params, r) * latents["h"]).sum()

    def export(self, params: Params) -> Params:
        root, xp = self.whiten @ params["precision"], array_module(params)
        return params | {
            "mean": self.origin + params["mean"] @ self.colour,
            "precision": root @ root.T,
            "W": root @ params["W"],
            "F": xp.tensordot(root, params["F"], 1),
        }

    def restore(self, params: Params) -> Params:
        colour, xp = self.colour, array_module(params)
        factor = xp.linalg.cholesky(colour @ params["precision"] @ colour.T)
        inverse = xp.linalg.inv(factor) @ colour
        return params | {
            "mean": (params["mean"] - self.origin) @ self.whiten,
            "precision": factor,
            "W": inverse @ params["W"],
            "F": xp.tensordot(inverse, params["F"], 1),
        }

    def log_normaliser(self, params: Params) -> Array:
        """Given h, r is Gaussian."""
        xp, F = array_module(params), params["F"]
        h, eye = np.array(list(itertools.product((0.0, 1.0), repeat=F.shape[1]))), np.eye(len(F))
        added = params["gamma"][:, None, None] * eye + xp.einsum("ajk,bjk->jab", F, F)
        precisions, pulls = eye + xp.tensordot(h, added, 1), h @ params["W"].T
        means = xp.linalg.solve(precisions, pulls[..., None])[..., 0]
        log_weights = (
            h @ params["c"] + ((pulls * means).sum(1) - xp.linalg.slogdet(precisions)[1]) / 2
        )
        stretch = xp.log(xp.diag(params["precision"])).sum() + np.linalg.slogdet(self.whiten)[1]
        volume = len(F) * np.log(2 * np.pi) / 2 - stretch
        return xp.logaddexp.reduce(log_weights) + volume


def _inputs(params: Params, r: Array) -> Array:
    """Each unit's log odds of being on."""
    narrowed = ((r[:, None, None] * params["F"]).sum(0) ** 2).sum(1)
    return params["c"] + r @ params["W"] - (params["gamma"] * (r**2).sum() + narrowed) / 2
