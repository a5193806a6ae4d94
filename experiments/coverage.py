"""How often 95% intervals cover the truth, and Wald's test rejects it, over simulated data sets.

Run `python -m experiments.coverage`, or add a share of the data sets, such as 0.1, for a short run.
With `--only`, the other cases keep the results that were last saved.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpyro.distributions import constraints
from scipy import special, stats
from scipy.signal import lfilter

import sm_latent as sml
from experiments import _mixed_models as mixed
from experiments._output import FIGURES, new_figure, save
from models import compositions, directions, ising
from tests import closed_forms

ROWS = 1000
COVERAGE, SIZE = (0.92, 0.97), (0.03, 0.08)  # The targets.


class Case(NamedTuple):
    """`truth` is the minimiser of the population objective, as `quantities` gives it.

    `options` go to `fit`. The test is of all the quantities at once.
    """

    title: str
    model: sml.Model | Callable
    simulate: Callable[[np.random.Generator], Any]
    truth: dict[str, Any]
    data_sets: int = 400
    options: tuple[tuple[str, Any], ...] = ()
    quantities: Callable[[dict], dict] | None = None  # By default, the parameters.


def latent() -> Case:
    """x = w z + noise, with z half-normal, so that each row's posterior is skewed."""

    def log_joint(params: dict, x: Any, latents: dict) -> Any:
        z = latents["z"]
        return -0.5 * (z**2 + (((x - params["w"] * z) / params["sigma"]) ** 2).sum())

    model = sml.Model.from_log_joint(
        log_joint,
        {"w": np.array([0.5, 0.1]), "sigma": 1.0},
        latents={"z": sml.Latent((), constraints.positive)},
        constraints={"sigma": constraints.positive},
    )
    truth = {"W": [[1.0], [-0.6]], "sigma": 0.5}
    return Case(
        "Half-normal latent",
        model,
        lambda rng: closed_forms.rectified_simulate(truth, ROWS, rng),
        {"w": [1.0, -0.6], "sigma": 0.5},
        100,
    )


def observed() -> Case:
    def log_joint(params: dict, x: Any, _: dict) -> Any:
        (a, b), r = (x - params["mean"]) / params["scale"], params["r"]
        return -0.5 * (a**2 - 2 * r * a * b + b**2) / (1 - r**2)

    model = sml.Model.from_log_joint(
        log_joint,
        {"mean": np.zeros(2), "scale": np.ones(2), "r": 0.0},
        constraints={"scale": constraints.positive, "r": constraints.interval(-1, 1)},
    )
    return Case(
        "Correlated Gaussian",
        model,
        lambda rng: rng.multivariate_normal([1, -1], [[1, 1.2], [1.2, 4]], ROWS),
        {"mean": [1.0, -1.0], "scale": [1.0, 2.0], "r": 0.6},
        200,
    )


def bounded() -> Case:
    model = sml.Model.from_log_joint(
        lambda params, x, _: (params["shape"] - 1) * jnp.log(x) - params["rate"] * x,
        {"shape": 1.0, "rate": 1.0},
        support=constraints.positive,
    )
    return Case(
        "Gamma, bounded",
        model,
        lambda rng: rng.gamma(3.0, 1 / 2.0, ROWS),
        {"shape": 3.0, "rate": 2.0},
    )


def misspecified() -> Case:
    """Score matching fits a Gaussian by its moments, and a Gumbel's tail widens their errors."""
    model = sml.Model.from_log_joint(
        lambda params, x, _: -0.5 * ((x - params["mean"]) / params["scale"]) ** 2,
        {"mean": 0.0, "scale": 1.0},
        constraints={"scale": constraints.positive},
    )
    return Case(
        "Gaussian on Gumbel data",
        model,
        lambda rng: rng.gumbel(size=ROWS),
        {"mean": stats.gumbel_r.mean(), "scale": stats.gumbel_r.std()},
    )


