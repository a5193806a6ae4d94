"""The time of standard errors over that of the fit, for case a with 1,000 rows.

The first table compiles both, and the others are timed.
"""

import time

import numpy as np

import sm_latent as sml
from experiments._output import save
from experiments.demo import FAMILY
from tests import closed_forms as exact

ROWS, TABLES = 1000, 4


def seconds(seed: int) -> np.ndarray:
    x, start = exact.rectified_simulate(exact.CASES["a"], ROWS, seed), time.perf_counter()
    fit = sml.fit(FAMILY, x, progress=False)
    fitted = time.perf_counter()
    fit.summary()
    return np.diff([start, fitted, time.perf_counter()])


def main() -> None:
    fit, errors = np.median([seconds(seed) for seed in range(TABLES)][1:], axis=0)
    save("errors", None, {"fit_seconds": fit, "errors_seconds": errors, "ratio": errors / fit})


if __name__ == "__main__":
    main()
