"""Kinks and jumps are found, and smooth functions that are computed in pieces are not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.special import logsumexp

import sm_latent as sml
from sm_latent._analysis import Dependence, dependence
from sm_latent.data import read_table
from sm_latent.frontends import bind
from sm_latent.inference.findings.discontinuities import discontinuities

ROWS = np.random.default_rng(0).normal(size=300)


def bound_to(term, rows=ROWS):
    model = sml.Model.from_log_joint(
        lambda p, x, z: term(p["a"], x, z["z"]) - z["z"] ** 2 / 2 + 0 * x,
        {"a": 0.0},
        latents={"z": sml.Latent(())},
    )
    return bind(model, read_table(rows).sample())


def found(term, rows=ROWS, objective=None):
    return [one.name for one in discontinuities(bound_to(term, rows), objective or sml.Implicit())]


def in_scan(a, x, z):
    return jax.lax.scan(lambda total, k: (total - jnp.abs(x - k * a), k), z, jnp.ones(2))[0]


KINKS = {
    "abs": lambda a, x, z: -jnp.abs(x - a),
    "root of a square": lambda a, x, z: -jnp.sqrt((x - a) ** 2),
    "norm": lambda a, x, z: -jnp.linalg.norm(jnp.stack([x - a])),
    "copysign": lambda a, x, z: -(x - a) * jnp.copysign(1.0, x - a),
    "smoothed by the latent": lambda a, x, z: -jnp.abs(x - z),
    "relu": lambda a, x, z: -(x**2) + a * jax.nn.relu(x),
    "scan": in_scan,
}
JUMPS = {
    "in x": lambda a, x, z: -((x - a) ** 2) + jnp.where(x > 0, 0.0, -1.2),
    "floor": lambda a, x, z: -((jnp.floor(x) - a) ** 2),
    "cond": lambda a, x, z: jax.lax.cond(x > a, lambda: -(x**2), lambda: 1 - x**2),
    "in z at a parameter": lambda a, x, z: -((x - (z > a)) ** 2),
    "a wall in z at x": lambda a, x, z: jnp.where(z > x, a * z, -jnp.inf),
}
HARMLESS = {
    "huber": lambda a, x, z: -jnp.where(jnp.abs(x - a) < 1, (x - a) ** 2 / 2, jnp.abs(x - a) - 0.5),
    "a power": lambda a, x, z: -(jnp.abs(x - a) ** 1.5),
    "a guard": lambda a, x, z: a * jnp.log(jnp.where(x > -9, x + 9, 1.0)),
    "a cone": lambda a, x, z: -jnp.linalg.norm(jnp.stack([x - a, z])),
    "own softplus": lambda a, x, z: -jnp.maximum(x - a, 0) - jnp.log1p(jnp.exp(-jnp.abs(x - a))),
    "von Mises": lambda a, x, z: dist.VonMises(a + z, 2.0).log_prob(x),
    "a kink in z": lambda a, x, z: -jnp.abs(z - a) - (x - z) ** 2,
    "a fixed jump in z": lambda a, x, z: -((x - a * (z > 0.3)) ** 2),
}


@pytest.mark.parametrize("name", KINKS)
def test_kinks_matter_only_to_objectives_with_curvature(name):
    assert found(KINKS[name]) == ["kinks"]
    assert found(KINKS[name], objective=sml.Denoising(0.1)) == []


@pytest.mark.parametrize(("centre", "spread"), [(1e4, 1), (1, 1e-3), (0, 1e5)])
def test_a_kink_is_found_wherever_the_data_lie(centre, spread):
    assert found(KINKS["abs"], centre + spread * ROWS) == ["kinks"]


@pytest.mark.parametrize("name", JUMPS)
def test_jumps(name):
    assert found(JUMPS[name]) == found(JUMPS[name], objective=sml.Denoising(0.1)) == ["jumps"]


def test_a_known_jump_does_not_matter_given_the_true_score():
    objective = sml.Explicit(lambda x: -x)
    assert found(JUMPS["in x"], objective=objective) == []
    assert found(lambda a, x, z: a * (x > 0) - x**2, objective=objective) == ["jumps"]


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_pieces(name):
    assert found(HARMLESS[name]) == []


def truncated(base, **ends):
    return lambda a, x, z: dist.TruncatedDistribution(
        base(z, 1.0), **ends, validate_args=False
    ).log_prob(x)


@pytest.mark.parametrize(
    ("term", "smooth"),
    [
        (lambda a, x, z: logsumexp(jnp.stack([a * z, x * z])), True),
        (lambda a, x, z: jax.nn.log_softmax(jnp.stack([a * z, x * z]))[0], True),
        (truncated(dist.Normal, low=-9.0), True),
        (truncated(dist.Normal, low=-9.0, high=9.0), True),
        (lambda a, x, z: -jnp.sqrt(1 + (x - z) ** 2), True),
        (truncated(dist.Laplace, low=-9.0), False),
        (lambda a, x, z: logsumexp(jnp.stack([jnp.abs(z), x])), False),
        (lambda a, x, z: -jnp.sqrt((x - z) ** 2), False),
    ],
)
def test_a_joint_knows_whether_it_is_smooth(term, smooth):
    with dist.distribution.validation_enabled(False):
        assert bound_to(term).joint().smooth == smooth


@pytest.mark.parametrize(
    "function", [jnp.abs, jax.nn.relu, lambda v: jnp.maximum(v, 1), lambda v: jnp.sqrt(v**2)]
)
def test_the_derivative_of_a_kink_is_a_jump(function):
    assert dependence(function, 1.0, on=(0,)) == Dependence.KINKED
    assert dependence(jax.grad(function), 1.0, on=(0,)) == Dependence.JUMPING
