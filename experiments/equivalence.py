"""Vincent's equivalence (5.1), and the bias and variance that smoothing trades (§5).

Left: the four objectives along a line through an autoencoder's parameters, each less its own mean.
The reconstruction error is computed here in NumPy. Right: a two-component mixture fitted with
`Denoising(σ)`, whose error in the score at fresh points is split into squared bias and variance.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import sm_latent as sml

from ._output import new_figure, save

NOISE, REPEATS, DATA_SETS = 0.4, 40, 30
SIGMAS, SIZES = (0.0, 0.1, 0.15, 0.22, 0.33, 0.5), (20, 2000)
MEANS, WIDTH = np.array([-1.0, 1.0]), 0.5


def mixture_rows(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.normal(rng.choice(MEANS, shape), WIDTH)


def curves(rng: np.random.Generator, steps: np.ndarray) -> dict[str, np.ndarray]:
    def log_joint(p, x, z):
        hidden = jax.nn.softplus(p["W"] @ x + p["b"]).sum()
        return (p["c"] @ x - x @ x / 2 + hidden) / NOISE**2

    x = np.tile(mixture_rows(rng, 100, 2), (REPEATS, 1))
    noisy = x + NOISE * rng.normal(size=x.shape)
    start = {"W": rng.normal(size=(3, 2)), "b": rng.normal(size=3), "c": np.zeros(2)}
    model = sml.Model.from_log_joint(log_joint, start)
    line = [start | {"W": step * start["W"]} for step in steps]
    found = {
        kind.__name__: [sml.value_and_grad(model, p, x, objective=kind(NOISE))[0] for p in line]
        for kind in (sml.ParzenExplicit, sml.ParzenImplicit, sml.Denoising)
    }
    errors = [expit(noisy @ p["W"].T + p["b"]) @ p["W"] + p["c"] - x for p in line]
    found["reconstruction / 2σ⁴"] = [(e**2).sum(1).mean() / (2 * NOISE**4) for e in errors]
    return {name: np.array(values) - np.mean(values) for name, values in found.items()}


def bias_and_variance(rng: np.random.Generator, rows: int) -> np.ndarray:
    """For each σ, the squared bias and the variance of the fitted score. σ = 0 is `Implicit`."""

    def log_joint(p, x, z):
        return jnp.logaddexp(*(-0.5 * ((x - p["means"]) / jnp.exp(p["log_widths"])) ** 2))

    start = {"means": np.array([-0.5, 0.5]), "log_widths": np.zeros(2)}
    model, points = sml.Model.from_log_joint(log_joint, start), mixture_rows(rng, 1000)
    truth = (np.tanh(points / WIDTH**2) - points) / WIDTH**2
    tables, found = mixture_rows(rng, DATA_SETS, rows), []
    for sigma in SIGMAS:
        objective = sml.Denoising(sigma) if sigma else sml.Implicit()
        fits = [
            sml.fit(model, x, objective=objective, max_steps=150, progress=False) for x in tables
        ]
        scores = np.array([fit.score(points) for fit in fits])
        variance = scores.var(0, ddof=1).mean()
        bias = ((scores.mean(0) - truth) ** 2).mean() - variance / DATA_SETS
        found.append([max(bias, 0), variance, sum(fit.converged for fit in fits)])
    return np.array(found)


def main() -> None:
    warnings.simplefilter("ignore", sml.FitWarning)  # Small tables can collapse; they are counted.
    rng, steps = np.random.default_rng(0), np.linspace(0.2, 1.2, 9)
    figure = new_figure(13, 4)
    left, *others = figure.subplots(1, 3)
    found = curves(rng, steps)
    for (name, values), style in zip(found.items(), ("-", "o", "x", "+"), strict=True):
        left.plot(steps, values, style, label=name, fillstyle="none", markersize=9)
    left.set(
        title="Four objectives, one curve", xlabel="multiple of W", ylabel="objective less its mean"
    )
    left.legend()
    gap = np.ptp(list(found.values()), axis=0).max() / np.ptp(found["Denoising"])
    numbers: dict = {"largest_gap_as_share_of_range": gap, "sigma": SIGMAS, "data_sets": DATA_SETS}

    for ax, rows in zip(others, SIZES, strict=True):
        bias, variance, converged = bias_and_variance(rng, rows).T
        ax.plot(SIGMAS, bias + variance, "k-o", label="mean squared error")
        ax.plot(SIGMAS, np.where(bias > 0, bias, np.nan), "--s", label="squared bias")
        ax.plot(SIGMAS, variance, ":^", label="variance")
        ax.set(
            title=f"{rows:,} rows",
            xlabel="σ (0 is Implicit)",
            ylabel="error of the score",
            yscale="log",
        )
        ax.legend()
        numbers[f"{rows} rows"] = {
            "squared_bias": bias,
            "variance": variance,
            "converged": converged,
        }
    save("equivalence", figure, numbers)


if __name__ == "__main__":
    main()
