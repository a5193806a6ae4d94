"""Saved fits: what comes back, what is refused, and files that earlier releases wrote."""

import datetime
import inspect
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5netcdf
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent.fitting.storage import codec, settings
from tests import closed_forms as exact
from tests.example_models import fit, gaussian

X = np.random.default_rng(0).normal(size=(500, 2)) * [1, 2] + [3, -1]
FILES = Path(__file__).parent / "saved"


@pytest.fixture
def path(tmp_path):
    fit(gaussian, X).save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def reopened(result, model, folder):
    result.save(folder / "again.nc")
    return sml.load(folder / "again.nc", model)


def assert_identical(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(
    "labels",
    [
        ["濃度 µg/m³", "$a$ <b>"],
        [7, 3],
        [("wind", 1), ("wind", 2.5)],
        [pd.Timestamp("2020-01-01", tz="UTC"), datetime.date(2020, 1, 2)],
    ],
)
def test_a_fit_comes_back_whole(labels, tmp_path):
    index = pd.MultiIndex.from_product([["a", "б"], range(250)], names=["site", None])
    table = pd.DataFrame(X, index, labels)
    objective = sml.Implicit(scale={labels[0]: 1.0, labels[1]: 2.0})
    result = fit(gaussian, table, objective=objective, held_out=table[:50], transform="standardize")
    loaded = reopened(result, gaussian, tmp_path)
    assert_identical(loaded.params, result.params)
    assert loaded.converged is True
    assert loaded._record.objective == objective
    assert loaded._bound.sample.row_labels.equals(index)
    pd.testing.assert_frame_equal(loaded.history, result.history)
    pd.testing.assert_frame_equal(loaded.summary(), result.summary(), check_exact=True)
    np.testing.assert_array_equal(loaded.score(table.iloc[:, ::-1]), result.score(table))
    assert str(loaded) == str(result)


def test_nested_parameters_are_exact_in_either_precision(tmp_path):
    start = {"net/1": {"layers": [{"b": 0.1}, {"b": 0.2}]}}
    model = sml.Model.from_log_joint(
        lambda p, x, z: -((x - jnp.stack(jax.tree.leaves(p))) ** 2).sum() / 2, start
    )
    with jax.enable_x64(True):
        result = fit(model, X)
        result.save(tmp_path / "fit.nc")
    with jax.enable_x64(False):
        assert_identical(sml.load(tmp_path / "fit.nc", model).params, result.params)


def test_the_file_is_plain_netcdf(path):
    with xarray.open_dataset(path, engine="h5netcdf") as file:
        assert file.attrs["format_version"] == 3
        np.testing.assert_allclose(file["params_mean"], X.mean(0), atol=1e-3)
        np.testing.assert_array_equal(file["data_values"], X)


def test_the_names_in_a_file_never_change(tmp_path):
    """If this fails after a field was renamed or moved, mend the storage, and not these lists."""
    rng, wards = np.random.default_rng(0), ["east", "west", "shut"]
    table = pd.DataFrame({"patient": np.arange(120) // 20, "dose": rng.normal(size=120)})
    table["ward"] = pd.Categorical(rng.choice(wards[:2], 120), wards)
    table["cured"] = rng.choice(["no", "yes"], 120)

    def log_joint(p, x, z, dose, ward):
        return x * (p["slope"] * dose + p["step"] * ward)

    start = {"slope": 0.0, "step": 0.0}
    model = sml.Model.from_log_joint(log_joint, start, support=constraints.boolean)
    with pytest.warns(sml.FitWarning, match="6 clusters"):
        result = fit(model, table, given={"dose": "dose", "ward": "ward"}, clusters="patient")
        result.summary()
    result.save(tmp_path / "fit.nc")
    with h5netcdf.File(tmp_path / "fit.nc") as file:
        assert list(file.attrs) == ["format", "format_version", "manifest", "sha256"]
        assert file["data_covariates"].dimensions == ("axis0_120", "axis1_2")
        saved = json.loads(file.attrs["manifest"], object_hook=lambda one: one.get("$tuple", one))

    parts = {key: one for key, one in saved.items() if isinstance(one, dict)}
    assert {key: " ".join(one) for key, one in ({"": saved} | parts).items()} == {
        "": "params data held_out whole transform prior model objective engine record findings "
        "history free uncertainty sandwich",
        "params": "slope step",
        "data": "values row_shape columns index index_names incomplete covariates given arguments "
        "groups ignored header text dependence",
        "model": "family log_prior rows covariates latents log_joint support kinds latent_support",
        "objective": "class settings text scale noisy needs_curvature",
        "engine": "class settings text",
        "record": "converged method reason seed rows empty_rows averaged restarts",
        "history": "objective held_out acceptance divergences r_hat stage likelihood_gain",
        "free": "theta at_edge l1 curvature names_at_edge names_with_l1",
        "sandwich": "theta free root step noise_root error flat flat_tolerance uncurved "
        "uncurved_tolerance lone lone_tolerance df lags visits debiased findings",
    }
    data = saved["data"]
    assert data["given"] == [["dose", None, []], ["ward", wards, ["shut"]]]
    assert data["arguments"] == [["dose", 0, False], ["ward", 1, True]]
    assert data["text"] == [["cured", ["no", "yes"]]]
    assert list(data["dependence"]) == ["keys", "lags", "columns", "weights"]
    for findings in (saved["findings"], saved["sandwich"]["findings"]):
        assert "6 clusters" in dict(findings)["few clusters"]

    engine = ["chains", "draws", "frame"]
    for value, name, arguments in [
        (sml.Implicit(), "Implicit", ["regularization", "scale", "margin", "cap"]),
        (sml.Likelihood(), "Likelihood", []),
        (sml.Sliced(), "Sliced", ["projections", "scale"]),
        (sml.Denoising(0.1), "Denoising", ["sigma", "levels", "scale"]),
        (sml.ParzenExplicit(0.1), "ParzenExplicit", ["sigma"]),
        (sml.ParzenImplicit(0.1), "ParzenImplicit", ["sigma"]),
        (sml.HMC(), "HMC", [*engine, "steps"]),
        (sml.NUTS(), "NUTS", [*engine, "max_tree_depth"]),
        (sml.Enumerate(), "Enumerate", [*engine, "steps"]),
        (sml.Quadrature(), "Quadrature", [*engine, "steps"]),
    ]:
        described = settings._describe(value)
        assert (described["class"], list(described["settings"])) == (name, arguments)


def test_every_argument_of_every_public_objective_and_engine_is_saved():
    public = {getattr(sml, name) for name in sml.__all__} - {sml.Engine, sml.Explicit}
    bases = sml.Engine, settings.Objective
    kinds = [one for one in public if isinstance(one, type) and issubclass(one, bases)]
    assert dict(settings._CLASSES.values()) == {
        kind: tuple(inspect.signature(kind).parameters) for kind in [*kinds, settings.Orthant]
    }


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float64(0.5), '{"$scalar": ["float64", 0.5]}'),
        (-np.inf, '{"$float": "-inf"}'),
        ({(1, "a"): b"\xff"}, '{"$dict": [[{"$tuple": [1, "a"]}, {"$bytes": "ff"}]]}'),
        ({"$float": "nan"}, '{"$dict": [["$float", "nan"]]}'),
        (pd.Timestamp("2020-01-02 03:00"), '{"$timestamp": "2020-01-02T03:00:00"}'),
        (datetime.date(2020, 1, 2), '{"$date": "2020-01-02"}'),
        (pd.Timedelta(hours=1), '{"$timedelta": "0 days 01:00:00"}'),
        (pd.Period("2020-01"), '{"$period": ["2020-01", "M"]}'),
        (pd.Interval(0, 2), '{"$interval": [0, 2, "right"]}'),
        (
            jax.random.key(3),
            '{"$key": {"$array": {"variable": "array", "dtype": "uint32", "shape": [2]}}}',
        ),
    ],
)
def test_values_that_json_lacks(value, text):
    arrays = {}
    assert json.dumps(codec.encode(value, arrays)) == text
    again = json.loads(text, object_hook=lambda node: codec.decode(node, arrays))
    assert type(again) is type(value) and again == value


