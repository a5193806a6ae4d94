"""Which binary units are summed in closed form, and that the sum is then right."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent.data import read_table
from sm_latent.frontends import bind
from sm_latent.model.interactions import Form, structure

ROWS = read_table(np.random.default_rng(0).normal(size=(20, 2))).sample()
UNITS = 300


def by_logits(x):
    W, c = numpyro.param("W", np.zeros((2, UNITS))), numpyro.param("c", np.zeros(UNITS))
    h = numpyro.sample("h", dist.Bernoulli(logits=c).to_event(1))
    numpyro.factor("energy", x @ W @ h - x @ x / 2)


def by_probabilities(x):
    W = numpyro.param("W", np.zeros((2, UNITS)))
    with numpyro.plate("units", UNITS):
        h = numpyro.sample("h", dist.Bernoulli(jax.nn.sigmoid(numpyro.param("c", 0.0))))
        numpyro.factor("energy", jnp.tanh(x @ W) * (2 * h - 1))
    numpyro.sample("x", dist.Normal(), obs=x)


def by_cancelling(x):
    W = numpyro.param("W", np.zeros((2, UNITS)))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    mean = W @ numpyro.sample("h", dist.Bernoulli(logits=np.zeros(UNITS)))
    numpyro.sample("x", dist.Normal(mean, sigma), obs=x)
    numpyro.factor("coupling", mean @ mean / (2 * sigma**2))


@pytest.mark.parametrize("model", [by_logits, by_probabilities, by_cancelling])
def test_a_boltzmann_machine_takes_one_gradient(model):
    plan = bind(model, ROWS).discrete
    assert plan.units.all() and plan.linear


@pytest.mark.parametrize(
    "coupling",
    [
        lambda c, h: jnp.maximum(c - 20, 0) * h.prod(),
        lambda c, h: jnp.exp(10 * (c - 25)) * h[0] * h[1],
        lambda c, h: jnp.where(c > 20, h.sum() ** 2, 0),
        lambda c, h: jax.nn.relu(c - 20 + h[0] + h[1] - 6),
    ],
)
def test_units_that_interact_only_far_from_the_start(coupling):
    model = sml.Model.from_log_joint(
        lambda p, x, z: x[0] * z["h"].sum() - x @ x / 2 - coupling(p["c"], z["h"]),
        {"c": 0.0},
        latents={"h": sml.Latent(2, constraints.boolean)},
    )
    states = np.array(list(itertools.product((0.0, 1.0), repeat=2)))
    weights = jax.nn.softmax(jnp.array([h.sum() - coupling(25.0, h) for h in states]))
    score = sml.Density(model, {"c": 25.0}, like=ROWS.rows()).score([[1.0, 0.0]])
    assert score[0, 0] == pytest.approx(float(weights @ states.sum(1)) - 1, abs=1e-5)


@pytest.mark.parametrize("logit", [-np.inf, np.inf])
def test_a_unit_that_is_pinned_is_not_summed_as_a_free_one(logit):
    def model(x):
        h = numpyro.sample("h", dist.Bernoulli(logits=np.array([0, logit])))
        numpyro.factor("energy", numpyro.param("a", 1.0) * x[0] * h[1] - x @ x / 2)

    score = sml.Density(model, {"a": 1.0}, like=ROWS.rows()).score([[0.0, 0.0]])
    assert score[0, 0] == pytest.approx(float(logit > 0))


A = np.random.default_rng(1).uniform(0.5, 1, (4, 4)).astype(np.float32)
STEPS = [
    jnp.tanh,
    jnp.square,
    jnp.cumsum,
    jnp.sort,
    jax.nn.softplus,
    lambda v: v[::-1],
    lambda v: A @ v,
    lambda v: A[0] * v + 1,
    lambda v: v * v[::-1],
    lambda v: v / A[1],
    lambda v: v[np.array([2, 0, 0, 1])],
    lambda v: v.reshape(2, 2).T.ravel(),
    lambda v: (v[:, None] * A).sum(0),
    lambda v: (v[:, None] * A).sum(1),
    lambda v: jnp.einsum("i,ij,ij->i", v, A, v[:, None] * A),
    lambda v: jnp.einsum("i,ij->j", v, v[:, None] * A),
    lambda v: jnp.concatenate(jnp.split(v, 2)[::-1]),
    lambda v: jnp.stack([*v[1:], v[0]]),
    lambda v: jnp.where(A[2] > 0.7, v, v[::-1]),
    lambda v: jnp.where(v > 0.5, v[0], 2.0),
    lambda v: jnp.asarray(A)[(v > 0.5).astype(int)].sum(1),
    lambda v: v.at[1].set(v[2]),
]


def test_no_form_is_claimed_that_brute_force_denies():
    rng, forms = np.random.default_rng(0), []
    states = np.array(list(itertools.product((0, 1), repeat=4)), np.float32)
    for _ in range(80):
        steps = [STEPS[i] for i in rng.integers(len(STEPS), size=3)]

        def function(v, steps=steps):
            for step in steps:
                v = step(v)
            return v @ A[3]

        forms.append(structure(function, states[0], np.ones(4, bool)).form)
        if forms[-1] < Form.COUPLED:
            values = jax.vmap(function)(states)
            gains = values[np.array([8, 4, 2, 1])] - values[0]
            if forms[-1] == Form.LINEAR:
                gains = jax.grad(function)(np.full(4, 0.5, np.float32))
            np.testing.assert_allclose(values[0] + states @ gains, values, rtol=1e-4)
    assert set(forms) == {Form.LINEAR, Form.ADDITIVE, Form.COUPLED}
