"""Runs `validate-config` in this process, in a directory of its own."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from ds_guard.cli.main import validate_config_main

CLEAN = '{\n  "train_micro_batch_size_per_gpu": 2,\n  "zero_optimization": {"stage": 2}\n}\n'
WITH_ERROR = CLEAN.replace('"stage"', '"stgae"')
WITH_WARNING = CLEAN.replace("2,", '2,\n  "gradient_cliping": 1.0,')


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Project:
    def __init__(self, capture):
        self._capture = capture

    def write(self, name, content):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def run(self, *words):
        status = validate_config_main(words)
        return Outcome(status, *self._capture.readouterr())

    def report(self, *words):
        return json.loads(self.run("--format", "json", *words).out)

    def rules(self, *words):
        return [finding["rule"] for finding in self.report(*words)["findings"]]


@pytest.fixture(name="project")
def project_fixture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return Project(capsys)


@pytest.fixture(name="report")
def report_fixture(project):
    """Writes files, and returns the JSON of a walk that selects one rule."""

    def report(rule, files):
        for name, content in files.items():
            project.write(name, content if isinstance(content, str) else json.dumps(content))
        return project.report(".", "--select", rule)

    return report