def test_truncated_and_altered_files(path):
    whole = path.read_bytes()
    place = whole.index(X[5].tobytes())
    altered = whole[:place] + bytes(8) + whole[place + 8 :]
    for content in (b"", whole[:100], whole[: len(whole) // 2], whole[:-1], altered):
        path.write_bytes(content)
        with pytest.raises(sml.DataError, match=r"fit\.nc is truncated or damaged"):
            sml.load(path, gaussian)


def test_newer_and_foreign_files(path):
    with h5netcdf.File(path, "a") as file:
        file.attrs["format_version"] = 4
    with pytest.raises(sml.DataError, match=r"fit\.nc has format version 4.*newer"):
        sml.load(path, gaussian)
    other = xarray.Dataset({"x": ("n", np.ones(3))})
    for write in (lambda: other.to_netcdf(path, engine="h5netcdf"), lambda: path.write_text("a,b")):
        write()
        with pytest.raises(sml.DataError, match=r"fit\.nc is not an sm_latent file"):
            sml.load(path, gaussian)


def written_out(power=2, shift=0.0, start=None, **options):
    def log_joint(p, x, z):
        return shift - (jnp.abs((x - p["mean"]) / p["scale"]) ** power).sum() / 2

    start = start or {"mean": np.ones(2), "scale": np.full(2, 5.0)}
    return sml.Model.from_log_joint(log_joint, start, **options)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (written_out(start={"mean": np.ones(2), "scale": np.ones(2), "c": 1.0}), "parameters are"),
        (written_out(start={"mean": np.ones(2), "scale": 1.0}), "'scale' has the shape"),
        (written_out(power=2.01), "log joint differs"),
        (written_out(latents={"z": sml.Latent(())}), "latents"),
        (written_out(support=constraints.greater_than(-50.0)), "support"),
    ],
)
def test_another_model_is_refused(path, model, cause):
    with pytest.raises(sml.ModelError, match=rf"does not match the fit in .*fit\.nc: .*{cause}"):
        sml.load(path, model)


