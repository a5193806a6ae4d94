"""Sequential Monte Carlo from a reference to the whole joint.

A pilot run chooses the temperatures and tunes the moves. Later runs repeat its choices, so they
are independent, and each gives an unbiased estimate of the normaliser.
"""

from typing import NamedTuple

import numpy as np

from sm_latent._progress import counted
from sm_latent.sampling.annealing import anneal, effective_share, log_ratios
from sm_latent.sampling.chart import Chart
from sm_latent.sampling.exploration import POPULATION, Escape
from sm_latent.sampling.hamiltonian import Particles, Path, metropolis
from sm_latent.sampling.population import fit_metric, robust_weights, unwrap
from sm_latent.sampling.reference import Reference

_KEPT_SHARE = 0.7  # Of the effective sample size, at each change of temperature.
_ACCEPTANCE, _SLACK = 0.75, 0.1  # A step size is tuned until its acceptance is this near.
_MAX_STAGES, _MAX_TRIALS = 200, 12
# Occasional short steps get into narrow places, and long ones cross wide ones.
_STEP_FACTORS, _STEP_CHANCES = (0.2, 1, 3), (0.1, 0.85, 0.05)
_NEGLIGIBLE = 0.02  # A chance of jumping, or a fall in autocorrelation, that is not worth a move.


class _Effort(NamedTuple):
    """The most steps and moves at a temperature, and the autocorrelation at which moves end."""

    steps: int
    moves: int
    autocorrelation: float


_ON_THE_WAY, _AT_THE_END = _Effort(12, 6, 0.3), _Effort(32, 24, 0.05)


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
        allowed = counted(range(_MAX_STAGES), "tuning", at_most=True)

        def tune(particles: Particles, beta: float) -> Particles:
            if next(allowed, None) is None:
                raise Escape(f"tempering does not reach it in {_MAX_STAGES} stages")
            step_size = self.stages[-1].step_size if self.stages else len(self.periodic) ** -0.25
            stage, particles = self._tune(rng, particles, beta, step_size)
            self.stages.append(stage)
            return particles

        self.pilot = anneal(self._start(rng), _next_temperature, tune, rng)[0]
        allowed.close()

    def run(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Equally weighted positions from the joint, and an estimate of its log normaliser."""
        stages = {stage.beta: stage for stage in self.stages}

        def move(particles: Particles, beta: float) -> Particles:
            for _ in range(stages[beta].moves):
                particles = self._move(rng, particles, stages[beta])[0]
            return particles

        betas = iter(stages)
        particles, log_weights = anneal(self._start(rng), lambda *_: next(betas), move, rng)
        if not np.isfinite(log_weights[0]):
            raise Escape("its log joint is not finite at any particle")
        return rng.permutation(particles.position), log_weights[0]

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
        sizes = stage.step_size * rng.uniform(0.6, 1.2, POPULATION)
        sizes *= rng.choice(_STEP_FACTORS, POPULATION, p=_STEP_CHANCES)
        particles, chance = self.path.move(
            rng, particles, stage.beta, stage.root, sizes, stage.steps
        )
        return particles.wrapped(self.periodic), chance.mean(), jumped.mean()

    def _tune(
        self, rng: np.random.Generator, particles: Particles, beta: float, step_size: float
    ) -> tuple[Stage, Particles]:
        """Find a step size, then count the moves after which the particles forget their places."""
        position, gradient = unwrap(particles.position, self.periodic), particles.gradient(beta)
        root, variances = fit_metric(position, gradient, robust_weights(position, gradient))
        length = np.pi / 2 * np.sqrt(np.quantile(variances, 0.75))
        effort = _ON_THE_WAY if beta < 1 else _AT_THE_END

        def stage_for(step_size: float, jumps: bool) -> Stage:
            steps = int(np.clip(np.ceil(length / step_size), 1, effort.steps))
            return Stage(beta, root, min(step_size, length / steps), steps, 0, jumps)

        for _ in range(_MAX_TRIALS):
            stage = stage_for(step_size, True)
            particles, acceptance, jumped = self._move(rng, particles, stage)
            excess = acceptance - _ACCEPTANCE
            if excess > -_SLACK and (excess < _SLACK or stage.steps <= 2):
                break
            step_size *= np.exp(2 * excess)

        stage = stage_for(stage.step_size, jumped > _NEGLIGIBLE)
        start, autocorrelations = self._ranks(particles), [1.0, 1.0]
        while (
            len(autocorrelations) - 2 < effort.moves
            and autocorrelations[-1] > effort.autocorrelation
        ):
            particles = self._move(rng, particles, stage)[0]
            correlations = (start * self._ranks(particles)).mean(0)
            autocorrelations.append(max(correlations[:-1].mean(), correlations.max() - 0.1))
            if (
                len(autocorrelations) > 3
                and autocorrelations[-3] - autocorrelations[-1] < _NEGLIGIBLE
            ):
                break  # What is left is which mode a particle is in.
        return stage._replace(moves=len(autocorrelations) - 2), particles

    def _ranks(self, particles: Particles) -> np.ndarray:
        return standard_ranks(np.column_stack([particles.position, particles.target]))


def standard_ranks(values: np.ndarray) -> np.ndarray:
    """Each column's ranks, with mean 0 and variance 1. Ties are broken at random."""
    shuffle = np.random.default_rng(len(values)).permutation(len(values))
    ranks = np.empty(values.shape)
    levels = (np.arange(len(values)) + 0.5) / len(values) - 0.5
    np.put_along_axis(ranks, shuffle[values[shuffle].argsort(0)], levels[:, None] * 12**0.5, 0)
    return ranks


def _next_temperature(particles: Particles, beta: float) -> float:
    ratios = log_ratios(particles)
    ratios = ratios[np.isfinite(ratios)]
    changes = (1 - beta) * 0.8 ** np.arange(200)
    for change in changes if len(ratios) else ():
        if effective_share(change * ratios) >= _KEPT_SHARE:
            return 1.0 if change == changes[0] else beta + change
    raise Escape("its weights degenerate at every temperature")
