import json
import os

import hjson
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_guard.config.document import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from ds_guard.config.reading import dict_document, parse_document, read_document

HJSON_PIECES = [
    *"{}[],:\"'\\#/* \t\n\r-.ae01\u00e9\u00a0\u0663\ufeff\0",
    *["'''", "//", "/*", "*/", "\r\n", "true", "null", "False", "1e999", "5e8", "1e10", "-0.0", "\\u00e9"],
    *["\\u-001", "\\ud83d\\ude00", '"a": ', "b: ", '"k": 1,', "\n  ", "\n c: '''\n   x\n  '''\n", "NaN"],
]
YAML_PIECES = [
    *"{}[],:\"'\\#|>?\t\n\r-a1 \u00e9\0",
    *["a: ", "b:\n  ", "- ", "&x ", "*x", "<<: ", "!!int ", "!!set ", "!!omap ", "!!bool ", "!!timestamp "],
    *["2020-13-45", "1e-4", "no", "~", "---\n", "\nc: 1\n", '"\\UFFFFFFFF"', "=", "0x", "!!binary "],
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)
JSON_OBJECTS = st.dictionaries(st.text(max_size=4), JSON_VALUES, min_size=1, max_size=4)


def parse(text, name="ds.json"):
    return parse_document(text, name)


def place(document, span):
    return document.position(span.start)


def paths(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths(inner, (*path, key))


def assert_same_as_hjson(text):
    document = parse(text)
    try:
        expected = hjson.loads(text.replace("\r\n", "\n").replace("\r", "\n"), object_pairs_hook=dict)
    except (ValueError, IndexError, OverflowError):
        assert document.unreadable
        assert 0 <= document.unreadable.span.start <= len(text)
        return
    if document.unreadable:
        assert expected == {} or not isinstance(expected, dict)
        assert "\0" in text or document.unreadable.message.endswith(("empty", "only comments"))
        return
    assert repr(document.data) == repr(expected)
    assert set(document.entries) == {path for path, _ in paths(expected)}
    try:
        json.loads(text)
    except ValueError:
        assert document.not_strict_json
    else:
        assert document.not_strict_json is None


@settings(max_examples=1500)
@given(st.sampled_from(["{}", "{{{}\n}}", "{{a: {}\n}}", "[{}\n]"]), st.lists(st.sampled_from(HJSON_PIECES)))
def test_any_text_is_read_as_hjson_reads_it(frame, pieces):
    assert_same_as_hjson(frame.format("".join(pieces)))


@pytest.mark.parametrize("text", ["[true\xa0, \n]", "a: '\\u-001", "{a: '''x'''}", "{a: '''\n   x'''}\n"])
def test_quirks_of_hjson_are_kept(text):
    assert_same_as_hjson(text)


@settings(max_examples=300)
@given(JSON_OBJECTS, st.sampled_from([json.dumps, hjson.dumps]), st.data())
def test_damaged_configs_are_read_as_hjson_reads_them(value, dump, data):
    text = dump(value)
    assert_same_as_hjson(text)
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 2))
    assert_same_as_hjson(text[:start] + data.draw(st.sampled_from(["", *HJSON_PIECES])) + text[end:])


@given(JSON_OBJECTS, st.sampled_from([None, 2, "\t"]), st.sampled_from(["\n", "\r\n", "\r"]))
def test_spans_hold_their_keys_and_values(value, indent, newline):
    text = json.dumps(value, indent=indent, ensure_ascii=False).replace("\n", newline)
    entries = parse(text).entries
    for path, inner in paths(value):
        assert json.loads(text[slice(*entries[path].value)]) == inner
        if path and isinstance(path[-1], str):
            assert json.loads(text[slice(*entries[path].key)]) == path[-1]


