"""Launches that a plain reading would miss, beside twins that start no DeepSpeed job."""

import json

import pytest

from ds_guard.lint.rules.examples import trainer
from tests.support.linting import project_fixture  # noqa: F401

LAUNCH = "torchrun train.py --deepspeed ds.json --output_dir out"
WRONG = LAUNCH + " --max_grad_norm 0.5"
BEHIND_A_DEFAULT = f'if [ "${{GPUS:-2}}" = 2 ]; then\n  %s\nelse\n  {LAUNCH}\nfi\n'


@pytest.fixture
def report(project):
    def report(name, text):
        project.write("ds.json", json.dumps(trainer(gradient_clipping=1.0)))
        project.write("train.py", "")
        project.write(name, text)
        return project.report(".")

    return report


def lines(report):
    return sorted(launch["line"] for launch in report["launches"])


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f'DATA=$(<list.txt)\n[ -z "$DATA" ] && exit 1\n{LAUNCH}', [3]),
        (f'DATA=$(true)\n[ -z "$DATA" ] && exit 1\n{LAUNCH}', []),
        (BEHIND_A_DEFAULT % "python train.py", [4]),
        (BEHIND_A_DEFAULT % LAUNCH, [2, 4]),
        (BEHIND_A_DEFAULT.replace("${GPUS:-2}", "2") % "python train.py", []),
        ('[ "${DS:-0}" = 1 ] && MORE+=(--deepspeed ds.json)\ntorchrun train.py "${MORE[@]}"', [2]),
        ('[ "${DS:-0}" = 1 ] && MORE+=(--seed 1)  # --deepspeed\ntorchrun train.py "${MORE[@]}"', []),
        (f"python submit.py --cluster a -- {LAUNCH}", [1]),
        ("python submit.py --cluster a -- torchrun train.py", []),
        ("python -m deepspeed.launcher.launch --master_port 1 train.py", [1]),
        ("python -m openrlhf.cli.train_ppo_ray --pretrain model", [1]),
        ("python -m openrlhf.cli.serve_rm --pretrain model", []),
        ("deepspeed          0.15.3", []),
    ],
)
def test_scripts(report, script, expected):
    assert lines(report("run.sh", script + "\n")) == expected


@pytest.mark.parametrize(("cut_off", "rules"), [("--deepspeed ds.json", ["cut-command"]), ("--seed 1", [])])
def test_a_command_that_is_cut_before_its_flag_for_deepspeed(report, cut_off, rules):
    found = report("run.sh", f"torchrun train.py --epochs 1\n  {cut_off}\n")
    assert [one["rule"] for one in found["findings"]] == rules


@pytest.mark.parametrize(("gap", "rules"), [("", ["cut-command"]), ("\n", []), ("# for evaluation\n", [])])
def test_flags_that_stand_apart_from_a_whole_command_are_leftovers(report, gap, rules):
    found = report("run.sh", f"{LAUNCH}\n{gap}  --tasks a \\\n  --limit 8\n")
    assert [one["rule"] for one in found["findings"]] == rules


@pytest.mark.parametrize(("flag", "rules"), [("-m", ["launcher-conflict"]), ("--module", [])])
def test_deepspeeds_launcher_has_no_short_flag_for_a_module(report, flag, rules):
    found = report("run.sh", f"deepspeed {flag} train --deepspeed ds.json\n")
    assert [one["rule"] for one in found["findings"]] == rules


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("README.md", f"```diff\n- python train.py\n+ {WRONG}\n```\n", 3),
        ("README.md", f"```bash\n(SLURM) srun {WRONG}\n```\n", 2),
        ("job.yaml", f"resources:\n  accelerators: H100:8\nrun: |\n  echo start\n  {WRONG}\n", 5),
        ("job.yaml", "entrypoint: >-\n  " + WRONG.replace(" --", "\n  --") + "\n", 2),
        ("job.yaml", f"spec:\n  containers:\n  - command: [sh, -c]\n    args: ['{WRONG}']\n", 4),
        ("job.yml", "name: a\ncommand:\n" + "".join(f"- {word}\n" for word in WRONG.split()), 3),
    ],
)
def test_commands_among_other_text_are_checked_as_examples(report, name, text, line):
    found = report(name, text)
    assert lines(found) == [line]
    (finding,) = found["findings"]
    assert (finding["rule"], finding["severity"], finding["file"]) == ("trainer-mismatch", "warning", name)
    assert text.splitlines()[finding["line"] - 1][finding["column"] - 1 :].startswith("--max_grad_norm")


@pytest.mark.parametrize(
    "text",
    ["steps:\n- run: pip install deepspeed\n", f"notes: {LAUNCH}\nrun: [1, {{a: b}}]\n", f"run: '{LAUNCH}\n"],
)
def test_other_yaml_holds_no_launch(report, text):
    found = report("job.yaml", text)
    assert (found["launches"], found["findings"]) == ([], [])
