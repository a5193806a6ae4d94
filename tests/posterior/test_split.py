"""A joint that is split at its affine maps has the derivatives of the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent._numbers import as_float
from sm_latent.data import read_table
from sm_latent.frontends import bind
from sm_latent.posterior.marginals import ExactMarginal
from tests.example_models import Z_LIMIT, flat, slow, z_scores

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(64, 6)), RNG.normal(size=(6, 9)) / 2
TABLE = read_table(X).sample()
softplus = jax.nn.softplus

SUMS = {
    "experts": lambda W, x: -jnp.log1p(((x - W[:, 0]) @ W) ** 2).sum(),
    "Boltzmann machine": lambda W, x: softplus(x @ W + 1).sum() - ((x - W[:, 1]) ** 2).sum(),
    "two maps in turn": lambda W, x: jnp.sin((x @ W / 3) @ W.T).sum() + jnp.cos(x @ W).sum(),
    "differences": lambda W, x: -jnp.cosh(x[1:] - W[0, 0] * x[:-1]).sum(),
    "convolution": lambda W, x: jnp.tanh(jnp.convolve(x, W[:3, 0])).sum(),
    "a picture": lambda W, x: jnp.sin(W[:2, :2] @ x.reshape(2, 3).cumsum(1)).sum(),
}
OTHERS = {
    "two layers": lambda W, x: softplus(jnp.tanh(x @ W) @ W.T).sum(),
    "a product of two maps": lambda W, x: ((x @ W)[:6] * (x @ W**2)[3:]).sum(),
    "softmax": lambda W, x: jax.nn.logsumexp(x @ W),
    "a length": lambda W, x: -jnp.sqrt(1 + ((x @ W) ** 2).sum()),
    "a map that x chooses": lambda W, x: jnp.sin(x @ (W * jnp.tanh(x[0]))).sum(),
    "neighbours": lambda W, x: (jnp.sin(x @ W)[1:] * jnp.sin(x @ W)[:-1]).sum(),
}


@pytest.mark.parametrize("name", [*SUMS, *OTHERS])
def test_score_and_curvature_equal_those_of_the_whole_hessian(name):
    function = (SUMS | OTHERS)[name]
    model = sml.Model.from_log_joint(lambda p, x, z: function(p["W"], x), {"W": W})
    joint = bind(model, TABLE).joint()
    assert name in OTHERS or joint.split
    x, directions = as_float((X[0], X[1:3]))

    def found(W):
        marginal = ExactMarginal(joint, {"W": W}, x)
        parts = marginal.score(), marginal.curvature(), marginal.curvature(directions)
        return jnp.hstack([*parts, marginal.total_curvature(x**2)])

    def wanted(W):
        score, hessian = jax.grad(function, 1)(W, x), jax.hessian(function, 1)(W, x)
        along = (directions @ hessian * directions).sum(1)
        return jnp.hstack([score, jnp.diag(hessian), along, jnp.diag(hessian) @ x**2])

    both = jax.jit(lambda W: [jnp.stack(jax.jvp(f, (W,), (W**2,))) for f in (found, wanted)])
    np.testing.assert_allclose(*both(as_float(W)), rtol=1e-3, atol=1e-4)


FILTERS = RNG.normal(size=(6, 50)) / 2
PARAMS = {"gain": np.array(0.8), "shift": np.linspace(-0.3, 0.3, 6), "shape": np.array(1.7)}


def responses(p, x):
    return p["gain"] * (x - p["shift"]) @ FILTERS


def gamma_experts(p, x, z):
    return ((p["shape"] - 1) * jnp.log(z["z"]) - z["z"] * (1 + responses(p, x) ** 2 / 2)).sum()


def rectified_units(p, x, z):
    return (z["z"] * responses(p, x) - p["shape"] * z["z"] ** 2).sum() - 4 * x @ x


def integrated_experts(p, x):
    return -p["shape"] * jnp.log1p(responses(p, x) ** 2 / 2).sum()


def integrated_units(p, x):
    t = responses(p, x) / jnp.sqrt(2 * p["shape"])
    return (t**2 / 2 + jax.scipy.special.log_ndtr(t)).sum() - 4 * x @ x


def paired_model(joint):
    return sml.Model.from_log_joint(
        joint, PARAMS, latents={"z": sml.Latent(50, constraints.positive)}
    )


def integrated_objective(log_density, params):
    def row(x):
        score, hessian = jax.grad(log_density, 1)(params, x), jax.hessian(log_density, 1)(params, x)
        return score @ score / 2 + jnp.trace(hessian)

    return jax.vmap(row)(X).mean()


@pytest.mark.parametrize(
    ("joint", "integrated"),
    [(gamma_experts, integrated_experts), slow(rectified_units, integrated_units)],
)
def test_paired_latents_agree_with_their_integral(joint, integrated):
    model = paired_model(joint)
    assert bind(model, TABLE).joint().split.paired is not None
    answer = flat(*jax.jit(jax.value_and_grad(integrated_objective, 1), static_argnums=0)(
        integrated, PARAMS
    ))  # fmt: skip
    scores, errors = z_scores(model, PARAMS, X, answer)
    assert scores.max() < Z_LIMIT and errors.max() < 0.01 * np.abs(answer).max()


def test_latents_that_share_a_response_are_not_paired():
    def joint(p, x, z):
        return gamma_experts(p, x, z) + z["z"][0] * jnp.tanh(responses(p, x)[1])

    split = bind(paired_model(joint), TABLE).joint().split
    assert split is None or split.paired is None
