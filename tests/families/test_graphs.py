"""Both graphical models recover a chain from its draws, and L1 and the tests leave its edges."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpyro.distributions import constraints
from scipy import stats

import sm_latent as sml
from sm_latent import plots
from sm_latent.families import TorusGraph, TruncatedGaussianGraph
from tests.families.formulas import gibbs, torus, truncated

ROWS, LABELS = 6000, ["a", "b", "c", "d"]
CHAIN = np.eye(4, k=1) + np.eye(4, k=-1) > 0


def assert_recovered(family, x, truth, tolerance, strength):
    frame = pd.DataFrame(x, columns=LABELS)
    fit = sml.fit(family, frame, progress=False)
    for name, expected in truth.items():
        np.testing.assert_allclose(fit.params[name], expected, atol=tolerance[name], err_msg=name)
    sparse = sml.fit(family, frame, penalty=sml.L1(strength, "edges"), progress=False)
    adjacency = family.adjacency(sparse)
    assert list(adjacency.index) == list(adjacency.columns) == LABELS
    np.testing.assert_array_equal(adjacency != 0, CHAIN)

    # One Newton step from anywhere reaches the minimum of a quadratic objective.
    tests = family.edge_tests(fit)
    pd.testing.assert_frame_equal(family.edge_tests(sparse), tests, rtol=0.02, atol=1e-3)
    assert list(tests.index[tests.q_value < 1e-3]) == [("a", "b"), ("b", "c"), ("c", "d")]
    assert tests.strength["b", "d"] == family.adjacency(fit).loc["d", "b"]
    named = fit.summary(labels=family.labels(fit)).filter(like="edges[b, d", axis=0)
    covariance = fit.covariance(labels=family.labels(fit)).loc[named.index, named.index]
    statistic = named.estimate @ np.linalg.solve(covariance, named.estimate)
    assert tests.statistic["b", "d"] == pytest.approx(statistic, rel=0.003)
    np.testing.assert_allclose(tests.p_value, stats.chi2.sf(tests.statistic, len(named)))
    return adjacency


def test_truncated_gaussian_graph():
    edges = np.diag([-0.5, 0.5, -0.5], k=1)
    truth = {"edges": edges + edges.T, "diagonal": np.ones(4), "linear": np.array([0.5, 1, 1, 0.5])}
    x = gibbs(truncated, truth, np.arange(0.025, 8, 0.05), 4, ROWS)
    tolerance = {"edges": 0.1, "diagonal": 0.15, "linear": 0.35}
    adjacency = assert_recovered(TruncatedGaussianGraph(), x, truth, tolerance, 0.03)
    np.testing.assert_array_equal(np.sign(adjacency), -np.sign(truth["edges"]))


def test_torus_graph():
    edges = np.zeros((6, 4))
    edges[CHAIN[np.triu_indices(4, 1)]] = [[1, 0, 0, 0], [0, 0.8, 0, 0], [0, 0, 0.6, -0.6]]
    truth = {"nodes": np.array([[0.5, 0], [0, 0], [0, -0.5], [0, 0]]), "edges": edges}
    x = gibbs(torus, truth, (np.arange(120) + 0.5) * np.pi / 60, 4, ROWS)
    assert_recovered(TorusGraph(), x, truth, {"nodes": 0.12, "edges": 0.12}, 0.1)


@pytest.fixture(scope="module")
def phases():
    """Four angles, of which the first two are coupled."""
    x = np.random.default_rng(0).uniform(-np.pi, np.pi, (300, 4))
    x[:, 1] = np.random.default_rng(1).vonmises(x[:, 0], 1.0)
    return x


@pytest.fixture(scope="module")
def coupled(phases):
    return sml.fit(TorusGraph(), phases, progress=False)


def test_the_tests_of_a_wide_graph_have_their_level():
    """Without the allowance for 20 columns in 60 rows, 10% of absent edges would be rejected."""
    family, rng = TruncatedGaussianGraph(constraints.real), np.random.default_rng(0)
    fits = [sml.fit(family, rng.normal(size=(60, 20)), progress=False) for _ in range(10)]
    p_values = pd.concat([family.edge_tests(fit).p_value for fit in fits])
    assert 0.03 < (p_values < 0.05).mean() < 0.07


def test_q_values_are_benjamini_and_hochbergs(coupled):
    tests = TorusGraph().edge_tests(coupled).sort_values("p_value")
    bounds = tests.p_value * 6 / np.arange(1, 7)
    np.testing.assert_allclose(tests.q_value, bounds[::-1].cummin()[::-1])
    assert (tests.df == 4).all()


def test_copies_of_a_row_in_one_cluster_add_no_evidence(phases, coupled):
    clusters = np.repeat(np.arange(len(phases)), 5)
    copied = sml.fit(TorusGraph(), phases[clusters], clusters=clusters, progress=False)
    statistics = [TorusGraph().edge_tests(one).statistic for one in (copied, coupled)]
    np.testing.assert_allclose(*statistics, rtol=0.03)  # They differ in the rows left over.


def test_edges_that_cannot_be_tested_say_why(phases):
    with pytest.warns(sml.FitWarning) as caught:
        few = sml.fit(TorusGraph(), phases, clusters=np.arange(300) % 3, progress=False)
        tests = TorusGraph().edge_tests(few)
    assert tests.q_value.isna().all()
    assert any("6 of 6 edges have no test" in str(one.message) for one in caught)


def test_the_plot_draws_the_edges_that_pass(coupled):
    def lines(**options):
        ax = plots.graph(coupled, ax=Figure().subplots(), **options)
        return ax.collections[0].get_segments()

    assert len(lines()) == 6
    np.testing.assert_allclose(lines(fdr=0.001), [[[0, 1], [1, 0]]], atol=1e-12)
    with pytest.raises(sml.ModelError, match="between 0 and 1"):
        lines(fdr=5)


def test_only_a_fit_of_the_family_has_edge_tests(phases, coupled):
    with pytest.raises(sml.ModelError, match="no standard errors"):
        TorusGraph().edge_tests(sml.Density(TorusGraph(), coupled.params, like=phases))
    with pytest.raises(sml.ModelError, match="TruncatedGaussianGraph"):
        TruncatedGaussianGraph().edge_tests(coupled)
    with pytest.raises(sml.ModelError, match="graph family"):
        plots.graph(np.eye(3), fdr=0.05)


def test_labels_name_the_axes_that_they_are_given_for(coupled):
    plain, named = coupled.summary(), coupled.summary(labels={"nodes": (pd.Index(LABELS), None)})
    np.testing.assert_array_equal(named.estimate, plain.estimate)
    assert named.estimate["nodes[c, 1]"] == plain.estimate["nodes[2, 1]"]
    assert named.estimate["edges[5, 3]"] == coupled.params["edges"][5, 3]


@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        {"node": LABELS},
        {"nodes": LABELS},
        {"nodes": "abcd"},
        {"nodes": [LABELS]},
        {"nodes": (["a"] * 4, None)},
    ],
)
def test_labels_that_do_not_fit_are_refused(coupled, labels):
    with pytest.raises(sml.ModelError, match=r"`labels`.*'nodes'"):
        coupled.summary(labels=labels)
