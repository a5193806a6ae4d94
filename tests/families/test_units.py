"""A fit to the same table in other units, and far from zero, is the same density."""

import numpy as np
import optax
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent import families
from tests.example_models import slow
from tests.families.formulas import EXAMPLES, ROWS, WIDTH, derivatives, gibbs, relative_error

FACTORS, SHIFTS = np.array([1e-4, 1.0, 1e5]), np.array([-10.0, 1e9, 3e7])


def scores(name, x, factors, shifts, family=None):
    """The score in the first units, from a fit in the second."""
    example = EXAMPLES[name]
    # Adam is not itself free of units, so with it the family alone must provide that.
    optimizer = optax.adam(0.02) if name in ("autoencoder", "experts") else None
    family = family or example.family
    # Among several restarts, rounding can decide which local optimum one of them reaches.
    fit = sml.fit(family, x * factors + shifts, optimizer=optimizer, restarts=1, progress=False)
    return fit.score(x[:50] * factors + shifts) * factors * x.std(axis=0)


def table(name):
    rng = np.random.default_rng(1)
    if name == "experts":
        return rng.standard_t(5, (ROWS, WIDTH)) @ (np.eye(WIDTH) + 0.3)
    return EXAMPLES["rectified" if name == "autoencoder" else name].x


@pytest.mark.parametrize("name", ["rectified", "rbm", "autoencoder", slow("experts")])
def test_any_units_and_offsets(name):
    x = table(name)
    assert relative_error(scores(name, x, FACTORS, SHIFTS), scores(name, x, 1.0, 0.0)) < 0.05


def test_truncated_graph_with_its_boundary_moved_too():
    x = table("truncated")
    moved = families.TruncatedGaussianGraph(support=constraints.greater_than(SHIFTS))
    found = scores("truncated", x, FACTORS, SHIFTS, moved)
    assert relative_error(found, scores("truncated", x, 1.0, 0.0)) < 1e-3


def test_torus_graph_with_each_column_rotated():
    family, log_density, params, _ = EXAMPLES["torus"]
    x = gibbs(log_density, params, np.linspace(0.05, 2 * np.pi - 0.05, 63), WIDTH, ROWS)
    turned = (x + np.array([1.0, 2.5, 4.0])) % (2 * np.pi) - np.pi
    first, second = (
        derivatives(log_density, sml.fit(family, rows, progress=False).params, rows).score
        for rows in (x, turned)
    )
    assert relative_error(first, second) < 1e-3
