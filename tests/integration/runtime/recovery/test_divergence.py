"""Harder data and damaged weights raise the loss alike, and the guard's test tells them apart."""

import pytest

from tests.support import shifting
from tests.support.shifting import DAMAGE, DATA, README_SETTINGS, cases
from tests.support.training import same_on_all

pytestmark = pytest.mark.long


@pytest.mark.parametrize("case", cases(DATA), ids=str)
def test_a_change_of_data_ends_with_the_weights_of_an_unguarded_run(two_ranks, tmp_path, case):
    guarded = two_ranks.run(shifting.train, case, tmp_path / "guarded", timeout=400, **README_SETTINGS)
    plain = two_ranks.run(shifting.train, case, tmp_path / "plain", is_guarded=False, timeout=400)
    assert [one for one in guarded[0].incidents if one.kind != "overflow"] == []
    assert [one.outcome for one in guarded] == [one.outcome for one in plain]
    if case.event in ("curriculum", "continued") and case.rows > 1:
        assert sum("the weights are not the cause" in line for line in guarded[0].log) == 1


@pytest.mark.parametrize("case", cases(DAMAGE), ids=str)
def test_damage_is_noticed_within_50_steps_and_rolled_back(two_ranks, tmp_path, case):
    damaged = two_ranks.run(shifting.train, case, tmp_path, timeout=400, **README_SETTINGS)
    sound = two_ranks.run(shifting.train, case, tmp_path, is_guarded=False, is_disturbed=False, timeout=400)
    (incident,) = [one for one in same_on_all([one.incidents for one in damaged]) if one.rolled_back_to]
    assert case.at < incident.step <= case.at + 50
    assert not incident.is_untested
    assert incident.rolled_back_to <= incident.healthy_until < case.at + 10 * (case.event == "climbing rate")
    assert damaged[0].last_loss < 1.25 * sound[0].last_loss