@given(st.binary(max_size=60), st.sampled_from(["a.json", "a.yaml"]))
def test_any_bytes_give_a_document(data, name):
    document = parse(data, name)
    assert document.unreadable or () in document.entries


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_positions_count_code_points_on_any_line_ending(newline):
    text = '\ufeff{"a": 1,\n\t"\u00e9\U0001f600": 2, "b": 3\n}'.replace("\n", newline)
    document = parse(text.encode())
    assert place(document, document.entries["a",].key) == (1, 2)
    assert place(document, document.entries["b",].value) == (2, 16)
    assert document.text[slice(*document.line_span(2))] == '\t"\u00e9\U0001f600": 2, "b": 3'


def test_duplicates_are_recorded_and_the_last_is_kept():
    document = parse('{"a": {"x": 1},\n "a": {"y": 2}}')
    (duplicate,) = document.duplicates
    assert (place(document, duplicate.first), place(document, duplicate.again)) == ((1, 2), (2, 2))
    assert document.data == {"a": {"y": 2}}
    assert ("a", "x") not in document.entries


@pytest.mark.parametrize(
    ("data", "words", "position"),
    [
        (b"", "is empty", (1, 1)),
        (b"# nothing\n", "only comments", (1, 1)),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not UTF-8 text", (1, 1)),
        (b'{\n "a": {"b": 1', "'{' is never closed", (2, 7)),
        (b'{\n "a": ', "ends where a value", (2, 7)),
        (b'{\n "a": "b,\n}', "string is never closed", (2, 7)),
        (b'{\n "a": 1e999}', "too large", (2, 7)),
        (b'{"a": ' + b"9" * 5000 + b"}", "too large", (1, 7)),
        (b'{\n /* note\n "a": 1}', "comment is never closed", (2, 2)),
        (b'{"a": {"b": True}\n}', "takes a closing bracket", (1, 13)),
        (b'{"a": "C:\\data"}', "backslash", (1, 10)),
        (b'{"a": 1}}', "after the end", (1, 9)),
        (b'{"a": 1,,}', "where a key should be", (1, 9)),
        (b'```json\n{"a": 1}\n```', "code fence", (1, 1)),
        (b'{\n<<<<<<< HEAD\n"a": 1\n=======\n}', "merge conflict", (2, 1)),
        ('{\n\u00a0 "a": 1}'.encode(), "not a plain space", (2, 1)),
        (b'{"a" 1}', "no ':'", (1, 2)),
        ('{"\u00e9": 1,\n"a": "'.encode() + b'caf\xe9"}', "not UTF-8", (2, 10)),
        ('{"a": 1}'.encode("utf-16"), "UTF-16", (1, 1)),
        ('{"a": 1}'.encode("utf-16-le"), "UTF-16", (1, 1)),
        ('{"a": 1}'.encode("utf-16-be"), "UTF-16", (1, 1)),
        ('{"a": 1}'.encode("utf-32"), "UTF-32", (1, 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause_and_place(data, words, position):
    document = parse(data)
    assert words in document.unreadable.message
    assert place(document, document.unreadable.span) == position
    assert document.data is None
    assert not document.unreadable.over_limit


@pytest.mark.parametrize(
    ("text", "words", "position"),
    [
        ('\ufeff{"a": 1}', "byte order mark", (1, 1)),
        ('{"a": 1 // why\n}', "comments", (1, 9)),
        ('{"a": [1,\n]}', "trailing comma", (1, 9)),
        ('{"a": 1\n"b": 2}', "comma is missing", (1, 7)),
        ("{\u201ca\u201d: 1}", "typographic quote", (1, 2)),
        ("{a: 1}", "key without quotes", (1, 2)),
        ("{'a': 1}", "single quotes", (1, 2)),
        ('{"a": False,\n}', "Python", (1, 7)),
        ('{"a": 1_000\n}', "text without quotes", (1, 7)),
        ('"a": 1', "outer braces", (1, 4)),
    ],
)
def test_strict_json_refusals_are_explained(text, words, position):
    document = parse(text)
    assert words in document.not_strict_json.message
    assert place(document, document.not_strict_json.span) == position


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
ALIAS_CHAIN = f"a: &a {'[' * 60}{']' * 60}\nb: {'[' * 60}*a{']' * 60}"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", " " * MAX_BYTES + "{}", "larger than 4 MiB"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.json", "a:" + "{a:" * 100_000, "nested"),
        ("a.json", "[" + "1," * MAX_VALUES + "]", "values"),
        ("a.yaml", "#" * 300_000, "larger than 256 KiB"),
        ("a.yaml", "- " * 1000, "nested"),
        ("a.yaml", ALIAS_BOMB, "expands"),
        ("a.yaml", MERGE_BOMB, "expands"),
        ("a.yaml", ALIAS_CHAIN, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_limits_are_named(name, text, words):
    problem = parse(text, name).unreadable
    assert words in problem.message
    assert problem.over_limit


def test_nesting_up_to_the_limit_is_read():
    assert parse("[" * MAX_DEPTH + "]" * MAX_DEPTH).unreadable is None


def test_files_are_read_whole_and_failures_are_recorded(tmp_path):
    (tmp_path / "long.json").write_text(" " * 100_000 + '{"a": 1}')
    assert read_document(tmp_path / "long.json").data == {"a": 1}
    document = read_document(tmp_path, "shown")
    assert document.name == "shown"
    assert "cannot be read" in document.unreadable.message


@pytest.mark.skipif(not os.path.exists("/dev/zero"), reason="needs /dev/zero")
def test_an_endless_file_is_refused():
    assert read_document("/dev/zero").unreadable


def test_a_dict_is_wrapped_untouched():
    config = {"betas": (0.9, 0.99)}
    assert dict_document(config, "<dict>").data is config


def test_yaml_is_located_with_merges_and_duplicates():
    text = "base: &b {lr: 1e-4, on: 1}\r\nuse:\r\n  <<: *b\r\n  lr: 2\r\n  x: 1\r\n  x: no\r\n"
    document = parse(text, "a.yaml")
    assert document.data == {"base": {"lr": "1e-4", True: 1}, "use": {"lr": 2, True: 1, "x": False}}
    assert place(document, document.entries["use", "lr"].value) == (4, 7)
    assert [duplicate.path for duplicate in document.duplicates] == [("use", "x")]


def test_accelerate_yaml_is_recognised_without_a_suffix():
    assert parse("distributed_type: DEEPSPEED\n", "<stdin>").syntax == "yaml"
    assert parse("train_batch_size: 8\n", "<stdin>").syntax == "hjson"


def test_an_alias_inside_its_own_anchor_is_refused():
    assert "own anchor" in parse("a: &x [*x]", "a.yaml").unreadable.message


@settings(max_examples=600)
@given(st.lists(st.sampled_from(YAML_PIECES)).map("".join))
def test_any_yaml_is_read_as_pyyaml_reads_it(text):
    document = parse(text, "a.yaml")
    try:
        expected = yaml.safe_load(text)
    except Exception:
        assert document.unreadable
        return
    if document.unreadable:
        assert expected is None or "own anchor" in document.unreadable.message
    else:
        assert repr(document.data) == repr(expected)


@pytest.mark.parametrize("name", ["zero.yaml", "ZERO.YML"])
@pytest.mark.parametrize(
    "text",
    [
        '{"size": 2e8}',
        '\ufeff\r\n{\r\n\t"size": 2e8,\r\n}',
        "# why\n// and how\n{\n size: 2e8\n}",
        '/* a */ {"size": 2e8}',
    ],
)
def test_json_under_a_yaml_name_is_read_as_deepspeed_reads_it(name, text):
    document = parse(text.encode(), name)
    assert (document.syntax, document.data) == ("hjson", {"size": 200_000_000})


@pytest.mark.parametrize(
    "text",
    [
        "size: 2e8\n",
        '{"distributed_type": "DEEPSPEED", "size": 2e8}',
        '{"deepspeed": "ds.json", "size": 2e8}',
        "{size: 2e8, optimizer: {type: AdamW}}",
    ],
)
def test_yaml_stays_yaml_with_or_without_braces(text):
    assert parse(text, "a.yaml").data == yaml.safe_load(text)


def test_broken_json_under_a_yaml_name_is_explained_as_json():
    assert "'{' is never closed" in parse('{"a": {"b": 1}', "a.yaml").unreadable.message
