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

DATA_SETS, ROWS = 300, 600
MODEL = sml.Model.from_log_joint(lambda p, x, z: -((x - p["mean"]) ** 2) / 2, {"mean": 0.0})


def clustered(rng):
    """30 clusters of 20 rows, which correlate by 0.5."""
    labels = rng.permutation(ROWS) % 30
    return (rng.normal(size=30)[labels] + rng.normal(size=ROWS)) / 2**0.5, {"clusters": labels}


def series(rng):
    """Each row correlates with the next by 0.8."""
    return lfilter([0.6], [1, -0.8], rng.normal(size=2 * ROWS))[ROWS:], {"lags": "auto"}


def outcomes(simulate, data_sets, *, declared=True):
    """One line for each data set. `low` and `high` are equally far from the truth."""
    true, low, high = (sml.Density(MODEL, {"mean": mean}, like=[0.0]) for mean in (0, -0.5, 0.5))
    lines = []
    for seed in range(data_sets):
        rows, options = simulate(np.random.default_rng(seed))
        options = options if declared else {}
        table = sml.compare({"true": true, "low": low, "high": high}, rows, **options)
        pair = sml.compare({"low": low, "high": high}, rows, **options).iloc[1]
        line = {"rejected": sml.goodness_of_fit(true, rows, seed, **options).p_value <= 0.05}
        for name in ("log_likelihood", "objective", "total_variation"):
            line[f"{name} differs"] = abs(pair[f"{name}_diff"]) > 1.96 * pair[f"{name}_diff_se"]
        lines.append(line | dict(table.loc["true", ["total_variation", "total_variation_floor"]]))
    return pd.DataFrame(lines)


def main():
    start, summary = time.perf_counter(), {"data_sets": DATA_SETS, "rows": ROWS}
    for simulate in (clustered, series):
        summary[simulate.__name__] = {
            label: outcomes(simulate, DATA_SETS, declared=declared).mean().round(3).to_dict()
            for label, declared in (("declared", True), ("taken as independent", False))
        }
    save("dependent_checks", None, summary | {"seconds": round(time.perf_counter() - start)})


if __name__ == "__main__":
    main()
