"""Launches that a Python program puts together for a subprocess, beside text that only looks like one."""

import json
import random
import shlex

import pytest

from ds_guard.launch.python_commands import python_commands
from ds_guard.lint.rules.examples import trainer
from tests.support.linting import project_fixture  # noqa: F401

LIST = '["torchrun", "train.py", "--deepspeed", "ds.json"]'


@pytest.fixture
def report(project):
    def report(code, name="submit.py"):
        project.write("ds.json", json.dumps(trainer(gradient_clipping=1.0)))
        project.write("train.py", "")
        project.write(name, f"import os, subprocess, sys\n{code}\n")
        return project.report(".")

    return report


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (f"subprocess.run({LIST})", ["ds.json"]),
        (f"def command():\n    return {LIST}", ["ds.json"]),
        ('os.system(f"deepspeed --num_gpus {n} train.py --deepspeed ds.json")', ["ds.json"]),
        ('C = "ds.json"\ncmd = ["deepspeed", "train.py", f"--deepspeed={C}"]', ["ds.json"]),
        ('C = "ds.json"\nC = pick()\ncmd = ["deepspeed", "train.py", f"--deepspeed={C}"]', [None]),
        ('cmd = ["torchrun", "train.py"]\ncmd += ["--deepspeed"]\ncmd.append("ds.json")', ["ds.json"]),
        ('cmd = "torchrun train.py"\ncmd += " --deepspeed ds.json"', ["ds.json"]),
        ('cmd = ["torchrun", "train.py"]\nif big:\n    cmd.extend(["--deepspeed", "ds.json"])', [None]),
        (
            'cmd = [sys.executable, "-m", "torch.distributed.run", *more, "train.py", "--deepspeed", c]',
            [None],
        ),
        ('cmd = ["torchrun", "train.py"]\nif big:\n    cmd.extend(["--seed", "1"])  # deepspeed', []),
        ('print("deepspeed train.py --deepspeed ds.json")', []),
        ('def f():\n    """deepspeed train.py --deepspeed ds.json"""', []),
        ('BACKENDS = ["deepspeed", "fsdp"]', []),
        ('subprocess.run(["deepspeed", "--version"])', []),
        ('subprocess.run([sys.executable, "-m", "pip", "install", "deepspeed", "-U"])', []),
        (f"subprocess.run({LIST}", []),
    ],
)
def test_what_counts_as_a_launch(report, code, expected):
    assert [launch["config"] for launch in report(code)["launches"]] == expected


def test_a_projects_tests_start_no_job(report):
    assert report(f"subprocess.run({LIST})", "tests/test_train.py")["launches"] == []


def test_a_finding_is_a_warning_at_its_own_line(report):
    code = f'é = "é"; cmd = {LIST}\ncmd += [\n    "--output_dir", out,\n    "--max_grad_norm", "0.5",\n]'
    (finding,) = report(code)["findings"]
    assert (finding["rule"], finding["severity"]) == ("trainer-mismatch", "warning")
    assert (finding["file"], finding["line"], finding["column"]) == ("submit.py", 5, 6)


def test_a_flag_that_the_program_may_add_has_no_default(report):
    code = f'cmd = {LIST} + ["--output_dir", "out"]\nif half:\n    cmd.append("--bf16")'
    found = report(code)
    assert found["findings"] == []
    assert [one["what"] for one in found["unknown"]] == ["flags"]


def test_the_shell_splits_a_list_into_the_same_words():
    chance = random.Random(21)
    for _ in range(200):
        words = ["".join(chance.choices("ab -=$'\"\\*;é#", k=chance.randrange(6))) for _ in range(4)]
        words = ["deepspeed", "train.py", *words]
        (command,) = python_commands(f"subprocess.run({words!r})")
        assert shlex.split(command.text) == words
        assert len(command.origins) == len(command.text)
