"""Errors come from every row, a piece at a time, however few of them a fit keeps."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import param, sample

import sm_latent as sml
from sm_latent.data import RowDependence, table
from sm_latent.inference import sandwich
from tests.example_models import fit

ROWS = 6000
RNG = np.random.default_rng(0)
LEVEL = RNG.permutation(np.append(np.ones(12, int), np.zeros(ROWS - 12, int)))
Y = LEVEL + np.convolve(RNG.normal(size=ROWS), np.ones(5), "same")
GROUPS = RNG.integers(50, size=ROWS)


def means(y, level):
    sample("y", dist.Normal(param("a", jnp.zeros(2))[level]), obs=y)


def fitted(rows, **options):
    return fit(means, rows, given={"level": 1}, **options)


@pytest.fixture
def long(monkeypatch):
    """The table counts as long, and has nine pieces."""
    monkeypatch.setattr(table, "_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(sandwich, "_PIECE_CELLS", 0)
    monkeypatch.setattr(sandwich, "_PIECE_ROWS", 700)


def by_hand(covariance):
    """The errors of the two means, from the covariance of their influences' sums."""
    members = np.eye(2)[LEVEL]
    residuals = Y - members @ (Y @ members / members.sum(0))
    return np.sqrt([covariance(one) for one in (members / members.sum(0)).T * residuals])


def newey_west(terms, lags=8):
    products = [terms[lag:] @ terms[: ROWS - lag] for lag in range(lags + 1)]
    return 2 * (1 - np.arange(lags + 1) / (lags + 1)) @ products - products[0]


@pytest.mark.filterwarnings("ignore:Neighbouring rows")
@pytest.mark.parametrize(
    ("options", "covariance"),
    [
        ({}, lambda terms: ROWS * terms.var(ddof=1)),
        ({"clusters": GROUPS}, lambda terms: 50 * np.bincount(GROUPS, terms).var(ddof=1)),
        ({"lags": 8}, newey_west),
    ],
    ids=["independent", "clusters", "lags"],
)
def test_a_rare_level_gets_its_error_and_keeps_it_in_a_file(options, covariance, long, tmp_path):
    fitted(np.c_[Y, LEVEL], **options).save(tmp_path / "fit.nc")
    errors = sml.load(tmp_path / "fit.nc", means).standard_errors["a"]
    np.testing.assert_allclose(errors, by_hand(covariance), rtol=1e-6)


def test_a_table_that_has_changed_since_is_refused(long):
    rows = np.c_[Y, LEVEL]
    result = fitted(rows)
    rows[0, 0] += 1
    with pytest.raises(sml.DataError, match="has changed"):
        result.summary()


def test_a_checkpoint_has_only_a_subset_and_says_so(long, tmp_path):
    fitted(np.c_[RNG.permutation(Y), GROUPS % 2], checkpoint=tmp_path / "run.nc")
    with pytest.warns(sml.FitWarning, match="random subset"):
        sml.load(tmp_path / "run.nc", means).summary()


@pytest.mark.parametrize("limit", [1, 3, 7, 50])
@pytest.mark.parametrize("lags", [None, 0, 4])
def test_pieces_of_any_length_give_the_same_sums(lags, limit):
    keys = np.cumsum(RNG.integers(1, 4, 40) ** 2) if lags is not None else RNG.integers(6, size=40)
    dependence, terms = RowDependence(keys, lags), RNG.normal(size=(40, 2))
    pieces = dependence.pieces(40, limit)
    parts = dependence.streamed_sums(pieces, (terms[one] - terms.mean(0) for one in pieces))
    np.testing.assert_allclose(np.concatenate(list(parts)), dependence.sums(terms), atol=1e-12)
