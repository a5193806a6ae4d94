"""Undirected graphical models: two columns without an edge are independent given the rest.

Both are linear in their parameters, so an unpenalised fit to complete rows is one linear solve.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy
from jax import Array
from numpyro.distributions import constraints
from scipy.spatial.distance import squareform

from sm_latent._numbers import precision, upper_triangle
from sm_latent._progress import showing
from sm_latent._types import Supports
from sm_latent.data import Layout
from sm_latent.density import Density
from sm_latent.errors import DataError, ModelError, warn
from sm_latent.families._shared import Form, require_family
from sm_latent.fitting import Fit
from sm_latent.frontends import Model, describe_log_joint
from sm_latent.model import Description, Params
from sm_latent.model.parameters import unflatten
from sm_latent.objectives import Implicit


class _Graph(Model, ABC):
    """A model whose "edges" hold some parameters for each pair of columns."""

    _objective = Implicit(scale="data")
    # The rows that the fit uses up for each column, as least squares does for each coefficient.
    _rows_per_column: ClassVar[int]

    @abstractmethod
    def _pairs(self, params: Params) -> np.ndarray:
        """The parameters of the edges, with a row for each pair in `triu_indices`' order."""

    @abstractmethod
    def _strengths(self, params: Params) -> np.ndarray:
        """One number for each pair, which is zero if it has no edge."""

    @abstractmethod
    def labels(self, density: Density) -> dict[str, Any]:
        """The `labels` with which a summary names entries after columns, as `edges[raf, mek]`.

        Args:
            density: A `Fit` or `Density` of this family.
        """

    def adjacency(self, density: Density) -> pd.DataFrame:
        """The strength of the edge between each pair of columns, as a symmetric matrix.

        Args:
            density: A `Fit` or `Density` of this family.
        """
        columns = self._columns(density)
        return pd.DataFrame(squareform(self._strengths(density.params)), columns, columns)

    @precision()
    def edge_tests(self, fit: Fit) -> pd.DataFrame:
        """Wald's test, for each pair of columns, that they are independent given the rest.

        Keeping the edges whose `q_value` is at most some level holds the expected share of false
        ones among them to that level (Benjamini and Hochberg 1995). The tests allow for the fit's
        `clusters` or `lags`. After an L1 penalty, they and `strength` use the debiased estimates.

        The sandwich is too small for a wide graph, so it is scaled by rows / (rows - columns), or
        for a torus by rows / (rows - 2 · columns).

        Args:
            fit: A `Fit` of this family.
        """
        columns = self._columns(fit)
        if not isinstance(fit, Fit):
            raise ModelError("Edges are tested on a Fit. A Density has no standard errors.")
        with showing("edge_tests", fit._progress):
            found = fit._estimates()
        rows = fit._record.rows
        left = max(rows - self._rows_per_column * len(columns), 1)
        found = replace(found, sandwich=found.sandwich.scaled(rows / left, 1))
        places = self._pairs(unflatten(np.arange(len(found.centre)), fit.params))
        pairs = pd.MultiIndex.from_tuples(combinations(columns, 2), names=["first", "second"])
        table = pd.DataFrame([asdict(found.wald(entries)) for entries in places], pairs)
        table.insert(0, "strength", self._strengths(unflatten(found.centre, fit.params)))
        q_values = scipy.stats.false_discovery_control(table.p_value.fillna(1))
        untested = table.p_value.isna()
        table.insert(4, "q_value", np.where(untested, np.nan, q_values))
        if untested.any():
            why = table.note[untested].iloc[0]
            warn(f"{untested.sum()} of {len(table)} edges have no test: {why}.")
        return table

    def _columns(self, density: Density) -> list:
        require_family(self, density)
        layout = density._bound.layout
        return list(layout.labels or range(layout.width))


@dataclass(frozen=True)
class TruncatedGaussianGraph(_Graph):
    """A Gaussian cut down to a box, by default the positive orthant (Yu, Drton and Shojaie 2019).

        log p̃(x) = linear·x - ½ xᵀKx,    K = diag(diagonal) + edges

    `edges` is symmetric with a zero diagonal, and `L1(strength, "edges")` makes it sparse. That
    penalty is in the columns' units, so divide them by their deviations if those differ. An edge's
    strength is -Kᵢⱼ / √(KᵢᵢKⱼⱼ), the partial correlation before truncation.

    Args:
        support: One constraint, a list with one for each column, or a dict from columns to
            constraints.

    >>> graph = TruncatedGaussianGraph(support=constraints.unit_interval)
    """

    support: Supports = field(default_factory=lambda: constraints.positive)
    _rows_per_column = 1  # As in the exact test of a partial correlation.

    def _pairs(self, params: Params) -> np.ndarray:
        return squareform(params["edges"], checks=False)[:, None]

    def _strengths(self, params: Params) -> np.ndarray:
        roots = np.sqrt(np.abs(params["diagonal"]))
        return 0.0 - squareform(params["edges"] / np.outer(roots, roots), checks=False)

    def labels(self, density: Density) -> dict[str, Any]:
        """The columns' names for every axis, as `labels` of a summary."""
        return dict.fromkeys(("edges", "diagonal", "linear"), self._columns(density))

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        return _GaussianForm.of(rows).describe(
            _GaussianForm.start, {}, {}, support=self.support, restart=None, mirrored=("edges",)
        )


