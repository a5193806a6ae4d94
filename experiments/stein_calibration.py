"""How often the kernel Stein test rejects a true model, and a model whose noise is too large.

Each data set has 1,000 rows of the rectified Gaussian. The test sees a NumPyro model, so its scores
come from chains over the latents. Run it as `python -m experiments.stein_calibration`.
"""

import time

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import sm_latent as sml
from experiments._output import new_figure, save

DATA_SETS, ROWS, LEVEL = 200, 1000, 0.05
W, SIGMA = np.array([[1.0, 0.2], [0.2, 1.0]]), 0.25
MODELS = {"true model": SIGMA, "σ half as large again": 1.5 * SIGMA}


def model(x):
    loadings = numpyro.param("W", jnp.eye(2))
    sigma = numpyro.param("sigma", 1.0, constraint=dist.constraints.positive)
    z = numpyro.sample("z", dist.HalfNormal(1.0).expand([2]).to_event(1))
    numpyro.sample("x", dist.Normal(loadings @ z, sigma).to_event(1), obs=x)


def simulate(seed):
    rng = np.random.default_rng(seed)
    return np.abs(rng.normal(size=(ROWS, 2))) @ W.T + SIGMA * rng.normal(size=(ROWS, 2))


def p_values(sigma):
    density = sml.Density(model, {"W": W, "sigma": sigma}, like=simulate(0))
    tests = (sml.goodness_of_fit(density, simulate(seed), seed) for seed in range(DATA_SETS))
    return np.array([test.p_value for test in tests])


def draw(results):
    figure = new_figure(5.6, 4.4)
    ax = figure.subplots()
    levels = np.linspace(0, 1, 401)
    low, high = (stats.binom.ppf(q, DATA_SETS, levels) / DATA_SETS for q in (0.025, 0.975))
    ax.fill_between(levels, low, high, color="0.88", label="an exact test (95% band)")
    for name, values in results.items():
        label = f"{name}: {np.mean(values <= LEVEL):.1%} rejected at {LEVEL:.0%}"
        ax.ecdf(np.append(values, 1), weights=np.append(np.ones(DATA_SETS), 0), label=label)
    ax.axvline(LEVEL, color="0.4", linestyle=":", linewidth=1)
    ax.set(xlabel="level of the test", ylabel="share of data sets rejected", xlim=(-0.01, 1))
    ax.set(title=f"Kernel Stein test: {DATA_SETS} data sets of {ROWS:,} rows", ylim=(0, 1.02))
    ax.legend(loc="lower right", frameon=False, fontsize=9)
    return figure


def main():
    start = time.perf_counter()
    results = {name: p_values(sigma) for name, sigma in MODELS.items()}
    summary = {
        "data_sets": DATA_SETS,
        "rows": ROWS,
        "level": LEVEL,
        "rejected": {name: float(np.mean(values <= LEVEL)) for name, values in results.items()},
        "uniformity_p_value": round(stats.kstest(results["true model"], "uniform").pvalue, 3),
        "seconds": round(time.perf_counter() - start),
    }
    save("stein_calibration", draw(results), summary)


if __name__ == "__main__":
    main()
