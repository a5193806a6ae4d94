"""From a fit to sound draws: warm up, sample, and begin again if the target has to improve."""

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from sm_latent._progress import counted
from sm_latent.bayes.chains import BLOCK, Chains, Draws
from sm_latent.bayes.checks import IMPROPER, report_other_mode, require_decay
from sm_latent.bayes.posterior import Posterior
from sm_latent.bayes.supply import TOLERANCE
from sm_latent.data import Table
from sm_latent.density.latents import require_memory
from sm_latent.errors import ModelError, require_count, warn
from sm_latent.estimating.sweep import DENSE_PARAMETERS
from sm_latent.frontends import BoundModel

_WARM_CHAINS = 4  # The fewest that warm up, since they pool what they learn.
_WINDOWS, _SETTLED = 16, 2.0  # The most changes of the metric, and the factor at which they end.
_ROUNDS = 5  # The most times that the target may improve.
_DIVERGENT, _HALVINGS = 1e-3, 2  # The share of divergences that halves the step, and how often.
_EFFECTIVE, _THINNEST = 0.25, 4  # Chains are thinned until this share of the draws is effective.
_R_HAT, _SCARCE = 1.01, 0.05  # They are reported past this R-hat and below this share.
# A large change of an entry that has an edge, and of any other over its own size. So many of those
# are beyond any sound posterior.
_REACH, _ASTRAY = (1, 1e3), (100, 1e7)


def sample_posterior(
    bound: BoundModel, table: Table, theta: np.ndarray, draws: int, chains: int, seed: int
) -> tuple[Posterior, Draws]:
    """The chains start at θ."""
    for name, value, least in (("draws", draws, 4), ("chains", chains, 1), ("seed", seed, 0)):
        require_count(name, value, least)
    if not bound.prior:
        raise ModelError("This fit has no priors, so it has no posterior. Pass `prior=` to `fit`.")
    if len(theta) > DENSE_PARAMETERS:
        raise ModelError(
            f"A posterior is limited to {DENSE_PARAMETERS:,} parameters, and this model has "
            f"{len(theta):,}. Random effects do not count if they are declared with `groups=`."
        )
    require_memory(16 * _THINNEST * chains * draws * len(theta), "The draws", "Ask for fewer.")
    require_memory(64 * table.total * len(table.layout.needed), "The rows", "Use `summary()`.")
    posterior = Posterior(bound, table.expanded(table.total), theta, seed)
    reach = np.where(bound.space.bounded, _REACH[0], _REACH[1] * np.maximum(np.abs(theta), 1))
    walk = Chains(posterior.target, theta, reach, max(chains, _WARM_CHAINS), posterior.rng)
    if not np.isfinite(walk.evaluate(theta)[0]):
        raise ModelError("The log posterior is not finite at the start. Fit again, with `init=`.")
    limits = theta + np.outer([-1, 1], reach * np.where(bound.space.bounded, *_ASTRAY))
    pilot = _warm_up(bound, walk, limits, first=True)
    while posterior.supply.terms and len(pilot) < posterior.checks:
        pilot = np.vstack([pilot, *walk.advance(1).theta])
    posterior.improve(pilot, pilot=True)
    for _ in range(_ROUNDS):
        walk.aim_at(posterior.target)
        require_decay(bound, walk, _warm_up(bound, walk, limits, first=False))
        walk.settle()
        found = _sample(posterior, walk, draws)
        if not posterior.improve(np.vstack(found.theta), pilot=False):
            _report(posterior, found)
            if posterior.holds_everywhere:
                report_other_mode(bound, walk, np.vstack(found.theta))
            return posterior, jax.tree.map(lambda a: a[:chains], found)
    raise ModelError(
        f"The normaliser's error stayed above {TOLERANCE} posterior deviations, as the chains kept "
        "reaching parameters that its particles or nodes do not cover. Give them narrower priors."
    )


