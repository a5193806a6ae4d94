"""What one measurement says of J about its θ, whether or not its matrices are held whole."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sm_latent._linear import conjugate_gradients
from sm_latent._numbers import random_key, resolution
from sm_latent.estimating import Products, Request, Stats
from sm_latent.solvers.base import Task
from sm_latent.solvers.directions import Directions, find_directions, sizes_of

# A residual r may hide a step of r / `resolution()` along the weakest direction that is not flat.
_HIDDEN = 0.05  # So a solve may always stop once that is this many standard errors.
_MOST_PRODUCTS = 200  # In a solve that need not be thorough.
_NEWTON_ENTRIES = 64  # With more, a Hessian at each step costs more than the steps that it saves.

Measure = Callable[[Request], Stats]


@dataclass(frozen=True)
class Local:
    """`stats` answer `request`. Entries that are `at_edge` stay where they are."""

    task: Task
    request: Request
    stats: Stats
    at_edge: np.ndarray | np.bool_ = np.False_

    @property
    def dense(self) -> bool:
        return self.task.sweep.dense

    @cached_property
    def gradient(self) -> np.ndarray:
        return self.task.gradient(self.request.theta, self.stats)

    @cached_property
    def free(self) -> np.ndarray:
        """The entries that no kink, floor or edge holds."""
        return ~(self.at_edge | self.task.held(self.request.theta, self.gradient))

    @cached_property
    def reach(self) -> np.ndarray:
        return self.task.sweep.reach(self.request.theta)

    @cached_property
    def sizes(self) -> np.ndarray:
        return sizes_of(self.stats, self.reach)

    @cached_property
    def dead(self) -> np.ndarray:
        """The free entries that are flat by themselves."""
        own = self.stats.curvature + self.stats.penalty_curvature
        return self.free & (own < (resolution() * self.sizes) ** 2)

    @cached_property
    def directions(self) -> Directions:
        """Only a dense measurement shows them."""
        return find_directions(self.stats, self.sizes, self.free)

    @cached_property
    def root(self) -> np.ndarray:
        """That of `curvature`, for a dense measurement."""
        roots = self.stats.roots
        return np.vstack([roots.curvature, roots.penalty, self.directions.pins])

    @cached_property
    def curvature(self) -> Products:
        """C and the penalty's Hessian."""
        if self.dense:
            return lambda vector: self.root @ vector @ self.root
        own = self.task.sweep.outer_products(self.request._replace(visits=1), of_v=0, of_c=1)
        return lambda vector: own(vector) + self.task.penalty.times(self.request.theta, vector)

    @cached_property
    def newton(self) -> Products | None:
        """The Hessian, with its curvatures made positive, in place of C for a likelihood of groups.

        A group's slope grows with its size, so far from the minimum its square is much too large.
        """
        sweep = self.task.sweep
        if not (sweep.bound.grouped and sweep.general.likelihood and sweep.exact):
            return None
        if not self.dense or self.task.size > _NEWTON_ENTRIES:
            return None
        axes, penalty = self.directions.determined, self.stats.roots.penalty
        found = axes.T @ (sweep.hessian(self.request, random_key(0)) @ axes)
        found = np.nan_to_num(found, posinf=0, neginf=0) + (penalty @ axes).T @ (penalty @ axes)
        values, turns = np.linalg.eigh(found)
        # Along the axes C is I, and along all other directions it stays as it is.
        duals = turns.T @ (self.root @ axes).T @ self.root
        gains = np.abs(values).clip(resolution()) - 1
        return lambda vector: self.curvature(vector) + (gains * (duals @ vector)) @ duals

    def solve(
        self,
        times: Products,
        diagonal: np.ndarray,
        target: np.ndarray,
        share: float,
        free: np.ndarray,
        enough: float,
    ) -> tuple[np.ndarray, bool]:
        """x with `times(x)` = `target` in the free entries, and whether it is found.

        It ends when the residual has fallen to this `share`, or once x·`target` is past `enough`.
        """
        weights = free / diagonal
        # The gradient's standard error is about √(V / n) in each entry.
        errors = np.sqrt(np.median(self.stats.variance / diagonal) / self.stats.rows)
        least = max(share * np.sqrt(weights @ target**2), _HIDDEN * resolution() * errors)
        return conjugate_gradients(
            times,
            lambda residual: weights * residual,
            target,
            lambda x, residual: residual <= least or x @ target > enough,
            _MOST_PRODUCTS if share else np.inf,
        )
