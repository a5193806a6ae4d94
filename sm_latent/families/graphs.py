"""Undirected graphical models: two columns without an edge are independent given the rest.

Both are linear in their parameters, so an unpenalised fit to complete rows is one linear solve.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpyro.distributions import constraints

from sm_latent.data import Layout
from sm_latent.errors import DataError
from sm_latent.families._shared import Standardised, array_module, require_family
from sm_latent.frontends import Model, describe_log_joint
from sm_latent.model import Description, Params
from sm_latent.objectives import Implicit
from sm_latent.sampling import Density


@dataclass(frozen=True)
class TruncatedGaussianGraph(Model):
    """A Gaussian cut down to a box, by default the positive orthant (Yu, Drton and Shojaie 2019).

        log p̃(x) = linear·x - ½ xᵀKx,    K = diag(diagonal) + edges

    `edges` is symmetric with a zero diagonal, and `L1(strength, "edges")` makes it sparse. That
    penalty is in the columns' units, so divide them by their deviations if those differ.

    Args:
        support: One constraint, a list with one for each column, or a dict from columns to
            constraints.

    >>> graph = TruncatedGaussianGraph(support=constraints.unit_interval)
    """

    support: Any = field(default_factory=lambda: constraints.positive)
    _objective = Implicit(scale="data")

    def adjacency(self, density: Density) -> pd.DataFrame:
        """-Kᵢⱼ / √(KᵢᵢKⱼⱼ) for each pair of columns: the partial correlation before truncation.

        Args:
            density: A `Fit` or `Density` of this family.
        """
        require_family(self, density)
        roots = np.sqrt(np.abs(density.params["diagonal"]))
        return _labelled(0.0 - density.params["edges"] / np.outer(roots, roots), density)

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        width, data = layout.width, Standardised.of(rows)
        form = _GaussianForm(data.origin, data.unit)
        start = {
            "edges": np.zeros(_pair_count(width)),
            "diagonal": np.ones(width),
            "linear": np.zeros(width),
        }
        description = describe_log_joint(form.log_joint, start, (width,), support=self.support)
        return replace(description, origin=data.origin, export=form.export, restore=form.restore)


@dataclass(frozen=True)
class _GaussianForm:
    """The model on standardised columns, with one entry of "edges" for each pair."""

    origin: np.ndarray
    unit: np.ndarray

    def log_joint(self, params: Params, x: Array, _: Any) -> Array:
        x = x / self.unit
        coupling = _upper_triangle(params["edges"], len(x)) @ x
        return (x * (params["linear"] - 0.5 * params["diagonal"] * x - coupling)).sum()

    def export(self, params: Params) -> Params:
        upper = _upper_triangle(params["edges"], len(self.unit)) / np.outer(self.unit, self.unit)
        edges, diagonal = upper + upper.T, params["diagonal"] / self.unit**2
        linear = params["linear"] / self.unit + diagonal * self.origin + edges @ self.origin
        return {"edges": edges, "diagonal": diagonal, "linear": linear}

    def restore(self, params: Params) -> Params:
        K = (params["edges"] + params["edges"].T) / 2 + params["diagonal"] * np.eye(len(self.unit))
        linear = (params["linear"] - K @ self.origin) * self.unit
        K = K * np.outer(self.unit, self.unit)
        return {"edges": K[np.triu_indices(len(K), 1)], "diagonal": K.diagonal(), "linear": linear}


@dataclass(frozen=True)
class TorusGraph(Model):
    """Pairwise coupling between angles in radians (Klein, Orellana, Brincat, Miller and Kass 2020).

        log p̃(x) = Σᵢ nodesᵢ·(cos xᵢ, sin xᵢ)
                 + Σ_{i<j} edgesᵢⱼ·(cos(xᵢ - xⱼ), sin(xᵢ - xⱼ), cos(xᵢ + xⱼ), sin(xᵢ + xⱼ))

    `nodes` is columns × 2. `edges` is pairs × 4, with the pairs in the order of
    `numpy.triu_indices(columns, 1)`, and `L1(strength, "edges")` makes it sparse.

    >>> TorusGraph()
    TorusGraph()
    """

    _objective = Implicit(scale="data")

    def adjacency(self, density: Density) -> pd.DataFrame:
        """The length of each pair's four coefficients, which no rotation of a column changes.

        Args:
            density: A `Fit` or `Density` of this family.
        """
        require_family(self, density)
        lengths = np.linalg.norm(density.params["edges"], axis=1)
        upper = _upper_triangle(lengths, len(density.params["nodes"]))
        return _labelled(upper + upper.T, density)

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        width = layout.width
        start = {"nodes": np.zeros((width, 2)), "edges": np.zeros((_pair_count(width), 4))}
        return describe_log_joint(_torus, start, (width,), support=constraints.circular)


def _torus(params: Params, x: Array, _: Any) -> Array:
    """By the addition formulas, a quadratic form in the cosines and sines."""
    a, b, c, d = (_upper_triangle(one, len(x)) for one in params["edges"].T)
    points = jnp.concatenate([jnp.cos(x), jnp.sin(x)])
    coupling = jnp.block([[a + c, d - b], [d + b, a - c]])
    return points @ (params["nodes"].T.ravel() + coupling @ points)


def _pair_count(width: int) -> int:
    if width < 2:
        raise DataError("A graph needs at least two columns, and the data have one.")
    return width * (width - 1) // 2


def _upper_triangle(values: Any, width: int) -> Any:
    """The matrix with `values` above its diagonal, and zeros elsewhere."""
    places = np.full((width, width), len(values))
    places[np.triu_indices(width, 1)] = np.arange(len(values))
    return array_module({"values": values}).pad(values, (0, 1))[places]


def _labelled(matrix: np.ndarray, density: Density) -> pd.DataFrame:
    layout = density._bound.layout
    labels = list(layout.labels or range(layout.width))
    return pd.DataFrame(matrix, index=labels, columns=labels)
