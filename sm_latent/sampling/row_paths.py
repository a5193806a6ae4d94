"""For each row of a batch, a Student-t mixture on its posterior's modes, and annealing from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from sm_latent._numbers import as_float, static
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.model import Joint, Params
from sm_latent.sampling.annealing import anneal, log_mean, systematic
from sm_latent.sampling.hamiltonian import Particles, Path
from sm_latent.sampling.modes import MOST_MODES, find_modes, square_root
from sm_latent.sampling.reference import freedom, student_constant, student_kernel

PARTICLES = 256
_GROUP = 16  # Rows in one compiled call. Few, so that little is spent on padding,
_GROUP_NUMBERS = 1 << 17  # and fewer still where their matrices would hold more than this.
_COMPONENTS = 1, 4, MOST_MODES + 1  # With only these sizes, mixtures share compiled programs.
_DEFENSIVE = 0.05  # The weight of a component that covers all modes, and what lies between.
_STEPS, _ACCEPTANCE = 4, 0.8  # Of each Hamiltonian move.
_FURTHEST = 4  # A refit draws particles in to this many deviations, as a tail may have no variance.
_QUARTILE = 0.6745  # The median size of a standard normal.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Posteriors:
    """The joints of some rows in coordinates e, with u = mean + root · e, plus `offset`."""

    joint: Joint
    params: Params
    rows: Row
    bend: np.ndarray
    mean: np.ndarray
    root: np.ndarray
    offset: np.ndarray

    def u(self, position: Any) -> Any:
        return self.mean[:, None] + _times(position, self.root)

    def __call__(self, position: Array) -> Array:
        def row(row: Row, bend: Any, u: Array) -> Array:
            return jax.vmap(lambda u: self.joint.given(row.c)(self.params, row.x, u, bend))(u)

        return jax.vmap(row)(self.rows, self.bend, self.u(position)) + self.offset[:, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Mixtures:
    """Student-t components on each row's `line`, and uniform `angles`. The first is standard."""

    line: np.ndarray
    angles: np.ndarray
    weights: np.ndarray
    log_scales: np.ndarray  # Each weight over its component's volume.
    log_peak: np.ndarray  # Of a standard component.
    centres: np.ndarray
    inverses: np.ndarray
    single: bool = static()

    def radii(self, position: Any) -> Any:
        """Squared distances, with the axes (rows, components, particles)."""
        offsets = (position * self.line[:, None])[:, None]
        if not self.single:
            offsets = _times(offsets - self.centres[:, :, None], self.inverses)
        return (offsets**2).sum(3)

    def components(self, position: Any, xp: Any = jnp) -> Any:
        kernel = student_kernel(self.radii(position), self.line.sum(1)[:, None, None], xp)
        return (self.log_scales + self.log_peak[:, None])[..., None] + kernel

    def __call__(self, position: Array) -> Array:
        parts = self.components(position)
        return parts[:, 0] if self.single else jax.nn.logsumexp(parts, 1)

    def gaussian(self, position: np.ndarray) -> np.ndarray:
        """The log density of the same mixture with Gaussian components."""
        constant = (self.line.sum(1) / 2 + self.angles.sum(1)) * np.log(2 * np.pi)
        parts = self.log_scales[..., None] - self.radii(position) / 2
        return np.logaddexp.reduce(parts, 1) - constant[:, None]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Each component gives its share of the draws, to within one."""
        shape, nu = (len(self.line), PARTICLES, self.line.shape[1]), freedom(self.line.sum(1))
        widths = np.sqrt(nu[:, None] / rng.chisquare(nu[:, None], shape[:2]))
        position = rng.standard_normal(shape) * widths[..., None] * self.line[:, None]
        if not self.single:
            chosen = systematic(rng, np.log(self.weights), PARTICLES)[:, None, :, None]
            placed = self.centres[:, :, None] + _times(
                position[:, None], np.linalg.inv(self.inverses)
            )
            position = np.take_along_axis(placed, chosen, 1)[:, 0]
        if self.angles.any():
            position += self.angles[:, None] * rng.uniform(-np.pi, np.pi, shape)
        return position


def _times(vectors: Any, matrices: Any) -> Any:
    """Each matrix times each of its vectors. Tiny products are quicker written out."""
    if (size := matrices.shape[-1]) > 4 or isinstance(vectors, np.ndarray):
        return vectors @ matrices.swapaxes(-1, -2)
    return sum(vectors[..., j, None] * matrices[..., None, :, j] for j in range(size))


class Weighted(NamedTuple):
    """Particles with the axes (rows, particles, …), in the coordinates of each row's path.

    The mean weight estimates the row's integral. `control` has the mean 1, or is 0 throughout.
    """

    position: np.ndarray
    gradient: np.ndarray
    log_weights: np.ndarray
    control: np.ndarray

    def truncated(self) -> "Weighted":
        """With no weight above √n times their mean (Ionides 2008), so that no few decide all."""
        log_weights = np.nan_to_num(self.log_weights)
        ceiling = log_mean(log_weights) + np.log(log_weights.shape[1]) / 2
        return self._replace(log_weights=np.minimum(log_weights, ceiling[:, None]))


class RowPaths:
    """`hints` has the axes (rows, hints, columns), and holds rows near which modes may lie."""

    def __init__(
        self, rng: np.random.Generator, bound: BoundModel, params: Params, rows: Row, hints: Any
    ) -> None:
        self.rng, self.params, self.rows, holes = rng, as_float(params), rows, np.isnan(rows.x)
        self.joint, self.latents = bound.joint_at(rows.x), bound.joint().size
        self.active, self._spare = (
            np.ones((len(holes), self.joint.size), bool),
            np.zeros(len(holes)),
        )
        starts = np.full((*hints.shape[:2], self.joint.size), np.nan)
        if holes.any():  # The entries of u that stand for present cells are held at zero.
            self.active[:, self.latents :] = holes
            self._spare = ~holes @ bound.columns.spare_log_density(np.zeros(holes.shape[1]), xp=np)
            free = bound.columns.to_free(hints)
            starts[..., self.latents :] = np.where(holes[:, None] & np.isfinite(free), free, np.nan)
        self.angles = self.active & np.array(self.joint.periodic)
        self.line = self.active & ~self.angles

        search = find_modes(rng, self.joint, self.params, rows, self.line, starts)
        self.modes, self.bend, self.unfinished = search
        found = np.isfinite(self.modes.log_mass).sum(1)
        size = next(n for n in _COMPONENTS if n >= found.max() + (found.max() > 1))
        kept = np.arange(size) % MOST_MODES
        log_mass, _, self.centres, self.roots = (part[:, kept] for part in self.modes)
        # The masses are rough, so light modes get more than their share.
        log_mass[:, 0], log_mass[:, MOST_MODES:] = np.nan_to_num(log_mass[:, 0]), -np.inf
        self.weights = (softmax(log_mass, 1) + softmax(log_mass / 2, 1)) / 2
        for row in np.flatnonzero(found > 1):
            centres, roots = self.centres[row, : found[row]], self.roots[row, : found[row]]
            spread = np.vstack([centres - centres.mean(0), *roots.swapaxes(1, 2)])
            self.centres[row, -1] = centres.mean(0)
            self.roots[row, -1] = square_root(spread.T / np.sqrt(found[row]))
            self.weights[row] = np.append((1 - _DEFENSIVE) * self.weights[row, :-1], _DEFENSIVE)

    def path(self, rows: np.ndarray) -> Any:
        """The path of these rows, in the coordinates that whiten their first components."""
        centres, roots, weights = self.centres[rows], self.roots[rows], self.weights[rows]
        line, angles, inverses = self.line[rows], self.angles[rows], np.linalg.inv(roots)
        log_volumes = np.linalg.slogdet(roots)[1]
        arrays = as_float((
            self.bend[rows],
            centres[:, 0],
            roots[:, 0],
            log_volumes[:, 0] - self._spare[rows],
            weights,
            np.log(weights) + log_volumes[:, :1] - log_volumes,
            student_constant(line.sum(1)) - angles.sum(1) * np.log(2 * np.pi),
            _times(centres - centres[:, :1], inverses[:, 0]),
            inverses @ roots[:, :1],
        ))  # fmt: skip
        some = Row(self.rows.x[rows], self.rows.c[rows])
        base = _Mixtures(line, angles, *arrays[4:], single=weights.shape[1] == 1)  # type: ignore[misc]
        return Path(_Posteriors(self.joint, self.params, some, *arrays[:4]), base)

    def each(self, work: Callable[..., Any], rows: np.ndarray, *arrays: np.ndarray) -> Any:
        """`work(path, *arrays)` for `rows`, which may repeat, in groups padded to one size."""
        results, size = [], int(np.clip(_GROUP_NUMBERS // self.joint.size**2, 1, _GROUP))
        for start in counted(range(0, len(rows), size), "group"):
            own = np.resize(np.arange(start, min(start + size, len(rows))), size)
            results.append(work(self.path(rows[own]), *(array[own] for array in arrays)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *results)

    def weighted(self, rows: np.ndarray, temperatures: int, rounds: int) -> Weighted:
        """Annealed importance sampling. With one temperature it is plain importance sampling."""

        def work(path: Any) -> Weighted:
            betas, move = (
                iter(np.linspace(0, 1, temperatures + 1)[1:] ** 2),
                hamiltonian_mover(self.rng, path),
            )
            start = path.place(path.base.draw(self.rng))
            end, log_weights = anneal(
                start, lambda *_: next(betas), lambda at, beta: move(at, beta) if beta < 1 else at
            )
            control = np.exp(path.base.gaussian(start.position) - start.base) * (temperatures == 1)
            return Weighted(end.position, end.target_gradient, log_weights, control)

        parts = self.each(work, np.repeat(rows, rounds))
        return Weighted(*(part.reshape(len(rows), -1, *part.shape[2:]) for part in parts))

    def moved(self, rows: np.ndarray, position: np.ndarray, moves: int) -> np.ndarray:
        """Positions after Hamiltonian moves that keep each row's posterior."""

        def work(path: Any, position: np.ndarray) -> np.ndarray:
            particles, move = path.place(position), hamiltonian_mover(self.rng, path)
            for _ in range(moves):
                particles = move(particles, 1.0)
            return particles.position

        return self.each(work, rows, position) if moves else position

    def u(self, rows: np.ndarray, position: np.ndarray) -> np.ndarray:
        return self.centres[rows, :1] + _times(position, self.roots[rows, 0])

    def split(self, rows: np.ndarray) -> None:
        """Spread a lone component into several, on the line from the mode through the present fit.

        A funnel's mode lies in its neck, which a component that fits the bulk leaves uncovered.
        """
        count, rows = _COMPONENTS[1], rows[(self.weights[rows] > 0).sum(1) == 1]
        if self.weights.shape[1] == 1:
            self.centres, self.roots = (np.repeat(a, count, 1) for a in (self.centres, self.roots))
            self.weights = self.weights * np.eye(count)[0]
        centre, root = self.centres[rows, 0], self.roots[rows, 0]
        shift = self.modes.centres[rows, 0] - centre
        axes, ratios, _ = np.linalg.svd(np.linalg.solve(root, self.modes.roots[rows, 0]))
        for place, step in enumerate((0, 1, 0.5, -0.5)):
            self.centres[rows, place] = centre + step * shift
            self.roots[rows, place] = root @ square_root(axes * ratios[:, None] ** step)
        self.weights[rows, :count] = 1 / count

    def refit(self, rows: np.ndarray, found: Weighted) -> None:
        """One EM step of the mixtures, shrunk towards the present ones by its own noise."""
        # The heaviest particles count alike, so that even a poor mixture moves by many of them.
        log_weights, count = np.nan_to_num(found.log_weights), found.log_weights.shape[1]
        ceiling = np.sort(log_weights, 1)[:, -int(count**0.5), None]
        weights = softmax(np.minimum(log_weights, ceiling), 1)[:, None]
        weights = weights * softmax(self.path(rows).base.components(found.position, np), 1)
        mass = weights.sum(2)
        weights = np.nan_to_num(weights / mass[..., None])
        worth = np.fmin(1 / (weights**2).sum(2), count * mass)[..., None]

        line, roots = self.line[rows, None], self.roots[rows]
        offsets = self.u(rows, found.position)[:, None] - self.centres[rows, :, None]
        # Off the line, mere rounding would pass for a correlation.
        white = _times(offsets * line[:, None], np.linalg.inv(roots)) * line[:, None]
        size, eye = line.sum(2, keepdims=True), np.eye(line.shape[2])
        white *= np.fmin(_FURTHEST * np.sqrt(size / (white**2).sum(3)), 1)[..., None]
        mean = (weights[..., None] * white).sum(2) * worth / (worth + size)
        white = (white - mean[:, :, None]) * np.sqrt(weights[..., None])
        scatter = white.swapaxes(2, 3) @ white
        # A variance has one unknown, and the correlations have about size² / 2 between them.
        variances = np.diagonal(scatter, 0, 2, 3)
        scales = np.where(line, np.sqrt((worth * variances + 4) / (worth + 4)), 1)
        norms, trust = np.sqrt(variances) + 1e-30, (worth / (worth + size**2 / 2 + 1))[..., None]
        correlation = eye + (1 - eye) * trust * scatter / norms[..., None] / norms[..., None, :]
        self.centres[rows] += _times(mean[:, :, None], roots)[:, :, 0]
        self.roots[rows] = roots @ (scales[..., None] * np.linalg.cholesky(correlation))
        self.weights[rows] = (self.weights[rows] + mass) / 2


def hamiltonian_mover(
    rng: np.random.Generator, path: Any
) -> Callable[[Particles, float], Particles]:
    """Moves whose scales follow the gradients, and whose step sizes follow the acceptance."""
    active = (path.base.line | path.base.angles)[:, None]
    step_size = 0.7 * active.sum(2).clip(1) ** -0.25

    def move(particles: Particles, beta: float) -> Particles:
        usual = np.median(np.abs(particles.gradient(beta)[:, ::4]), 1, keepdims=True)
        root = active * _QUARTILE / np.fmax(usual, _QUARTILE / 2)
        sizes = step_size * rng.uniform(0.5, 1.3, particles.target.shape)
        particles, chance = path.move(rng, particles, beta, root, sizes, _STEPS)
        step_size[:] = (step_size * np.exp(chance.mean(1)[:, None] - _ACCEPTANCE)).clip(max=1)
        return particles

    return move
