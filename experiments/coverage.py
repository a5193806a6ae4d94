"""How often the 95% intervals of `Fit.summary` cover the truth, over simulated data sets.

Run `python -m experiments.coverage`, or add a number of data sets for a shorter run.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpyro.distributions import constraints
from scipy import stats

import sm_latent as sml
from experiments._output import new_figure, save
from tests import closed_forms

DATA_SETS, ROWS = 200, 1000
TARGET = 0.91, 0.98


class Case(NamedTuple):
    """`truth` is the minimiser of the population objective, under the labels of `summary`."""

    title: str
    model: sml.Model
    simulate: Callable[[np.random.Generator], np.ndarray]
    truth: dict[str, float]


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
        "Latent, by MCMC\nrectified Gaussian",
        model,
        lambda rng: closed_forms.rectified_simulate(truth, ROWS, rng),
        {"w[0]": 1.0, "w[1]": -0.6, "sigma": 0.5},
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
        "Fully observed\ncorrelated Gaussian",
        model,
        lambda rng: rng.multivariate_normal([1, -1], [[1, 1.2], [1.2, 4]], ROWS),
        {"mean[0]": 1.0, "mean[1]": -1.0, "scale[0]": 1.0, "scale[1]": 2.0, "r": 0.6},
    )


def bounded() -> Case:
    model = sml.Model.from_log_joint(
        lambda params, x, _: (params["shape"] - 1) * jnp.log(x) - params["rate"] * x,
        {"shape": 1.0, "rate": 1.0},
        support=constraints.positive,
    )
    return Case(
        "Bounded\ngamma",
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
        "Misspecified\nGaussian on Gumbel data",
        model,
        lambda rng: rng.gumbel(size=ROWS),
        {"mean": stats.gumbel_r.mean(), "scale": stats.gumbel_r.std()},
    )


def calibrate(case: Case, data_sets: int) -> dict[str, Any]:
    """A fit that gives no interval counts as a miss."""
    started, tables, converged = time.perf_counter(), [], 0
    for seed in range(data_sets):
        rows = case.simulate(np.random.default_rng(seed))
        fit = sml.fit(case.model, rows, seed=seed, progress=False)
        tables.append(fit.summary().assign(truth=pd.Series(case.truth)))
        converged += fit.converged
    table = pd.concat(tables)
    table["covered"] = (table.lower <= table.truth) & (table.truth <= table.upper)
    table["z"] = (table.estimate - table.truth) / table.standard_error
    groups = table.groupby("parameter", sort=False)
    return {
        "coverage": table.covered.mean(),
        "coverage_by_parameter": groups.covered.mean().to_dict(),
        "error_over_spread": (groups.standard_error.mean() / groups.estimate.std()).to_dict(),
        "monte_carlo_over_error": (table.monte_carlo_error / table.standard_error).mean(),
        "converged": converged,
        "seconds": time.perf_counter() - started,
        "z": table.z.to_numpy(),
    }


def draw(cases: dict[str, Case], results: dict[str, dict[str, Any]], data_sets: int) -> Figure:
    figure = new_figure(11, 5.6)
    panels = figure.subplots(2, len(cases), sharey="row")
    for (name, case), (top, bottom) in zip(cases.items(), panels.T, strict=True):
        shares = results[name]["coverage_by_parameter"]
        values = np.array(list(shares.values()))
        top.axhspan(*TARGET, color="0.92")
        top.axhline(0.95, color="0.3", linewidth=1)
        top.errorbar(list(shares), values, np.sqrt(values * (1 - values) / data_sets), fmt="o")
        top.set(title=case.title, xlim=(-0.6, len(values) - 0.4), ylim=(min(0.86, *values), 1))
        top.tick_params(axis="x", labelsize=8)
        grid = np.linspace(-4, 4, 200)
        bottom.hist(results[name]["z"], np.linspace(-4, 4, 25), density=True, alpha=0.6)
        bottom.plot(grid, stats.norm.pdf(grid), color="0.2", label="N(0, 1)")
        bottom.set_xlabel("(estimate − truth) / standard error")
    panels[0, 0].set_ylabel("coverage ± one standard error")
    panels[1, 0].set_ylabel("density")
    panels[1, 0].legend(frameon=False)
    figure.suptitle(
        f"95% intervals over {data_sets} data sets of {ROWS:,} rows. The band is the target, "
        f"{TARGET[0]:.0%} to {TARGET[1]:.0%}"
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="?", type=int, default=DATA_SETS)
    data_sets = parser.parse_args().data_sets
    cases = {make.__name__: make() for make in (latent, observed, bounded, misspecified)}
    results = {name: calibrate(case, data_sets) for name, case in cases.items()}
    figure = draw(cases, results, data_sets)
    for result in results.values():
        del result["z"]
    save("coverage", figure, {"data_sets": data_sets, "rows": ROWS, **results})


if __name__ == "__main__":
    main()