def test_the_same_density_in_other_coordinates_is_accepted(path):
    """Here the scale is unconstrained, so the saved θ means something else."""
    loaded, original = sml.load(path, written_out(shift=7.0)), sml.load(path, gaussian)
    assert_identical(loaded.params, original.params)
    np.testing.assert_allclose(loaded.score(X), original.score(X), atol=1e-5)
    np.testing.assert_allclose(loaded.covariance(), original.covariance(), 1e-3, 1e-8)


def test_a_file_opens_that_gave_a_density_to_latents_outside_a_factors_support():
    def model(x, scale=1.0):
        z = numpyro.sample("z", dist.Normal())
        numpyro.factor("p", dist.Exponential(1.0).log_prob(z))
        numpyro.sample("x", dist.Normal(z + numpyro.param("m", 0.0), scale), obs=x)

    path = FILES / "version_2_wall.nc"
    assert sml.load(path, model).params["m"] == pytest.approx(3.12918758)
    with pytest.raises(sml.ModelError, match="log joint differs"):
        sml.load(path, lambda x: model(x, 2.0))


def test_an_objective_that_is_code_needs_its_errors_computed_first(tmp_path):
    result = fit(gaussian, X, objective=sml.Explicit(lambda x: -jnp.tanh(x - X.mean(0))))
    with pytest.raises(sml.ModelError, match=r"Explicit.*not saved"):
        reopened(result, gaussian, tmp_path).summary()
    table = result.summary()
    twice = reopened(reopened(result, gaussian, tmp_path), gaussian, tmp_path)
    pd.testing.assert_frame_equal(twice.summary(), table)
    assert "Explicit" in str(twice)


def test_a_penalty_and_an_engine_are_not_needed_again(tmp_path):
    class Mine(sml.HMC):
        pass

    result = fit(gaussian, X, penalty=lambda p: (p["mean"] ** 2).sum() / 100)
    result = sml.Fit(result._bound, replace(result._record, engine=Mine(chains=6)))
    loaded = reopened(result, gaussian, tmp_path)
    assert loaded._record.engine == sml.HMC(chains=6)
    pd.testing.assert_frame_equal(loaded.summary(), result.summary())


