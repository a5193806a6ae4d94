"""The price of a precise gradient: its variance times the time of a step, for each engine.

The variance is the Monte Carlo part alone, between calls on the same rows at the true parameters.
The time is that of one compiled `Stepper.step` on those rows.
"""

import time

import jax
import numpy as np
import optax

import sm_latent as sml
from tests import closed_forms as exact

from ._output import new_figure, save
from .scaling import truth

ROWS, REPEATS, STEPS = 256, 20, 60
ENGINES = {"HMC": sml.HMC(), "NUTS": sml.NUTS(), "HMC, frozen frame": sml.HMC(frame=False)}


def measure(columns: int, latents: int, engine: sml.Engine) -> dict[str, float]:
    params = truth(columns, latents)
    x = exact.rectified_simulate(params, ROWS, 0)
    model = sml.families.RectifiedGaussian(latents, mean=False, noise="shared")
    gradients = [
        sml.value_and_grad(model, params, x, posterior=engine, seed=seed)[1]
        for seed in range(REPEATS)
    ]
    variance = sum(
        np.var([one[name] for one in gradients], axis=0, ddof=1).sum() for name in params
    )

    stepper = sml.Stepper(model, x, posterior=engine, optimizer=optax.sgd(0.0), batch_size=ROWS)
    walk = jax.jit(lambda state: jax.lax.scan(lambda s, _: stepper.step(s), state, length=STEPS)[0])
    state = jax.block_until_ready(walk(stepper.init(init=params)))
    start = time.perf_counter()
    jax.block_until_ready(walk(state))
    milliseconds = 1000 * (time.perf_counter() - start) / STEPS
    return {"variance": variance, "milliseconds": milliseconds, "product": variance * milliseconds}


def main() -> None:
    figure, numbers = new_figure(10, 2.6), {}
    for ax, size in zip(figure.subplots(1, 2, sharey=True), ((2, 2), (20, 5)), strict=True):
        title = "{} columns, {} latents".format(*size)
        results = {name: measure(*size, engine) for name, engine in ENGINES.items()}
        ratios = {name: one["product"] / results["HMC"]["product"] for name, one in results.items()}
        ax.bar_label(ax.barh(list(ratios), list(ratios.values())), fmt="{:.1f}×", padding=3)
        ax.set(title=title, xlabel="variance × time, relative to HMC", xscale="log")
        ax.set_xlim(0.5, 4 * max(ratios.values()))
        numbers[title] = {name: one | {"relative": ratios[name]} for name, one in results.items()}
    save("engines", figure, numbers)


if __name__ == "__main__":
    main()
