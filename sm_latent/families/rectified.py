"""The rectified latent Gaussian."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from sm_latent.data import Layout
from sm_latent.errors import ModelError, require_count
from sm_latent.families._cone import find_cone
from sm_latent.families._shared import Form, array_module
from sm_latent.frontends import Model
from sm_latent.model import Description, Latent, Params
from sm_latent.model.description import Known, LatentValue, Peeled
from sm_latent.objectives import Implicit

_HALF_NORMAL_MEAN = (2 / np.pi) ** 0.5


@dataclass(frozen=True)
class RectifiedGaussian(Model):
    """Factor analysis with non-negative factors, whose prior has no normaliser in closed form.

        p̃(z) = exp(-½ zᵀ Sigma⁻¹ z) for z > 0,    x | z ~ N(mean + W z, diag(sigma²))

    `W` is columns × latents. The latents' order is arbitrary, and so is their scale, which is
    fixed by giving `Sigma` a unit diagonal.

    Args:
        latents: The number of factors.
        mean: Whether to learn a mean. Without one, a shift of a column changes the fit.
        noise: "column" gives each column its own `sigma`. "shared" makes it one number, so all
            columns must be in the same unit; the default objective then weighs them equally.

    >>> RectifiedGaussian(2, mean=False, noise="shared")
    RectifiedGaussian(latents=2, mean=False, noise='shared')
    """

    latents: int
    _: KW_ONLY
    mean: bool = True
    noise: Literal["column", "shared"] = "column"

    _provisional = True

    def __post_init__(self) -> None:
        require_count("latents", self.latents)
        if self.noise not in ("column", "shared"):
            raise ModelError(f'`noise` must be "column" or "shared", not {self.noise!r}.')
        if not isinstance(self.mean, bool | np.bool_):
            raise ModelError(f"`mean` says whether to learn one: True or False, not {self.mean!r}.")

    @property
    def _objective(self) -> Implicit:  # type: ignore[override]
        return Implicit(scale=None if self.noise == "shared" else "data")

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        shared = self.noise == "shared"
        form = _Form.of(rows, centre=self.mean, common=shared)

        def start(data: Form, rng: np.random.Generator) -> Params:
            W, noise = find_cone(data.rows, self.latents, rng, free_apex=self.mean, shared=shared)
            params = {"W": W, "Sigma": np.eye(self.latents), "sigma": noise[0] if shared else noise}
            return params | ({"mean": data.rows.mean(axis=0)} if self.mean else {})

        def restart(rng: np.random.Generator) -> Params:
            params = start(replace(form, rows=rng.choice(form.rows, len(form.rows))), rng)
            mixing = np.eye(self.latents) + rng.normal(size=(self.latents,) * 2) / self.latents
            return params | {"W": params["W"] @ mixing}

        latents = {"z": Latent((self.latents,), constraints.positive)}
        cells = Peeled(np.ones(layout.width, bool), latents, form.integrated, form.completed)
        description = form.describe(
            start,
            latents,
            {"Sigma": constraints.corr_cholesky, "sigma": constraints.positive},
            export_latents=lambda params, z: {"z": z["z"] / _covariance(params)[1]},
            restart=restart,
            shown={"Sigma": constraints.corr_matrix},
            known=lambda: Known(leaves=cells, whole=cells),
            log_normaliser=form.log_normaliser if self.latents <= 3 else None,
        )
        # A column's own noise can vanish and take J to -∞. The floor falls away as rows are added.
        floor = description.params["sigma"] * min(0.5, 10 / np.sqrt(len(rows)))
        return replace(description, floors={} if shared else {"sigma": floor})


class _Form(Form):
    """The model on standardised columns.

    Here "Sigma" holds the Cholesky factor of the prior's *precision*, scaled to a unit diagonal.
    The log joint then needs no solve, and W stays finite as a correlation runs to ±1. "mean" is
    that of x at a typical z, so that it need not move when W does.
    """

    def log_joint(self, params: Params, x: Array, latents: dict) -> Array:
        z = latents["z"]
        residual = (x / self.unit - _centre(params, z)) / params["sigma"]
        return -0.5 * ((_times(params["Sigma"].T, z) ** 2).sum() + (residual**2).sum())

    def integrated(
        self, absent: Array, params: Params, x: Array, latent: LatentValue, c: Array
    ) -> dict[str, Array]:
        """The log joint with the `absent` cells integrated out.

        Given z each is an independent normal, whose integral is its peak times √(2π) sigma.
        """
        z = latent("z", constraints.positive)
        peak = jnp.where(absent, self.unit * _centre(params, z), x)
        widths = np.sqrt(2 * np.pi) * self.unit * params["sigma"]
        return {"log joint": self.log_joint(params, peak, {"z": z}) + absent @ jnp.log(widths)}

    def completed(
        self, key: Array, absent: Array, params: Params, x: Array, latents: dict, c: Array
    ) -> Array:
        """x with the `absent` cells drawn from those normals."""
        noise = params["sigma"] * jax.random.normal(key, x.shape)
        return jnp.where(absent, self.unit * (_centre(params, latents["z"]) + noise), x)

    def export(self, params: Params) -> Params:
        Sigma, deviations = _covariance(params)
        W, sigma = self.unit[:, None] * params["W"], params["sigma"] * self._noise_unit(params)
        exported = {"W": W * deviations, "Sigma": Sigma, "sigma": sigma}
        if "mean" in params:
            centre = self.unit * params["mean"] - _HALF_NORMAL_MEAN * W.sum(axis=1)
            exported["mean"] = self.origin + centre
        return exported

    def restore(self, params: Params) -> Params:
        xp, Sigma = array_module(params), (params["Sigma"] + params["Sigma"].T) / 2
        root = xp.linalg.cholesky(xp.linalg.inv(Sigma))
        lengths = xp.linalg.norm(root, axis=1)
        W = params["W"] / lengths / self.unit[:, None]
        sigma = params["sigma"] / self._noise_unit(params)
        restored = {"W": W, "Sigma": root / lengths[:, None], "sigma": sigma}
        if "mean" in params:
            apex = (params["mean"] - self.origin) / self.unit
            restored["mean"] = apex + _HALF_NORMAL_MEAN * W.sum(axis=1)
        return restored

    def log_normaliser(self, params: Params) -> Array:
        """With up to three latents, the orthant's probability is linear in arcsines."""
        Sigma, size = _covariance(params)[0], len(params["Sigma"])
        xp = array_module(params)
        angles = xp.arcsin(Sigma[np.triu_indices(size, 1)].clip(-1, 1))
        orthant = (1 + 2 / np.pi * angles.sum()) / 2**size
        widths = xp.append(params["sigma"] * self.unit, 1 / xp.diag(params["Sigma"]))
        return xp.log(orthant) + xp.log(np.sqrt(2 * np.pi) * widths).sum()

    def _noise_unit(self, params: Params) -> np.ndarray:
        return self.unit if np.ndim(params["sigma"]) else self.unit[0]


def _centre(params: Params, z: Array) -> Array:
    """The mean of the standardised columns, given z."""
    if "mean" in params:
        return params["mean"] + _times(params["W"], z - _HALF_NORMAL_MEAN)
    return _times(params["W"], z)


def _covariance(params: Params) -> tuple[Array, Array]:
    """The correlations and deviations of the prior before it is rectified."""
    xp = array_module(params)
    root = xp.linalg.inv(params["Sigma"])
    deviations = xp.linalg.norm(root, axis=0)
    root = root / deviations
    return xp.where(np.eye(len(root), dtype=bool), 1.0, root.T @ root), deviations


def _times(matrix: Array, z: Array) -> Array:
    """matrix @ z. Tiny products are written out, as a batch of library calls would be slower."""
    return (matrix * z).sum(axis=1) if len(z) <= 4 else jnp.matmul(matrix, z)
