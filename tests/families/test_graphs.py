"""Both graphical models recover a chain from its draws, and L1 leaves exactly its edges."""

import numpy as np
import pandas as pd

import sm_latent as sml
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
