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
    ("code", "lines"),
    [
        (f"subprocess.run({LIST})", [2]),
        (f"subprocess.run(args={LIST})", [2]),
        (f"def command():\n    return {LIST}", [3]),
        ('os.system(f"deepspeed --num_gpus {n} train.py --deepspeed ds.json")', [2]),
        ('os.system("deepspeed train.py --seed %d" % seed)', [2]),
        ('subprocess.run("""\ndeepspeed train.py\n  --seed {}""".format(seed).split())', [2]),
        ('cmd = ["torchrun", "train.py"]\ncmd += ["--deepspeed"]\ncmd.append("ds.json")', [2]),
        ('cmd = "torchrun train.py"\ncmd += " --deepspeed ds.json"', [2]),
        ('cmd = ["torchrun", "train.py"]\nif big:\n    cmd.extend(["--deepspeed", "ds.json"])', [2]),
        ('cmd = [sys.executable, "-m", "torch.distributed.run", *more, "train.py", "--deepspeed", c]', [2]),
        (f"cmd = {LIST}\nlong = " + " + ".join(["'a'"] * 400), [2]),
        ('cmd = ["torchrun", "train.py"]\nif big:\n    cmd.extend(["--seed", "1"])  # deepspeed', []),
        ('print("deepspeed train.py --deepspeed ds.json")', []),
        ('def f():\n    """deepspeed train.py --deepspeed ds.json"""', []),
        ('BACKENDS = ["deepspeed", "fsdp"]', []),
        ('subprocess.run(["deepspeed", "--version"])', []),
        ('subprocess.run([sys.executable, "-m", "pip", "install", "deepspeed", "-U"])', []),
        (f"subprocess.run({LIST}", []),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_counts_as_a_launch(report, code, lines):
    assert [launch["line"] for launch in report(code)["launches"]] == lines


def test_a_projects_tests_start_no_job(report):
    assert report(f"subprocess.run({LIST})", "tests/test_train.py")["launches"] == []


def test_such_a_launch_is_counted_as_unknown_and_not_judged(report):
    found = report(f'subprocess.run({LIST} + ["--output_dir", "out", "--max_grad_norm", "2"], cwd="other")')
    assert found["findings"] == []
    assert [one["reason"] for one in found["unknown"]] == ["a Python program builds this command"]


def test_the_shell_splits_a_list_into_the_same_words():
    chance = random.Random(21)
    for _ in range(200):
        words = ["".join(chance.choices("ab -=$'\"\\*;é#", k=chance.randrange(6))) for _ in range(4)]
        words = ["deepspeed", "train.py", *words]
        (command,) = python_commands(f"subprocess.run({words!r})")
        assert shlex.split(command.text) == words
        assert len(command.origins) == len(command.text)
