"""Each geometry's maps agree with each other, in a row that mixes them all."""

import jax
import numpy as np
from numpyro.distributions import constraints
from scipy.integrate import trapezoid

from sm_latent._numbers import precision
from sm_latent.data import Layout
from sm_latent.geometry import Columns, Support

SUPPORTS = [
    constraints.greater_than(1.0),
    constraints.real,
    constraints.interval(2.0, 5.0),
    constraints.circular,
    constraints.less_than(4.0),
    constraints.positive,
]
ROWS = np.random.default_rng(0).uniform(2, 3, (50, 6))
COLUMNS = Columns.measure(ROWS, Support.parse(SUPPORTS, Layout((6,))))
U = np.random.default_rng(1).normal(size=(7, 6)).astype(np.float32)


def test_maps_land_in_the_support_with_the_stated_jacobian():
    bend = np.linspace(0.5, 2, 6)
    for to_row in (COLUMNS.from_free, lambda u: COLUMNS.constrain(u, bend)):
        (x, log_jacobian), (derivative, _) = jax.jvp(to_row, (U,), (np.ones_like(U),))
        assert not COLUMNS.outside(np.asarray(x)).any()
        np.testing.assert_allclose(log_jacobian, np.log(np.abs(derivative)), atol=1e-5)


def test_the_weight_vanishes_at_each_boundary_and_has_the_stated_derivative():
    (h, stated), (derivative, _) = jax.jvp(COLUMNS.weight, (ROWS,), (np.ones_like(ROWS),))
    np.testing.assert_allclose(stated, derivative, atol=1e-5)
    t = (ROWS[:, 0] - 1) / np.median(ROWS[:, 0] - 1)
    np.testing.assert_allclose(h[:, 0], t**2 / (1 + t**2), rtol=1e-5)
    on_ends = COLUMNS.weight(np.array([1.0, 0, 5, 0, 4, 0]))[0]
    np.testing.assert_array_equal(on_ends, [0, 1, 0, 1, 0, 0])


@precision()
def test_spare_coordinates_have_unit_mass():
    u = np.linspace(-1, 1, 401)[:, None] * np.where(COLUMNS.support.circular, np.pi, 8)
    mass = trapezoid(np.exp(COLUMNS.spare_log_density(u)), u, axis=0)
    np.testing.assert_allclose(mass, 1)


def test_the_mean_of_angles_is_circular():
    x = np.array([[2.0, 2, 2, 3.0, 2, 2], [3, 3, 3, -2.9, 3, 3]])
    mean = COLUMNS.project(COLUMNS.embed(x)[0].mean(0))
    np.testing.assert_allclose(mean, [2.5, 2.5, 2.5, 0.05 - np.pi, 2.5, 2.5])
