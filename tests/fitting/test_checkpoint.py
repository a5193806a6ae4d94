"""A fit that is stopped and resumed ends exactly where an uninterrupted one does."""

import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import sm_latent as sml
from sm_latent.estimating import Sweep
from sm_latent.fitting.storage import checkpoint, container
from tests import closed_forms as exact
from tests.example_models import LINEAR, fit, gaussian, linear

X = exact.linear_simulate(LINEAR, 500, 0)
ADAM = optax.adam(optax.exponential_decay(0.05, 1000, 0.5))
KILLED_AT_STEP_4 = """
import os, sys
from sm_latent.fitting.storage import checkpoint
from tests import closed_forms as exact
from tests.example_models import LINEAR, fit, linear
checkpoint._LEAST_INTERVAL, checkpoint._WRITE_SHARE = 0, 1e9
def kill(step, params):
    if step == 4:
        os.kill(os.getpid(), 9)
fit(linear, exact.linear_simulate(LINEAR, 500, 0), checkpoint=sys.argv[1], callback=kill)
"""


def unfinished(model, data=X, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit did not converge")
        return fit(model, data, **options)


def assert_resumes(model, path, **options):
    """Returns the steps that the resumed run took."""
    steps = []
    resumed = fit(model, X, checkpoint=path, callback=lambda step, _: steps.append(step), **options)
    whole = fit(model, X, **options)
    jax.tree.map(np.testing.assert_array_equal, resumed.params, whole.params)
    pd.testing.assert_frame_equal(resumed.history, whole.history, check_exact=True)
    np.testing.assert_array_equal(resumed._record.restarts, whole._record.restarts)
    return steps


@pytest.mark.slow
def test_a_killed_process_resumes(tmp_path):
    path = tmp_path / "run.nc"
    command = [sys.executable, "-c", KILLED_AT_STEP_4, path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -9
    assert not sml.load(path, linear).converged
    assert assert_resumes(linear, path)[0] == 5
    assert sml.load(path, linear).converged
    assert assert_resumes(linear, path) == []


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (linear, {"held_out": X[:100]}),
        (gaussian, {"optimizer": ADAM, "objective": sml.Denoising(0.5)}),
    ],
)
def test_ctrl_c_in_the_middle_of_a_step(model, options, tmp_path, monkeypatch):
    """It strikes after the chains have moved and the random stream has advanced."""
    halves, steps = Sweep.halves, []

    def interrupted(self, *args):
        for batch in halves(self, *args):
            yield batch
            if len(steps) == 3:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.warns(sml.FitWarning, match="interrupted"):
        patch.setattr(Sweep, "halves", interrupted)
        watch = lambda step, _: steps.append(step)  # noqa: E731
        fit(model, X, checkpoint=tmp_path / "run.nc", callback=watch, **options)
    assert assert_resumes(model, tmp_path / "run.nc", **options)[0] == 4


def test_the_outcome_of_the_restarts_is_kept(tmp_path):
    def interrupt(step, params):
        if step == 2:
            raise KeyboardInterrupt

    options = {"restarts": 2, "objective": sml.Denoising(0.5)}
    unfinished(gaussian, checkpoint=tmp_path / "run.nc", callback=interrupt, **options)
    assert assert_resumes(gaussian, tmp_path / "run.nc", **options)[0] == 3


def test_more_steps_go_on_and_fewer_are_refused(tmp_path):
    unfinished(gaussian, checkpoint=tmp_path / "run.nc", max_steps=3)
    with pytest.raises(sml.ModelError, match="max_steps"):
        fit(gaussian, X, checkpoint=tmp_path / "run.nc", max_steps=2)
    assert assert_resumes(gaussian, tmp_path / "run.nc")[0] == 4


