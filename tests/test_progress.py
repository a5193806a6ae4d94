"""The line of progress, with its patience set to nothing."""

import numpy as np
import pytest

import sm_latent as sml
from sm_latent import _progress
from tests.sampling import examples

ROWS = examples.simulate_regression(300)
CALLS = {
    "log_prob": lambda result: result.log_prob(ROWS),
    "sample": lambda result: result.sample(3000),
    "diagnose": lambda result: result.diagnose(),
    "compare": lambda result: sml.compare({"a": result}, ROWS),
}


@pytest.mark.parametrize("name", CALLS)
def test_long_work_is_shown_unless_the_fit_was_silent(name, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_PATIENCE", 0)
    monkeypatch.setattr(_progress, "_INTERVAL", 0)
    for shown in (False, True):
        result = sml.fit(examples.regression_model, ROWS, given=examples.GIVEN, progress=shown)
        capsys.readouterr()
        CALLS[name](result)
        out, err = capsys.readouterr()
        assert not out
        assert f"{name}, batch 1/" in err if shown else not err


def test_quick_work_shows_nothing_and_an_error_closes_the_line(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_PATIENCE", 1e6)
    with pytest.raises(sml.DataError):
        examples.regression().log_prob(ROWS.assign(t=np.nan))
    assert _progress._open.get() is None
    examples.regression().log_prob(ROWS)
    assert not capsys.readouterr().err
