"""The quarantine's list, as the guard writes it and as people edit it."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ds_guard.events.quarantine_file import append_to_quarantine, read_quarantine


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.integers(0, 10**9), st.text()), st.sampled_from(["", "7", "\ufeff5-7, 9 # mine\r\n"])
)
def test_what_is_added_reads_back_beside_what_people_wrote(tmp_path, entries, written):
    path = tmp_path / "quarantine.txt"
    path.write_bytes(written.encode())
    before = read_quarantine(path).indices
    append_to_quarantine(path, 123, entries.items())
    after = read_quarantine(path)
    assert (after.indices, after.dataset_size) == (before | entries.keys(), 123)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\nseven\n", ":2: 'seven'"),
        ("9-3", "no index"),
        ("0-99999999999", "limit"),
        ("# ds_guard quarantine, version 2", "upgrade"),
    ],
)
def test_a_bad_line_is_named(tmp_path, text, cause):
    (tmp_path / "list").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_quarantine(tmp_path / "list")
