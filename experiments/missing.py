"""A ten-column truncated Gaussian with entries missing completely at random.

Marginalising is compared with dropping incomplete rows and with filling in column means, by the
relative error of the precision matrix. With half of the entries gone, a row in a thousand is
complete, so dropping rows leaves too few to fit.
"""

import warnings

import numpy as np
import pandas as pd

import sm_latent as sml

from ._output import new_figure, save

COLUMNS, ROWS, DATA_SETS, SHARES = 10, 2000, 10, (0.2, 0.5)
RING = np.roll(np.eye(COLUMNS), 1, axis=0)
PRECISION = np.eye(COLUMNS) - 0.35 * (RING + RING.T)
MEAN = np.full(COLUMNS, 0.8)


def simulate(rng: np.random.Generator) -> np.ndarray:
    """Exact draws, by rejection."""
    draws = rng.multivariate_normal(MEAN, np.linalg.inv(PRECISION), 40 * ROWS)
    return draws[(draws > 0).all(axis=1)][:ROWS]


def error(x: np.ndarray) -> float:
    """NaN if the table is refused."""
    try:
        fit = sml.fit(
            sml.families.TruncatedGaussianGraph(), x, missing="marginalize", progress=False
        )
    except sml.DataError:
        return np.nan
    estimate = fit.params["edges"] + np.diag(fit.params["diagonal"])
    return np.linalg.norm(estimate - PRECISION) / np.linalg.norm(PRECISION)


def main() -> None:
    warnings.simplefilter("ignore", sml.FitWarning)
    rng, records = np.random.default_rng(0), []
    for _ in range(DATA_SETS):
        x = simulate(rng)
        floor = error(x)
        for share in SHARES:
            holed = np.where(rng.random(x.shape) < share, np.nan, x)
            errors = {
                "nothing missing": floor,
                "marginalise": error(holed),
                "fill in means": error(np.where(np.isnan(holed), np.nanmean(holed, 0), holed)),
                "drop rows": error(holed[~np.isnan(holed).any(axis=1)]),
            }
            records.append({"share": share, **errors})

    figure, numbers = new_figure(10, 3.8), {}
    groups = pd.DataFrame(records).set_index("share").groupby("share")
    for ax, (share, table) in zip(figure.subplots(1, 2), groups, strict=True):
        for place, name in enumerate(table):
            ax.plot(place + np.linspace(-0.15, 0.15, DATA_SETS), table[name], "o", markersize=4)
        labels = [name + f"\n({n} refused)" * bool(n) for name, n in table.isna().sum().items()]
        ax.set_xticks(range(table.shape[1]), labels)
        ax.set(title=f"{share:.0%} missing", ylabel="relative error of the precision", yscale="log")
        rivals = table[["fill in means", "drop rows"]].min(axis=1)
        numbers[f"{share:.0%}"] = {
            "median_error": table.median().to_dict(),
            "refused": table.isna().sum().to_dict(),
            "data_sets_won_by_marginalising": (table["marginalise"] < rivals).sum(),
        }
    save("missing", figure, numbers)


if __name__ == "__main__":
    main()
