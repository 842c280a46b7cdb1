"""Which saves belong together."""

from ds_guard.runtime.saves.rounds import Rounds, Saver


def play(moves):
    """A small letter is an engine's step, and its capital a save. Returns each save's round and partners."""
    rounds, savers, saves = Rounds(), {name: Saver(loads=True) for name in "ab"}, []
    for move in moves:
        if move.islower():
            rounds.note_step(savers[move])
        else:
            save = []
            save += rounds.join(savers[move.lower()], lambda count, save=save: save.__setitem__(1, count))
            saves.append(save)
    names = list(dict.fromkeys(name for name, _ in saves))
    return [(names.index(name), partners) for name, partners in saves]


def test_saves_in_turn_share_a_round_and_an_open_one_awaits_the_rest():
    assert play("ababABababA") == [(0, 1), (0, 1), (1, 1)]


def test_so_do_saves_that_each_follow_their_own_step():
    assert play("aAbBaAbBa") == [(0, 1), (0, 1), (1, 1), (1, 1)]


def test_an_engine_that_is_saved_less_often_holds_the_other_to_nothing():
    assert play("ababAababABababAab") == [(0, 0), (1, 1), (1, 1), (2, 0)]


def test_stages_that_follow_each_other_are_no_partners():
    assert [partners for _, partners in play("aaAbbBbbB")] == [0, 0, 0]
