import io
import json
import re
from collections import Counter
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from ds_guard.config.document import Document, Span
from ds_guard.config.reading import parse_document
from ds_guard.lint.finding import Finding, Location
from ds_guard.lint.output.reporter import FORMATS, Totals, open_reporter
from tests.support.linting import CLEAN, WITH_ERROR, WITH_WARNING, project_fixture  # noqa: F401

AWKWARD_KEY = '\x1b[2J\n::error::]]><b a="&">{0}[x](y)%0A\u202e\0\ud800\uffff'
AWKWARD_NAME = "odd dir/a,b:c%#\u00e9.json"


def render(format, text, path, notes=(), name="ds.json", message="it is wrong"):
    document = parse_document(text, name)
    span = document.entries[path].value
    others = tuple(Location(document, document.entries[other].key, "see this") for other in notes)
    places = (Location(document, span), *others)
    finding = Finding("error", message, "mend it", places, rule="syntax", path=path, label="here")
    stream = io.StringIO()
    reporter = open_reporter(format, stream, "0.20.3")
    reporter.add_file(document, [finding], strict=False)
    reporter.finish(Totals(1, Counter(error=1)))
    return stream.getvalue()


def awkward(format):
    text = json.dumps({AWKWARD_KEY: 1}) + " # \x1b[2J"
    return render(format, text, (AWKWARD_KEY,), name=AWKWARD_NAME, message=AWKWARD_KEY)


