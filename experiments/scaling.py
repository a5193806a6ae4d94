"""Time and peak memory of a fit against rows, columns, latents and parameters.

A usual problem is taken to have up to 100,000 rows, 20 columns, 5 latents or 2,000 parameters, and
each of these grows in turn to ten times that. For more latents, see `experiments.state_space`.

The rows are drawn from a rectified Gaussian. The first three sweeps fit that family at default
settings. The last fits a network's energy of growing width, with weight decay and no latents.

Each size runs in a process of its own, on a memory-mapped file. The time is that of a whole cold
fit, less the compiler's share, which is reported beside it. A fit that passes its limit is cut
short.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
from matplotlib.figure import Figure
from numpyro.distributions import constraints

import sm_latent as sml
from tests import closed_forms as exact

from ._growth import Cost, Params, add_legend, draw, fit_apart
from ._output import new_figure, save
from .benchmark.measures import score_error

ROWS, COLUMNS, LATENTS = 5000, 20, 5
LIMIT, LIMIT_FOR_ROWS = 240, 300  # Seconds.
NETWORK_ROWS, DECAY = 2000, 0.1


class Point(NamedTuple):
    """One fit: the sizes of its problem, what it took, and its errors."""

    sizes: dict[str, int]
    cost: Cost
    errors: dict[str, float]


def truth(columns: int, latents: int) -> Params:
    if columns == latents == 2:
        return exact.CASES["a"]
    W = np.random.default_rng(0).normal(size=(columns, latents)) / np.sqrt(latents)
    return {"W": W, "Sigma": np.eye(latents), "sigma": 0.3}


def fit_rectified(rows: int, columns: int, latents: int, limit: float = LIMIT) -> Point:
    source = truth(columns, latents)
    family = sml.families.RectifiedGaussian(latents, mean=False, noise="shared")
    params, cost = fit_apart(family, exact.rectified_simulate(source, rows, 0), limit)
    errors = {"score_error": score_error(source)(params)}
    if columns == 2:
        errors["total_variation_to_truth"] = exact.rectified_total_variation(params, source)
    return Point({"rows": rows, "columns": columns, "latents": latents}, cost, errors)


def network(width: int, x: jax.Array) -> None:
    """A round Gaussian, less the mean of `width` softplus units."""
    W = numpyro.param("W", np.random.default_rng(0).normal(size=(len(x), width)) / len(x) ** 0.5)
    bias = numpyro.param("bias", np.zeros(width))
    mean = numpyro.param("mean", np.zeros(len(x)))
    scale = numpyro.param("scale", 1.0, constraint=constraints.positive)
    numpyro.factor("round", -(((x - mean) / scale) ** 2).sum() / 2)
    numpyro.factor("units", -jax.nn.softplus(x @ W + bias).mean())


def weight_decay(params: Params) -> jax.Array:
    """Without it, units could sharpen on single rows and lower the objective without end."""
    return DECAY * ((params["W"] ** 2).sum(axis=0) + params["bias"] ** 2).mean()


def fit_network(width: int, rows: int = NETWORK_ROWS) -> Point:
    x = exact.rectified_simulate(truth(COLUMNS, LATENTS), rows, 0)
    params, cost = fit_apart(partial(network, width), x, LIMIT, penalty=weight_decay)
    count = sum(np.size(value) for value in params.values())
    return Point({"rows": rows, "columns": COLUMNS, "latents": 0, "parameters": count}, cost, {})


SWEEPS: dict[str, list[Callable[[], Point]]] = {
    "rows": [partial(fit_rectified, 10**power, 2, 2, LIMIT_FOR_ROWS) for power in (3, 4, 5, 6)],
    "columns": [partial(fit_rectified, ROWS, columns, LATENTS) for columns in (20, 60, 200)],
    "latents": [partial(fit_rectified, ROWS, 64, latents) for latents in (5, 16, 50)],
    "parameters": [partial(fit_network, width) for width in (4, 20, 95, 952)],
}


def run(fit: Callable[[], Point]) -> Point:
    point = fit()
    sizes = ", ".join(f"{size:,} {name}" for name, size in point.sizes.items())
    print(f"{sizes}: {point.cost}", flush=True)
    return point


def picture(results: dict[str, list[Point]]) -> Figure:
    figure = new_figure(13, 5.8)
    panels = figure.subplots(2, len(results), sharex="col", sharey="row").T
    for (times, memory), (name, points) in zip(panels, results.items(), strict=True):
        draw(times, memory, name, [p.sizes[name] for p in points], [p.cost for p in points])
        fixed = (f"{size:,} {other}" for other, size in points[0].sizes.items() if other != name)
        times.set_title(", ".join(fixed), fontsize="medium")
        for ax in (times, memory):
            ax.label_outer()
    add_legend(figure)
    return figure


def main() -> None:
    results = {name: [run(fit) for fit in fits] for name, fits in SWEEPS.items()}
    *_, small, large = (p.cost.seconds + p.cost.compiling_seconds for p in results["rows"])
    numbers: dict[str, Any] = {"whole_time_of_1e6_over_1e5_rows": large / small}
    for name, points in results.items():
        numbers[name] = [p.sizes | p.cost._asdict() | p.errors for p in points]
    save("scaling", picture(results), numbers)


if __name__ == "__main__":
    main()
