"""One cause gets one finding, which names it."""

import json

from ds_guard.lint.rules.examples import config, trainer
from ds_guard.lint.rules.launch.examples import argparse_script
from tests.support.linting import project_fixture, report_fixture  # noqa: F401

BESIDE_A_FILE = """\
distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config:
  deepspeed_config_file: ds.json
  zero_stage: 2
  gradient_clipping: 1.0
"""
TRAINS = """\
from transformers import HfArgumentParser, Trainer, TrainingArguments
Trainer(args=HfArgumentParser(TrainingArguments).parse_args())
"""


def test_a_commands_unknown_flags_share_a_finding_and_a_typo_has_its_own(report):
    launch = "deepspeed train.py --deepspeed_config ds.json --epocs 3 --colour red --shape round"
    script = argparse_script("--deepspeed_config", "--local_rank", "--epochs")
    typo, others = report("unknown-flag", {"run.sh": launch, "ds.json": config()} | script)["findings"]
    assert typo["help"] == 'did you mean "--epochs"?'
    assert others["message"] == "train.py does not accept --colour, --shape"
    assert len(others["related"]) == 1


def test_the_keys_beside_a_config_file_share_a_finding_and_a_fix(project, report):
    (finding,) = report("accelerate-conflict", {"a.yaml": BESIDE_A_FILE, "ds.json": trainer()})["findings"]
    assert finding["message"].startswith("zero_stage, gradient_clipping, mixed_precision cannot be set")
    project.run("--fix", "--unsafe-fixes", "a.yaml")
    assert project.rules("a.yaml") == []


def test_an_auto_that_a_default_fills_names_the_missing_flag(report):
    scheduler = {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}
    files = {
        "run.sh": "torchrun train.py --deepspeed ds.json --output_dir out",
        "ds.json": trainer(scheduler=scheduler),
        "train.py": TRAINS,
        "requirements.txt": "transformers==4.57.1",
    }
    (finding,) = report("scheduler-value", files)["findings"]
    assert finding["help"] == "give --warmup_steps, or write the value here"
    assert [place["file"] for place in finding["related"]] == ["run.sh"]


def test_a_block_within_itself_is_not_to_be_deleted(report):
    nested = config(fp16={"fp16": True}, zero_optimization={"zero_optimization": {"stage": 2}})
    helps = {one["help"] for one in report("unknown-key", {"ds.json": nested})["findings"]}
    assert helps == {'did you mean "enabled"?', "move its keys up into zero_optimization"}


def test_a_git_lfs_pointer_is_named(project):
    project.write("ds.json", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 900\n")
    (finding,) = project.report("ds.json")["findings"]
    assert finding["message"] == "the file is a Git LFS pointer"


def test_only_the_first_hundred_unknown_keys_get_a_guess(project):
    typos = {f"gradient_clipping{number:03}": 1.0 for number in range(150)}
    project.write("ds.json", json.dumps(config(**typos)))
    helps = [one["help"] for one in project.report("ds.json")["findings"]]
    assert len(helps) == 150
    assert helps.count('did you mean "gradient_clipping"?') == 100