def test_a_frame_marks_both_places_under_tabs_and_wide_characters(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    text = '{\r\n\t"a": 1,' + "\r\n" * 8 + '\t"\u540d": true\r\n}'
    assert render("text", text, ("\u540d",), notes=[("a",)]).splitlines() == [
        "error[syntax]: it is wrong",
        "  --> ds.json:10:7",
        "   |",
        ' 2 |     "a": 1,',
        "   |     --- see this",
        '10 |     "\u540d": true',
        "   |           ^^^^ here",
        "   = help: mend it",
        "",
        "Found 1 error in 1 file (DeepSpeed 0.20.3).",
    ]


def test_a_long_line_is_cut_around_the_mark(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    source, mark = render("text", json.dumps({"a": "x" * 999, "b": 7, "c": "y" * 999}), ("b",)).split("\n")[
        3:5
    ]
    assert len(source) < 140
    assert source[mark.index("^")] == "7"


@pytest.mark.parametrize("format", FORMATS)
def test_no_format_passes_on_a_control_character(format, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    output = awkward(format)
    assert output.replace("\n", "").isprintable()
    assert "\n::" not in output


def test_json_has_the_documented_shape_and_exact_keys():
    report = json.loads(awkward("json"))
    (finding,) = report.pop("findings")
    assert report == {
        "version": 1,
        "deepspeed": "0.20.3",
        "files": [AWKWARD_NAME],
        "launches": [],
        "unknown": [],
        "releases": [report["deepspeed"]],
    }
    assert list(finding) == [
        "file",
        "line",
        "column",
        "key",
        "rule",
        "severity",
        "message",
        "help",
        "related",
    ]
    assert finding["key"] == AWKWARD_KEY


def test_sarif_has_a_uri_and_neither_placeholders_nor_links():
    (result,) = json.loads(awkward("sarif"))["runs"][0]["results"]
    uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    assert re.fullmatch(r"[\w/.%-]+", uri, re.ASCII)
    assert unquote(uri) == AWKWARD_NAME
    assert r"{{0}}\[x\](y)" in result["message"]["text"]


def test_sarif_results_point_at_their_rules_and_regions(project):
    path = project.write("ds.json", WITH_ERROR)
    log = json.loads(project.run("--format", "sarif", str(path.absolute())).out)
    (run,) = log["runs"]
    (result,) = run["results"]
    assert (log["version"], run["columnKind"], result["level"]) == ("2.1.0", "unicodeCodePoints", "error")
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "ds.json"},
        "region": {"startLine": 3, "startColumn": 25, "endLine": 3, "endColumn": 32},
    }


def test_an_annotation_is_one_command_whose_properties_decode():
    (line,) = awkward("github").splitlines()
    listed, message = re.fullmatch(r"::error (.*?)::(.*)", line).groups()
    properties = dict(item.split("=", 1) for item in listed.split(","))
    assert list(properties) == ["file", "line", "col", "endLine", "endColumn", "title"]
    assert unquote(properties["file"]) == AWKWARD_NAME
    assert message.endswith("%0Ahere%0Ahelp: mend it")
    assert "%250A" in message


def test_junit_keeps_markup_as_text():
    failure = ElementTree.fromstring(awkward("junit")).find("testsuite/testcase/failure")
    assert ']]><b a="&">' in failure.get("message")
    assert ']]><b a="&">' in failure.text


@pytest.mark.parametrize(("flags", "failures"), [([], 1), (["--strict"], 2)])
def test_junit_fails_what_the_exit_code_fails(project, flags, failures):
    for name, text in {"a.json": CLEAN, "b.json": WITH_WARNING, "c.json": WITH_ERROR}.items():
        project.write(name, text)
    root = ElementTree.fromstring(project.run("--format", "junit", *flags).out)
    assert (root.get("tests"), root.get("failures")) == ("3", str(failures))
    assert (len(root.findall("*/testcase")), len(root.findall("*/*/failure"))) == (3, failures)


def test_formats_are_well_formed_without_any_file(project):
    assert project.report()["findings"] == []
    assert json.loads(project.run("--format", "sarif").out)["runs"][0]["results"] == []
    assert ElementTree.fromstring(project.run("--format", "junit").out).get("tests") == "0"


def conflict(format, name="ds.json", label="pinned here"):
    """A finding on a script's flag, with a note in a config."""
    script = Document("launch.sh", None, "train.py \\\n    --learning_rate 2e-5 \\\n")
    config = parse_document("{" + "\n" * 11 + '  "lr": 1e-4\n}', name)
    places = (Location(script, Span(15, 35)), Location(config, config.entries["lr",].value, label))
    finding = Finding(
        "error", "the rates differ", "mend it", places, "syntax", ("--learning_rate",), "Trainer refuses"
    )
    stream = io.StringIO()
    reporter = open_reporter(format, stream, "0.20.3")
    reporter.add_file(script, [finding], strict=False)
    reporter.finish(Totals(1, Counter(error=1)))
    return stream.getvalue()


def test_a_conflict_shows_a_frame_in_each_file(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert conflict("text").splitlines()[:10] == [
        "error[syntax]: the rates differ",
        "  --> launch.sh:2:5",
        "   |",
        " 2 |     --learning_rate 2e-5 \\",
        "   |     ^^^^^^^^^^^^^^^^^^^^ Trainer refuses",
        "  ::: ds.json:12:9",
        "   |",
        '12 |   "lr": 1e-4',
        "   |         ---- pinned here",
        "   = help: mend it",
    ]


def test_a_conflict_names_the_other_file_in_every_format():
    (finding,) = json.loads(conflict("json"))["findings"]
    assert finding["related"] == [{"file": "ds.json", "line": 12, "column": 9, "label": "pinned here"}]
    (result,) = json.loads(conflict("sarif"))["runs"][0]["results"]
    assert result["relatedLocations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "ds.json"},
        "region": {"startLine": 12, "startColumn": 9, "endLine": 12, "endColumn": 13},
    }
    own, other = conflict("github").splitlines()
    assert own.startswith("::error file=launch.sh,line=2,col=5,") and "ds.json:12:9: pinned here" in own
    assert other.startswith("::notice file=ds.json,line=12,col=9,") and "launch.sh:2:5: the rates" in other
    failure = ElementTree.fromstring(conflict("junit")).find("testsuite/testcase/failure")
    assert "note: ds.json:12:9: pinned here" in failure.text


@pytest.mark.parametrize("format", FORMATS)
def test_the_name_and_the_label_of_the_other_place_stay_text(format, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    output = conflict(format, name="a\n::error::\x1b<b>.json", label=AWKWARD_KEY)
    assert output.replace("\n", "").isprintable()
    assert "\n::error" not in output
    if format == "junit":
        assert "<b>.json" in ElementTree.fromstring(output).find("*/*/failure").text
