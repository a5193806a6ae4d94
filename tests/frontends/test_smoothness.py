"""Kinks and jumps are found however they are written, and smooth functions in pieces are not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent._numbers import precision
from sm_latent.data import read_table
from sm_latent.frontends import bind
from sm_latent.model.breaks import Break

ROWS = np.random.default_rng(0).normal(size=300)


@precision()
def bound_to(term, rows=ROWS, given=None, **options):
    model = sml.Model.from_log_joint(
        lambda p, x, z, *c: term(p["a"], x, z["z"], *c) - z["z"] ** 2 / 2 + 0 * x,
        {"a": 0.0},
        latents={"z": sml.Latent(())},
        **options,
    )
    return bind(model, read_table(rows, given=given).sample())


def worst(term, along="x", **options):
    return max(bound_to(term, **options).along(along).anywhere.values(), default=Break.NONE)


def in_scan(a, x, z):
    return jax.lax.scan(lambda total, k: (total - jnp.abs(x - k * a), k), z, jnp.ones(2))[0]


@jax.jit
def softplus(v):
    """It has the name of a smooth function."""
    return jnp.maximum(v, 0)


KINKS = {
    "abs": lambda a, x, z: -jnp.abs(x - a),
    "root of a square": lambda a, x, z: -jnp.sqrt((x - a) ** 2),
    "a cusp": lambda a, x, z: -jnp.sqrt(jnp.abs(x - a)),
    "smoothed by the latent": lambda a, x, z: -jnp.abs(x - z),
    "scan": in_scan,
    "a scatter": lambda a, x, z: -jnp.zeros(1).at[0].max(x - a)[0] - x**2,
    "a complex modulus": lambda a, x, z: -jnp.abs((1 + 1j) * (x - a)),
    "a singular value": lambda a, x, z: -jnp.linalg.svd((x - a) * jnp.ones((1, 1)))[1][0],
    "a false name": lambda a, x, z: -softplus(x - a) - x**2,
}
JUMPS = {
    "a step": lambda a, x, z: -((x - a) ** 2) + jnp.where(x > 0, 0.0, -1.2),
    "floor": lambda a, x, z: -((jnp.floor(x) - a) ** 2),
    "cond": lambda a, x, z: jax.lax.cond(x > a, lambda: -(x**2), lambda: 1 - x**2),
    "a wall at the latent": lambda a, x, z: jnp.where(z > x, a * z, -jnp.inf),
    "a wall beyond the rows": lambda a, x, z: jnp.where(x > -4, -((x - a) ** 2) / 9, -jnp.inf),
}
HARMLESS = {
    "huber": lambda a, x, z: -jnp.where(jnp.abs(x - a) < 1, (x - a) ** 2 / 2, jnp.abs(x - a) - 0.5),
    "a distant guard": lambda a, x, z: -((jnp.clip(x, -30, 30) - a) ** 2),
    "own softplus": lambda a, x, z: -jnp.maximum(x - a, 0) - jnp.log1p(jnp.exp(-jnp.abs(x - a))),
    "a mixture": lambda a, x, z: logsumexp(-((x - a - jnp.array([0.0, 3.0])) ** 2)),
    "a kink in z": lambda a, x, z: -jnp.abs(z - a) - jnp.log1p((x - z) ** 2),
}


@pytest.mark.parametrize(
    ("term", "kind"),
    [
        pytest.param(term, kind, id=name)
        for terms, kind in zip((HARMLESS, KINKS, JUMPS), Break, strict=True)
        for name, term in terms.items()
    ],
)
def test_breaks_in_x(term, kind):
    assert worst(term) == kind


@pytest.mark.parametrize(("centre", "spread"), [(1e4, 1), (1, 1e-3), (0, 1e5)])
def test_units_neither_hide_a_kink_nor_make_one(centre, spread):
    assert worst(KINKS["abs"], rows=centre + spread * ROWS) == Break.KINK
    assert worst(HARMLESS["a mixture"], rows=centre + spread * ROWS) == Break.NONE


def test_the_seam_of_a_circle():
    options = {"rows": ROWS.clip(-3, 3), "support": constraints.circular}
    assert worst(lambda a, x, z: jnp.cos(x - a), **options) == Break.NONE
    assert worst(lambda a, x, z: -((x - a) ** 2) / 8, **options) == Break.JUMP


def test_a_kink_that_few_rows_covariates_show():
    rows = np.c_[np.resize(ROWS, 20_000), np.arange(20_000) % 2000 == 7]
    assert worst(lambda a, x, z, c: -c[0] * jnp.abs(x - a), rows=rows, given=[1]) == Break.KINK


@pytest.mark.parametrize(("width", "found"), [(1e-5, True), (0.5, False)])
def test_a_bend_too_sharp_for_the_rows_shows_at_an_estimate(width, found):
    in_x = bound_to(lambda a, x, z: -jnp.hypot(x - a, np.full((), width))).along("x")
    assert not in_x.anywhere
    assert bool(in_x.near(np.zeros(1))) == found


@pytest.mark.parametrize(
    ("term", "kind"),
    [
        (lambda a, x, z: -((x - (z > a)) ** 2), Break.JUMP),
        (lambda a, x, z: -((x - a * (z > 0.3)) ** 2), Break.NONE),
        (lambda a, x, z: jnp.where(x > a, -x, -jnp.inf), Break.JUMP),
        (KINKS["abs"], Break.KINK),
        # So near 1, the rounding of the sigmoid makes large steps.
        (lambda a, x, z: jnp.log1p(-jax.nn.sigmoid(33 + a + x)), Break.NONE),
    ],
)
def test_breaks_in_a_parameter(term, kind):
    assert worst(term, "theta") == kind


def test_a_change_point_is_found_from_a_start_far_from_the_rows():
    rows = np.c_[ROWS, np.linspace(1900, 2000, 300)]
    term = lambda a, x, z, c: -((x - (c[0] > a)) ** 2)  # noqa: E731
    assert worst(term, "theta", rows=rows, given=[1]) == Break.JUMP


def truncated(base):
    return lambda a, x, z: dist.TruncatedDistribution(base(z, 1.0), low=-9.0).log_prob(x)


@pytest.mark.parametrize(
    ("term", "smooth", "steady"),
    [
        (lambda a, x, z: logsumexp(jnp.stack([a * z, x * z])), True, True),
        (truncated(dist.Normal), True, True),
        (truncated(dist.Laplace), False, True),
        (lambda a, x, z: -jnp.abs(z - a), False, False),
        (lambda a, x, z: a * (z > 0), False, False),
    ],
)
def test_a_joint_knows_how_smooth_it_is_in_its_latents(term, smooth, steady):
    joint = precision()(bound_to(term).joint)()
    assert (joint.smooth, joint.steady) == (smooth, steady)


def test_only_smooth_operations_spare_the_measurement():
    assert bound_to(lambda a, x, z: -((x - a) ** 4) + jnp.cos(x)).along("x").proven
    assert not bound_to(lambda a, x, z: jnp.tanh(x - a)).along("x").proven
