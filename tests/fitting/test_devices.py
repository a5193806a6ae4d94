"""Fits over several devices and several processes, on rows that do not divide evenly."""

import json
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import sm_latent as sml
from sm_latent.estimating.devices import Devices
from tests import closed_forms as exact
from tests.example_models import LINEAR, fit, linear

X = exact.linear_simulate(LINEAR, 1001, 0)


def run(folder, port, *extras):
    """Start one worker for each entry of `extras`, and return their reports."""
    np.save(folder / "rows.npy", X)
    command = [sys.executable, "-m", "tests.fitting.worker", str(port)]
    workers = [
        subprocess.Popen([*command, str(index), folder, *extra], stdout=subprocess.PIPE, text=True)
        for index, extra in enumerate(extras)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads(text[text.index("{") :]) if "{" in text else None for text in outputs]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_agrees_with_one_device(report):
    """To a fifth of a standard error, which is 0.01 to 0.03 here."""
    for name, value in fit(linear, X).params.items():
        np.testing.assert_allclose(report[name], value, atol=0.003)


@pytest.mark.slow
def test_three_devices(tmp_path):
    assert_agrees_with_one_device(*run(tmp_path, 0, []))


@pytest.mark.slow
def test_a_lost_process_ends_the_other_and_the_fit_resumes(tmp_path):
    survivor, lost = run(tmp_path, free_port(), [], ["4"])
    assert lost is None
    assert "was lost" in survivor["error"]

    first, second = run(tmp_path, free_port(), [], [])
    assert first == second
    assert first["first"] > 1
    assert_agrees_with_one_device(first)


def test_more_devices_than_there_are():
    with pytest.raises(sml.ModelError, match="`devices`"):
        fit(linear, X, devices=1000)


def test_worker_threads_keep_the_default_device():
    def seen():
        return jax.config.jax_default_device

    with jax.default_device(device := jax.devices()[0]):
        assert list(Devices().side_by_side([seen] * 4, "kind")) == [device] * 4
