"""The product of Student-t experts."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from numpyro.distributions import constraints

from sm_latent.data import Layout
from sm_latent.errors import ModelError, require_count
from sm_latent.families._shared import Form, array_module
from sm_latent.frontends import Model
from sm_latent.model import Description, Latent, Params
from sm_latent.objectives import Implicit

_START_SHAPE = 1.5


@dataclass(frozen=True)
class ProductOfExperts(Model):
    """Heavy-tailed filter responses y = Wᵀ(x - mean) (Welling, Hinton and Osindero 2003).

        p̃(x, z) = Πⱼ zⱼ^(alphaⱼ - 1) exp(-zⱼ (1 + ½yⱼ²)),    so p(x) ∝ Πⱼ (1 + ½yⱼ²)^(-alphaⱼ)

    Each expert's precision zⱼ is a Gamma latent. Rows may have any shape, and `W` (columns ×
    experts) and `mean` refer to the flattened row.

    Args:
        experts: The number of filters, at least that of the columns. With more, the normaliser has
            no closed form.

    >>> ProductOfExperts(96)
    ProductOfExperts(experts=96)
    """

    experts: int
    _objective = Implicit(scale="data")

    def __post_init__(self) -> None:
        require_count("experts", self.experts)

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        if self.experts < layout.width:
            raise ModelError(
                f"{self.experts} experts leave some directions among {layout.width} columns flat, "
                f"so there is no density. Use at least {layout.width}."
            )
        form = _Form.of(rows)
        return form.describe(
            self._start,
            {"z": Latent((self.experts,))},
            {"alpha": constraints.positive},
            export_latents=lambda _, logs: {"z": jnp.exp(logs["z"])},
            log_normaliser=form.log_normaliser if self.experts == layout.width else None,
        )

    def _start(self, data: Form, rng: np.random.Generator) -> Params:
        """Filters of about unit length, spread evenly over all directions."""
        width = len(data.unit)
        axes = np.linalg.qr(rng.normal(size=(self.experts, width)))[0]
        W = axes.T * np.sqrt(self.experts / width)
        return {"W": W, "alpha": np.full(self.experts, _START_SHAPE), "mean": np.zeros(width)}


class _Form(Form):
    """The model on white rows, (x - origin) @ `whiten`.

    Here "z" holds log z. A Gamma variable of small shape would underflow in float32.
    """

    def log_joint(self, params: Params, x: Array, latents: dict) -> Array:
        log_z, y = latents["z"], (x @ self.whiten - params["mean"]) @ params["W"]
        return (params["alpha"] * log_z - jnp.exp(log_z) * (1 + y**2 / 2)).sum()

    def export(self, params: Params) -> Params:
        mean = self.origin + params["mean"] @ self.colour
        return {"W": self.whiten @ params["W"], "alpha": params["alpha"], "mean": mean}

    def restore(self, params: Params) -> Params:
        mean = (params["mean"] - self.origin) @ self.whiten
        return {"W": self.colour @ params["W"], "alpha": params["alpha"], "mean": mean}

    def log_normaliser(self, params: Params) -> Array:
        """With as many experts as columns, the responses are independent Student-t variables."""
        alpha, xp = params["alpha"], array_module(params)
        if xp is np and alpha.min() <= 0.5:
            raise ModelError(f"Parameter 'alpha' must exceed ½ for a finite normaliser: {alpha}.")
        special = (scipy if xp is np else jax.scipy).special
        each = 0.5 * np.log(2 * np.pi) + special.gammaln(xp.maximum(alpha - 0.5, 0))
        return each.sum() - xp.linalg.slogdet(self.whiten @ params["W"])[1]
