"""An RBM with four hidden units on the checkerboard of Bao et al. (2020), at default settings.

The data are uniform on [0, ½]² and [½, 1]², so no model can pass log 2 = 0.693 a row.
"""

import time
import warnings

import numpy as np

import sm_latent as sml
from tests import closed_forms as exact

from ._output import new_figure, save

ROWS, SEEDS, HIDDEN = 50_000, 5, 4
AXIS = np.linspace(-0.2, 1.2, 200)


def main() -> None:
    # The benchmark fits a model on the whole plane to bounded data, on purpose.
    warnings.filterwarnings("ignore", "The data pile up at an edge", sml.FitWarning)
    test = exact.checkerboard_simulate(ROWS, seed=SEEDS)
    grid = np.stack(np.meshgrid(AXIS, AXIS), axis=-1).reshape(-1, 2)
    figure, runs = new_figure(15, 3.2), []
    panels = figure.subplots(1, SEEDS, sharey=True)
    for seed, ax in enumerate(panels):
        data = exact.checkerboard_simulate(ROWS, seed)
        began = time.perf_counter()
        fit = sml.fit(sml.families.GaussianBernoulliRBM(HIDDEN), data, seed=seed, progress=False)
        seconds = time.perf_counter() - began
        likelihood = exact.rbm_log_likelihood(fit.params, test).mean()
        runs.append(
            {"test_log_likelihood": likelihood, "seconds": seconds, "converged": fit.converged}
        )

        density = np.exp(exact.rbm_log_likelihood(fit.params, grid)).reshape(len(AXIS), -1)
        image = ax.pcolormesh(AXIS, AXIS, density, vmin=0, vmax=3, cmap="Blues")
        ax.plot([0, 0.5, 0.5, 1, 1, 0, 0], [0, 0, 1, 1, 0.5, 0.5, 0], color="black", linewidth=0.8)
        ax.set(title=f"Seed {seed}: {likelihood:.3f} a row", aspect="equal")
    figure.colorbar(image, ax=panels, label="density (2 in truth)", shrink=0.8, pad=0.01)
    save("checkerboard", figure, {"rows": ROWS, "hidden": HIDDEN, "seeds": runs})


if __name__ == "__main__":
    main()