def shifted(x):
    gaussian(x + 0.01)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": np.vstack([X[:-1], X[-1:] + 1e-9])}, "other data"),
        ({"held_out": X[:100]}, "other held-out data"),
        ({"model": shifted}, "another model"),
        ({"model": linear}, "model"),
        ({"seed": 1}, "seed"),
        ({"objective": sml.Denoising(0.6)}, "objective"),
        ({"optimizer": optax.adam(optax.exponential_decay(0.05, 1001, 0.5))}, "optimizer"),
        ({"penalty": sml.L1(0.1, "mean")}, "penalty"),
        ({"init": {"mean": np.ones(2)}}, "init"),
        ({"transform": "standardize"}, "transform"),
        ({"restarts": 2}, "restarts"),
    ],
)
def test_another_run_is_refused_and_the_file_is_kept(change, cause, tmp_path):
    path = tmp_path / "run.nc"
    options = {"optimizer": ADAM, "objective": sml.Denoising(0.5), "max_steps": 2}
    options |= {"model": gaussian, "checkpoint": path}
    unfinished(**options)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=rf"run\.nc is a checkpoint.*{cause}"):
        unfinished(**options | change)
    assert path.read_bytes() == before


def test_other_files_are_not_overwritten(tmp_path):
    path = tmp_path / "notes"
    path.write_text("precious")
    with pytest.raises(sml.DataError, match="not an sm_latent file"):
        fit(gaussian, X, checkpoint=path)
    assert path.read_text() == "precious"
    fit(gaussian, X).save(path)
    with pytest.raises(sml.ModelError, match="not a checkpoint"):
        fit(gaussian, X, checkpoint=path)
    with pytest.raises(FileNotFoundError, match="no directory"):
        fit(gaussian, X, checkpoint=tmp_path / "absent" / "run.nc")


def test_a_full_disk_does_not_lose_the_fit(tmp_path, monkeypatch):
    def full(file):
        raise OSError("No space left on device")

    monkeypatch.setattr(container.os, "fsync", full)
    with pytest.warns(sml.FitWarning, match="could not be written"):
        assert fit(gaussian, X, checkpoint=tmp_path / "run.nc").converged
    assert not list(tmp_path.iterdir())


def test_a_process_that_wrote_once_more_than_another_steps_back(tmp_path, monkeypatch):
    """The other process is a stand-in that agrees on all but the steps which it holds."""
    from sm_latent.estimating.devices import Devices

    class OfTwo(Devices):
        processes = 2

        def __init__(self):
            self.index = 0

        def gather(self, mine):
            return [mine, np.array(theirs, int) if mine.dtype == int else mine]

    create = checkpoint.Checkpoint.__init__

    def of_two(self, path, plan, *args):
        with monkeypatch.context() as patch:
            patch.setattr(plan.devices, "processes", 2)
            create(self, path, plan, *args)
        self._devices = OfTwo()

    monkeypatch.setattr(checkpoint.Checkpoint, "__init__", of_two)
    monkeypatch.setattr(checkpoint, "_LEAST_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_WRITE_SHARE", 1e9)
    theirs = []
    unfinished(gaussian, checkpoint=tmp_path / "run.nc", max_steps=4)
    assert [one.name for one in tmp_path.iterdir()] == ["run.0.nc"]
    with pytest.raises(sml.ModelError, match="no step in common"):
        fit(gaussian, X, checkpoint=tmp_path / "run.nc")
    theirs = [2, 3]
    assert assert_resumes(gaussian, tmp_path / "run.nc")[0] == 4


def test_a_model_that_differs_in_a_few_rows_is_another_model(tmp_path):
    def shifted(shift):
        return lambda x, c: gaussian(x - shift * c[0])

    table, options = (
        np.c_[X, np.arange(500) == 7],
        {"given": [2], "checkpoint": tmp_path / "run.nc"},
    )
    fit(shifted(0.0), table, **options)
    with pytest.raises(sml.ModelError, match="another model"):
        fit(shifted(20.0), table, **options)


def test_an_optimisers_state_in_bfloat16_is_kept(tmp_path):
    options = {"optimizer": optax.adam(0.05, mu_dtype=jax.numpy.bfloat16), "max_steps": 8}
    unfinished(gaussian, checkpoint=tmp_path / "run.nc", **options | {"max_steps": 4})
    resumed = unfinished(gaussian, checkpoint=tmp_path / "run.nc", **options)
    jax.tree.map(
        np.testing.assert_array_equal, resumed.params, unfinished(gaussian, **options).params
    )
