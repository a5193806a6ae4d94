"""Sequential Monte Carlo from a reference to the whole joint.

A pilot run chooses the temperatures and tunes the moves. Later runs repeat its choices, so they
are independent, and each gives an unbiased estimate of the normaliser.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from sm_latent.sampling.chart import Chart
from sm_latent.sampling.exploration import POPULATION, Escape
from sm_latent.sampling.geometry import fit_metric, robust_weights, unwrap
from sm_latent.sampling.hamiltonian import Particles, Path, metropolis
from sm_latent.sampling.reference import Reference

_KEPT_SHARE = 0.7  # Of the effective sample size, at each change of temperature.
_ACCEPTANCE = 0.75
_MAX_STAGES = 200
_MAX_STEPS, _MAX_FINAL_STEPS = 12, 32
_MAX_MOVES, _MAX_FINAL_MOVES = 6, 24


class Stage(NamedTuple):
    """A temperature, and the moves made there. With `jumps`, each follows a fresh proposal."""

    beta: float
    root: np.ndarray
    step_size: float
    steps: int
    moves: int
    jumps: bool


class Tempering:
    """The schedule that a pilot run found. `pilot` holds that run's last particles."""

    def __init__(self, rng: np.random.Generator, chart: Chart, reference: Reference) -> None:
        self.reference, self.path = reference, Path(chart, reference)
        self.periodic = chart.where("periodic")
        self.stages: list[Stage] = []
        particles, beta, step_size = self._start(rng), 0.0, len(self.periodic) ** -0.25
        while beta < 1:
            if len(self.stages) == _MAX_STAGES:
                raise Escape(f"tempering does not reach it in {_MAX_STAGES} stages")
            following = _next_temperature(particles, beta)
            particles = _resample(rng, particles, following - beta)[0]
            stage, particles = self._tune(rng, particles, following, step_size)
            self.stages.append(stage)
            beta, step_size = following, stage.step_size
        self.pilot = particles

    def run(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Equally weighted positions from the joint, and an estimate of its log normaliser."""
        particles, beta, log_normaliser = self._start(rng), 0.0, 0.0
        for stage in self.stages:
            particles, log_ratio = _resample(rng, particles, stage.beta - beta)
            beta, log_normaliser = stage.beta, log_normaliser + log_ratio
            for _ in range(stage.moves):
                particles = self._move(rng, particles, stage)[0]
        return rng.permutation(particles.position), log_normaliser

    def _start(self, rng: np.random.Generator) -> Particles:
        return self.path.place(self.reference.draw(rng, POPULATION))

    def _move(
        self, rng: np.random.Generator, particles: Particles, stage: Stage
    ) -> tuple[Particles, float, float]:
        """One move, and the acceptance of its Hamiltonian path and of its jump."""
        jumped = np.zeros(1)
        if stage.jumps:
            new = self._start(rng)
            gain = stage.beta * (log_ratios(new) - log_ratios(particles))
            particles, jumped = metropolis(rng, particles, new, gain)
        # Occasional short steps get into narrow places, and long ones cross wide ones.
        jitter = rng.uniform(0.6, 1.2, POPULATION) * rng.choice(
            [0.2, 1, 3], POPULATION, p=[0.1, 0.85, 0.05]
        )
        sizes = stage.step_size * jitter
        particles, chance = self.path.move(
            rng, particles, stage.beta, stage.root, sizes, stage.steps
        )
        return particles.wrapped(self.periodic), chance.mean(), jumped.mean()

    def _tune(
        self, rng: np.random.Generator, particles: Particles, beta: float, step_size: float
    ) -> tuple[Stage, Particles]:
        """Find a step size, then count the moves after which the particles forget their places."""
        position, slope = unwrap(particles.position, self.periodic), particles.slope(beta)
        root, variances = fit_metric(position, slope, robust_weights(position, slope))
        length = np.pi / 2 * np.sqrt(np.quantile(variances, 0.75))

        def stage_for(step_size: float, jumps: bool) -> Stage:
            steps = int(
                np.clip(
                    np.ceil(length / step_size), 1, _MAX_STEPS if beta < 1 else _MAX_FINAL_STEPS
                )
            )
            return Stage(beta, root, min(step_size, length / steps), steps, 0, jumps)

        for _ in range(12):
            stage = stage_for(step_size, True)
            particles, acceptance, jumped = self._move(rng, particles, stage)
            if acceptance > _ACCEPTANCE - 0.1 and (
                acceptance < _ACCEPTANCE + 0.1 or stage.steps <= 2
            ):
                break
            step_size *= np.exp(2 * (acceptance - _ACCEPTANCE))

        stage = stage_for(stage.step_size, jumped > 0.02)
        goal, most = (0.3, _MAX_MOVES) if beta < 1 else (0.05, _MAX_FINAL_MOVES)
        start, memories = self._ranks(particles), [1.0, 1.0]
        while len(memories) - 2 < most and memories[-1] > goal:
            particles = self._move(rng, particles, stage)[0]
            correlations = (start * self._ranks(particles)).mean(0)
            memories.append(max(correlations[:-1].mean(), correlations.max() - 0.1))
            if len(memories) > 3 and memories[-3] - memories[-1] < 0.02:
                break  # What is left is which mode a particle is in.
        return stage._replace(moves=len(memories) - 2), particles

    def _ranks(self, particles: Particles) -> np.ndarray:
        return standard_ranks(np.column_stack([particles.position, particles.target]))


def standard_ranks(values: np.ndarray) -> np.ndarray:
    """Each column's ranks, with mean 0 and variance 1. Ties are broken at random."""
    shuffle = np.random.default_rng(len(values)).permutation(len(values))
    ranks = np.empty(values.shape)
    levels = (np.arange(len(values)) + 0.5) / len(values) - 0.5
    np.put_along_axis(ranks, shuffle[values[shuffle].argsort(0)], levels[:, None] * 12**0.5, 0)
    return ranks


def effective_share(log_weights: np.ndarray) -> np.ndarray:
    """The effective sample size along the last axis, as a share of the actual one."""
    weights = np.exp(log_weights - log_weights.max(-1, keepdims=True))
    return weights.mean(-1) ** 2 / (weights**2).mean(-1)


def log_ratios(particles: Particles) -> np.ndarray:
    """log(target / base), or -∞ where either is undefined."""
    defined = np.isfinite(particles.target) & np.isfinite(particles.base)
    return np.where(
        defined, particles.target.astype(float) - np.where(defined, particles.base, 0), -np.inf
    )


def _next_temperature(particles: Particles, beta: float) -> float:
    ratios = log_ratios(particles)
    ratios = ratios[np.isfinite(ratios)]
    changes = (1 - beta) * 0.8 ** np.arange(200)
    for change in changes if len(ratios) else ():
        if effective_share(change * ratios) >= _KEPT_SHARE:
            return 1.0 if change == changes[0] else beta + change
    raise Escape("its weights degenerate at every temperature")


def _resample(
    rng: np.random.Generator, particles: Particles, change: float
) -> tuple[Particles, float]:
    """Systematic resampling for a rise in β, and the log of the ratio of the two normalisers."""
    log_weights = change * log_ratios(particles)
    total = logsumexp(log_weights)
    if not np.isfinite(total):
        raise Escape("its log joint is not finite at any particle")
    bounds = np.cumsum(np.exp(log_weights - total))
    points = (np.arange(POPULATION) + rng.random()) / POPULATION * bounds[-1]
    return particles.take(np.searchsorted(bounds, points)), total - np.log(POPULATION)
