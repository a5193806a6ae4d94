"""Draws from a continuous model and its normaliser, from independent runs that check each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtri

from sm_latent._numbers import float_type, random_key
from sm_latent._progress import counted
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.model import Params
from sm_latent.posterior.hmc import stretch
from sm_latent.sampling.annealing import log_mean
from sm_latent.sampling.chart import Chart
from sm_latent.sampling.exploration import POPULATION, Escape, explore
from sm_latent.sampling.hamiltonian import Particles, Path
from sm_latent.sampling.quadrature import TOLERANCE, Grid
from sm_latent.sampling.reference import Reference
from sm_latent.sampling.tempering import Tempering, standard_ranks

_RUNS, _MAX_RUNS = 8, 64
NORMALISER_ERROR = 0.004  # More runs are made until the error is this small,
_WORK = 1e10  # or until they have computed about this many numbers.
_MAX_THINNING = 8
_PILOTS = 4
_SHORT = 4  # A schedule of this many stages is not worth shortening.
HIDDEN = 0.003  # The share of mass within rounding of a boundary that log Z's error conceals.
_SPREAD = 0.5  # Runs whose log normalisers vary by more than this disagree.
IMPROPER, UNRELIABLE = "no finite normaliser", "unreliable draws"


class Estimate(NamedTuple):
    """A value and its Monte Carlo standard error."""

    value: float
    error: float


@dataclass(frozen=True)
class SamplingReport:
    """How sampling went. `problem` is None if all is well.

    `inflation` is the variance of a run's means over that of as many independent draws, and
    `spread` is the standard deviation of the runs' log normalisers.
    """

    problem: Finding | None
    escaped: bool = False
    stages: int = 0
    inflation: float = np.nan
    spread: float = np.nan


def no_normaliser(reason: str) -> Finding:
    return Finding(
        IMPROPER,
        f"The density seems to have no finite normaliser: {reason}. It cannot be sampled and has "
        "no likelihood, so the result is NaN. Constrain the parameters so that it decays in every "
        "direction, or declare the columns' support.",
    )


class TemperedSampler:
    """Everything follows from the seed, in whatever order it is asked for. `c` is one row's."""

    def __init__(self, bound: BoundModel, params: Params, seed: int, c: Any = None) -> None:
        self.seed, self.width = seed, bound.layout.width
        rng = np.random.default_rng(random_key(seed, 0))
        try:
            self.chart, particles = explore(rng, Chart.of(bound, params, c), bound)
            covered = self._plan(rng, particles)
            if covered and len(self.tempering.stages) > _SHORT:
                self._shorten(rng)
            self.runs = [self._run(index) for index in counted(range(_RUNS), "trial")]
            self.report = self._judge(covered)
        except Escape as escape:
            self.report = SamplingReport(no_normaliser(str(escape)), escaped=True)

    def draw(self, count: int) -> np.ndarray:
        """Rows in the model's units. Where runs are worth few draws, few are taken from each."""
        if self.report.escaped:
            return np.full((count, self.width), np.nan)
        return self.draws_by_run(count).swapaxes(0, 1).reshape(-1, self.width)[:count]

    def draws_by_run(self, count: int) -> np.ndarray:
        """At least so many, with the axes (independent runs, rows, columns)."""
        each = int(POPULATION / np.clip(self.report.inflation, 1, _MAX_THINNING))
        runs = max(_RUNS, -(-count // each))
        each = -(-count // runs)
        parts = [self.chart.rows(self._recall(i)[0][:each]) for i in counted(range(runs), "run")]
        return np.stack(parts)

    def log_normaliser(self, *, quadrature: bool) -> Estimate:
        if self.report.escaped:
            return Estimate(np.nan, np.nan)
        values = [value for _, value in self.runs]
        if quadrature and len(self.chart.kinds) <= 2:
            rough, exact = _pool(values), self._integrate()
            if exact.error < TOLERANCE and abs(exact.value - rough.value) < 6 * rough.error + 0.01:
                return exact
        evaluations = POPULATION * sum(one.moves * (one.steps + 1) for one in self.tempering.stages)
        cost = evaluations * (self.chart.joint.cost + self.tempering.reference.roots.size + 500)
        # The number of runs is settled first: stopping at a small error would understate it.
        wanted = 2 * (self.report.spread / NORMALISER_ERROR) ** 2
        runs = int(min(max(wanted, 2 * _RUNS), _WORK / cost, _MAX_RUNS))
        return _pool(values + [self._run(i)[1] for i in counted(range(_RUNS, runs), "run")])

    def _plan(self, rng: np.random.Generator, particles: Particles) -> bool:
        """Widen the reference until a pilot run ends within it. Returns whether one did."""
        for _ in range(_PILOTS):
            reference = Reference.fit(particles, self.chart.where("periodic"))
            self.tempering = Tempering(rng, self.chart, reference)
            pilot = self.tempering.pilot
            usual = self.tempering.path.place(reference.draw(rng, POPULATION)).base
            if np.quantile(pilot.base, 0.1) >= np.quantile(usual, 0.02):
                return True
            particles = particles.join(pilot)
        return False

    def _shorten(self, rng: np.random.Generator) -> None:
        """Start again from the pilot's draws if they form one cluster, without stragglers."""
        pilot, periodic = self.tempering.pilot, self.chart.where("periodic")
        if periodic.all() or len(Reference.fit(pilot, periodic).weights) > 1:
            return
        # A second run may hold a mode that the pilot lost.
        second = self.tempering.path.place(self.tempering.run(rng)[0])
        reference = Reference.fit(pilot.join(second), periodic)
        if len(reference.weights) == 1:
            shorter = Tempering(rng, self.chart, reference)
            if len(shorter.stages) < len(self.tempering.stages):
                self.tempering = shorter

    def _run(self, index: int) -> tuple[np.ndarray, float]:
        return self.tempering.run(np.random.default_rng(random_key(self.seed, 1, index)))

    def _recall(self, index: int) -> tuple[np.ndarray, float]:
        return self.runs[index] if index < _RUNS else self._run(index)

    def _judge(self, covered: bool) -> SamplingReport:
        position = np.concatenate([position for position, _ in self.runs])
        ranks = standard_ranks(self.chart.rows(position))
        features = np.hstack([ranks, (ranks**2 - 1) / np.std(ranks**2)]).reshape(
            _RUNS, POPULATION, -1
        )
        ratios = POPULATION * features.mean(1).var(0, ddof=1)
        chance = chdtri(_RUNS - 1, 0.5 / len(ratios)) / (_RUNS - 1)  # The usual largest of them.
        inflation = max(ratios.mean(), ratios.max() / chance)
        spread = float(np.std([value for _, value in self.runs], ddof=1))

        problem, hidden = None, self.chart.at_boundary(position).mean(0).max()
        if hidden > 0.5:
            raise Escape("its chains collapse onto a boundary")
        if hidden > HIDDEN:
            problem = Finding(
                IMPROPER,
                f"The density piles up nearer to a boundary than {float_type()} can resolve, so it "
                "may have no finite normaliser, and its draws and likelihood are unreliable. Check "
                "the parameters that govern that boundary.",
            )
        elif not covered:
            problem = Finding(
                IMPROPER,
                "The sampler's chains were still moving outwards when it stopped, so the density "
                "may have no finite normaliser. Its draws and likelihood are unreliable.",
            )
        elif inflation > 4 * _MAX_THINNING or spread > _SPREAD:
            problem = Finding(
                UNRELIABLE,
                f"Independent runs of the sampler disagree: {POPULATION} particles are worth about "
                f"{POPULATION / max(inflation, 1):.0f} draws, and the log normaliser varies by "
                f"{spread:.2g}. The density may have many separate modes, whose weights in the "
                "draws and the likelihood are unreliable. Compare results between seeds.",
            )
        return SamplingReport(problem, False, len(self.tempering.stages), inflation, spread)

    def _integrate(self) -> Estimate:
        """Quadrature over the region that the reference covers."""
        periodic, reference = self.chart.where("periodic"), self.tempering.reference
        grid = Grid.of(periodic, *((4096, 1e4) if len(periodic) == 1 else (256, 100)))
        nodes, root = grid.nodes.copy(), reference.roots[0].astype(float)
        nodes[:, ~periodic] = reference.centres[0] + stretch(nodes[:, ~periodic], root)
        path = Path(self.chart, reference)
        log_densities = [
            path.place(part).target for part in np.split(nodes, len(nodes) // POPULATION)
        ]
        value, error = grid.integrate(np.concatenate(log_densities))
        return Estimate(float(value + np.linalg.slogdet(root)[1]), float(error))


def _pool(log_values: list[float]) -> Estimate:
    """The log of the mean of unbiased estimates."""
    mean = log_mean(np.array(log_values))
    ratios = np.exp(np.array(log_values) - mean)
    return Estimate(float(mean), float(ratios.std(ddof=1) / np.sqrt(len(ratios))))