class _GaussianForm(Form):
    """The model on standardised columns, with one entry of "edges" for each pair."""

    def start(self, _: np.random.Generator) -> Params:
        width = len(self.unit)
        edges = np.zeros(_pair_count(width))
        return {"edges": edges, "diagonal": np.ones(width), "linear": np.zeros(width)}

    def log_joint(self, params: Params, x: Array, latents: dict) -> Array:
        x = x / self.unit
        coupling = upper_triangle(params["edges"], len(x)) @ x
        return (x * (params["linear"] - 0.5 * params["diagonal"] * x - coupling)).sum()

    def export(self, params: Params) -> Params:
        upper = upper_triangle(params["edges"], len(self.unit)) / np.outer(self.unit, self.unit)
        edges, diagonal = upper + upper.T, params["diagonal"] / self.unit**2
        linear = params["linear"] / self.unit + diagonal * self.origin + edges @ self.origin
        return {"edges": edges, "diagonal": diagonal, "linear": linear}

    def restore(self, params: Params) -> Params:
        K = (params["edges"] + params["edges"].T) / 2 + params["diagonal"] * np.eye(len(self.unit))
        linear = (params["linear"] - K @ self.origin) * self.unit
        K = K * np.outer(self.unit, self.unit)
        return {"edges": K[np.triu_indices(len(K), 1)], "diagonal": K.diagonal(), "linear": linear}


@dataclass(frozen=True)
class TorusGraph(_Graph):
    """Pairwise coupling between angles in radians (Klein, Orellana, Brincat, Miller and Kass 2020).

        log p̃(x) = Σᵢ nodesᵢ·(cos xᵢ, sin xᵢ)
                 + Σ_{i<j} edgesᵢⱼ·(cos(xᵢ - xⱼ), sin(xᵢ - xⱼ), cos(xᵢ + xⱼ), sin(xᵢ + xⱼ))

    `nodes` is columns × 2. `edges` is pairs × 4, with the pairs in the order of
    `numpy.triu_indices(columns, 1)`, and `L1(strength, "edges")` makes it sparse. An edge's
    strength is the length of its four coefficients, which no rotation of a column changes.

    >>> TorusGraph()
    TorusGraph()
    """

    _rows_per_column = 2  # Each angle bears half of the four parameters of each of its pairs.

    def _pairs(self, params: Params) -> np.ndarray:
        return params["edges"]

    def _strengths(self, params: Params) -> np.ndarray:
        return np.linalg.norm(params["edges"], axis=1)

    def labels(self, density: Density) -> dict[str, Any]:
        """The names of the columns, of their pairs and of the terms, as `labels` of a summary."""
        columns = self._columns(density)
        pairs = [f"{first}, {second}" for first, second in combinations(columns, 2)]
        terms = ["cos(-)", "sin(-)", "cos(+)", "sin(+)"]
        return {"nodes": (columns, ["cos", "sin"]), "edges": (pairs, terms)}

    def _describe(self, rows: np.ndarray, layout: Layout) -> Description:  # type: ignore[override]
        width = layout.width
        start = {"nodes": np.zeros((width, 2)), "edges": np.zeros((_pair_count(width), 4))}
        return describe_log_joint(_torus, start, (width,), support=constraints.circular)


def _torus(params: Params, x: Array, latents: dict) -> Array:
    """By the addition formulas, a quadratic form in the cosines and sines."""
    a, b, c, d = (upper_triangle(one, len(x)) for one in params["edges"].T)
    points = jnp.concatenate([jnp.cos(x), jnp.sin(x)])
    coupling = jnp.block([[a + c, d - b], [d + b, a - c]])
    return points @ (params["nodes"].T.ravel() + coupling @ points)


def _pair_count(width: int) -> int:
    if width < 2:
        raise DataError("A graph needs at least two columns, and the data have one.")
    return width * (width - 1) // 2
