"""Errors of large models: more parameters than rows, and more than a dense matrix holds."""

import jax.numpy as jnp
import numpy as np
import pytest

import sm_latent as sml
from sm_latent.inference import solution, standard_errors
from tests.example_models import fit

ROWS, COLUMNS = 200, 260
X = np.random.default_rng(0).gumbel(size=(ROWS, COLUMNS))
CLUSTERS = np.arange(ROWS) % 40


def model(mean):
    """Unit Gaussians. Only the sum of "a" and "b" is identified, and "m" is in other units."""
    start = {name: np.zeros(COLUMNS // 2) for name in ("a", "b", "m")} | {"idle": np.ones(120)}
    return sml.Model.from_log_joint(
        lambda p, x, z: -((x - mean(jnp.append(p["a"] + p["b"], 50 * p["m"]))) ** 2).sum() / 2,
        start,
    )


def at_optimum(mean, inverse):
    """A fit that is put at its optimum, since the search is not what is tested."""
    first, second = np.split(inverse(X.mean(0)), 2)
    init = {"a": first / 2, "b": first / 2, "m": second / 50}
    return fit(model(mean), X, init=init, clusters=CLUSTERS)


def error_of_means():
    return X.reshape(-1, 40, COLUMNS).mean(0).std(0, ddof=1) / np.sqrt(40)


@pytest.mark.parametrize(("mean", "inverse"), [(lambda m: m,) * 2, (jnp.sinh, np.arcsinh)])
def test_more_parameters_than_rows(mean, inverse):
    result = at_optimum(mean, inverse)
    with pytest.warns(sml.FitWarning, match="do not identify"):
        known = result.summary().standard_error.dropna()
    assert list(known.index) == [f"m[{index}]" for index in range(COLUMNS // 2)]
    table = result.derive(lambda p: mean(jnp.append(p["a"] + p["b"], 50 * p["m"])))
    np.testing.assert_allclose(table.standard_error, error_of_means(), rtol=5e-3)


def test_past_the_limit_chosen_quantities_get_errors(monkeypatch):
    for module in (solution, standard_errors):
        monkeypatch.setattr(module, "PARAMETER_LIMIT", 500)
    result = at_optimum(jnp.sinh, np.arcsinh)
    with pytest.raises(sml.ModelError, match=r"limited to 500 .*`derive`"):
        result.summary()

    def chosen(p):
        return jnp.sinh(jnp.array([p["a"][0] + p["b"][0], 50 * p["m"][-1], p["a"][1]]))

    with pytest.warns(sml.FitWarning, match=r"value\[2\]: .*barely identified"):
        table = result.derive(chosen)
    np.testing.assert_allclose(table.standard_error, [*error_of_means()[[0, -1]], np.nan], 5e-3)
    assert table.attrs["degrees_of_freedom"] == 39
