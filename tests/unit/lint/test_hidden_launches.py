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
        ("python -m axolotl.cli.merge_lora --deepspeed ds.json", []),
        ("deepspeed          0.15.3", []),
    ],
)
def test_scripts(report, script, expected):
    assert lines(report("run.sh", script + "\n")) == expected


@pytest.mark.parametrize(("cut_off", "rules"), [("--deepspeed ds.json", ["cut-command"]), ("--seed 1", [])])
def test_a_command_that_is_cut_before_its_flag_for_deepspeed(report, cut_off, rules):
    found = report("run.sh", f"torchrun train.py --epochs 1\n  {cut_off}\n")
    assert [one["rule"] for one in found["findings"]] == rules


@pytest.mark.parametrize(
    ("gap", "rules"),
    [("", ["cut-command"]), ("\n", []), ("# for evaluation\n", []), ("# --fp16 \\\n", ["cut-command"])],
)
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
        ("job.yaml", f"kind: Service\n---\nrun: |  # torchrun\n  {WRONG}\n---\n", 4),
        ("job.yaml", f"envs:\n  deepspeed: ds.json\nrun: {WRONG}\n", 3),
        ("job.yaml", f"command: [torchrun]\nargs: [{', '.join(WRONG.split()[1:])}, --note, 'a - (b)']\n", 1),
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
    ["steps:\n- run: pip install deepspeed\n", f"notes: {LAUNCH}\nrun: [1, {{a: b}}]\n"],
)
def test_other_yaml_holds_no_launch(report, text):
    found = report("job.yaml", text)
    assert (found["launches"], found["findings"]) == ([], [])


def test_a_job_file_that_is_a_template_is_said_to_be_passed_over(report):
    found = report("job.yaml", f"name: {{{{ .Values.name }}}}\nrun: {WRONG}\n")
    assert (found["findings"], [one["what"] for one in found["unknown"]]) == ([], ["file"])


def test_a_demanded_variable_leaves_the_other_defaults_known(report):
    script = f'NORM=${{NORM:-0.5}}\n[ -z "${{DATA:-}}" ] && exit 1\n{LAUNCH} --max_grad_norm $NORM\n'
    assert [one["rule"] for one in report("run.sh", script)["findings"]] == ["trainer-mismatch"]


def test_a_program_that_submits_a_launch_may_choose_its_size(report):
    script = "python submit.py --nodes 4 -- " + LAUNCH.replace("torchrun", "torchrun --nproc_per_node 2")
    assert [launch["world_size"] for launch in report("run.sh", script)["launches"]] == [None]


@pytest.mark.parametrize(
    ("job", "sizes"), [("srun python train.py --deepspeed ds.json", [4]), ("srun python train.py", [])]
)
def test_a_job_that_sbatch_reads_from_a_here_document(report, job, sizes):
    script = f"sbatch --nodes=2 <<END\n#!/bin/bash\n#SBATCH --ntasks-per-node=2\n{job}\nEND\n"
    assert [launch["world_size"] for launch in report("run.sh", script)["launches"]] == sizes


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("experiment=large", 1),
        ("trainer=deepspeed", 1),
        ("--config-name=zero seed=1", 1),
        ("experiment=large trainer=ddp", 0),
        ("experiment=small", 0),
        ("", 0),
    ],
)
def test_hydra_may_select_deepspeed(project, words, count):
    files = {
        "train.py": "import hydra\n@hydra.main('configs', config_name='train')\ndef main(): ...\n",
        "configs/train.yaml": "defaults:\n  - trainer: ddp\n",
        "configs/zero.yaml": "training:\n  deepspeed: ds.json\n",
        "configs/trainer/deepspeed.yaml": "",
        "configs/experiment/large.yaml": "defaults:\n  - override /trainer: deepspeed\n",
        "configs/experiment/small.yaml": "defaults:\n  # - override /trainer: deepspeed\n",
        "run.sh": f"python train.py {words}\n",
    }
    for name, text in files.items():
        project.write(name, text)
    assert sum(launch["file"] == "run.sh" for launch in project.report(".")["launches"]) == count


@pytest.mark.parametrize(("variable", "expected"), [("WANDB_API_KEY", [2]), ("NNODES", [])])
def test_a_blank_for_a_service_makes_no_template(report, variable, expected):
    assert lines(report("README.md", f"```bash\n{variable}=xxx {LAUNCH}\n```\n")) == expected


def test_a_launch_with_unknown_flags_inside_ssh_is_said_to_be_passed_over(report):
    script = 'FLAGS=$(make_flags deepspeed)\nssh node "torchrun train.py $FLAGS"\n'
    assert [one["what"] for one in report("run.sh", script)["unknown"]] == ["commands"]


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("/usr/bin/pdsh -w a,b bash node.sh --deepspeed ds.json", 1),
        ("docker build -t deepspeed -f file .", 0),
    ],
)
def test_only_a_launch_elsewhere_is_said_to_be_passed_over(report, command, count):
    assert len(report("run.sh", command + "\n")["unknown"]) == count


def test_a_command_in_a_quote_is_found(project):
    project.write(
        "README.md", "Run\n\n> deepspeed train.py \\\n>   --deepspeed_config ds.json\n\n> deepspeed is fast\n"
    )
    assert [launch["line"] for launch in project.report(".")["launches"]] == [3]


