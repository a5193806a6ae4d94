"""What the plots draw, read back from their axes."""

import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.container import BarContainer
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent import plots
from tests.sampling import examples
from tests.supports import laws

# As mathematics, the first would not parse.
LABELS = [r"$\nothing_$ <b>", "Ωμέγα / цена"]
NORMAL = sml.Model.from_log_joint(
    lambda p, x, z: -0.5 * ((x - p["mean"]) ** 2).sum(), {"mean": np.zeros(2)}
)


@pytest.fixture
def ax():
    """Axes that must render when the test is over."""
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), dpi=30)


def normal(mean, labels=LABELS):
    return sml.Density(NORMAL, {"mean": mean}, like=pd.DataFrame(np.eye(2), columns=labels))


def outlines(ax):
    """For each source, the points on each level, from the outermost inwards."""
    sets = [one for one in ax.collections if isinstance(one, ContourSet)]
    return [[path.vertices for path in one.get_paths()] for one in sets]


def test_contours_hold_the_stated_masses_and_match_columns_by_name(ax):
    true = normal([3.0, 1.0], LABELS[::-1])
    assert plots.contours(normal([0.0, 2.0]), true, ax=ax) is ax
    for levels, centre in zip(outlines(ax), ([1, 3], [0, 2]), strict=True):
        for points, mass in zip(levels, (0.95, 0.75, 0.5, 0.25), strict=True):
            radii = np.linalg.norm(points - centre, axis=1)
            np.testing.assert_allclose(radii, np.sqrt(-2 * np.log1p(-mass)), rtol=0.03)
    assert [ax.get_xlabel(), ax.get_ylabel()] == LABELS


def test_contours_of_data_stay_in_the_support_and_wrap(ax):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"size": rng.exponential(size=3000), "angle": rng.vonmises(0, 2, 3000) % (2 * np.pi)}
    )
    model = sml.Model.from_log_joint(
        lambda p, x, z: p["pull"] * jnp.cos(x[1]) - x[0],
        {"pull": 2.0},
        support=[constraints.positive, constraints.circular],
    )
    plots.contours(
        sml.Density(model, {"pull": 2.0}, like=data), data, columns=["angle", "size"], ax=ax
    )
    assert ax.get_xlim() == pytest.approx((0, 2 * np.pi))
    assert ax.get_ylim()[0] == 0
    for levels in outlines(ax):
        angle, size = levels[-1].T
        assert size.min() < 0.1 < size.max() < 1.5  # The peak is at the boundary.
        assert angle.min() < 0.1 and angle.max() > 6.18 and np.cos(angle).min() > 0.3


def test_contours_name_a_wrong_column():
    with pytest.raises(sml.DataError, match="'other'"):
        plots.contours(normal([0.0, 0.0]), columns=(LABELS[0], "other"))


def share_within_the_second_contour(ax):
    points, contours = ax.collections
    return contours.get_paths()[1].contains_points(points.get_offsets()).mean()


def test_the_ternary_plot_holds_the_stated_mass(ax):
    alpha, rng = np.array([6.0, 10, 4, 5]), np.random.default_rng(0)
    x = rng.dirichlet(alpha, 2000)
    density = sml.Density(laws.dirichlet(4), {"alpha": alpha}, like=x)
    assert plots.ternary(density, x, ax=ax) is ax
    assert share_within_the_second_contour(ax) == pytest.approx(0.75, abs=0.05)
    points = ax.collections[0].get_offsets()
    np.testing.assert_allclose(points.mean(0), [0.6, 0.2 * 0.75**0.5], atol=0.01)
    with pytest.raises(sml.ModelError, match="on a sphere"):
        plots.sphere(density)


def test_the_map_of_a_sphere_holds_the_stated_mass(ax):
    eta = np.array([8.0, -10, 6])
    x = laws.fisher_law(eta).rvs(2000, random_state=0)
    density = sml.Density(laws.fisher(3), {"eta": eta}, like=x)
    assert plots.sphere(density, x, ax=ax) is ax
    assert share_within_the_second_contour(ax) == pytest.approx(0.75, abs=0.05)
    with pytest.raises(sml.DataError, match="three of one sphere"):
        plots.sphere(density, columns=[0, 1, 1])


