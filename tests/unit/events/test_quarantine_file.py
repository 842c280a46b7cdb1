"""The quarantine's list, as the guard writes it and as people edit it."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ds_guard.events.quarantine_file import (
    Entry,
    append_to_quarantine,
    read_quarantine,
    remove_from_quarantine,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.integers(0, 10**9), st.text()), st.sampled_from(["", "7", "\ufeff5-7, 9 # mine\r\n"])
)
def test_what_is_added_reads_back_beside_what_people_wrote(tmp_path, entries, written):
    path = tmp_path / "quarantine.txt"
    path.write_bytes(written.encode())
    before = read_quarantine(path).indices
    added = {
        Entry(index, f"{index:012x}" if index % 2 else None): f"step {text}"
        for index, text in entries.items()
    }
    append_to_quarantine(path, 123, added.items())
    after = read_quarantine(path)
    assert all(entry in after for entry in added)
    assert after.indices == before | {index for index in entries if index % 2 == 0}
    assert after.dataset_size == 123
    remove_from_quarantine(path, added.keys())
    assert (read_quarantine(path).indices, read_quarantine(path).by_content) == (before, set())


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
