import math

import pytest

from ds_guard.runtime.diagnosis.halving import search


def searched(count, fails):
    """The search's answer, and the batches that it asked for."""
    steps, asked = search(count), []
    try:
        asked.append(next(steps))
        while True:
            asked.append(steps.send(fails(asked[-1])))
    except StopIteration as end:
        return end.value, asked


@pytest.mark.parametrize("count", [2, 3, 7, 8, 33])
def test_any_one_row_is_found_in_few_replays_of_the_same_shape(count):
    for bad in range(count):
        found, asked = searched(count, lambda rows, bad=bad: bad in rows)
        assert found == [bad]
        assert len(asked) <= math.ceil(math.log2(count)) + 2
        assert all(len(rows) == count for rows in asked)
        assert all(rows[bad] == bad for rows in asked if bad in rows)


@pytest.mark.parametrize("pair", [{0, 1}, {0, 3}, {2, 7}])
def test_no_row_is_blamed_for_what_takes_two(pair):
    assert searched(8, lambda rows: pair <= set(rows))[0] == []


def test_a_fault_in_each_half_has_no_single_row():
    assert searched(8, lambda rows: bool({1, 6} & set(rows)))[0] is None
