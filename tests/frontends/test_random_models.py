"""Models built at random from NumPyro's parts. Each is refused, or means what it means there."""

from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density

import sm_latent as sml
from sm_latent._jax import evaluate
from sm_latent._numbers import as_float
from sm_latent.data import read_table
from sm_latent.frontends import bind

WIDTH = 3
PRIORS = [
    lambda m, s: dist.Normal(m, s),
    lambda m, s: dist.Gamma(1 + s, jnp.exp(-m / 4)),
    lambda m, s: dist.Beta(1 + s, 1 + m**2),
    lambda m, s: dist.Laplace(m, s),
    lambda m, s: dist.TransformedDistribution(
        dist.Gamma(2.0), dist.transforms.AffineTransform(0.0, s)
    ),
]


def block(rng, name):
    """A piece of a model, `(state, x, c, hoist) -> state`, under some handlers."""
    prior, start = PRIORS[rng.integers(len(PRIORS))], rng.normal(size=WIDTH)
    weight, seen = rng.uniform(0.5, 2), rng.random(WIDTH) < 0.7

    def scale():
        return numpyro.param(f"{name}s", 1.3, constraint=constraints.positive)

    def latent(state, x, c, hoist):
        return state + numpyro.sample(f"{name}z", prior(state, scale()))

    def plated(state, x, c, hoist):
        mean = numpyro.param(f"{name}m", start)
        with numpyro.plate(f"{name}p", WIDTH):
            z = numpyro.sample(f"{name}z", prior(mean * c, scale()))
            numpyro.sample(f"{name}x", dist.StudentT(4.0, z + state), obs=x)
        return numpyro.deterministic(f"{name}d", z.mean())

    def factor(state, x, c, hoist):
        numpyro.factor(f"{name}f", -scale() * (x - state * c) ** 2 - numpyro.param(f"{name}s", 1.3))
        return state

    def binary(state, x, c, hoist):
        return state + scale() * numpyro.sample(f"{name}h", dist.Bernoulli(logits=state))

    def loop(state, x, c, hoist):
        # NumPyro cannot set a parameter inside `scan`, so its copy declares them before.
        outside = hoist and scale()

        def step(h, x):
            s = outside if hoist else scale()
            with handlers.scale(scale=weight):
                h = numpyro.sample(f"{name}z", prior(h / 2, s))
            numpyro.sample(f"{name}x", dist.Normal(h + c, s), obs=x)
            return h, h

        return scan(step, state, x)[1].mean()

    def conditioned_loop(state, x, c, hoist):
        s = scale()

        def step(h, _):
            with numpyro.plate(f"{name}p", 2):
                z = numpyro.sample(f"{name}z", dist.Gamma(1 + s, jnp.exp(h / 4)))
            return numpyro.sample(f"{name}x", dist.Normal(z.sum(), s)), None

        with handlers.condition(data={f"{name}x": x}):
            return scan(step, state, None, length=WIDTH)[0]

    def branch(state, x, c, hoist):
        def side(sign):
            return lambda state: numpyro.sample(f"{name}z", prior(sign * state, scale()))

        return cond(c > 0, side(1.0), side(-0.5), state + 1)

    def reparametrised(state, x, c, hoist):
        with handlers.reparam(config={f"{name}z": LocScaleReparam(0)}):
            return numpyro.sample(f"{name}z", dist.Normal(state, scale()))

    def masked(state, x, c, hoist):
        with handlers.mask(mask=seen):
            numpyro.sample(f"{name}x", dist.Normal(state + start, scale()), obs=x)
        return state

    pieces = [
        latent,
        plated,
        factor,
        binary,
        loop,
        conditioned_loop,
        branch,
        reparametrised,
        masked,
    ]
    piece = pieces[rng.integers(len(pieces))]
    around = [
        lambda: handlers.scope(prefix=f"in{name}"),
        lambda: handlers.scale(scale=3),
        lambda: handlers.scale(scale=weight),
        lambda: handlers.mask(mask=True),
        lambda: handlers.substitute(data={f"{name}s": 0.7}),
        lambda: handlers.condition(data={f"{name}h": 1}),
    ]
    chosen = rng.choice(len(around), rng.integers(3), replace=False)

    def handled(*args):
        with ExitStack() as stack:
            for i in chosen:
                stack.enter_context(around[i]())
            return piece(*args)

    return handled


def noisy(state, x, c, hoist):
    return state + jax.random.normal(numpyro.prng_key())


def hidden(state, x, c, hoist):
    with handlers.block():
        return state + numpyro.sample("hidden", dist.Normal())


def random_model(seed):
    rng = np.random.default_rng(seed)
    pieces = [block(rng, name) for name in "abc"[: rng.integers(1, 4)]]
    if faulty := rng.random() < 0.15:
        pieces.insert(rng.integers(len(pieces) + 1), (noisy, hidden)[rng.integers(2)])

    def model(x, c, hoist=False):
        state = numpyro.param("start", 0.2) * c
        for piece in pieces:
            state = piece(state, x, c, hoist)
        numpyro.sample("last", dist.Normal(state).expand([WIDTH]).to_event(1), obs=x)

    return model, faulty


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))]
)
def test_the_log_joint_and_its_gradients_are_numpyros(seed):
    (model, faulty), rng = random_model(seed), np.random.default_rng([seed, 1])
    table = read_table(rng.normal(size=(30, WIDTH + 1)), given={"c": WIDTH})
    if faulty:
        with pytest.raises(sml.ModelError, match="random draw"):
            bind(model, table.sample())
        return
    description = bind(model, table.sample()).description
    x, c = table.rows()[0], table.covariates()[0]
    params = jax.tree.map(lambda p: p * rng.uniform(0.5, 1.5, p.shape), description.params)
    z = {
        name: rng.integers(2) if one.support.is_discrete else rng.uniform(0.1, 0.9, one.shape)
        for name, one in description.latents.items()
    }

    def ours(params, x, z):
        return sum(description.terms(params, x, lambda name, _: z[name], c).values())

    def theirs(params, x, z):
        sites = handlers.trace(handlers.seed(model, 0)).get_trace(x, c[0], hoist=True)
        free = {n for n, s in sites.items() if s["type"] == "sample" and not s["is_observed"]}
        assert free == set(z)
        values = params | z
        # In a scope, NumPyro looks up the sites of a loop or a branch by their inner names.
        inner = {name.split("/")[-1]: value for name, value in values.items()}
        return log_density(model, (x, c[0]), {"hoist": True}, inner | values)[0]

    def with_gradients(function):
        with numpyro.validation_enabled(False):
            found = evaluate(jax.value_and_grad(function, (0, 1, 2)), *as_float((params, x, z)))
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(found)])

    expected = with_gradients(theirs)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(with_gradients(ours), expected, rtol=1e-4, atol=1e-4)
