"""Whether tests of fit and comparisons hold their level on rows that depend on each other.

Each row is a standard normal. It is checked as independent, and then with `clusters=` or `lags=`.
Run it as `python -m experiments.dependent_checks`.
"""

import time

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import sm_latent as sml
from experiments._output import save

DATA_SETS, ROWS, SHIFT = 200, 600, 0.5
MODEL = sml.Model.from_log_joint(lambda p, x, z: -((x - p["mean"]) ** 2) / 2, {"mean": 0.0})


def clustered(rng):
    """30 clusters of 20 rows, which correlate by 0.5."""
    labels = rng.permutation(ROWS) % 30
    return (rng.normal(size=30)[labels] + rng.normal(size=ROWS)) / 2**0.5, {"clusters": labels}


def series(rng):
    """Each row correlates with the next by 0.8."""
    return lfilter([0.6], [1, -0.8], rng.normal(size=2 * ROWS))[ROWS:], {"lags": "auto"}


def measure(simulate, *, declared):
    """How the checks of the true model, and its comparison with a shifted one, come out."""
    fits = {mean: sml.Density(MODEL, {"mean": mean}, like=[0.0]) for mean in (0.0, SHIFT)}
    lines = []
    for seed in range(DATA_SETS):
        rows, options = simulate(np.random.default_rng(seed))
        options = options if declared else {}
        table = sml.compare(fits, rows, **options)
        gap = table.log_likelihood[0.0] - table.log_likelihood[SHIFT] - SHIFT**2 / 2
        lines.append({
            "rejected": sml.goodness_of_fit(fits[0.0], rows, seed, **options).p_value <= 0.05,
            "covered": abs(gap) < 1.96 * table.log_likelihood_diff_se.max(),
            "distance": table.total_variation[0.0],
            "floor": table.total_variation_floor[0.0],
        })  # fmt: skip
    return pd.DataFrame(lines).mean().round(3).to_dict()


def main():
    start, summary = time.perf_counter(), {"data_sets": DATA_SETS, "rows": ROWS}
    for simulate in (clustered, series):
        summary[simulate.__name__] = {
            "declared": measure(simulate, declared=True),
            "taken_as_independent": measure(simulate, declared=False),
        }
    save("dependent_checks", None, summary | {"seconds": round(time.perf_counter() - start)})


if __name__ == "__main__":
    main()
