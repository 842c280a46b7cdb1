"""ds_guard as its users install it: a wheel, a git URL, a pre-commit hook and a GitHub Action."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import yaml

from ds_guard.lint.project.discovery import SUFFIXES
from tests.support import ROOT
from tests.support.linting import CLEAN, WITH_ERROR
from tests.support.records import incident, record, start

pytestmark = pytest.mark.long

SOURCES = ["setup.py", "pyproject.toml", "README.md", "LICENSE", ".pre-commit-hooks.yaml", "action.yml"]
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
LAUNCH = "deepspeed --num_gpus 2 train.py --deepspeed ds.json --per_device_train_batch_size 4\n"


def run(*command, cwd, status=0, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHON"))}
    inherited["PIP_COMPILE"] = "0"  # most of what pip installs here is never imported
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def commit_all(directory):
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        run(*GIT, *words, cwd=directory)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the work tree as a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "ds_guard", copy / "ds_guard", ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCES:
        shutil.copy(ROOT / name, copy)
    commit_all(copy)
    return copy


@pytest.fixture(scope="module")
def action_steps(repository):
    steps = yaml.safe_load((repository / "action.yml").read_text())["runs"]["steps"]
    # This is how GitHub starts a step whose shell is bash.
    return [("bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", s["run"]) for s in steps if "run" in s]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Like setup-python's on a runner of one's own, it starts only with its lib/ on LD_LIBRARY_PATH."""
    prefix, real = tmp_path_factory.mktemp("python"), Path(sys.executable).resolve()
    for folder in ("bin", "lib"):
        (prefix / folder).mkdir()
    for entry in Path(sys.base_prefix, "lib").glob("*python*"):
        (prefix / "lib" / entry.name).symlink_to(entry)
    libc = next(part.path for part in psutil.Process().memory_maps() if re.search(r"/libc[.-]", part.path))
    (prefix / "lib/libq.so.6").symlink_to(libc)
    copy = Path(shutil.copy(real, prefix / "bin/python"))
    copy.write_bytes(real.read_bytes().replace(b"libc.so.6\0", b"libq.so.6\0"))
    assert "cannot open shared object file" in run(copy, "--version", cwd=prefix, status=127)
    return copy


@pytest.fixture(scope="module")
def runner_temp(repository, action_steps, python, tmp_path_factory):
    """Holds a fresh environment without torch, which the action's own first step has made."""
    temp = tmp_path_factory.mktemp("runner")
    places = {"PYTHON": str(python), "RUNNER_TEMP": str(temp), "GITHUB_ACTION_PATH": str(repository)}
    run(*action_steps[0], cwd=temp, **places)
    return temp


@pytest.fixture(params=["wheel", "git URL"])
def installed(request, repository, runner_temp, python, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(python.parents[1] / "lib"), prepend=os.pathsep)
    scripts = runner_temp / "ds_guard" / "bin"
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=repository)
        (source,) = (tmp_path / "dist").glob("*.whl")
        files = (path for path in (repository / "ds_guard").rglob("*") if path.is_file())
        with zipfile.ZipFile(source) as wheel:
            assert {path.relative_to(repository).as_posix() for path in files} <= set(wheel.namelist())
    run(scripts / "python", "-m", "pip", "install", "--no-deps", "--force-reinstall", source, cwd=tmp_path)
    return scripts


def test_the_base_install_works_without_torch(installed, tmp_path):
    assert "No module named 'torch'" in run(
        installed / "python", "-c", "import torch", cwd=tmp_path, status=1
    )
    (tmp_path / "ds.json").write_text(WITH_ERROR)
    report = json.loads(run(installed / "validate-config", "--format=json", ".", cwd=tmp_path, status=1))
    assert "stage" in report["findings"][0]["help"]
    assert "fp16" in json.loads(run(installed / "ds-guard", "schema", cwd=tmp_path))["properties"]

    record(tmp_path / "run", start(), incident(3))
    for command in (["report"], ["manifest"], ["monitor", "--once"]):
        run(installed / "ds-guard", *command, "run", cwd=tmp_path)
    assert "color-scheme" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")

    script = "import ds_guard; ds_guard.initialize(model=None, config='ds.json')"
    assert "ds_guard[train]" in run(installed / "python", "-c", script, cwd=tmp_path, status=1)

    lists_finders = ["env", "PYTHONPATH=.", installed / "python", "-c", "import sys; print(sys.meta_path)"]
    assert "_AfterImport" in run(installed / "ds-guard", "supervise", "--", *lists_finders, cwd=tmp_path)
    assert "_AfterImport" not in run(*lists_finders, cwd=tmp_path)


def test_the_action_annotates_and_writes_sarif(action_steps, runner_temp, python, tmp_path):
    (tmp_path / "my $(configs)").mkdir()
    (tmp_path / "my $(configs)" / "ds.json").write_text(WITH_ERROR)
    inputs = {"INPUT_PATHS": "my $(configs)\n", "INPUT_ARGS": "--strict", "INPUT_SARIF_FILE": "ds.sarif"}
    output = run(
        *action_steps[1], cwd=tmp_path, status=1, RUNNER_TEMP=str(runner_temp), PYTHON=str(python), **inputs
    )
    assert output.startswith("::error file=my $(configs)/ds.json,line=3,")
    assert len(json.loads((tmp_path / "ds.sarif").read_text())["runs"][0]["results"]) == 1


def test_the_action_annotates_both_files_of_a_conflict(action_steps, runner_temp, python, tmp_path):
    (tmp_path / "ds.json").write_text(CLEAN)
    (tmp_path / "launch.sh").write_text(LAUNCH)
    places = {"RUNNER_TEMP": str(runner_temp), "PYTHON": str(python)}
    output = run(
        *action_steps[1],
        cwd=tmp_path,
        status=1,
        INPUT_PATHS=".",
        INPUT_ARGS="--select=trainer-mismatch",
        **places,
    )
    assert sorted(re.findall(r"^::\w+ file=([^,]+)", output, re.MULTILINE)) == ["ds.json", "launch.sh"]


def test_the_hook_is_given_every_kind_of_file_that_a_walk_judges():
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    judged = SUFFIXES - {".py"}  # a Python program's launches are only listed
    assert [suffix for suffix in judged if not re.search(hook["files"], f"v1.0/train{suffix}")] == []
    assert not re.search(hook["files"], "src/train.py")


def test_the_pre_commit_hook(repository, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    revision = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    hooks = {"repos": [{"repo": str(repository), "rev": revision, "hooks": [{"id": "validate-config"}]}]}
    (project / ".pre-commit-config.yaml").write_text(yaml.safe_dump(hooks))
    (project / "package.json").write_text('{"name": "not a config"}')
    (project / "ds.json").write_text(WITH_ERROR)
    commit_all(project)
    command = (sys.executable, "-m", "pre_commit", "run", "--all-files")
    home = str(tmp_path / "cache")
    assert "Found 1 error in 1 file" in run(*command, cwd=project, status=1, PRE_COMMIT_HOME=home)
    (project / "ds.json").write_text(CLEAN)
    assert "Passed" in run(*command, cwd=project, PRE_COMMIT_HOME=home)
    (project / "job.slurm").write_text(LAUNCH)
    (project / "sft.yaml").write_text(
        "model_name_or_path: a/b\nstage: sft\ndeepspeed: ds.json\nper_device_train_batch_size: 8\n"
    )
    output = run(
        *command[:-1], "--files", "job.slurm", "sft.yaml", cwd=project, status=1, PRE_COMMIT_HOME=home
    )
    assert output.count("error[trainer-mismatch]") == 2