def heavy_tails() -> Case:
    """Student's t with 6 degrees of freedom. Each row's precision has a gamma posterior."""

    def log_joint(params: dict, x: Any, latents: dict) -> Any:
        square = ((x - params["mean"]) / params["scale"]) ** 2
        return 2.5 * jnp.log(latents["precision"]) - latents["precision"] * (6 + square) / 2

    model = sml.Model.from_log_joint(
        log_joint,
        {"mean": 0.0, "scale": 1.0},
        latents={"precision": sml.Latent((), constraints.positive)},
        constraints={"scale": constraints.positive},
    )
    return Case(
        "Gamma latent",
        model,
        lambda rng: 1 + 2 * rng.standard_t(6, ROWS // 2),
        {"mean": 1.0, "scale": 2.0},
        120,
    )


def clustered() -> Case:
    """One Gaussian factor. Half of its variance is shared by the 12 rows of each of 40 clusters."""

    def log_joint(params: dict, x: Any, latents: dict) -> Any:
        rest = (x - params["mean"] - params["w"] * latents["z"]) / params["sigma"]
        return -0.5 * (latents["z"] ** 2 + rest @ rest)

    def simulate(rng: np.random.Generator) -> np.ndarray:
        z = (rng.normal(size=40)[labels] + rng.normal(size=len(labels))) / np.sqrt(2)
        return np.outer(z, [1.0, -0.6]) + 0.5 * rng.normal(size=(len(z), 2))

    model = sml.Model.from_log_joint(
        log_joint,
        {"mean": np.zeros(2), "w": np.array([0.5, 0.1]), "sigma": 1.0},
        latents={"z": sml.Latent(())},
        constraints={"sigma": constraints.positive},
    )
    labels, truth = np.arange(480) % 40, {"mean": [0.0, 0.0], "w": [1.0, -0.6], "sigma": 0.5}
    options = (("clusters", labels),)
    return Case("40 clusters, with a latent", model, simulate, truth, 150, options)


def series() -> Case:
    """A regression whose covariate and noise each have an autocorrelation of 0.7."""

    def simulate(rng: np.random.Generator) -> np.ndarray:
        c, noise = lfilter([np.sqrt(0.51)], [1, -0.7], rng.normal(size=(2, ROWS + 50)))[:, 50:]
        return np.column_stack([1 + 2 * c + noise, c])

    model = sml.Model.from_log_joint(
        lambda p, x, _, c: -0.5 * ((x - p["intercept"] - p["slope"] * c[0]) / p["scale"]) ** 2,
        {"intercept": 0.0, "slope": 0.0, "scale": 1.0},
        constraints={"scale": constraints.positive},
    )
    truth, options = (
        {"intercept": 1.0, "slope": 2.0, "scale": 1.0},
        (("given", [1]), ("lags", "auto")),
    )
    return Case("Autocorrelated series", model, simulate, truth, options=options)


def derived() -> Case:
    """Two factors of three columns. A rotation leaves W unidentified, but not these quantities."""

    def quantities(params: dict) -> dict:
        common = params["W"] @ params["W"].T
        return {"WWᵀ[0]": common[0], "share": common[1, 1] / (common[1, 1] + params["sigma"] ** 2)}

    def log_density(params: dict, x: Any, _: dict) -> Any:
        covariance = params["W"] @ params["W"].T + params["sigma"] ** 2 * np.eye(3)
        return -0.5 * x @ jnp.linalg.solve(covariance, x)

    model = sml.Model.from_log_joint(
        log_density, {"W": np.eye(3, 2), "sigma": 1.0}, constraints={"sigma": constraints.positive}
    )
    W = np.array([[1.0, 0.2], [0.5, 0.9], [-0.4, 0.7]])
    return Case(
        "Derived from rotating factors",
        model,
        lambda rng: rng.normal(size=(ROWS, 2)) @ W.T + 0.6 * rng.normal(size=(ROWS, 3)),
        quantities({"W": W, "sigma": 0.6}),
        200,
        quantities=quantities,
    )


def network() -> Case:
    return Case("Ising network", ising.model, partial(ising.simulate, ROWS), ising.TRUTH, 200)


def sphere() -> Case:
    """The sign of the latent is arbitrary, so that of `swing` is fixed here."""
    return Case(
        "Sphere, with a latent",
        directions.model,
        partial(directions.simulate, ROWS),
        directions.TRUTH,
        100,
        quantities=lambda p: p | {"swing": p["swing"] * jnp.sign(p["swing"][0])},
    )


def shares() -> Case:
    simulate = partial(compositions.simulate, ROWS)
    return Case("Shares with interactions", compositions.model, simulate, compositions.TRUTH, 200)


def uneven() -> Case:
    title = "Mixed logistic, uneven groups"
    return Case(title, mixed.logistic, mixed.outcomes, mixed.LOGISTIC, 200, mixed.OPTIONS)


def formula() -> Case:
    title = "Mixed, Normalized response"
    return Case(title, mixed.dispersed, mixed.scores, mixed.DISPERSED, 120, mixed.OPTIONS)


def weighted() -> Case:
    """The correlated Gaussian, where a row's chance to be sampled rises fivefold with x₀."""
    plain = observed()

    def simulate(rng: np.random.Generator) -> np.ndarray:
        x = np.vstack([plain.simulate(rng) for _ in range(3)])
        chances = 0.2 + 0.8 * special.expit(2 * (x[:, 0] - 1))
        return np.column_stack([x, 1 / chances])[rng.random(len(x)) < chances][:ROWS]

    options = (("weights", 2),)
    return plain._replace(title="Informative weights", simulate=simulate, options=options)


def calibrate(case: Case, share: float) -> dict[str, Any]:
    """A fit that gives no interval counts as a miss, and one with no test as a rejection."""

    def gaps(params: dict) -> dict:
        found = case.quantities(params) if case.quantities else params
        return {name: found[name] - np.array(value) for name, value in case.truth.items()}

    started, count = time.process_time(), max(round(share * case.data_sets), 2)
    tables, chances, converged, warned = [], [], 0, 0
    for seed in range(count):
        rows = case.simulate(np.random.default_rng(seed))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", sml.FitWarning)
            fit = sml.fit(case.model, rows, seed=seed, progress=False, **dict(case.options))
            tables.append(fit.derive(gaps).assign(data_set=seed))
            chances.append(fit.test(gaps).p_value)
        converged, warned = converged + fit.converged, warned + bool(caught)
    table = pd.concat(tables)
    table["covered"] = (table.lower <= 0) & (table.upper >= 0)
    groups, size = table.groupby("quantity", sort=False), np.mean(~(np.array(chances) > 0.05))
    return {
        "data_sets": count,
        "rows": len(rows),
        "coverage": table.covered.mean(),
        "coverage_error": table.groupby("data_set").covered.mean().sem(),
        "coverage_by_quantity": groups.covered.mean().to_dict(),
        "size": size,
        "size_error": np.sqrt(size * (1 - size) / count),
        "error_over_spread": (groups.standard_error.mean() / groups.estimate.std()).to_dict(),
        "monte_carlo_over_error": (table.monte_carlo_error / table.standard_error).mean(),
        "converged": converged,
        "warned": warned,
        "cpu_seconds": time.process_time() - started,
    }


def draw(cases: dict[str, Case], results: dict[str, dict[str, Any]]) -> Figure:
    figure = new_figure(10, 6.2)
    panels = figure.subplots(1, 2, sharey=True)
    titles = [f"{case.title} ({results[name]['data_sets']})" for name, case in cases.items()]
    measures = [
        ("coverage", COVERAGE, 0.95, "coverage of 95% intervals"),
        ("size", SIZE, 0.05, "size of Wald's test at 5%"),
    ]
    for axes, (key, target, nominal, label) in zip(panels, measures, strict=True):
        values, errors = np.array([[one[key], one[f"{key}_error"]] for one in results.values()]).T
        axes.axvspan(*target, color="0.92", label="target")
        axes.axvline(nominal, color="0.3", linewidth=1)
        axes.errorbar(values, titles, xerr=errors, fmt="o", label="± one standard error")
        axes.set_xlabel(label)
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    each = [
        (share, place + 0.25)
        for place, one in enumerate(results.values())
        for share in one["coverage_by_quantity"].values()
    ]
    panels[0].plot(*np.transpose(each), "|", color="C1", label="each quantity")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    panels[0].set_ylabel("model (data sets)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("share", nargs="?", type=float, default=1.0)
    exact = observed, bounded, misspecified, derived, series, network, shares
    makers = *exact, latent, heavy_tails, clustered, sphere, uneven, formula, weighted
    cases = {make.__name__: make() for make in makers}
    parser.add_argument("--only", nargs="+", choices=cases, default=[])
    arguments = parser.parse_args()
    results = json.loads((FIGURES / "coverage.json").read_text("utf-8")) if arguments.only else {}
    for name in arguments.only or cases:
        results[name] = found = calibrate(case := cases[name], arguments.share)
        print(
            f"{case.title}: coverage {found['coverage']:.1%}, size {found['size']:.1%}", flush=True
        )
    results = {name: results[name] for name in cases}  # In the order of the picture's labels.
    save("coverage", draw(cases, results), results)


if __name__ == "__main__":
    main()
