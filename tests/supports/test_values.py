"""The objective and its gradient on each support, against formulas that use no part of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints
from scipy import special

import sm_latent as sml
from tests.supports import laws


def assert_objective(model, params, data, exact, **options):
    value, gradient = sml.value_and_grad(model, params, data, **options)
    assert value == pytest.approx(exact(params), rel=1e-4)
    for name, slope in laws.slopes_of(exact, params).items():
        np.testing.assert_allclose(gradient[name], slope, rtol=2e-3, atol=2e-4)


def test_von_mises_fisher():
    x = laws.fisher_law(np.array([1.0, -2, 3])).rvs(200, random_state=0)

    def exact(p):  # Mardia, Kent and Laha (2016).
        along = x @ p["eta"]
        return np.mean((p["eta"] @ p["eta"] - along**2) / 2 - 2 * along)

    assert_objective(laws.fisher(3), {"eta": np.array([0.5, 1.0, 2.0])}, x, exact)


def test_dirichlet_with_shapes_on_both_sides_of_one():
    x = np.random.default_rng(0).dirichlet([0.4, 0.7, 2, 3], 200)

    def exact(p):  # In the log shares the score is α - x Σα, and its divergence -Σα Σx(1 - x).
        total = p["alpha"].sum()
        own, uniform = p["alpha"] - total * x, 1 - 4 * x
        terms = (own**2 - uniform**2) / 2 - (total - 4) * x * (1 - x)
        return terms.sum(1).mean()

    assert_objective(laws.dirichlet(4), {"alpha": np.array([0.5, 0.9, 1.5, 4.0])}, x, exact)


def test_ising_with_missing_cells_is_the_pseudo_likelihood_of_those_present():
    params, rng = laws.ising_params(4), np.random.default_rng(0)
    x = laws.ising_rows(laws.ising_params(4, 1), 60, rng)
    x[:, 1:][rng.random((60, 3)) < 0.25] = np.nan

    def exact(p):
        states, log_p = laws.ising_law(p)

        def marginal(x):
            return special.logsumexp(log_p, b=(np.abs(x[:, None] - states) != 1).all(2), axis=1)

        without = [marginal(np.where(np.arange(4) == i, np.nan, x)) for i in range(4)]
        return (without - marginal(x)).sum(0).mean()

    assert_objective(laws.ising(4), params, x, exact, missing="marginalize")


def test_counts():
    rng = np.random.default_rng(0)
    rows = laws.conway_rows({"a": 0.5, "b": 0.5, "nu": 0.7}, rng.normal(size=100), rng)
    y, at = rows.y.to_numpy(), np.arange(100)
    assert (y == 0).any()  # It has only one neighbour.

    def exact(p):
        law = laws.conway_law(p, rows.c.to_numpy())
        up, down = (np.logaddexp(0, law[at, y + step] - law[at, y]) for step in (1, -1))
        return np.mean(up + (y > 0) * down)

    assert_objective(laws.CONWAY, {"a": 1.0, "b": 0.2, "nu": 1.2}, rows, exact, given=["c"])


def test_three_kinds_of_column_with_a_latent():
    rows = laws.mixed_rows(laws.MIXED_PARAMS, 100, np.random.default_rng(0), hidden=True)
    y, yes, angle = rows.y, rows.yes * 1.0, np.arctan2(rows.north, rows.east)

    def exact(p, step=1e-2):
        def at(y=y, yes=yes, angle=angle):
            x = np.column_stack([y, yes, np.cos(angle), np.sin(angle)])
            return laws.mixed_log_marginal(p, x, hidden=True)

        total = np.logaddexp(0, at(yes=1 - yes) - at())
        for name, value in (("y", y), ("angle", angle)):
            ahead, behind = at(**{name: value + step}), at(**{name: value - step})
            total += ((ahead - behind) ** 2 / 8 + ahead - 2 * at() + behind) / step**2
        return total.mean()

    params = {"load": 1.2, "slope": 0.5, "bias": 0.3, "pull": np.array([0.4, 0.2])}
    assert_objective(laws.mixed(hidden=True), params, rows, exact)


def test_the_score_lies_along_the_sphere():
    eta = np.array([1.0, -2, 3])
    x = laws.fisher_law(eta).rvs(5, random_state=0)
    score = sml.Density(laws.fisher(3), {"eta": eta}, like=x).score(x)
    np.testing.assert_allclose(score, eta - x * (x @ eta)[:, None], atol=1e-5)


def assert_recovered(fit, truth):
    for name, value in truth.items():
        error = fit.standard_errors[name]
        np.testing.assert_array_less(np.abs(fit.params[name] - value), 4 * error)
        np.testing.assert_array_less(error, 0.05 * np.abs(value))


def test_a_margin_ignores_the_zeros_that_rounding_makes():
    shapes = np.array([0.6, 2, 3])
    x = np.random.default_rng(0).dirichlet(shapes, 20_000)
    x[x < 0.01] = 0
    x /= x.sum(1, keepdims=True)
    objective = sml.Implicit(margin=0.02, cap=0.2)
    fit = sml.fit(laws.dirichlet(3), x, objective=objective, progress=False)
    assert_recovered(fit, {"alpha": shapes})


@pytest.mark.slow
def test_a_margin_ignores_a_floor_on_a_positive_column():
    x = np.random.default_rng(0).gamma(0.8, 1 / 2, 40_000)
    model = sml.Model.from_log_joint(
        lambda p, x, z: (p["shape"] - 1) * jnp.log(x) - p["rate"] * x,
        {"shape": 1.0, "rate": 1.0},
        support=constraints.positive,
    )
    objective = sml.Implicit(margin=0.05, cap=0.2)
    fit = sml.fit(model, np.where(x < 0.05, 0, x), objective=objective, progress=False)
    assert_recovered(fit, {"shape": 0.8, "rate": 2})


@pytest.mark.slow
def test_a_continuous_latent_on_a_sphere():
    """With z integrated out, the same model has an exact objective."""
    start = {"pull": np.zeros(3), "swing": np.array([1.0, 0.5, 0])}
    x = laws.fisher_law(np.array([0, 2.0, 3])).rvs(300, random_state=0)
    sampled = sml.Model.from_log_joint(
        lambda p, x, z: (p["pull"] + p["swing"] * z["z"]) @ x - z["z"] ** 2 / 2,
        start,
        latents={"z": sml.Latent(())},
        support=constraints.sphere,
    )

    def exact(p):
        gradient = p["pull"] + (x @ p["swing"])[:, None] * p["swing"]
        radial = (gradient * x).sum(1)
        laplacian = p["swing"] @ p["swing"] - (x @ p["swing"]) ** 2 - 2 * radial
        return np.mean(((gradient**2).sum(1) - radial**2) / 2 + laplacian)

    found = [jax.tree.leaves(sml.value_and_grad(sampled, start, x, seed=s)) for s in range(12)]
    found = np.array([np.hstack(one) for one in found])
    wanted = np.hstack(jax.tree.leaves((exact(start), laws.slopes_of(exact, start))))
    np.testing.assert_array_less(np.abs(found.mean(0) - wanted), 1.5 * found.std(0) + 1e-4)
