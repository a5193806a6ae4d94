"""The time a row for the value and gradient of exact `Implicit`, against the formula by hand.

Three wide models are written as a user would write them, with no hint of their structure. Ours is
timed twice: as the compiled pass over all rows that a step of `fit` makes, and as a whole call of
`value_and_grad`, which also traces and checks the model. The formula by hand is compiled both for
the whole table and for batches, and the faster counts. Every time is the best of several, warm.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent._numbers import random_key
from sm_latent.data import read_table
from sm_latent.estimating import Request, Sweep, choose_engine
from sm_latent.frontends import bind

from ._output import save

COLUMNS, UNITS, ROWS, BATCH = 64, 96, 32_768, 1024
REPEATS, PUBLIC_REPEATS = 10, 2
TOLERANCE = 1e-3  # Both sides sum in single precision.

Params = dict[str, Any]
Formula = Callable[[Params, Array], Array]


class Case(NamedTuple):
    """A model, the parameters at which it is measured, and its objective J by hand."""

    model: Any
    params: Params
    by_hand: Formula


def experts(draw: Callable[..., np.ndarray], columns: int, units: int) -> Case:
    """Student-t experts with their latents integrated out: Π (1 + ½y²)^-alpha."""
    params = {"W": draw(columns, units), "alpha": 1.5 + draw(units), "mean": draw(columns)}

    def model(x: Array) -> None:
        W, mean = numpyro.param("W", params["W"]), numpyro.param("mean", params["mean"])
        alpha = numpyro.param("alpha", params["alpha"], constraint=constraints.positive)
        numpyro.factor("experts", -(alpha * jnp.log1p(((x - mean) @ W) ** 2 / 2)).sum())

    def by_hand(p: Params, x: Array) -> Array:
        y = (x - p["mean"]) @ p["W"]
        weight = 1 / (1 + y**2 / 2)
        score = -(p["alpha"] * y * weight) @ p["W"].T
        curvature = -((1 - y**2 / 2) * weight**2) @ (p["alpha"] * (p["W"] ** 2).sum(axis=0))
        return ((score**2).sum(axis=1) / 2 + curvature).mean()

    return Case(model, params, by_hand)


def rbm(draw: Callable[..., np.ndarray], columns: int, units: int) -> Case:
    """A Gaussian-Bernoulli RBM, whose binary latents are left for the library to sum out."""
    params = {"W": draw(columns, units), "b": draw(columns), "c": draw(units)}
    params["sigma"] = np.exp(draw(columns))

    def log_joint(p: Params, x: Array, z: Params) -> Array:
        logits = p["c"] + (x / p["sigma"] ** 2) @ p["W"]
        return logits @ z["h"] - (((x - p["b"]) / p["sigma"]) ** 2).sum() / 2

    def by_hand(p: Params, x: Array) -> Array:
        precision = p["sigma"] ** -2
        V = precision[:, None] * p["W"]
        on = jax.nn.sigmoid(p["c"] + x @ V)
        score = on @ V.T - (x - p["b"]) * precision
        curvature = (on * (1 - on)) @ (V**2).sum(axis=0) - precision.sum()
        return ((score**2).sum(axis=1) / 2 + curvature).mean()

    model = sml.Model.from_log_joint(
        log_joint,
        params,
        latents={"h": sml.Latent((units,), constraints.boolean)},
        constraints={"sigma": constraints.positive},
    )
    return Case(model, params, by_hand)


def autoencoder(draw: Callable[..., np.ndarray], columns: int, units: int) -> Case:
    """The energy whose score is the residual of an autoencoder with tied weights (Vincent 2011)."""
    params = {"W": draw(units, columns), "b": draw(units), "c": draw(columns), "sigma": 0.8}

    def log_density(p: Params, x: Array, z: Params) -> Array:
        hidden = jax.nn.softplus(p["W"] @ x + p["b"]).sum()
        return (p["c"] @ x - x @ x / 2 + hidden) / p["sigma"] ** 2

    def by_hand(p: Params, x: Array) -> Array:
        on = jax.nn.sigmoid(x @ p["W"].T + p["b"])
        residual = p["c"] + on @ p["W"] - x
        bend = (on * (1 - on)) @ (p["W"] ** 2).sum(axis=1) - x.shape[1]
        return (residual**2).sum(axis=1).mean() / 2 / p["sigma"] ** 4 + bend.mean() / p[
            "sigma"
        ] ** 2

    positive = {"sigma": constraints.positive}
    return Case(
        sml.Model.from_log_joint(log_density, params, constraints=positive), params, by_hand
    )


CASES = {"experts": experts, "rbm": rbm, "autoencoder": autoencoder}


def step_of_fit(case: Case, x: np.ndarray) -> Callable[[], float]:
    """The pass over all rows that `fit` makes at each step, set up as `fit` does. It gives J."""
    table, objective = read_table(x), sml.Implicit()
    bound = bind(case.model, table.sample())
    sweep = Sweep.of(bound, table, objective, choose_engine(bound, None, objective, False), 0)
    request, chains = (
        Request(bound.space.free(bound.restore(case.params)), len(x)),
        sweep.new_state(),
    )
    return lambda: sweep.measure(request, chains, random_key(0))[0].loss


@partial(jax.jit, static_argnums=0)
def over_batches(formula: Formula, params: Params, batches: Array) -> tuple[Array, Params]:
    """The mean value and gradient of `formula` over equal batches of rows."""
    each = jax.lax.map(partial(jax.value_and_grad(formula), params), batches)
    return jax.tree.map(lambda part: part.mean(axis=0), each)


def best_seconds(calls: list[Callable[[], Any]], repeats: int) -> np.ndarray:
    """Each call's least time. They take turns, so that a busy spell slows them alike."""

    def seconds(call: Callable[[], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - began

    return np.min([[seconds(call) for call in calls] for _ in range(1 + repeats)][1:], axis=0)


def difference(found: Any, expected: Any) -> float:
    """The norm of the difference, relative to that of `expected`."""
    found, expected = (ravel_pytree(one)[0] for one in (found, expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def measure(case: Case, x: np.ndarray) -> dict[str, Any]:
    params, rows = jax.tree.map(jnp.asarray, (case.params, x))
    layouts = rows[None], rows.reshape(-1, min(BATCH, len(x)), x.shape[1])
    by_hand = [partial(over_batches, case.by_hand, params, batches) for batches in layouts]
    step, public = step_of_fit(case, x), partial(sml.value_and_grad, case.model, case.params, x)

    (value, gradient), (our_value, our_gradient) = by_hand[0](), public()
    differences = {
        "value": np.max([difference(our_value, value), difference(step(), value)]),
        "gradient": np.max([difference(our_gradient[name], gradient[name]) for name in gradient]),
    }
    np.testing.assert_array_less(list(differences.values()), TOLERANCE, "Ours is not the formula.")

    ours, *hands = 1e6 / len(x) * best_seconds([step, *by_hand], REPEATS)
    (whole,) = 1e6 / len(x) * best_seconds([public], PUBLIC_REPEATS)
    return {
        "microseconds_a_row": {"by_hand": min(hands), "step_of_fit": ours, "value_and_grad": whole},
        "step_over_by_hand": ours / min(hands),
        "value_and_grad_over_by_hand": whole / min(hands),
        "relative_difference": differences,
    }


def compare(name: str, rows: int, columns: int, units: int) -> dict[str, Any]:
    """Times and differences for one model, at random parameters on random rows."""
    rng = np.random.default_rng(0)
    case = CASES[name](lambda *shape: rng.normal(size=shape) / 8, columns, units)
    return measure(case, rng.standard_normal((rows, columns), np.float32))


def main() -> None:
    models = {name: compare(name, ROWS, COLUMNS, UNITS) for name in CASES}
    save("curvature", None, {"rows": ROWS, "columns": COLUMNS, "units": UNITS, "models": models})


if __name__ == "__main__":
    main()
