"""How often edge tests pass a false edge, and how often the edges' intervals cover the truth.

Each graph is a ring. Run it as `python -m experiments.edges`.
"""

import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

import sm_latent as sml
from experiments._output import new_figure, save
from sm_latent.families import TorusGraph, TruncatedGaussianGraph

LEVEL, SWEEPS = 0.05, 40
LEVELS = np.linspace(0, 0.2, 21)


def ring(width):
    """Which pairs of columns have an edge."""
    first, second = np.triu_indices(width, 1)
    return np.isin(second - first, (1, width - 1))


def matrix(pairs, width):
    upper = np.zeros((width, width), pairs.dtype)
    upper[np.triu_indices(width, 1)] = pairs
    return upper + upper.conj().T


def torus(rng, width, chains, strength=0.6, length=1):
    """The edges and their rows. A chain gives `length` rows, which differ in a column or two."""
    pairs = strength * ring(width) * np.exp(2j * np.pi * rng.random(len(ring(width))))
    coupling, x = matrix(pairs, width), rng.uniform(-np.pi, np.pi, (chains, width))

    def redraw(columns):
        for column in columns:
            pull = np.exp(1j * x) @ coupling[column]
            x[:, column] = rng.vonmises(np.angle(pull), np.abs(pull))
        return x.copy()

    redraw(list(range(width)) * SWEEPS)
    rows = np.stack([redraw(rng.integers(width, size=2)) for _ in range(length)], axis=1)
    return np.column_stack([pairs.real, pairs.imag, np.zeros((len(pairs), 2))]), rows


def truncated(rng, width, chains, strength=0.35):
    """The same for a positive Gaussian with a unit diagonal and linear terms of 1."""
    edges = matrix(strength * ring(width) * rng.choice([-1, 1], len(ring(width))), width)
    x = rng.exponential(size=(chains, width))
    for column in list(range(width)) * SWEEPS:
        mean = 1 - x @ edges[column]
        x[:, column] = mean - ndtri(rng.random(chains) * ndtr(mean))
    return edges, x[:, None]


class Case(NamedTuple):
    family: sml.Model
    simulate: Callable
    data_sets: int
    penalty: sml.L1 | None = None


CASES = {
    "torus, 24 angles, 840 rows": Case(TorusGraph(), lambda rng: torus(rng, 24, 840), 40),
    "the same, strongly coupled": Case(TorusGraph(), lambda rng: torus(rng, 24, 840, 2.0), 40),
    "torus, 8 angles, 500 rows, L1": Case(
        TorusGraph(), lambda rng: torus(rng, 8, 500), 200, sml.L1(0.05, "edges")
    ),
    "Gaussian, 10 columns, 1,000 rows, L1": Case(
        TruncatedGaussianGraph(), lambda rng: truncated(rng, 10, 1000), 200, sml.L1(0.02, "edges")
    ),
    "Gaussian, 30 columns, 300 rows": Case(
        TruncatedGaussianGraph(), lambda rng: truncated(rng, 30, 300), 100
    ),
    "torus, 6 angles, 100 clusters of 10 rows": Case(
        TorusGraph(), lambda rng: torus(rng, 6, 100, length=10), 200
    ),
}


def trial(case, seed):
    """The share of false discoveries at each of the `LEVELS`, and the other measures."""
    edges, rows = case.simulate(np.random.default_rng(seed))
    chains, length, width = rows.shape
    clusters = np.repeat(np.arange(chains), length) if length > 1 else None
    start = time.process_time()
    fit = sml.fit(
        case.family,
        rows.reshape(-1, width),
        penalty=case.penalty,
        clusters=clusters,
        progress=False,
    )
    passed = case.family.edge_tests(fit).q_value.to_numpy() <= np.append(LEVELS, LEVEL)[:, None]
    seconds = time.process_time() - start
    false = (passed & ~ring(width)).sum(1) / np.maximum(passed.sum(1), 1)
    table, truth = fit.summary().filter(like="edges", axis=0), edges.ravel()
    covered, free = (table.lower <= truth) & (truth <= table.upper), table.standard_error > 0
    return false[:-1], {
        "false discovery rate": false[-1],
        "power": passed[-1, ring(width)].mean(),
        "coverage of zeros": covered[free & (truth == 0)].mean(),
        "coverage of the rest": covered[truth != 0].mean(),
        "seconds of CPU": seconds,
    }


def main():
    warnings.simplefilter("ignore", sml.FitWarning)  # Every data set counts, warned of or not.
    figure, summary = new_figure(5.6, 4.4), {}
    ax = figure.subplots()
    ax.plot(LEVELS, LEVELS, color="0.4", linestyle=":", label="the level")
    for name, case in CASES.items():
        curves, measures = zip(*(trial(case, seed) for seed in range(case.data_sets)), strict=True)
        ax.plot(LEVELS, np.mean(curves, axis=0), label=name)
        values = {key: np.array([one[key] for one in measures]) for key in measures[0]}
        summary[name] = {
            key: {"mean": one.mean(), "error": one.std(ddof=1) / np.sqrt(len(one))}
            for key, one in values.items()
        } | {"data sets": case.data_sets, "seconds, first": measures[0]["seconds of CPU"]}
    ax.set(xlabel="largest q-value kept", ylabel="false discovery rate", title="Edge tests")
    ax.legend(frameon=False, fontsize=9)
    save("edges", figure, summary)


if __name__ == "__main__":
    main()