def test_a_kill_during_a_write_leaves_the_previous_file(path):
    before = path.read_bytes()
    code = (
        "import os, sys, numpy, sm_latent\n"
        "assert not {'arviz', 'xarray', 'matplotlib', 'h5py'} & set(sys.modules)\n"
        "from sm_latent.fitting.storage import container\n"
        "os.fsync = lambda file: (os.ftruncate(file, 1000), os.kill(os.getpid(), 9))\n"
        "container.write(sys.argv[1], {'x': numpy.ones(9999)})"
    )
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == -9
    assert [one.stat().st_size for one in path.parent.glob(".*.partial")] == [1000]
    assert path.read_bytes() == before


def test_a_missing_directory_is_named(path):
    with pytest.raises(FileNotFoundError, match="no directory"):
        sml.load(path, gaussian).save(path.parent / "absent" / "fit.nc")


def skewed(x, support=constraints.positive):
    """The model of `saved/version_1.nc`. Neither it nor the files in `saved` may ever change."""
    W = numpyro.param("W", np.array([0.5, 0.1]))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    z = numpyro.sample("z", dist.ImproperUniform(support, (), ()))
    numpyro.factor("prior", -(z**2) / 2)
    numpyro.sample("x", dist.Normal(W * z, sigma).to_event(1), obs=x)


def test_version_1_opens():
    loaded = sml.load(FILES / "version_1.nc", skewed)
    assert loaded.converged
    assert loaded._bound.layout.labels == ("NO₂ µg/m³", "wind")
    table = loaded.summary()
    assert (np.abs(table.estimate - [1.0, -0.6, 0.5]) < 3 * table.standard_error).all()
    with xarray.open_dataset(FILES / "version_1.nc", engine="h5netcdf") as file:
        np.testing.assert_allclose(loaded.covariance(), file["uncertainty_covariance"])
        np.testing.assert_array_equal(loaded.params["W"], file["params_W"])
    with pytest.raises(sml.ModelError, match="support of its latent 'z'"):
        sml.load(FILES / "version_1.nc", lambda x: skewed(x, constraints.real))


def test_version_1_of_a_family_opens():
    path, family = FILES / "version_1_family.nc", sml.families.GaussianBernoulliRBM
    loaded = sml.load(path, family(1))
    expected = exact.rbm_marginal(loaded.params, X).score
    np.testing.assert_allclose(loaded.score(X), expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(sml.ModelError, match=r"shape.*GaussianBernoulliRBM\(hidden=1"):
        sml.load(path, family(2))


def dosed(y, dose, ward):
    """The model of versions 2 and 3 in `saved`, which were fitted in clusters of "patient"."""
    level = jnp.asarray(numpyro.param("level", np.zeros(3)))[ward]
    scale = numpyro.param("scale", 1.0, constraint=constraints.positive)
    numpyro.sample("y", dist.Normal(level + numpyro.param("slope", 0.0) * dose, scale), obs=y)


@pytest.mark.parametrize("version", [2, 3])
def test_later_versions_open(version, tmp_path):
    loaded = sml.load(FILES / f"version_{version}.nc", dosed)
    sample, table = loaded._bound.sample, loaded.summary()
    assert sample.layout.given.columns[1].levels == ("east", "süd", "west")
    assert str(loaded._record.held_out.dependence) == "in clusters of 'patient'"
    assert table.attrs["degrees_of_freedom"] == 29

    (dose, ward), y = sample.covariates().T, sample.rows()[:, 0]
    design = np.column_stack([np.eye(3)[ward.astype(int)], dose])
    steps = np.linalg.pinv(design) * (y - design @ np.linalg.lstsq(design, y)[0])
    sums = pd.DataFrame(steps.T).groupby(sample.dependence.keys).sum()
    np.testing.assert_allclose(table.standard_error.drop("scale"), sums.std() * 30**0.5, 2e-3)
    assert loaded._sandwich is not None and loaded.test(lambda p: p["slope"]).p_value < 1e-6

    new = pd.DataFrame({"ward": ["west", "süd"], "y": 0.0, "dose": 0.0})
    expected = loaded.params["level"][[2, 1]] / loaded.params["scale"] ** 2
    np.testing.assert_allclose(loaded.score(new).ravel(), expected, rtol=1e-4)
    pd.testing.assert_frame_equal(reopened(loaded, dosed, tmp_path).summary(), table)
