"""Processes split a table only if they were all given the same one."""

import numpy as np
import pytest

import sm_latent as sml
from sm_latent.estimating.devices import Devices
from sm_latent.fitting.sharing import own_rows

RARE = np.eye(500, 2)  # Nearly all its rows are alike.


class OfTwo(Devices):
    """It notes what it sends, and the other process is a stand-in that sends `theirs`."""

    def __init__(self, theirs=None):
        self.processes, self.index, self.sent, self.theirs = 2, 0, [], theirs

    def gather(self, mine):
        self.sent.append(mine)
        return [mine, self.theirs[len(self.sent) - 1] if self.theirs else mine]


def beside(mine, theirs):
    own_rows(theirs, None, False, other := OfTwo())
    return own_rows(mine, None, False, OfTwo(other.sent))


def test_a_shared_table_is_split_and_shards_that_look_alike_are_not():
    assert len(beside(RARE, RARE)) == 250
    assert len(beside(np.roll(RARE, 5, 0), np.roll(RARE, 9, 0))) == 500


def test_other_columns_are_refused():
    with pytest.raises(sml.DataError, match="same columns"):
        beside(RARE, np.eye(500, 3))


def test_long_shards_that_differ_in_one_row_keep_all_their_rows():
    first, second = np.zeros((2, 5000, 1))
    first[1], second[2] = 1, 1
    assert len(beside(first, second)) == 5000
