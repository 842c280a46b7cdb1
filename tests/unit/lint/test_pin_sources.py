"""Which of a project's files pin a release, and which describe another environment."""

import json

import pytest

from ds_guard.lint.rules.examples import zero
from tests.support.linting import project_fixture, report_fixture  # noqa: F401

PLAIN = "import deepspeed\nengine = deepspeed.initialize(args=args, model=model)\n"
PLAIN_LAUNCH = "deepspeed train.py --deepspeed --deepspeed_config ds.json\n"


@pytest.mark.parametrize(("outer", "count"), [("deepspeed==0.14.4\n", 0), ("deepspeed\n", 1), ("", 1)])
def test_a_directory_that_pins_another_deepspeed_is_another_environment(report, outer, count):
    files = {
        "new/run.sh": PLAIN_LAUNCH,
        "new/ds.json": zero(2),
        "new/requirements.txt": "deepspeed==0.15.4\n",
    }
    findings = report("release-conflict", files | {"requirements.txt": outer + "pydantic==1.10.8\n"})[
        "findings"
    ]
    assert sum(one["severity"] == "error" for one in findings) == count


@pytest.mark.parametrize(
    "runner", ["conda run -n train", "/opt/bin/micromamba run --no-capture-output -p /env"]
)
def test_pip_behind_condas_runner_is_a_pin(report, runner):
    files = {"Dockerfile": f"FROM base\nRUN {runner} pip install deepspeed==0.16.9\n", "ds.json": zero(2)}
    assert report("removed-key", files)["deepspeed"] == "0.16.9"


@pytest.mark.parametrize(
    ("name", "text", "release"),
    [
        ("README.md", "```\n(env) $ pip install deepspeed==0.16.9\n```\n", "0.16.9"),
        ("train_env.yml", "dependencies:\n- pip:\n  - deepspeed==0.16.9\n", "0.16.9"),
        ("uv.lock", '[[package]]\nname = "deepspeed"\nversion = "0.16.9"\n', "0.16.9"),
        ("README.md", "pip install deepspeed-0.16.9+0c75f4a-cp39-cp39-win_amd64.whl\n", "0.16.9"),
        ("README.md", "pip install dist/deepspeed-*.whl\n", None),
        ("README.md", "It was tried with deepspeed==0.16.9.\n", None),
        (
            "a.ipynb",
            json.dumps({"cells": [{"source": ["!A=1 pip install deepspeed==0.16.9"]}]}, indent=1),
            "0.16.9",
        ),
        (
            "a.ipynb",
            json.dumps({"cells": [{"source": ["%pip install deepspeed==0.16.9\n", "1"]}]}, indent=1),
            "0.16.9",
        ),
        ("FAQ.md", "On CUDA 11:\n```\npip install deepspeed==0.16.9\n```\n", None),
        (
            "README.md",
            "```\npip install deepspeed\n```\nOr:\n```\npip install deepspeed==0.16.9\n```\n",
            None,
        ),
        ("record.yml", "packages:\n- deepspeed==0.16.9\n", None),
    ],
)
def test_pins_in_pages_locks_and_condas_files(report, name, text, release):
    unpinned = report("removed-key", {"ds.json": zero(2)})["deepspeed"]
    assert report("removed-key", {name: text})["deepspeed"] == (release or unpinned)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("serve.yml", "dependencies:\n- pydantic==1.10.8  # no deepspeed here\n"),
        ("uv.lock", '[[package]]\nname = "pydantic"\nversion = "1.10.8"\n'),
        ("poetry.lock", '[[package]]\nname = "deepspeed"\nversion = "0.15.4"\n'),
    ],
)
def test_another_environment_or_a_stale_lock_decides_nothing(project, name, text):
    files = {"requirements.txt": "deepspeed>=0.18.9\n", "run.sh": PLAIN_LAUNCH, "train.py": PLAIN, name: text}
    for path, content in (files | {"ds.json": json.dumps(zero(2))}).items():
        project.write(path, content)
    found = project.report(".")
    assert (found["findings"], found["deepspeed"] == "0.15.4") == ([], False)


def test_json_names_every_release_that_was_checked(report):
    files = {
        f"{name}/{file}": text
        for name, pin in (("a", "0.16.9"), ("b", "0.17.6"))
        for file, text in (("ds.json", zero(2)), ("requirements.txt", f"deepspeed=={pin}"))
    }
    assert report("removed-key", files)["releases"] == ["0.16.9", "0.17.6"]