@pytest.mark.parametrize(
    ("command", "expected"), [("accelerate launch \\\n t.py\n sft.yaml", ["commands"]), ("ls", [])]
)
def test_a_launch_in_a_container_is_counted_although_it_never_names_deepspeed(project, command, expected):
    project.write("run.sh", f'# torchrun\ndocker run image bash -lc "\n{command}"')
    assert [one["what"] for one in project.report(".")["unknown"]] == expected


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("", 1),
        ("--no_deepspeed", 0),
        ("--no_deepspeed false", 1),
        ("--deepspeed none", 0),
        ("--deepspeed ''", 0),
    ],
)
def test_a_flag_may_switch_off_what_the_settings_ask_for(project, flags, count):
    project.write("job.yaml", "training:\n  deepspeed:\n    enabled: true\n")
    project.write("run.sh", f"torchrun train.py --settings job.yaml {flags}")
    assert [launch["file"] for launch in project.report(".")["launches"]].count("run.sh") == count


def test_uv_runs_a_module_without_naming_python(project):
    project.write("run.sh", "uv run -m sft.main --deepspeed ds.json\nuv run -m pytest --deepspeed")
    assert [launch["line"] for launch in project.report(".")["launches"]] == [1]


@pytest.mark.parametrize(
    ("flags", "count"), [("--path_to_config ds.json", 1), ("--config path_to_config", 0)]
)
def test_the_name_of_a_flag_is_no_placeholder(project, flags, count):
    project.write("README.md", f"```sh\ndeepspeed train.py {flags}\n```\n")
    assert len(project.report(".")["launches"]) == count


@pytest.mark.parametrize(("value", "configs"), [("ds.json", ["ds.json"]), ("/opt/DeepSpeed", [])])
def test_deepspeed_path_names_a_config_if_it_is_json(project, value, configs):
    project.write("ds.json", '{"train_batch_size": 8}')
    project.write("run.sh", f"torchrun train.py --deepspeed_path {value}")
    assert [launch["config"] for launch in project.report(".")["launches"]] == configs


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("run.sh", 'if big; then\nA+=(\n  --deepspeed ds.json\n)\nfi\ntorchrun train.py "${A[@]}"', [6]),
        ("run.sh", 'if big; then\nA+=(\n  --seed 1\n)\nfi\ntorchrun train.py "${A[@]}" # --deepspeed', []),
        ("job.yaml", "command: [deepspeed, train.py, 'my run', --deepspeed, ds.json]", [1]),
        ("README.md", f"```\n{LAUNCH} --prompt 'in <think> </think> tags'\n```", [2]),
        ("README.md", f"```\n{LAUNCH} --prompt <think>\n```", []),
        ("Makefile", "RUN ?= torchrun\nDS := ds.json\nall:\n\t$(RUN) train.py --deepspeed $(DS)", [4]),
        ("job.yaml", f"jobs:\n- command:\n  - nvidia-smi\n  - {LAUNCH}", [4]),
        ("job.yaml", f"jobs:\n- command:\n  - bash\n  - -c\n  - {LAUNCH}", [5]),
    ],
)
def test_other_ways_to_write_a_launch(report, name, text, expected):
    assert lines(report(name, text + "\n")) == expected


@pytest.mark.parametrize(
    ("setting", "config"),
    [
        ("DS = ds.json", "ds.json"),
        ("DS = a\nDS = ds.json", None),
        ("DS = ds.json\nall: DS = other.json", None),
        ("DS = ds.json\nbig:\n\t$(MAKE) all DS=other.json", None),
        ("DS = ds.json\ndefine DS\nother.json\nendef", None),
        ("ifdef BIG\nDS = ds.json\nendif", None),
        ("include own.mk\nDS ?= ds.json", None),
    ],
)
def test_a_makefiles_variable_is_known_if_it_is_set_once(report, setting, config):
    found = report("Makefile", f"{setting}\nall:\n\ttorchrun train.py --deepspeed $(DS)\n")
    assert [launch["config"] for launch in found["launches"]] == [config]


@pytest.mark.parametrize(
    "script",
    [
        f"proxy_ssh node1 '{LAUNCH}'",
        f"gcloud compute ssh vm --command '{LAUNCH}'",
        f"ssh node1 <<END\n{LAUNCH}\nEND",
        f"cat > job.sh <<END\n{LAUNCH}\nEND\nsbatch job.sh",
    ],
)
def test_a_launch_that_is_handed_on_is_counted_as_unknown(report, script):
    assert [one["what"] for one in report("run.sh", script + "\n")["unknown"]] == ["commands"]
    assert report("run.sh", script.replace(LAUNCH, "pip show deepspeed") + "\n")["unknown"] == []


@pytest.mark.parametrize(("kind", "expected"), [("DEEPSPEED", [2]), ("MULTI_GPU", [])])
def test_a_launch_in_another_directory_is_listed_and_not_judged(project, report, kind, expected):
    project.write("a.yaml", f"distributed_type: {kind}\nnum_processes: 2\n")
    found = report("run.sh", "cd /scratch/clone\naccelerate launch --config_file a.yaml train.py\n")
    assert lines(found) == expected
    assert [one["what"] for one in found["unknown"]] == ["config"] * len(expected)


@pytest.mark.parametrize(
    ("key", "code", "rules"),
    [("stage", "", []), ("stgae", "", ["unknown-key"]), ("stgae", "json.load(f)", [])],
)
def test_a_config_that_a_notebook_writes_is_checked_without_a_command(report, key, code, rules):
    cells = ["%%writefile own.json\n" + json.dumps(trainer(zero_optimization={key: 2})), code]
    found = report(
        "run.ipynb", json.dumps({"cells": [{"cell_type": "code", "source": one} for one in cells]})
    )
    assert [(one["rule"], one["severity"]) for one in found["findings"]] == [(r, "warning") for r in rules]
