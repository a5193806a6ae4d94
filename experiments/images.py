"""The poster's model on raw patches of photographs and on digits, beside two Gaussian models.

Each is a default fit of `RectifiedGaussian`, with 16 and with 64 latents. Patches have one level of
noise, as in the poster and in probabilistic PCA. Digits have one for each pixel, as in factor
analysis. With 64 latents the rivals have 63 factors, which makes them a full Gaussian.
`experiments._images` credits the data.
"""

import time
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.decomposition import PCA, FactorAnalysis

import sm_latent as sml

from . import _images
from ._output import new_figure, save

TABLES = {"Patches": (_images.patches, "shared"), "Digits": (_images.digits, "column")}
LATENTS, SHOWN, DRAWS = (16, 64), 16, 4000
RIVALS = {
    "probabilistic PCA": partial(PCA, svd_solver="full"),
    "factor analysis": partial(FactorAnalysis, svd_method="lapack"),
}


class Result(NamedTuple):
    """Pictures to show, minus the mean log-likelihood at each of its steps, and the figures."""

    causes: np.ndarray
    draws: np.ndarray
    losses: np.ndarray
    numbers: dict[str, Any]


def run(name: str, latents: int) -> Result:
    read, noise = TABLES[name]
    (train, test), began = read(), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sml.FitWarning)
        fit = sml.fit(sml.families.RectifiedGaussian(latents, noise=noise), train, progress=False)
    seconds, draws, spread = time.perf_counter() - began, fit.sample(DRAWS), train.std(0)
    ours, distance = fit.log_prob(test), fit.total_variation(test)
    numbers = {
        "seconds": seconds,
        "claim": str(fit).splitlines()[0],
        "warnings": [str(one.message).partition(":")[0] for one in caught],
        "worst_error_of_a_mean": np.abs((draws.mean(0) - train.mean(0)) / spread).max(),
        "ratios_of_spreads": np.quantile(draws.std(0) / spread, [0, 1]),
        "log_likelihood": ours.mean(),
        "total_variation": sml.total_variation(draws, test),
        "total_variation_floor": distance.l1_floor,
    }
    for label, kind in RIVALS.items():
        rival = kind(min(latents, train.shape[1] - 1)).fit(train)
        lead, rng = ours - rival.score_samples(test), np.random.default_rng(0)
        theirs = rng.multivariate_normal(rival.mean_, rival.get_covariance(), DRAWS)
        numbers[label] = {
            "our_lead": lead.mean(),
            "standard_error": lead.std(ddof=1) / np.sqrt(len(lead)),
            "total_variation": sml.total_variation(theirs, test),
        }
    print(name, latents, numbers, flush=True)
    # Latents that nearly cancel can have huge loadings, so each is shown at its own contrast.
    causes = fit.params["W"].T[:SHOWN]
    losses = fit.history.objective[fit.history.stage == "likelihood"].to_numpy()
    return Result(causes / np.abs(causes).max(1, keepdims=True), draws[:SHOWN], losses, numbers)


def show(ax: Axes, title: str, rows: np.ndarray, colours: str, limits: tuple) -> None:
    tiles = np.pad(rows.reshape(-1, 8, 8), ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)
    ax.imshow(np.hstack(tiles), cmap=colours, vmin=limits[0], vmax=limits[1])
    ax.set_title(title, loc="left", fontsize=10)
    ax.set_axis_off()


def draw(results: dict[str, dict[int, Result]]) -> Figure:
    figure = new_figure(13, 7.6)
    for half, (name, fits) in zip(figure.subfigures(1, 2), results.items(), strict=True):
        top, bottom = half.subfigures(2, 1, height_ratios=(4, 3))
        test, strips = TABLES[name][0]()[1], iter(top.subplots(1 + 2 * len(fits)))
        limits = tuple(np.quantile(test, [0.01, 0.99]))
        show(next(strips), f"{name}: held-out rows", test[:SHOWN], "gray", limits)
        for latents, one in fits.items():
            show(next(strips), f"Draws, {latents} latents", one.draws, "gray", limits)
        for latents, one in fits.items():
            show(next(strips), f"{SHOWN} causes of {latents}", one.causes, "RdBu_r", (-1, 1))
        leads, losses = bottom.subplots(1, 2)
        for place, label in enumerate(RIVALS):
            means, errors = (
                np.array([one.numbers[label][key] for one in fits.values()])
                for key in ("our_lead", "standard_error")
            )
            places = np.arange(len(fits)) + 0.36 * (place - 0.5)
            colour = ("0.35", "0.7")[place]
            leads.bar(places, means, 0.34, yerr=2 * errors, color=colour, label=f"over {label}")
        leads.axhline(0, color="black", linewidth=0.8)
        leads.set_xticks(range(len(fits)), [f"{latents} latents" for latents in fits])
        leads.set_ylabel("Held-out lead, nats a row (± 2 errors)")
        leads.legend(frameon=False, fontsize=9, loc="lower center", bbox_to_anchor=(0.5, 1))
        for latents, one in fits.items():
            losses.plot(one.losses, label=f"{latents} latents")
        losses.set(xlabel="Step", ylabel="Training loss, nats a row")
        losses.legend(frameon=False, fontsize=9)
    return figure


def report(results: dict[str, dict[int, Result]]) -> None:
    numbers = {name: {k: one.numbers for k, one in fits.items()} for name, fits in results.items()}
    save("images", draw(results), numbers)


if __name__ == "__main__":
    report({name: {latents: run(name, latents) for latents in LATENTS} for name in TABLES})
