"""Both figures of the poster on score matching for doubly intractable models, on three cases.

The model is the rectified Gaussian with two columns and two latents. The poster gives no values
for its cases, so these are the project's own, from `tests.closed_forms`. An argument names
another folder for the results.
"""

import sys
import time
from pathlib import Path

import sm_latent as sml
from sm_latent import plots
from tests import closed_forms as exact

from ._output import FIGURES, new_figure, save

ROWS, REPEATS = 2000, 10
FAMILY = sml.families.RectifiedGaussian(2, mean=False, noise="shared")


def main(folder: Path) -> None:
    figure = new_figure(15, 3.9)
    *panels, bars = figure.subplots(1, len(exact.CASES) + 1)
    distances, numbers = {}, {}
    for seed, (ax, (name, truth)) in enumerate(zip(panels, exact.CASES.items(), strict=True)):
        data = exact.rectified_simulate(truth, ROWS, seed)
        began = time.perf_counter()
        fit = sml.fit(FAMILY, data, progress=False)
        seconds = time.perf_counter() - began

        true = sml.Density(FAMILY, truth, like=data)
        plots.contours(fit, true, ax=ax).set(title=f"Case {name}", xlabel="x₁", ylabel="x₂")
        fresh = exact.rectified_simulate(truth, 2 * ROWS * REPEATS, 100 + seed)
        distances[name] = plots.repeated_distances(
            fit, fresh, rows=ROWS, repeats=REPEATS, kind="sup"
        )
        minimiser = exact.rectified_minimiser(truth, data)
        numbers[name] = {
            "seconds": seconds,
            "converged": fit.converged,
            "total_variation_to_truth": exact.rectified_total_variation(fit.params, truth),
            "total_variation_to_minimiser": exact.rectified_total_variation(fit.params, minimiser),
            "sup_distance_from_a_true_sample": distances[name].agg(["mean", "std"]).to_dict(),
        }
    plots.total_variation(distances, ax=bars)
    bars.set(title=f"Samples of {ROWS:,} rows", xlabel="case", ylabel="total variation (sup)")
    save("demo", figure, {"rows": ROWS, "repeats": REPEATS, "cases": numbers}, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FIGURES)