def test_bars_tell_a_wrong_density_from_the_floor(ax):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 2)), columns=LABELS)
    right = plots.repeated_distances(normal([0.0, 0.0]), data, repeats=5)
    wrong = plots.repeated_distances(normal([1.0, 0.0]), normal([0.0, 0.0]), repeats=5)
    assert right["learned"].mean() == pytest.approx(right["true"].mean(), rel=0.25)
    assert wrong["learned"].min() > 0.3 > 2 * wrong["true"].max()

    plots.total_variation(dict(zip(LABELS, (right, wrong), strict=True)), ax=ax)
    groups = [one for one in ax.containers if isinstance(one, BarContainer)]
    for bars, side in zip(groups, ("true", "learned"), strict=True):
        np.testing.assert_allclose(bars.datavalues, [right[side].mean(), wrong[side].mean()])
        lengths = np.ptp(bars.errorbar.lines[2][0].get_segments(), axis=1)[:, 1]
        np.testing.assert_allclose(lengths / 2, [right[side].std(), wrong[side].std()])
    assert [label.get_text() for label in ax.get_xticklabels()] == LABELS


def test_too_few_rows_for_two_samples_are_refused():
    with pytest.raises(sml.DataError, match="Two samples of 8 rows"):
        plots.repeated_distances(normal([0.0, 0.0]), np.ones((10, 2)), rows=8)


def test_history_joins_the_steps_that_were_measured(ax):
    columns = {"objective": [3.0, 2.0, 1.0], "held_out": [4.0, np.nan, 2.5], "r_hat": np.nan}
    table = pd.DataFrame(columns, index=[1, 2, 3])
    training, held_out = plots.history(table, ax=ax).lines
    np.testing.assert_array_equal(training.get_ydata(), [3, 2, 1])
    np.testing.assert_array_equal(held_out.get_xydata(), [[1, 4], [3, 2.5]])
    with pytest.raises(sml.ModelError, match="did not measure 'r_hat'"):
        plots.history(table, "r_hat")


def test_graph_draws_the_edges_that_are_not_zero(ax):
    labels = [*LABELS, "c"]
    edges = np.array([[0, 0.1, 0], [0.1, 0, -0.6], [0, -0.6, 0]])
    params = {"edges": edges, "diagonal": np.ones(3), "linear": np.zeros(3)}
    like = pd.DataFrame(np.eye(3), columns=labels)
    density = sml.Density(sml.families.TruncatedGaussianGraph(), params, like=like)
    lines, nodes = plots.graph(density, ax=ax).collections
    np.testing.assert_allclose(lines.get_segments(), nodes.get_offsets()[[[0, 1], [1, 2]]])
    assert lines.get_linewidths()[0] < lines.get_linewidths()[1]
    assert [text.get_text() for text in ax.texts] == labels
    for weights, count in ((edges.clip(max=0), 1), (0 * edges, 0)):
        drawn = plots.graph(weights, ax=Figure().subplots())
        assert len(drawn.collections[0].get_segments()) == count
    with pytest.raises(sml.DataError, match="symmetric"):
        plots.graph(np.triu(edges))


def test_predictions_draw_the_mean_and_the_quantiles(ax):
    table = pd.DataFrame({"t": np.linspace(-1, 1, 9), "group": "c"})
    law = examples.regression_law(table)
    assert plots.predictions(examples.regression(), table, "t", ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.c_[table.t, law.mean()], atol=1e-3)
    for band, tail in zip(ax.collections, (0.025, 0.25), strict=True):
        t, y = band.get_paths()[0].vertices.T
        levels = examples.regression_law(pd.DataFrame({"t": t, "group": "c"})).cdf(y)
        error = np.sqrt(tail * (1 - tail) / 4000)
        np.testing.assert_allclose(np.abs(levels - 0.5), 0.5 - tail, atol=5 * error)
    assert [ax.get_xlabel(), ax.get_ylabel()] == ["t", "y"]


def test_predictions_pool_the_rows_of_each_level(ax):
    table = examples.simulate_regression(90)
    plots.predictions(examples.regression(), table, "group", ax=ax)
    means = table.assign(y=examples.regression_law(table).mean()).groupby("group").y.mean()
    np.testing.assert_allclose(ax.lines[0].get_ydata(), means, atol=0.3)
    assert [label.get_text() for label in ax.get_xticklabels()] == list("abc")
    assert len(ax.collections[0].get_offsets()) == 90
    with pytest.raises(sml.DataError, match="`covariate` must be one of"):
        plots.predictions(examples.regression(), table, "y")
    with pytest.raises(sml.ModelError, match="with covariates"):
        plots.predictions(normal([0.0, 0.0]), table, "t")
