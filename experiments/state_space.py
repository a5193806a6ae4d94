"""Time and peak memory of a default fit against the length of a state-space model.

A row is one series, with a latent for each column, and every latent depends on its neighbours. The
model is linear and Gaussian, so each fit is compared with the exact minimiser of its objective, in
units of the sandwich standard errors there. A fit that passes `LIMIT` is cut short.
"""

from typing import Any

import numpy as np

import sm_latent as sml
from tests import state_space as exact

from ._growth import Cost, against_slope_one, fit_apart
from ._output import save

LENGTHS, ROWS = (30, 100, 300, 1000, 3000), 100
LIMIT = 300  # Seconds.


def run(length: int) -> tuple[Cost, dict[str, Any]]:
    """What the fit took, and how near it came."""
    x = exact.simulate(exact.TRUTH, ROWS, length)
    params, cost = fit_apart(exact.model, x, LIMIT, objective=sml.Implicit())
    best = exact.minimiser(x)
    errors = exact.standard_errors(best, x)
    distance = max(abs(float(params[name]) - best[name]) / errors[name] for name in best)
    print(f"Length {length:,}: {cost}, {distance:.2g} standard errors away", flush=True)
    return cost, {
        "largest_distance_in_standard_errors": distance,
        "estimate": {name: float(params[name]) for name in best},
        "exact_minimiser": best,
        "standard_errors": errors,
    }


def main() -> None:
    costs, accuracies = zip(*map(run, LENGTHS), strict=True)
    fits = [
        {"length": length, **cost._asdict(), **accuracy}
        for length, cost, accuracy in zip(LENGTHS, costs, accuracies, strict=True)
    ]
    slope = np.polyfit(np.log(LENGTHS), np.log([cost.seconds for cost in costs]), 1)[0]
    numbers = {"rows": ROWS, "truth": exact.TRUTH, "slope_of_log_time": slope, "fits": fits}
    figure = against_slope_one(f"length of each of {ROWS} series", "length", LENGTHS, costs)
    save("state_space", figure, numbers)


if __name__ == "__main__":
    main()