def _warm_up(bound: BoundModel, walk: Chains, limits: np.ndarray, first: bool) -> np.ndarray:
    """Windows of growing length, until the metric has settled. Returns the last one's draws."""
    for number in counted(range(0 if first else 2, _WINDOWS), "warm-up", at_most=True):
        ages = range(min(2**number, 4))
        found = _joined([walk.advance(age, shallow=number < 2) for age in ages], BLOCK // 3)
        thetas, gradients = np.vstack(found.theta), np.vstack(found.gradient)
        for name in _names(bound)[((thetas < limits[0]) | (thetas > limits[1])).any(0)]:
            raise ModelError(IMPROPER.format(f"the chains carry {name} off without end"))
        if walk.whiten(thetas, gradients) < _SETTLED and number:
            break
    return thetas


def _sample(posterior: Posterior, walk: Chains, draws: int) -> Draws:
    """Too many divergences make it start again: with closer frames, or else with shorter steps."""
    blocks, halvings, thinning, divergences = list[Draws](), 0, 1, 0
    while True:
        allowed = _DIVERGENT * len(walk.theta) * draws * thinning
        for _ in counted(range(-(-draws * thinning // BLOCK) - len(blocks)), "block"):
            blocks.append(walk.advance())
            divergences += blocks[-1].statistics["diverging"].sum()
            if halvings < _HALVINGS and divergences > allowed:
                blocks, divergences = [], 0
                if posterior.follow_closely():
                    walk.aim_at(posterior.target)
                    walk.settle()
                else:
                    walk.step_size, halvings = walk.step_size / 2, halvings + 1
                break
        else:
            found = _joined(blocks, 0)
            size = _effective(found).min() / len(walk.theta)
            if thinning == _THINNEST or size >= _EFFECTIVE * draws:
                break
            thinning *= 2
    found = jax.tree.map(
        lambda a: a[:, : draws * thinning].reshape(len(a), draws, thinning, *a.shape[2:]), found
    )
    kept = jax.tree.map(lambda a: a[:, :, -1], found)
    kept.statistics["diverging"] = found.statistics["diverging"].any(2)
    return kept


def _report(posterior: Posterior, found: Draws) -> None:
    diverging, names = found.statistics["diverging"], _names(posterior.bound)
    if diverging.mean() > _DIVERGENT * _THINNEST:
        warn(
            f"{diverging.mean():.1%} of the draws follow a divergence, so the chains may miss a "
            "part of the posterior. For a random effect, use `groups=` or the non-centred form. "
            "Keep the priors' supports where the density has a finite normaliser."
        )
    r_hat, sizes = split_gelman_rubin(found.theta), _effective(found)
    # A short chain's R-hat is above 1 by chance.
    poor = ~(r_hat < _R_HAT + 10 / found.theta.shape[1]) | (sizes < _SCARCE * diverging.size)
    if poor.any():
        warn(
            f"The chains have not mixed in {names[poor][0]}: R-hat is up to {r_hat.max():.3f}, and "
            f"the effective size down to {sizes.min():.0f}. Do not rely on these draws. The "
            "posterior may be improper or have several modes, or the latents heavy tails. Ask for "
            "more `draws`, or give the parameters priors that identify them."
        )
    if any(one.sampled and one.several_modes for one, *_ in posterior.target.terms):
        warn(
            "Some rows' latents have several modes, and the chains stay in the highest. The draws "
            "hold only if the others are its mirror images. Write the modes as a discrete latent."
        )


def _effective(found: Draws) -> np.ndarray:
    """NumPyro's figure passes through infinity and turns negative as draws become antithetic."""
    return np.abs(effective_sample_size(found.theta))


def _joined(blocks: list[Draws], skipped: int) -> Draws:
    return jax.tree.map(lambda *each: np.concatenate(each, 1)[:, skipped:], *blocks)


def _names(bound: BoundModel) -> np.ndarray:
    return np.array(list(map(repr, bound.space.owners)))
