"""The one finding type, and what the engine does with every finding."""

import pickle
import threading
from graphlib import TopologicalSorter

import grimp
import pytest

from ds_guard import validate_config
from ds_guard.config.reading import dict_document
from ds_guard.config.schema import load_release
from ds_guard.knowledge.frontends import PLAIN
from ds_guard.lint.engine import shown
from ds_guard.lint.finding import Finding
from ds_guard.lint.options import LintOptions
from ds_guard.lint.run import Caller, Run


def test_a_finding_needs_no_place():
    finding = Finding("error", "there is no compiler", "install one", rule="compiler")
    assert (finding.file, finding.line, finding.column, finding.key) == ("", None, None, None)
    assert str(finding) == "error[compiler]: there is no compiler (help: install one)"


def test_findings_are_values_that_hold_nothing_of_a_dict():
    config = {"train_batch_size": 0, "_lock": threading.Lock()}
    [finding] = validate_config(config)
    assert (finding.file, finding.line, finding.key) == ("<dict>", None, "train_batch_size")
    assert {pickle.loads(pickle.dumps(finding)), *validate_config(config)} == {finding}


def test_an_example_lowers_only_errors():
    findings = [Finding(severity, "", "", rule="any") for severity in ("error", "warning", "advice")]
    capped = shown(findings, LintOptions(is_example=True, advice=True))
    assert [finding.severity for finding in capped] == ["warning", "warning", "advice"]


@pytest.mark.parametrize(
    ("keys", "context", "size"),
    [
        ({}, {}, 8),
        ({}, {"model_ranks": 4}, 2),
        ({}, {"model_ranks": 3}, None),
        ({}, {"model_ranks": None}, None),
        ({"sequence_parallel_size": 2}, {}, 4),
        ({"sequence_parallel_size": 4, "data_parallel_size": 2}, {}, 2),
        ({}, {"caller": Caller(1, False, False, has_own_groups=True)}, 1),
    ],
)
def test_the_data_parallel_size_of_eight_ranks(keys, context, size):
    run = Run(dict_document(keys, "config"), load_release("0.20.3"), PLAIN, 8, **context)
    assert run.data_parallel_size == size


def test_no_import_hides_a_circle():
    """import-linter passes over imports under TYPE_CHECKING, and over those within one layer."""
    graph = grimp.build_graph("ds_guard", cache_dir=None)
    packages = ("ds_guard.lint.", "ds_guard.launch.", "ds_guard.fit.")
    modules = [name for name in graph.modules if name.startswith(packages)]
    assert "ds_guard.lint.engine" in modules
    TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in modules}).prepare()
