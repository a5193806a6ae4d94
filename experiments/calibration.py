"""Simulation-based calibration (Talts et al. 2018) of `sample_params`.

Each trial draws parameters from the prior and a table from the model, by code that is not the
library's. If the posterior is right, each true value has a uniform rank among its draws. The same
test is put to the posterior of the pseudo-likelihood, which takes each item given the others.
"""

import argparse
import itertools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpy.random import Generator
from numpyro import factor, plate, sample
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS
from scipy import special, stats
from tqdm import trange

import sm_latent as sml

from ._output import new_figure, save

DRAWS, THINNING = 99, 4  # Ranks go from 0 to 99, among every fourth draw of four chains.
BINS = 10
Params = dict[str, np.ndarray]

ITEMS, ITEM_ROWS = 6, 40
PAIRS = np.triu_indices(ITEMS, 1)
STATES = np.array(list(itertools.product([0.0, 1.0], repeat=ITEMS)))
NETWORK_PRIOR = dist.Normal(0, 0.5)


def energy(params: Params, x: np.ndarray, z: object = None) -> jax.Array:
    spins = 2 * x - 1
    return spins @ params["fields"] + spins[..., PAIRS[0]] * spins[..., PAIRS[1]] @ params["ties"]


def network_table(rng: Generator) -> tuple[Params, np.ndarray]:
    truth = {"fields": rng.normal(0, 0.5, ITEMS), "ties": rng.normal(0, 0.5, len(PAIRS[0]))}
    return truth, rng.choice(STATES, ITEM_ROWS, p=special.softmax(energy(truth, STATES)))


def network(x: np.ndarray, seed: int) -> Params:
    start = {"fields": np.zeros(ITEMS), "ties": np.zeros(len(PAIRS[0]))}
    model = sml.Model.from_log_joint(energy, start, support=constraints.boolean)
    return _draws(
        sml.fit(model, x, prior=dict.fromkeys(start, NETWORK_PRIOR), progress=False), seed
    )


def _pseudo_model(x: np.ndarray) -> None:
    fields = sample("fields", NETWORK_PRIOR.expand([ITEMS]))
    ties = (
        jnp.zeros((ITEMS, ITEMS))
        .at[PAIRS]
        .set(sample("ties", NETWORK_PRIOR.expand([len(PAIRS[0])])))
    )
    sample("x", dist.Bernoulli(logits=2 * (fields + (2 * x - 1) @ (ties + ties.T))), obs=x)


@jax.jit
def pseudo(x: np.ndarray, seed: int) -> Params:
    run = MCMC(
        NUTS(_pseudo_model),
        num_warmup=500,
        num_samples=DRAWS * THINNING,
        thinning=THINNING,
        progress_bar=False,
    )
    run.run(jax.random.key(seed), x)
    return run.get_samples()


# A rectified cause behind two columns. The normaliser depends on its `tilt`.
LATENT_ROWS = 20
LATENT_PRIOR = {
    "tilt": dist.Normal(0.5, 1),
    "gain": dist.LogNormal(0.5, 0.3),
    "noise": dist.LogNormal(-0.5, 0.3),
}


def latent_table(rng: Generator) -> tuple[Params, np.ndarray]:
    tilt, gain, noise = rng.normal(0.5, 1), rng.lognormal(0.5, 0.3), rng.lognormal(-0.5, 0.3)
    z = stats.truncnorm(-tilt, np.inf, tilt).rvs((LATENT_ROWS, 1), rng)
    x = rng.normal(gain * z, noise, (LATENT_ROWS, 2))
    return {"tilt": np.array(tilt), "gain": np.array(gain), "noise": np.array(noise)}, x


def latent_model(x: jax.Array) -> None:
    tilt, gain, noise = (sample(name, law) for name, law in LATENT_PRIOR.items())
    with plate("rows", len(x)):
        z = sample("z", dist.ImproperUniform(constraints.positive, (), ()))
        factor("cause", tilt * z - z**2 / 2)
        sample("x", dist.Normal(gain * z[:, None], noise).to_event(1), obs=x)


def latent(x: np.ndarray, seed: int) -> Params:
    return _draws(
        sml.fit(sml.Model.from_numpyro(latent_model, plate="rows"), x, progress=False), seed
    )


def _draws(fit: sml.Fit, seed: int) -> Params:
    found = fit.sample_params(draws=DRAWS + 1, seed=seed).posterior
    return {name: np.concatenate(one.values[:, ::THINNING])[:DRAWS] for name, one in found.items()}


CASES: dict[str, tuple[Callable, Callable]] = {
    "Ising network": (network_table, network),
    "A rectified latent": (latent_table, latent),
    "Ising network, pseudo-likelihood": (network_table, pseudo),
}


def ranks(name: str, trials: int) -> np.ndarray:
    """With the axes (trial, entry of the parameters)."""
    (table, posterior), found = CASES[name], []
    for trial in trange(trials, desc=name):
        truth, x = table(np.random.default_rng(trial))
        with warnings.catch_warnings(action="ignore", category=sml.FitWarning):
            draws = posterior(x, trial)
        found.append(np.hstack([(np.asarray(draws[key]) < truth[key]).sum(0) for key in truth]))
    return np.array(found)


def p_value(found: np.ndarray) -> float:
    """Of uniform ranks, against a shift or a wrong spread: in all entries alike, or in any one.

    Trials are independent and a trial's entries are not, so each test is a t test over trials.
    """
    centred = (found + 0.5) / (DRAWS + 1) - 0.5
    moments = np.stack([centred, centred**2 - 1 / 12])
    pooled, each = (stats.ttest_1samp(one, 0, axis=1).pvalue for one in (moments.mean(2), moments))
    return float(min(1, 2 * pooled.min() * pooled.size, 2 * each.min() * each.size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials, figure, results = parser.parse_args().trials, new_figure(9, 3), {}
    for name, ax in zip(CASES, figure.subplots(1, len(CASES), sharey=True), strict=True):
        found = ranks(name, trials)
        shares = np.bincount(found.ravel() * BINS // (DRAWS + 1), minlength=BINS) / found.size
        results[name] = {"trials": trials, "p": p_value(found), "shares": shares.tolist()}
        print(name, results[name], flush=True)
        error = np.sqrt((1 - 1 / BINS) / BINS / found.size)
        ax.axhspan(1 / BINS - 2 * error, 1 / BINS + 2 * error, color="0.85", zorder=0)
        ax.stairs(shares, np.linspace(0, 100, BINS + 1), baseline=None, linewidth=2)
        ax.set(title=f"{name}\np = {results[name]['p']:.2g}", xlabel="rank of the true value")
    figure.axes[0].set(ylabel="share of ranks (grey: chance)", ylim=0)
    save("calibration", figure, results)


if __name__ == "__main__":
    main()
