"""Designs and models that one level of groups cannot hold."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import sm_latent as sml
from tests.groups import mixed
from tests.groups.mixed import effects, fit

ROWS = mixed.table().assign(x=lambda rows: np.arange(len(rows)) % 5)


def observing(mean):
    def model(y, x, g):
        numpyro.sample("y", dist.Normal(numpyro.param("a", 0.0) + mean(x, g)), obs=y)

    return model


def crossed(x, g):
    with numpyro.plate("raters", 5):
        v = numpyro.sample("v", dist.Normal())
    return effects()[g] + v[x]


def home_and_away(x, g):
    u = effects()
    return u[g] - u[x]


def centred(_, g):
    u = effects()
    return (u - u.mean())[g]


def neighbours(_, g):
    numpyro.factor("smooth", -(jnp.diff(u := effects()) ** 2).sum())
    return u[g]


def below_a_latent_of_the_row(_, g):
    top = numpyro.sample("top", dist.Normal())
    with numpyro.plate("groups", 40):
        return numpyro.sample("u", dist.Normal(top))[g]


def with_the_groups_mean(x, g):
    sums, sizes = (jnp.zeros(40).at[g].add(one) for one in (x, 1))
    return (numpyro.param("b", 0.0) * sums / sizes + effects())[g]


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (crossed, "latent 'v'.*crossed or nested"),
        (home_and_away, "'y' uses the latents of another group"),
        (centred, "'y' uses the latents of another group"),
        (lambda _, g: effects()[g - 1], "'y' uses the latents of another group"),
        (neighbours, "'smooth' uses the latents of another group"),
        (below_a_latent_of_the_row, "'u' is in the groups' plate 'groups', but depends"),
        (lambda _, g: numpyro.sample("u", dist.Normal().expand([40]))[g], "put one in a plate"),
        (lambda _, g: effects(len(np.unique(g)))[g], "its size as a number"),
        (lambda _, g: effects(int(g.max()) + 1)[g], "its size as a number"),
        (with_the_groups_mean, "'y' gives a row another density alone than among other rows"),
    ],
)
def test_models(mean, message):
    with pytest.raises(sml.ModelError, match=message):
        fit(observing(mean), ROWS)


def test_a_covariate_of_the_group_must_be_constant_within_it():
    def mean(x, g):
        with numpyro.plate("groups", 40):
            return numpyro.sample("u", dist.Normal(0, 1 + x))[g]

    with pytest.raises(sml.DataError, match=r"own sites \['u'\] differs within the group site"):
        fit(observing(mean), ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["g", "x"]}, "Crossed or nested"),
        ({"groups": None}, "latent 'u'.*`groups=`"),
        ({"given": {"x": "x"}}, "name 'g' in `given=` too"),
        ({"clusters": "x"}, "`clusters` differs within the group"),
        ({"weights": ROWS.x.to_numpy()}, "`weights` differs within the group"),
        ({"lags": 2}, "no `lags` with `groups`"),
    ],
)
def test_arguments(options, message):
    with pytest.raises((sml.ModelError, sml.DataError), match=message):
        fit(mixed.model, ROWS, **options)


def test_a_known_label_in_another_type():
    rows = ROWS.assign(g=ROWS.g.str[5:].astype(int))
    density = sml.Density(mixed.model, mixed.TRUTH, like=rows, **mixed.READING)
    with pytest.raises(sml.DataError, match="'7' is written like a known one"):
        density.predict(rows[rows.g == 7].astype({"g": str}))


def test_a_row_with_no_group():
    with pytest.raises(sml.DataError, match="no label for row 3"):
        fit(mixed.model, ROWS.assign(g=ROWS.g.mask(ROWS.index == 3)))
